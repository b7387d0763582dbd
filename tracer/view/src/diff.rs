//! The answer of `diff`.

use std::collections::BTreeMap;

use podpath_analysis::playback::{Diff, Difference, NodeDiff, Part};
use serde::Serialize;

use crate::{
    json::{FindingJson, document},
    parting::Course,
    sheet::{self, Line, Tone},
    text, words,
};

/// For each part of each node.
const MAX_LINES: usize = 8;

#[derive(Serialize)]
struct DifferenceJson<'a> {
    nodes: &'a [String; 2],
    part: Part,
    name: Option<&'a str>,
    /// `None` if only the other run has it.
    good: Option<String>,
    bad: Option<String>,
}

#[derive(Serialize)]
struct HopJson {
    /// What each connection does there.
    good: String,
    bad: String,
}

fn differences(node: &NodeDiff) -> impl Iterator<Item = DifferenceJson<'_>> {
    node.differences.iter().map(|one| difference(node, one))
}

fn difference<'a>(node: &'a NodeDiff, difference: &'a Difference) -> DifferenceJson<'a> {
    let one_sided = |text: String, is_in_bad| if is_in_bad { [None, Some(text)] } else { [Some(text), None] };
    let (part, name, [good, bad]) = match difference {
        Difference::Value { part, name, values } => (*part, Some(name.as_str()), values.clone().map(Some)),
        Difference::Entry { part, text, is_in_bad } => (*part, None, one_sided(text.clone(), *is_in_bad)),
        Difference::FirewallRule { rule, is_in_bad } => {
            let text = format!("{}: {}", words::rule::place(rule), words::rule::name(rule));
            (Part::Firewall, None, one_sided(text, *is_in_bad))
        }
    };
    DifferenceJson { nodes: &node.names, part, name, good, bad }
}

fn first_hop(diff: &Diff) -> Option<HopJson> {
    let [failing, working] = [diff.failing.as_deref()?, diff.working.as_deref()?].map(Course::of);
    let index = failing.parts_from(&working)?;
    let [good, bad] = [working, failing].map(|course| course.describe(index));
    Some(HopJson { good, bad })
}

pub fn json(diff: &Diff) -> String {
    #[derive(Serialize)]
    struct DiffJson<'a> {
        failing: Option<FindingJson<'a>>,
        working: Option<FindingJson<'a>>,
        first_hop: Option<HopJson>,
        differences: Vec<DifferenceJson<'a>>,
    }
    document(&DiffJson {
        failing: diff.failing.as_deref().map(Into::into),
        working: diff.working.as_deref().map(Into::into),
        first_hop: first_hop(diff),
        differences: diff.nodes.iter().flat_map(differences).collect(),
    })
}

pub fn text(diff: &Diff, width: usize, verbose: bool) -> String {
    let sentence = |text: &str| sheet::wrap(text, width).into_iter().map(|line| vec![(Tone::Plain, line)]).collect();
    let mut sections: Vec<Vec<Line>> = Vec::new();
    sections.push([&diff.working, &diff.failing].into_iter().flatten().map(|finding| sheet::title(finding)).collect());
    sections.push(match (&diff.failing, &diff.working, first_hop(diff)) {
        (None, ..) => sentence("BAD shows no failure, so the nodes' whole state is compared."),
        (Some(failing), None, _) if failing.hops.is_empty() => Vec::new(),
        (Some(failing), None, _) => sentence(&format!("GOOD has no working connection to {}.", failing.destination)),
        (_, _, None) => sentence("Both take the same path, as far as podpath can see."),
        (_, _, Some(HopJson { good, bad })) => {
            let heading = vec![vec![(Tone::Strong, "The first hop that differs".to_owned())]];
            [heading, sheet::paragraph("  GOOD", &good, width), sheet::paragraph("  BAD", &bad, width)].concat()
        }
    });
    sections.extend(diff.nodes.iter().map(|node| of_node(node, width, verbose)));
    if let Some(failing) = &diff.failing {
        sections.push([sheet::summary(failing, width), sheet::cause(failing), sheet::advice(failing, width)].concat());
    }
    text::join(sections)
}

fn of_node(node: &NodeDiff, width: usize, verbose: bool) -> Vec<Line> {
    let mut by_part = BTreeMap::<_, Vec<_>>::new();
    for DifferenceJson { part, name, good, bad, .. } in differences(node) {
        by_part.entry(part).or_default().push(match (good, bad) {
            (Some(good), Some(bad)) => format!("{}: {good} -> {bad}", name.unwrap_or_default()),
            (Some(good), None) => format!("- {good}"),
            (None, bad) => format!("+ {}", bad.unwrap_or_default()),
        });
    }
    let [good, bad] = &node.names;
    let names = if good == bad { good.clone() } else { format!("{good} and {bad}") };
    let verdict = if by_part.is_empty() { "Nothing differs on" } else { "From GOOD to BAD, on" };
    let mut lines = vec![vec![(Tone::Strong, crate::clean(&format!("{verdict} {names}")).into_owned())]];
    for (part, mut texts) in by_part {
        if texts.len() > MAX_LINES && !verbose {
            let more = texts.split_off(MAX_LINES).len();
            texts.push(format!("and {more} more, which -v lists"));
        }
        let label = match part {
            Part::Version => "  Versions",
            Part::Sysctl => "  Sysctls",
            Part::Device => "  Devices",
            Part::RoutingRule => "  Rules",
            Part::Route => "  Routes",
            Part::Firewall => "  Firewall",
        };
        let room = width.saturating_sub(sheet::LABEL_WIDTH);
        lines.extend(sheet::labelled(label, texts.iter().flat_map(|text| sheet::wrap(text, room)).collect()));
    }
    if !node.has_snapshots {
        let text = "the sysctls and the firewall. Recordings of `check`, `why` and `doctor` always have them";
        lines.extend(sheet::paragraph("  Not in both", text, width));
    }
    lines
}
