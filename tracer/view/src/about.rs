//! What a report says about its recordings and flows, in any format.

use podpath_analysis::{
    flow::Health,
    playback::{About, Report, Reported},
};
use podpath_recording::{Ending, StopReason};

use super::{counted, coverage_notes};

/// A time as "2027-01-01 12:00:00 UTC".
pub fn moment(rfc3339: &str) -> String {
    rfc3339.replace('T', " ").replace('Z', " UTC")
}

/// When a recording was made, how long it is and what it covers.
pub fn extent(about: &About) -> String {
    let redacted = if about.redacted { ", redacted" } else { "" };
    format!("{}, {:.1} s, {} events, {}{redacted}", moment(&about.started), about.seconds, about.events, about.filter)
}

pub fn software(About { versions, datapaths, .. }: &About) -> String {
    let parts = [
        Some(format!("Linux {} {}", versions.kernel, versions.architecture)),
        versions.os_image.clone(),
        versions.systemd.as_ref().map(|version| format!("systemd {version}")),
        versions.cni.as_ref().map(|plugins| format!("CNI {plugins}")),
        (!datapaths.is_empty()).then(|| super::words::datapaths(datapaths)),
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

/// What a reader must know before trusting what a recording does not show.
pub fn notes(about: &About) -> Vec<String> {
    let mut notes = Vec::from_iter(ending_note(about.ending, about.seconds));
    match about.stop_reason {
        Some(StopReason::SizeLimit) => notes
            .push(format!("it reached its size limit after {:.1} s, so what happened later is missing", about.seconds)),
        Some(StopReason::Error) => notes.push(format!("an error stopped podpath after {:.1} s", about.seconds)),
        _ => {}
    }
    if about.thinned_seconds > 0.0 {
        notes.push(format!(
            "to stay within its size limit, its first {:.1} s keep only failing flows and a few healthy ones",
            about.thinned_seconds
        ));
    }
    if about.skipped_items > 0 {
        notes.push(format!(
            "a newer podpath wrote it, and this one skipped {} that it does not understand",
            counted(about.skipped_items.try_into().unwrap_or(u32::MAX), "item")
        ));
    }
    notes.extend(coverage_notes(&about.missing_probes, about.lost_events));
    notes
}

/// When a finding first occurred, and how often.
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
            Health::Degraded => "degraded",
            Health::Recovered => "recovered",
            Health::Expected => "to pods that were starting or had just gone",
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
