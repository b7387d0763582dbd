//! Every recording of the lab gives the JSON that it gave when it was made, apart from the wording.

use std::{collections::BTreeSet, fs};

use podpath_analysis::testing::{fixture_report, fixtures};
use serde_json::Value;

const OUTPUT_DOCS: &str = include_str!("../../../docs/output.md");

/// `found`, cut down to the fields that `expected` has, and with a line for each hop.
fn outline(found: &Value, expected: Option<&Value>) -> Value {
    let hop_line = |hop: &Value| {
        let fields = ["direction", "name", "step", "device", "from", "to"];
        fields.iter().filter_map(|field| hop[field].as_str()).collect::<Vec<_>>().join(" ")
    };
    let Some(expected) = expected.and_then(Value::as_object) else { return found["summary"].clone() };
    let field = |name: &String| match name.as_str() {
        "hops" => (name.clone(), found["hops"].as_array().unwrap().iter().map(hop_line).collect()),
        _ => (name.clone(), found[name].clone()),
    };
    Value::Object(expected.keys().map(field).collect())
}

#[test]
fn each_recording_gives_its_findings() {
    let mut differences = Vec::new();
    let mut culprit_kinds = BTreeSet::new();
    for folder in fixtures() {
        let mut json = Vec::new();
        podpath_view::json::report(&fixture_report(&folder), &b""[..], &mut json).unwrap();
        let report: Value = serde_json::from_slice(&json).unwrap();
        let expected: Value = serde_json::from_slice(&fs::read(folder.join("findings.json")).unwrap()).unwrap();
        for list in ["findings", "passed"] {
            let findings = report[list].as_array().unwrap();
            let outlines = findings.iter().enumerate().map(|(index, found)| outline(found, expected[list].get(index)));
            let outlines: Value = outlines.collect();
            if outlines != expected[list] {
                differences.push(format!("{}\n  expected {}\n  found    {outlines}", folder.display(), expected[list]));
            }
            for finding in findings {
                assert!(finding["verdict"] == "delivered" || finding["fix"] != "", "no fix: {finding}");
                culprit_kinds.insert(finding["culprit"]["kind"].as_str().unwrap().to_owned());
            }
        }
    }
    assert!(differences.is_empty(), "{}", differences.join("\n"));
    assert!(culprit_kinds.len() > 30, "the fixtures are missing");
    culprit_kinds.retain(|kind| !OUTPUT_DOCS.contains(&format!("| `{kind}` |")));
    assert!(culprit_kinds.is_empty(), "docs/output.md lacks the culprits {culprit_kinds:?}");
}
