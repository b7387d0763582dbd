//! `check` for people: the matrix, what passed, and the problems with their fixes.

use podpath_analysis::check::{Check, Problem};

use super::{matrix::Matrix, words};
use crate::{
    markdown::{self, MAX_BYTES},
    sheet::{self, Line, Tone},
    text,
};

/// Further problems get only their heading.
const MAX_EXPLAINED: usize = 5;

pub fn text(check: &Check, width: usize, verbose: bool) -> String {
    let Matrix { rows, notes } = Matrix::of(check);
    let notes = sheet::wrap(&notes.join(" "), width).into_iter().filter(|line| !line.is_empty());
    let matrix = sheet::grid(&rows).into_iter().chain(notes.map(|line| vec![(Tone::Faint, line)]));
    let mut sections = vec![matrix.collect(), labelled(words::coverage(check), width)];
    for (index, problem) in check.problems.iter().enumerate() {
        let tone = problem.findings.first().map_or(Tone::Doubtful, |first| Tone::of(first.verdict));
        let heading = sheet::wrap(&format!("{}. {}", index + 1, words::heading(check, problem)), width);
        sections.push(heading.into_iter().map(|line| vec![(tone, line)]).collect());
        if index < MAX_EXPLAINED || verbose {
            sections.extend(explanation(check, problem, width, verbose));
        }
    }
    let cut = (check.problems.len() > MAX_EXPLAINED && !verbose).then_some(" -v explains them all.");
    sections.push(vec![vec![(Tone::Plain, words::totals(check) + cut.unwrap_or_default())]]);
    text::join(sections)
}

pub(super) fn explanation(check: &Check, problem: &Problem, width: usize, verbose: bool) -> Vec<Vec<Line>> {
    let details = labelled(words::details(check, problem), width);
    let remark = problem.remark.iter().flat_map(|remark| sheet::paragraph("Remark", remark, width));
    match problem.findings.first() {
        Some(first) if verbose => [vec![details], text::body(first, width, true)].concat(),
        Some(first) => {
            let example = format!("{} -> {}: {}", first.source, first.destination, crate::words::headline(first));
            let example = [("Example", vec![example, crate::words::summary(first)])];
            let (before, also) =
                details.split_at(details.iter().position(|line| line[0].1.trim() == "Also").unwrap_or(details.len()));
            vec![[before, &labelled(example, width), &sheet::cause(first), &sheet::fix(first, width), also].concat()]
        }
        None => vec![remark.chain(details).collect()],
    }
}

fn labelled(entries: impl IntoIterator<Item = (&'static str, Vec<String>)>, width: usize) -> Vec<Line> {
    let room = width.saturating_sub(sheet::LABEL_WIDTH);
    let lines = |(label, texts): (_, Vec<String>)| {
        sheet::labelled(label, texts.iter().flat_map(|text| sheet::wrap(text, room)).collect())
    };
    entries.into_iter().flat_map(lines).collect()
}

pub fn markdown(check: &Check) -> String {
    let listed = |entries: &[(&str, Vec<String>)]| -> String {
        let entries = entries.iter().filter(|(_, texts)| !texts.is_empty());
        entries.map(|(label, texts)| format!("**{label}:** {}\n\n", markdown::text(&texts.join("; ")))).collect()
    };
    let Matrix { rows, notes } = Matrix::of(check);
    let mut page = format!("{}\n\n", markdown::text(&words::totals(check)));
    for (index, row) in rows.iter().enumerate() {
        let cell = |(tone, text): &(Tone, String)| match tone {
            Tone::Bad | Tone::Doubtful => format!(" **{text}** |"),
            _ => format!(" {} |", markdown::text(text)),
        };
        page += &format!("|{}\n", row.iter().map(cell).collect::<String>());
        if index == 0 {
            page += &format!("|{}\n", "---|".repeat(row.len()));
        }
    }
    page += &format!("\n{}\n\n{}", markdown::text(&notes.join(" ")), listed(&words::coverage(check)));
    for (index, problem) in check.problems.iter().enumerate() {
        let mut section = format!("## {}. {}\n\n", index + 1, markdown::text(&words::heading(check, problem)));
        section += &listed(&[("Remark", Vec::from_iter(problem.remark.clone()))]);
        section += &listed(&words::details(check, problem));
        section.extend(problem.findings.first().map(|first| markdown::section(first, None, &[])));
        if page.len() + section.len() > MAX_BYTES {
            return page + &format!("{} more do not fit an issue.", check.problems.len() - index);
        }
        page += &section;
    }
    page.trim_end().to_owned()
}
