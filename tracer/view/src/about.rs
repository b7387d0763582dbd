//! What a report says about its recordings and flows, in any format.

use podpath_analysis::{
    flow::Health,
    playback::{About, Report, Reported},
};
use podpath_recording::Ending;

use super::coverage_notes;

/// "2027-01-01 12:00:00 UTC".
pub fn moment(rfc3339: &str) -> String {
    rfc3339.replace('T', " ").replace('Z', " UTC")
}

pub fn extent(about: &About) -> String {
    let redacted = if about.redacted { ", redacted" } else { "" };
    format!("{}, {:.1} s, {} events, {}{redacted}", moment(&about.started), about.seconds, about.events, about.filter)
}

pub fn software(About { versions, .. }: &About) -> String {
    let parts = [
        Some(format!("Linux {} {}", versions.kernel, versions.architecture)),
        versions.os_image.clone(),
        versions.systemd.as_ref().map(|version| format!("systemd {version}")),
        versions.cni.as_ref().map(|plugins| format!("CNI {plugins}")),
        Some(format!("podpath {}", versions.podpath)),
    ];
    parts.into_iter().flatten().collect::<Vec<_>>().join("; ")
}

pub fn ending_note(ending: Ending, seconds: f64) -> Option<String> {
    match ending {
        Ending::Whole => None,
        Ending::Cut => Some(format!(
            "it is cut off after {seconds:.1} s: podpath was killed, the disk was full, or the copy is not complete"
        )),
        Ending::Damaged => Some(format!("it is damaged after {seconds:.1} s, and the rest cannot be read")),
    }
}

pub fn notes(about: &About) -> Vec<String> {
    ending_note(about.ending, about.seconds)
        .into_iter()
        .chain(coverage_notes(&about.missing_probes, about.lost_events))
        .collect()
}

pub fn occurrence(Reported { connections, finding }: &Reported) -> String {
    let time = &humantime::format_rfc3339_millis(finding.wall_time).to_string();
    match connections {
        1 => format!("At {}.", moment(time)),
        _ => format!("{connections} connections, the first at {}.", moment(time)),
    }
}

pub fn totals(report: &Report) -> String {
    let part = |(health, count): (&Health, &u64)| {
        let word = match health {
            Health::Failing => "failing",
            Health::Recovered => "recovered",
            Health::Waiting => "still waiting for an answer",
            Health::Answered => "open",
            Health::OneWay => "one-way",
            Health::Closed => "closed",
        };
        format!("{count} {word}")
    };
    let parts: Vec<_> = report.flows.iter().map(part).collect();
    let flows =
        if parts.is_empty() { "No packet was recorded.".to_owned() } else { format!("Flows: {}.", parts.join(", ")) };
    match (report.findings.len(), report.omitted) {
        (0, _) => format!("No failure was found. {flows}"),
        (_, 0) => flows,
        (_, omitted) => format!("{flows} {omitted} more findings were left out."),
    }
}
