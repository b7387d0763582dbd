//! Lays a finding out as lines, for the text output and the TUI alike.

use podpath_analysis::{
    Basis, Finding, Hop, HopStep, Verdict,
    flow::Direction,
    playback::{Report, Reported},
};
use podpath_model::{HookResult, MissingProbe};
use textwrap::core::display_width;

use super::clean;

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
            Verdict::Unknown => Self::Doubtful,
            _ => Self::Bad,
        }
    }
}

/// Its text is clean.
pub type Line = Vec<(Tone, String)>;

const FIX_INDENT: &str = "          ";

/// A report names this many of the other flows that one fault has hit.
pub const MAX_ALIKE: usize = 5;

pub fn is_same_fault(one: &Finding, other: &Finding) -> bool {
    (one.cause, &one.node, &one.fix.now) == (other.cause, &other.node, &other.fix.now)
        && (one.source == other.source || one.destination == other.destination)
}

/// Each fault's first finding, with the others that need no explanation of their own.
pub fn by_fault(report: &Report, keep_apart: bool) -> Vec<(&Reported, Vec<&Reported>)> {
    let mut faults: Vec<(&Reported, Vec<_>)> = Vec::new();
    for reported in &report.findings {
        match faults.iter_mut().find(|(first, _)| !keep_apart && is_same_fault(&first.finding, &reported.finding)) {
            Some((_, alike)) => alike.push(reported),
            None => faults.push((reported, Vec::new())),
        }
    }
    faults
}

/// Sentences end with a full stop, and commands do not.
pub fn is_command(advice: &str) -> bool {
    !advice.ends_with('.')
}

pub fn title(finding: &Finding) -> Line {
    vec![
        (Tone::of(finding.verdict), finding.verdict.to_string()),
        (Tone::Strong, format!("  {} -> {}", clean(&finding.source), clean(&finding.destination))),
        (Tone::Plain, format!("   {}", clean(&finding.headline))),
    ]
}

pub fn summary(finding: &Finding, width: usize) -> Vec<Line> {
    wrap(&finding.summary, width).into_iter().map(|line| vec![(Tone::Plain, line)]).collect()
}

pub fn fix(finding: &Finding, width: usize) -> Vec<Line> {
    let room = width.saturating_sub(FIX_INDENT.len());
    // A command stays on one line, so that it can be copied.
    let lines = |text: &String| if is_command(text) { vec![clean(text).into_owned()] } else { wrap(text, room) };
    let now: Vec<_> = finding.fix.now.iter().flat_map(lines).collect();
    let for_good: Vec<_> = finding.fix.for_good.iter().flat_map(lines).collect();
    [
        labelled("Backends", finding.backends.iter().map(ToString::to_string).collect()),
        labelled("Changed", finding.changes.iter().flat_map(|change| wrap(change, room)).collect()),
        labelled("Now", now),
        labelled("For good", for_good),
    ]
    .concat()
}

pub fn evidence(finding: &Finding, width: usize) -> Vec<Line> {
    finding.evidence.iter().flat_map(|evidence| paragraph(basis(evidence.basis), &evidence.text, width)).collect()
}

pub fn basis(basis: Basis) -> &'static str {
    if basis == Basis::Observed { "observed" } else { "inferred" }
}

pub fn paragraph(label: &str, text: &str, width: usize) -> Vec<Line> {
    labelled(label, wrap(text, width.saturating_sub(FIX_INDENT.len())))
}

/// What podpath could not see, a sentence for each reason.
pub fn coverage_notes(missing: &[MissingProbe], lost_events: u64) -> Vec<String> {
    let note = |alike: &[MissingProbe]| {
        let what: Vec<_> = alike.iter().map(|missing| missing.probe.shows()).collect();
        format!("not observed: {} ({})", what.join(", "), alike[0].why)
    };
    let lost = (lost_events > 0).then(|| format!("{lost_events} events were lost"));
    lost.into_iter().chain(missing.chunk_by(|a, b| a.why == b.why).map(note)).collect()
}

pub fn labelled(label: &str, lines: Vec<String>) -> Vec<Line> {
    let labels = std::iter::once(label).chain(std::iter::repeat(""));
    labels
        .zip(lines)
        .map(|(label, text)| vec![(Tone::Strong, format!("{label:0$}", FIX_INDENT.len())), (Tone::Plain, text)])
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
    let hops: Vec<_> = finding.hops.iter().filter(|hop| with_minor || !hop.is_minor).collect();
    let told: Vec<_> = hops.iter().map(|hop| tell(hop)).collect();
    let widest =
        |texts: &mut dyn Iterator<Item = &str>| texts.map(|text| display_width(&clean(text))).max().unwrap_or(0);
    let name_width = widest(&mut hops.iter().map(|hop| hop.name.as_str()));
    let place_width = widest(&mut hops.iter().map(|hop| hop.place)).max(4) + 2;
    let label_width = widest(&mut told.iter().map(|(label, _)| label.as_str()));
    let pad = |text: &str, width: usize| {
        let text = clean(text);
        format!("{text}{}", " ".repeat(width + 2 - display_width(&text)))
    };
    // The packet that failed: an answer to it may follow.
    let last_own = if finding.verdict == Verdict::Lost { hops.len().checked_sub(1) } else { None };

    let mut lines = Vec::new();
    for (index, (hop, (label, mut texts))) in hops.iter().zip(told).enumerate() {
        let previous =
            index.checked_sub(1).map(|previous| hops[previous]).filter(|previous| previous.direction == hop.direction);
        if previous.is_none() && hop.direction == Direction::Reply {
            lines.push(vec![(Tone::Faint, "  reply".to_owned())]);
        }
        if let (None, HopStep::In { packet, .. } | HopStep::Out { packet, .. }) = (previous, &hop.step) {
            texts[0] += &format!("  {packet}");
        }
        let is_end = last_own == Some(index);
        if is_end && hop.place != "network" {
            texts[0] += ", nothing came back";
        }
        let tone = if is_end || matches!(hop.step, HopStep::Drop { .. }) { Tone::Bad } else { Tone::Plain };
        let is_new_place = previous.is_none_or(|previous| previous.name != hop.name);
        for (row, text) in texts.iter().enumerate() {
            let (place, name) = if is_new_place && row == 0 { (hop.place, hop.name.as_str()) } else { ("", "") };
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

/// A label, and at least one line of text.
pub fn tell(hop: &Hop) -> (String, Vec<String>) {
    let (label, mut lines) = tell_step(hop);
    match (&hop.by, &hop.step) {
        (None, _) => {}
        (Some(actor), HopStep::Route(_)) => lines.push(format!("the mark was set in {}", actor.name)),
        (Some(actor), _) => lines[0] += &format!(", by {}", actor.name),
    }
    (label, lines)
}

fn tell_step(hop: &Hop) -> (String, Vec<String>) {
    let one = |label: &str, text: String| (label.to_owned(), vec![text]);
    match &hop.step {
        HopStep::In { device, .. } => one(device, "in".to_owned()),
        HopStep::Out { device, .. } => one(device, "out".to_owned()),
        // For a reply, each undoes the request's other one.
        HopStep::Dnat { to, .. } if hop.direction == Direction::Reply => one("un-SNAT", format!("to {to}")),
        HopStep::Snat { to, .. } if hop.direction == Direction::Reply => one("un-DNAT", format!("from {to}")),
        HopStep::Dnat { to, .. } => one("DNAT", format!("to {to}")),
        HopStep::Snat { to, .. } => one("SNAT", format!("from {to}")),
        HopStep::Network { to, arrived: true, .. } => one("crossed", format!("to {to}")),
        HopStep::Network { to, .. } => one("LOST", format!("never reached {to}")),
        HopStep::Redirect { device } => one("tc", format!("redirected to {device}")),
        HopStep::Bridge { device } => one(device, "bridged, not routed".to_owned()),
        HopStep::Route(route) => {
            let mut lines: Vec<_> = route.notable().map(|tried| tried.describe()).collect();
            let inferred = if hop.basis == Basis::Inferred { ", inferred" } else { "" };
            match lines.last_mut() {
                Some(last) => *last += &format!(" (mark {:#x}{inferred})", route.mark),
                None => lines.push(route.describe()),
            }
            ("route".to_owned(), lines)
        }
        HopStep::Netfilter { hook, verdict } => one("netfilter", format!("{hook}: {}", hook_verdict(*verdict))),
        HopStep::Encapsulate { tunnel, .. } => one(
            "VXLAN",
            tunnel
                .as_ref()
                .map_or("wrapping".to_owned(), |outer| format!("wrapped for {}, VNI {}", outer.dst, outer.vni)),
        ),
        HopStep::Decapsulate { tunnel } => one(
            "VXLAN",
            tunnel
                .as_ref()
                .map_or("unwrapping".to_owned(), |outer| format!("unwrapped from {}, VNI {}", outer.src, outer.vni)),
        ),
        HopStep::Drop { reason, reason_basis, function, .. } => {
            let inferred = if *reason_basis == Basis::Inferred { " (inferred)" } else { "" };
            let place = function.as_ref().map(|function| format!(" in {function}")).unwrap_or_default();
            one("DROP", format!("{}{inferred}{place}", reason.as_deref().unwrap_or("no reason given,")))
        }
    }
}

pub fn hook_verdict(verdict: Option<HookResult>) -> &'static str {
    match verdict {
        Some(HookResult::Accept) => "accept",
        Some(HookResult::Drop) => "drop",
        Some(HookResult::Taken) => "taken over",
        None => "verdict not seen",
    }
}
