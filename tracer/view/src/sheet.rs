//! Lays a finding out as lines, for the text output and the TUI alike.

use foldhash::HashMap;
use podpath_analysis::{
    Finding, Hop, HopStep, PacketKind, PlaceKind, Verdict,
    flow::Direction,
    playback::{Report, Reported},
};
use textwrap::core::display_width;

use crate::{clean, words, words::AdviceLine};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Tone {
    Plain,
    Faint,
    Strong,
    Good,
    Doubtful,
    Bad,
    Selected,
}

impl Tone {
    pub fn of(verdict: Verdict) -> Self {
        match verdict {
            Verdict::Delivered => Self::Good,
            Verdict::Unknown | Verdict::Degraded => Self::Doubtful,
            _ => Self::Bad,
        }
    }
}

/// Its text has been made safe for a terminal.
pub type Line = Vec<(Tone, String)>;

/// Room for "Permanent fix", the longest label.
pub const LABEL_WIDTH: usize = 15;

/// A report names this many of the other flows that one fault has hit.
pub const MAX_ALIKE: usize = 5;

/// Each fault's first finding, with the others that need no explanation of their own.
pub fn by_fault(report: &Report, keep_apart: bool) -> Vec<(&Reported, Vec<&Reported>)> {
    let mut faults: Vec<(&Reported, Vec<_>)> = Vec::new();
    let mut positions = HashMap::default();
    for reported in &report.findings {
        let position = *positions.entry(reported.finding.fault_key()).or_insert(faults.len());
        match faults.get_mut(position).filter(|_| !keep_apart) {
            Some((_, alike)) => alike.push(reported),
            None => faults.push((reported, Vec::new())),
        }
    }
    faults
}

pub fn title(finding: &Finding) -> Line {
    vec![
        (Tone::of(finding.verdict), words::verdict(finding.verdict).to_owned()),
        (Tone::Strong, format!("  {} -> {}", clean(&finding.source), clean(&finding.destination.to_string()))),
        (Tone::Plain, format!("   {}", clean(&words::headline(finding)))),
    ]
}

pub fn summary(finding: &Finding, width: usize) -> Vec<Line> {
    wrap(&words::summary(finding), width).into_iter().map(|line| vec![(Tone::Plain, line)]).collect()
}

pub fn fix(finding: &Finding, width: usize) -> Vec<Line> {
    [context(finding, width), advice(finding, width)].concat()
}

/// How the other backends fare, and what changed shortly before.
pub fn context(finding: &Finding, width: usize) -> Vec<Line> {
    let room = width.saturating_sub(LABEL_WIDTH);
    let changes = finding.changes.iter().flat_map(|change| wrap(&words::recent_change(change), room));
    [
        labelled("Backends", finding.backends.iter().map(words::backend_counts).collect()),
        labelled(
            "Pattern",
            finding.loss_pattern.iter().flat_map(|shared| wrap(&words::loss_pattern(shared), room)).collect(),
        ),
        labelled("Policies", words::policy_checks(finding).iter().flat_map(|text| wrap(text, room)).collect()),
        labelled("Ruled out", finding.ruled_out.iter().flat_map(|item| wrap(&words::ruled_out(item), room)).collect()),
        labelled("Changed", changes.collect()),
    ]
    .concat()
}

/// What else `why` has tried. `shows_all` lists every backend.
pub fn tried(finding: &Finding, width: usize, shows_all: bool) -> Vec<Line> {
    let sections = words::tried::sections(finding, shows_all).into_iter();
    sections
        .flat_map(|section| labelled(section.label, table(&section.rows, width.saturating_sub(LABEL_WIDTH))))
        .collect()
}

/// Where the time went, if it was long or `shows_all`.
pub fn timing(finding: &Finding, width: usize, shows_all: bool) -> Vec<Line> {
    let split = finding.timing.as_ref().and_then(|timing| words::timing::split(timing, shows_all));
    split.map(|text| paragraph("Time", &text, width)).unwrap_or_default()
}

/// A report's tables of TCP and of DNS, each with its label.
pub fn statistics(report: &Report, width: usize, shows_all: bool) -> [(&'static str, Vec<String>); 2] {
    [("TCP", words::timing::pair_table(&report.pairs, shows_all)), ("DNS", words::dns::table(&report.dns, shows_all))]
        .map(|(label, rows)| (label, table(&rows, width.saturating_sub(LABEL_WIDTH))))
}

/// Empty columns are left out. A row of one cell is a sentence.
fn table(rows: &[Vec<String>], width: usize) -> Vec<String> {
    let mut widths = Vec::new();
    for row in rows.iter().filter(|row| row.len() > 1) {
        widths.resize(widths.len().max(row.len()), 0);
        widths.iter_mut().zip(row).for_each(|(widest, cell)| *widest = display_width(&clean(cell)).max(*widest));
    }
    let lines = |row: &Vec<String>| match &row[..] {
        [sentence] => wrap(sentence, width),
        cells => {
            let shown = cells.iter().zip(&widths).filter(|(_, width)| **width > 0);
            vec![shown.map(|(cell, &width)| pad(cell, width)).collect::<String>().trim_end().to_owned()]
        }
    };
    rows.iter().flat_map(lines).collect()
}

/// Lines the cells up in columns.
pub fn grid(rows: &[Vec<(Tone, String)>]) -> Vec<Line> {
    let width = |column: usize| rows.iter().map(|row| display_width(&clean(&row[column].1))).max().unwrap_or(0);
    let line = |row: &Vec<(Tone, String)>| {
        let cell = |(column, (tone, text)): (usize, &(Tone, String))| {
            (*tone, if column + 1 < row.len() { pad(text, width(column)) } else { clean(text).into_owned() })
        };
        row.iter().enumerate().map(cell).collect()
    };
    rows.iter().map(line).collect()
}

/// With a gap after it.
fn pad(text: &str, width: usize) -> String {
    let text = clean(text);
    format!("{text}{}", " ".repeat(width + 2 - display_width(&text)))
}

pub fn advice(finding: &Finding, width: usize) -> Vec<Line> {
    let room = width.saturating_sub(LABEL_WIDTH);
    let lines = |advice: AdviceLine| match advice {
        AdviceLine::Command(command) => vec![clean(&command).into_owned()],
        AdviceLine::Sentence(sentence) => wrap(&sentence, room),
        AdviceLine::Manifest(yaml) => yaml.lines().map(|line| clean(line).into_owned()).collect(),
    };
    [
        labelled("Quick fix", words::quick_fix(finding).into_iter().flat_map(lines).collect()),
        labelled("Permanent fix", words::permanent_fix(finding).iter().flat_map(|text| wrap(text, room)).collect()),
    ]
    .concat()
}

/// The cause's id, and how sure podpath is of it.
pub fn cause(finding: &Finding) -> Vec<Line> {
    if finding.verdict == Verdict::Delivered { Vec::new() } else { labelled("Cause", vec![words::cause(finding)]) }
}

pub fn evidence(finding: &Finding, width: usize) -> Vec<Line> {
    words::evidence(finding)
        .into_iter()
        .flat_map(|(basis, text)| paragraph(words::basis(basis), &text, width))
        .collect()
}

/// What podpath could not see or read.
pub fn gaps(finding: &Finding, width: usize) -> Vec<Line> {
    let unseen = words::coverage_notes(&finding.missing_probes, finding.lost_events);
    [failed_reads(finding, width), faint(unseen.into_iter(), width)].concat()
}

pub fn failed_reads(finding: &Finding, width: usize) -> Vec<Line> {
    faint(finding.failed_reads.iter().map(words::failed_read), width)
}

fn faint(notes: impl Iterator<Item = String>, width: usize) -> Vec<Line> {
    notes.flat_map(|note| wrap(&note, width)).map(|note| vec![(Tone::Faint, note)]).collect()
}

pub fn paragraph(label: &str, text: &str, width: usize) -> Vec<Line> {
    labelled(label, wrap(text, width.saturating_sub(LABEL_WIDTH)))
}

pub fn labelled(label: &str, lines: Vec<String>) -> Vec<Line> {
    let labels = std::iter::once(label).chain(std::iter::repeat(""));
    labels
        .zip(lines)
        .map(|(label, text)| vec![(Tone::Strong, format!("{label:0$}", LABEL_WIDTH)), (Tone::Plain, text)])
        .collect()
}

pub fn wrap(text: &str, width: usize) -> Vec<String> {
    // Addresses and names must survive whole, to be searched for and copied.
    let options =
        textwrap::Options::new(width.max(20)).break_words(false).word_splitter(textwrap::WordSplitter::NoHyphenation);
    textwrap::wrap(&clean(text), options).into_iter().map(Into::into).collect()
}

/// A row for each hop: where, at what, and what happened.
pub fn path(finding: &Finding, with_minor: bool) -> Vec<Line> {
    // A lost packet has no drop to mark, so its last hop is marked.
    let mut lines = hop_rows(&finding.hops, with_minor, finding.verdict == Verdict::Lost && finding.packet.is_some());
    if let Some((kind, hops)) = finding.tried.as_ref().and_then(|tried| tried.other_path.as_ref()) {
        let packet = if *kind == PacketKind::Syn { "the SYN" } else { "a later packet" };
        lines.push(vec![(Tone::Faint, format!("  {packet} took another way"))]);
        lines.extend(hop_rows(hops, with_minor, false));
    }
    lines
}

fn hop_rows(hops: &[Hop], with_minor: bool, is_lost: bool) -> Vec<Line> {
    let hops: Vec<_> = hops.iter().filter(|hop| with_minor || !hop.is_minor).collect();
    let described: Vec<_> = hops.iter().map(|hop| words::describe_hop(hop)).collect();
    let widest =
        |texts: &mut dyn Iterator<Item = &str>| texts.map(|text| display_width(&clean(text))).max().unwrap_or(0);
    let name_width = widest(&mut hops.iter().map(|hop| hop.name.as_str()));
    let place_width = widest(&mut hops.iter().map(|hop| place_label(hop.place))).max(4) + 2;
    let label_width = widest(&mut described.iter().map(|(label, _)| label.as_str()));
    let last_own = if is_lost { hops.len().checked_sub(1) } else { None };

    let mut lines = Vec::new();
    for (index, (hop, (label, mut texts))) in hops.iter().zip(described).enumerate() {
        let previous =
            index.checked_sub(1).map(|previous| hops[previous]).filter(|previous| previous.direction == hop.direction);
        if previous.is_none() && hop.direction == Direction::Reply {
            lines.push(vec![(Tone::Faint, "  reply".to_owned())]);
        }
        if let (None, HopStep::In { packet, .. } | HopStep::Out { packet, .. }) = (previous, &hop.step) {
            texts[0] += &format!("  {packet}");
        }
        let is_end = last_own == Some(index);
        if is_end && hop.place != PlaceKind::Network {
            texts[0] += ", nothing came back";
        }
        let tone = if is_end || matches!(hop.step, HopStep::Drop { .. }) { Tone::Bad } else { Tone::Plain };
        let is_new_place = previous.is_none_or(|previous| previous.name != hop.name);
        for (row, text) in texts.iter().enumerate() {
            let (place, name) =
                if is_new_place && row == 0 { (place_label(hop.place), hop.name.as_str()) } else { ("", "") };
            lines.push(vec![
                (Tone::Faint, format!("  {place:place_width$}")),
                (Tone::Plain, pad(name, name_width)),
                (tone, pad(if row == 0 { &label } else { "" }, label_width)),
                (tone, clean(text).into_owned()),
            ]);
        }
    }
    lines
}

fn place_label(place: PlaceKind) -> &'static str {
    match place {
        PlaceKind::Pod => "pod",
        PlaceKind::Node => "node",
        PlaceKind::Network => "network",
    }
}
