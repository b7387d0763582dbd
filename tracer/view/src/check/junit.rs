//! `check` as JUnit XML: a case for each problem, each node, and each row and kind of the matrix.

use std::{collections::BTreeMap, io};

use podpath_analysis::check::{Check, Presence, Test};
use quick_xml::{
    Writer,
    events::{BytesDecl, BytesText, Event},
};

use super::{matrix::Origin, page, words};
use crate::clean;

const WIDTH: usize = 110;

struct Case {
    class: String,
    name: String,
    /// The name of its element, its message and its lines. `None` if it passed.
    trouble: Option<(&'static str, String, Vec<String>)>,
}

pub fn junit(check: &Check) -> String {
    let cases: Vec<_> = problems(check).chain(nodes(check)).chain(tests(check)).collect();
    let mut writer = Writer::new_with_indent(Vec::new(), b' ', 2);
    write(&mut writer, &cases).expect("a Vec takes everything");
    String::from_utf8(writer.into_inner()).expect("only text went in")
}

fn problems(check: &Check) -> impl Iterator<Item = Case> {
    check.problems.iter().map(|problem| {
        let lines = page::explanation(check, problem, WIDTH, false).concat();
        let lines = lines.iter().map(|line| line.iter().map(|(_, text)| text.as_str()).collect()).collect();
        let first = problem.findings.first();
        let element = if first.is_some_and(|first| first.verdict.is_failure()) { "failure" } else { "error" };
        let name = first.map_or("no cause found", |first| first.cause.id).to_owned();
        Case { class: "problems".to_owned(), name, trouble: Some((element, words::heading(check, problem), lines)) }
    })
}

fn nodes(check: &Check) -> impl Iterator<Item = Case> {
    let of_nodes = check.nodes.iter().filter_map(|node| {
        let trouble = match &node.presence {
            Presence::Running(_) => None,
            Presence::Failed(error) => Some(("error", error.clone(), Vec::new())),
            Presence::NotAsked => return None,
        };
        Some(Case { class: node.name.clone(), name: "podpath runs".to_owned(), trouble })
    });
    let trouble = (!check.has_tested_pods()).then(|| ("error", "no pod was tested from".to_owned(), Vec::new()));
    of_nodes.chain([Case { class: "cluster".to_owned(), name: "pods are tested".to_owned(), trouble }])
}

fn tests(check: &Check) -> impl Iterator<Item = Case> {
    let mut cells = BTreeMap::<_, Vec<&Test>>::new();
    check.tests.iter().for_each(|test| cells.entry((Origin::of(check, test), test.kind)).or_default().push(test));
    cells.into_iter().map(|((origin, kind), tests)| {
        let line = |test: &&Test| {
            format!("{} -> {}: {}", check.hosts[test.from].label, check.hosts[test.to].label, words::outcome(test))
        };
        let failed: Vec<_> = tests.iter().filter(|test| test.has_failed()).map(line).collect();
        let trouble = match failed.len() {
            0 if tests.iter().any(|test| test.has_passed()) => None,
            0 => Some(("skipped", words::outcome(tests[0]).to_owned(), Vec::new())),
            count => Some(("failure", format!("{count} of {} failed", tests.len()), failed)),
        };
        let name = format!("{} to {}", origin.place(), words::kind(kind));
        Case { class: check.nodes[origin.node].name.clone(), name, trouble }
    })
}

fn write(writer: &mut Writer<Vec<u8>>, cases: &[Case]) -> io::Result<()> {
    let count = |element| {
        cases
            .iter()
            .filter(|case| case.trouble.as_ref().is_some_and(|trouble| trouble.0 == element))
            .count()
            .to_string()
    };
    let counts = [cases.len().to_string(), count("failure"), count("error"), count("skipped")];
    let counts = ["tests", "failures", "errors", "skipped"].into_iter().zip(counts.iter().map(String::as_str));
    let attributes: Vec<_> = [("name", "podpath check")].into_iter().chain(counts).collect();
    writer.write_event(Event::Decl(BytesDecl::new("1.0", Some("UTF-8"), None)))?;
    writer.create_element("testsuites").with_attributes(attributes.clone()).write_inner_content(|writer| {
        let suite = writer.create_element("testsuite").with_attributes(attributes);
        suite.write_inner_content(|writer| cases.iter().try_for_each(|case| write_case(writer, case))).map(drop)
    })?;
    Ok(())
}

fn write_case(writer: &mut Writer<Vec<u8>>, Case { class, name, trouble }: &Case) -> io::Result<()> {
    // XML has no way to write these two.
    let safe = |text: &str| clean(text).replace(['\u{fffe}', '\u{ffff}'], "?");
    let case =
        writer.create_element("testcase").with_attributes([("classname", &*safe(class)), ("name", &*safe(name))]);
    let Some((element, message, lines)) = trouble else { return case.write_empty().map(drop) };
    let text = lines.iter().map(|line| safe(line)).collect::<Vec<_>>().join("\n");
    case.write_inner_content(|writer| {
        let trouble = writer.create_element(*element).with_attribute(("message", &*safe(message)));
        trouble.write_text_content(BytesText::new(&text)).map(drop)
    })?;
    Ok(())
}
