//! Findings as text. It carries colour codes, which the output stream strips where they are not wanted.

use anstyle::{AnsiColor, Style};

use super::{
    clean,
    sheet::{self, Line, Tone},
};
use crate::diagnose::Finding;

/// `verbose` adds every netfilter hook, the pod's own routing, and the evidence.
pub fn page(finding: &Finding, width: usize, verbose: bool) -> String {
    let notes = sheet::coverage_notes(&finding.missing_probes, finding.lost_events);
    let sections = [
        vec![sheet::title(finding)],
        sheet::path(finding, verbose),
        sheet::summary(finding, width),
        sheet::fix(finding, width),
        if verbose { sheet::evidence(finding, width) } else { Vec::new() },
        notes.iter().flat_map(|note| sheet::wrap(note, width)).map(|note| vec![(Tone::Faint, note)]).collect(),
    ];
    let paint_all = |section: &Vec<Line>| section.iter().map(paint).collect::<Vec<_>>().join("\n");
    sections.iter().filter(|section| !section.is_empty()).map(paint_all).collect::<Vec<_>>().join("\n\n")
}

pub fn line(finding: &Finding) -> String {
    let mut line = sheet::title(finding);
    line.pop();
    line.push((Tone::Plain, format!("  {}  [{}]  {}", finding.protocol, finding.cause.0, clean(&finding.summary))));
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
