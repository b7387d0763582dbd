//! Findings as text. It carries colour codes, which the output stream strips where they are not wanted.

use anstyle::{AnsiColor, Style};

use super::{
    clean,
    sheet::{self, Line, Tone},
};
use crate::{
    diagnose::{Finding, Verdict},
    trace::Feature,
};

/// `verbose` adds every netfilter hook, the pod's own routing, and the evidence.
pub fn page(finding: &Finding, width: usize, verbose: bool) -> String {
    join([body(finding, width, verbose), vec![notes(finding, width)]].concat())
}

/// Checks that passed take a line each, and a cause that has been explained is not explained again.
pub fn list(findings: &[Finding], kernel: Option<&[Feature]>, width: usize, verbose: bool) -> String {
    let feature = |feature: &Feature| {
        let (tone, mark) = if feature.available { (Tone::Good, "yes") } else { (Tone::Doubtful, "no ") };
        vec![
            (tone, mark.to_owned()),
            (Tone::Plain, format!("  {:16}", feature.name)),
            (Tone::Faint, format!("for {}", feature.needed_for)),
        ]
    };
    let mut sections = vec![kernel.unwrap_or_default().iter().map(feature).collect()];
    for (index, finding) in findings.iter().enumerate() {
        let is_told = findings[..index].iter().any(|earlier| {
            (earlier.cause, &earlier.source, &earlier.fix.now) == (finding.cause, &finding.source, &finding.fix.now)
        });
        let is_brief = (is_told || finding.verdict == Verdict::Delivered) && !verbose;
        sections.extend(if is_brief { vec![vec![sheet::title(finding)]] } else { body(finding, width, verbose) });
    }
    sections.push(match findings.last() {
        Some(last) => notes(last, width),
        None => vec![vec![(Tone::Plain, "The node's state shows no fault.".to_owned())]],
    });
    join(sections)
}

fn body(finding: &Finding, width: usize, verbose: bool) -> Vec<Vec<Line>> {
    let evidence = if verbose { sheet::evidence(finding, width) } else { Vec::new() };
    vec![
        vec![sheet::title(finding)],
        sheet::path(finding, verbose),
        sheet::summary(finding, width),
        sheet::fix(finding, width),
        evidence,
    ]
}

fn notes(finding: &Finding, width: usize) -> Vec<Line> {
    let notes = sheet::coverage_notes(&finding.missing_probes, finding.lost_events);
    notes.iter().flat_map(|note| sheet::wrap(note, width)).map(|note| vec![(Tone::Faint, note)]).collect()
}

fn join(sections: Vec<Vec<Line>>) -> String {
    let paint_all = |section: &Vec<Line>| section.iter().map(paint).collect::<Vec<_>>().join("\n");
    sections.iter().filter(|section| !section.is_empty()).map(paint_all).collect::<Vec<_>>().join("\n\n")
}

pub fn line(finding: &Finding) -> String {
    let mut line = sheet::title(finding);
    line.pop();
    line.push((Tone::Plain, format!("  {}  [{}]  {}", finding.protocol, finding.cause.0, clean(&finding.summary))));
    line.extend(finding.backends.iter().map(|score| (Tone::Plain, format!("  {score}."))));
    line.extend(finding.changes.iter().map(|change| (Tone::Plain, format!("  Changed: {}.", clean(change)))));
    line.extend((finding.lost_events > 0).then(|| (Tone::Faint, format!("  ({} events lost)", finding.lost_events))));
    paint(&line)
}

fn paint(line: &Line) -> String {
    let paint = |(tone, text): &(Tone, String)| {
        let style = match tone {
            Tone::Plain => Style::new(),
            Tone::Faint => Style::new().dimmed(),
            Tone::Strong => Style::new().bold(),
            Tone::Good => AnsiColor::Green.on_default().bold(),
            Tone::Doubtful => AnsiColor::Yellow.on_default().bold(),
            Tone::Bad => AnsiColor::Red.on_default().bold(),
        };
        format!("{style}{text}{style:#}")
    };
    line.iter().map(paint).collect()
}
