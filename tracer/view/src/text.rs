//! Findings as text. It carries colour codes, which the output stream strips where they are not wanted.

use anstyle::{AnsiColor, Style};
use foldhash::HashSet;
use podpath_analysis::{
    Checked, Finding, Verdict,
    playback::{About, Report},
};
use podpath_model::Feature;

use super::{
    about, clean,
    sheet::{self, Line, Tone},
    words,
};

/// `verbose` adds every netfilter hook, the pod's own routing, and the evidence.
pub fn page(finding: &Finding, width: usize, verbose: bool) -> String {
    join([body(finding, width, verbose), vec![sheet::gaps(finding, width)]].concat())
}

/// Checks that passed take a line each, and a cause that has been explained is not explained again.
pub fn list(findings: &[Finding], doctor: Option<(&[Feature], Checked)>, width: usize, verbose: bool) -> String {
    let feature = |feature: &Feature| {
        let (tone, mark) = if feature.available { (Tone::Good, "yes") } else { (Tone::Doubtful, "no ") };
        vec![
            (tone, mark.to_owned()),
            (Tone::Plain, format!("  {:16}", feature.name)),
            (Tone::Faint, format!("for {}", feature.needed_for)),
        ]
    };
    let (kernel, checked) = doctor.unzip();
    let mut sections = vec![kernel.unwrap_or_default().iter().map(feature).collect()];
    let mut explained = HashSet::default();
    for finding in findings {
        let is_repeat = !explained.insert(finding.fault_key());
        let is_brief = (is_repeat || finding.verdict == Verdict::Delivered) && !verbose;
        sections.extend(if is_brief { vec![vec![sheet::title(finding)]] } else { body(finding, width, verbose) });
    }
    if let Some(checked) = checked {
        let texts = [format!("Datapath: {}.", words::datapaths(&checked.datapaths)), words::checked(&checked)];
        let lines = texts.iter().flat_map(|text| sheet::wrap(text, width));
        sections.push(lines.map(|line| vec![(Tone::Plain, line)]).collect());
    }
    sections.push(match findings.last() {
        Some(last) => sheet::gaps(last, width),
        None => vec![vec![(Tone::Plain, "The node's state shows no fault.".to_owned())]],
    });
    join(sections)
}

pub fn report(report: &Report, width: usize, verbose: bool) -> String {
    let recording = |about: &About| {
        let indented = |text: String| {
            sheet::wrap(&text, width.saturating_sub(2)).into_iter().map(|line| vec![(Tone::Faint, format!("  {line}"))])
        };
        let first = vec![
            (Tone::Strong, clean(&about.node).into_owned()),
            (Tone::Plain, format!("  {}", clean(&about::extent(about)))),
        ];
        [first].into_iter().chain([about::software(about)].into_iter().chain(about::notes(about)).flat_map(indented))
    };
    let mut sections = vec![report.recordings.iter().flat_map(recording).collect()];
    for (first, alike) in sheet::by_fault(report, verbose) {
        let mut described = body(&first.finding, width, verbose);
        described[0].push(vec![(Tone::Faint, about::occurrence(first))]);
        sections.extend(described);
        sections.push(sheet::failed_reads(&first.finding, width));
        let also = alike
            .iter()
            .take(sheet::MAX_ALIKE)
            .map(|other| format!("{} -> {}", other.finding.source, other.finding.destination));
        let more = alike.len().checked_sub(sheet::MAX_ALIKE + 1).map(|rest| format!("and {} more", rest + 1));
        sections.push(sheet::labelled("Also", also.chain(more).map(|text| clean(&text).into_owned()).collect()));
    }
    sections.extend(report.passed.iter().flat_map(|finding| body(finding, width, verbose)));
    sections.extend(sheet::statistics(report, width, verbose).map(|(label, lines)| sheet::labelled(label, lines)));
    sections.push(vec![vec![(Tone::Plain, about::totals(report))]]);
    join(sections)
}

pub(crate) fn body(finding: &Finding, width: usize, verbose: bool) -> Vec<Vec<Line>> {
    let evidence = if verbose { sheet::evidence(finding, width) } else { Vec::new() };
    vec![
        vec![sheet::title(finding)],
        sheet::path(finding, verbose),
        sheet::summary(finding, width),
        [sheet::timing(finding, width, verbose), sheet::tried(finding, width, verbose)].concat(),
        [sheet::cause(finding), sheet::fix(finding, width)].concat(),
        evidence,
    ]
}

pub(crate) fn join(sections: Vec<Vec<Line>>) -> String {
    let paint_all = |section: &Vec<Line>| section.iter().map(paint).collect::<Vec<_>>().join("\n");
    sections.iter().filter(|section| !section.is_empty()).map(paint_all).collect::<Vec<_>>().join("\n\n")
}

pub fn line(finding: &Finding) -> String {
    let mut line = sheet::title(finding);
    line.pop();
    let time = humantime::format_rfc3339_seconds(finding.wall_time);
    let query = words::query(finding).map(|query| query + ": ").unwrap_or_default();
    let mut text =
        format!("  {}  [{}]  {time}  {query}{}", finding.protocol, finding.cause.id, words::summary(finding));
    // The worst comes first, and one more shows whether the others work.
    for counts in finding.backends.first().into_iter().chain(finding.backends.iter().skip(1).last()) {
        text += &format!("  {}.", words::backend_counts(counts));
    }
    if let Some(change) = finding.changes.first() {
        text += &format!("  Changed: {}.", words::recent_change(change));
    }
    for read in &finding.failed_reads {
        text += &format!("  podpath {}.", words::failed_read(read));
    }
    line.push((Tone::Plain, clean(&text).into_owned()));
    line.extend((finding.lost_events > 0).then(|| (Tone::Faint, format!("  ({} events lost)", finding.lost_events))));
    paint(&line)
}

fn paint(line: &Line) -> String {
    let paint = |(tone, text): &(Tone, String)| {
        let style = match tone {
            Tone::Plain => Style::new(),
            Tone::Faint => Style::new().dimmed(),
            Tone::Strong => Style::new().bold(),
            Tone::Selected => Style::new().invert(),
            Tone::Good => AnsiColor::Green.on_default().bold(),
            Tone::Doubtful => AnsiColor::Magenta.on_default().bold(),
            Tone::Bad => AnsiColor::Red.on_default().bold(),
        };
        format!("{style}{text}{style:#}")
    };
    line.iter().map(paint).collect()
}
