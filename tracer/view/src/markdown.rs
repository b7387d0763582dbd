//! A report to paste into a GitHub issue, with each path drawn in Mermaid.

use podpath_analysis::{
    Finding,
    flow::Direction,
    playback::{Report, Reported},
};

use super::{
    about, clean,
    path_nodes::{PathNode, PathNodeKind, path_nodes},
    sheet, words,
    words::AdviceLine,
};

/// An issue can have 65,536 characters.
pub(crate) const MAX_BYTES: usize = 60_000;
const TABLE_WIDTH: usize = 120;

pub fn report(report: &Report) -> String {
    let recording = |about: &podpath_analysis::playback::About| {
        let details: String = [about::software(about)]
            .into_iter()
            .chain(about::notes(about))
            .map(|note| format!("\n  - {}", text(&note)))
            .collect();
        format!("- **{}**: {}{details}", text(&about.node), text(&about::extent(about)))
    };
    let recordings: Vec<_> = report.recordings.iter().map(recording).collect();
    let table = |(label, lines): (&str, Vec<String>)| {
        (!lines.is_empty()).then(|| format!("### {label}\n\n{}\n\n", textwrap::indent(&lines.join("\n"), "    ")))
    };
    let tables: String = sheet::statistics(report, TABLE_WIDTH, false).into_iter().filter_map(table).collect();
    let foot = format!("{tables}### Recordings\n\n{}\n\n{}", recordings.join("\n"), text(&about::totals(report)));
    let failures =
        sheet::by_fault(report, false).into_iter().map(|(first, alike)| section(&first.finding, Some(first), &alike));
    let mut sections = failures.chain(report.passed.iter().map(|finding| section(finding, None, &[])));
    let mut page = String::new();
    while let Some(section) = sections.next() {
        if page.len() + section.len() + foot.len() > MAX_BYTES {
            page += &format!("{} more do not fit an issue; `podpath report` has them all.\n\n", sections.count() + 1);
            break;
        }
        page += &section;
    }
    page + &foot
}

pub(crate) fn section(finding: &Finding, reported: Option<&Reported>, alike: &[&Reported]) -> String {
    let ends = |finding: &Finding| format!("{} → {}", text(&finding.source), text(&finding.destination.to_string()));
    let occurrence = reported.map(about::occurrence).unwrap_or_default();
    let mut blocks = vec![
        format!("### {}: {}", words::verdict(finding.verdict), ends(finding)),
        format!(
            "`{}` on {}: {}. {}",
            words::cause(finding),
            text(&finding.node),
            text(&words::headline(finding)),
            text(&occurrence)
        )
        .trim_end()
        .to_owned(),
        text(&words::summary(finding)),
    ];
    blocks.extend(picture(&path_nodes(finding)));
    let labelled =
        |label: &str, items: Vec<String>| (!items.is_empty()).then(|| format!("**{label}:** {}", items.join("; ")));
    blocks.extend(labelled(
        "Backends",
        finding.backends.iter().map(|counts| text(&words::backend_counts(counts))).collect(),
    ));
    blocks.extend(labelled(
        "Pattern",
        finding.loss_pattern.iter().map(|shared| text(&words::loss_pattern(shared))).collect(),
    ));
    let split = finding.timing.as_ref().and_then(|timing| words::timing::split(timing, false));
    blocks.extend(labelled("Time", split.iter().map(|split| text(split)).collect()));
    for section in words::tried::sections(finding, false) {
        let row = |cells: &Vec<String>| {
            text(&cells.iter().filter(|cell| !cell.is_empty()).cloned().collect::<Vec<_>>().join(" "))
        };
        blocks.extend(labelled(section.label, section.rows.iter().map(row).collect()));
    }
    blocks.extend(labelled(
        "Changed",
        finding.changes.iter().map(|change| text(&words::recent_change(change))).collect(),
    ));
    blocks.extend(labelled("Policies", words::policy_checks(finding).iter().map(|line| text(line)).collect()));
    blocks.extend(labelled("Ruled out", finding.ruled_out.iter().map(|item| text(&words::ruled_out(item))).collect()));
    let quick_fix = words::quick_fix(finding);
    blocks.extend((!quick_fix.is_empty()).then(|| "**Quick fix:**".to_owned()));
    blocks.extend(quick_fix.iter().map(|advice| match advice {
        // Nothing that a line holds can end an indented block.
        AdviceLine::Command(command) => format!("    {}", clean(command)),
        AdviceLine::Sentence(sentence) => text(sentence),
        AdviceLine::Manifest(yaml) => textwrap::indent(yaml, "    "),
    }));
    blocks.extend(labelled("Permanent fix", words::permanent_fix(finding).iter().map(|advice| text(advice)).collect()));
    blocks.extend(labelled("Gaps", finding.failed_reads.iter().map(|read| text(&words::failed_read(read))).collect()));
    let more = alike.len().checked_sub(sheet::MAX_ALIKE + 1).map(|rest| format!("and {} more", rest + 1));
    blocks.extend(labelled(
        "Also",
        alike.iter().take(sheet::MAX_ALIKE).map(|other| ends(&other.finding)).chain(more).collect(),
    ));

    let evidence: Vec<_> = words::evidence(finding)
        .iter()
        .map(|(basis, fact)| format!("- *{}*: {}", words::basis(*basis), text(fact)))
        .collect();
    blocks.extend(
        (!evidence.is_empty())
            .then(|| format!("<details><summary>Evidence</summary>\n\n{}\n\n</details>", evidence.join("\n"))),
    );
    blocks.join("\n\n") + "\n\n"
}

/// A row for each node that the packet crosses in each direction, so that a long path stays readable.
fn picture(boxes: &[PathNode]) -> Option<String> {
    const PER_ROW: usize = 6;
    let legs = boxes.chunk_by(|before, after| {
        before.direction == after.direction && (before.kind != PathNodeKind::Network || before.is_death)
    });
    let mut lines = vec!["```mermaid".to_owned(), "flowchart TB".to_owned()];
    let (mut number, mut rows) = (0, 0);
    for leg in legs {
        let node = leg.iter().find(|step| step.kind != PathNodeKind::Pod && !step.place.is_empty()).unwrap_or(&leg[0]);
        let direction = if node.direction == Direction::Request { "request" } else { "reply" };
        for (part, row) in leg.chunks(leg.len().div_ceil(leg.len().div_ceil(PER_ROW))).enumerate() {
            let title = if part == 0 { label(&format!("{direction} on {}", node.place)) } else { " ".to_owned() };
            lines.extend([format!("  subgraph r{rows}[\"{title}\"]"), "    direction LR".to_owned()]);
            for (index, step) in row.iter().enumerate() {
                let parts = [step.kind.label(), &step.name].into_iter().chain(step.address.as_deref()).map(label);
                let (arrow, class) = if step.is_death { ("--x", ":::death") } else { ("-->", "") };
                let from = if index > 0 { format!("s{} {arrow} ", number - 1) } else { String::new() };
                lines.push(format!("    {from}s{number}[\"{}\"]{class}", parts.collect::<Vec<_>>().join("<br>")));
                number += 1;
            }
            lines.push("  end".to_owned());
            lines.extend((rows > 0).then(|| format!("  r{} --> r{rows}", rows - 1)));
            rows += 1;
        }
    }
    lines.extend(["  classDef death fill:#cf222e,stroke:#82071e,color:#fff".to_owned(), "```".to_owned()]);
    (rows > 0).then(|| lines.join("\n"))
}

/// Mermaid reads quotes, HTML, Markdown and directives in a label, but not in a character's number.
fn label(text: &str) -> String {
    let escape = |character: char| {
        if character.is_ascii_alphanumeric() || " ./,-:".contains(character) {
            character.to_string()
        } else {
            format!("#{};", u32::from(character))
        }
    };
    text.chars().map(escape).collect()
}

/// Escapes the text, so that GitHub shows it as it is and makes no link, mention or reference of it.
pub(crate) fn text(text: &str) -> String {
    let escape = |(index, character): (usize, char)| match character {
        '@' | '#' => format!("\\{character}<!---->"),
        '\\' | '`' | '*' | '_' | '[' | ']' | '<' | '>' | '&' | '|' | '~' | '$' | '!' => format!("\\{character}"),
        ' ' | '-' | '+' | '=' if index == 0 => format!("&#{};", u32::from(character)),
        _ => character.to_string(),
    };
    clean(text).char_indices().map(escape).collect::<String>().replace("://", "\\://").replace("www.", "www\\.")
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use pulldown_cmark::{Event, Options, Parser, Tag, TagEnd};

    use super::*;

    proptest! {
        #![proptest_config(podpath_model::seeded!())]

        #[test]
        fn any_name_shows_as_itself(name in "[-+=a#@`*_<>&|~$!\\[\\]()\\\\:/\\n\"]{1,20}") {
            let (markdown, mut shown) = (text(&name), String::new());
            for event in Parser::new_ext(&markdown, Options::ENABLE_TABLES | Options::ENABLE_STRIKETHROUGH | Options::ENABLE_MATH) {
                match event {
                    Event::Text(text) => shown += &text,
                    Event::InlineHtml(comment) if &*comment == "<!---->" => {}
                    Event::Start(Tag::Paragraph) | Event::End(TagEnd::Paragraph) => {}
                    other => prop_assert!(false, "{other:?}"),
                }
            }
            prop_assert_eq!(shown, clean(&name));
            prop_assert!(!label(&name).contains(['"', '<', '`', '%', '\n']));
        }
    }
}
