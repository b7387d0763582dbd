//! Matches podpath's JSON against what a scenario expects.
//!
//! A table matches an object that has at least those fields. A list matches a list that has those items in that order,
//! or a text that contains each of them. An empty list matches only an empty list. Anything else must be equal.
//!
//! A table's `never` lists what the object must not have: a text, anywhere in it, or a table that would match it.

use anyhow::{Context, Result, bail, ensure};
use serde_json::Value;

pub fn check(pattern: &Value, found: &Value) -> Result<()> {
    match (pattern, found) {
        (Value::Object(fields), Value::Object(_)) => fields.iter().try_for_each(|(name, pattern)| {
            let outcome = if name == "never" { check_never(pattern, found) } else { check(pattern, &found[name]) };
            outcome.with_context(|| name.clone())
        }),
        (Value::Array(patterns), Value::Array(items)) if !patterns.is_empty() => {
            let mut items = items.iter();
            match patterns.iter().find(|pattern| !items.any(|item| check(pattern, item).is_ok())) {
                Some(pattern) => bail!("nothing matches {pattern} in its place"),
                None => Ok(()),
            }
        }
        (Value::Array(parts), Value::String(text)) if !parts.is_empty() => parts.iter().try_for_each(|part| {
            ensure!(part.as_str().is_some_and(|part| text.contains(part)), "{found} lacks {part}");
            Ok(())
        }),
        _ if pattern == found => Ok(()),
        _ => bail!("{found} is not {pattern}"),
    }
}

fn check_never(forbidden: &Value, found: &Value) -> Result<()> {
    let patterns = forbidden.as_array().filter(|list| !list.is_empty()).context("it must list texts or tables")?;
    for pattern in patterns {
        match pattern {
            Value::String(text) => ensure!(!mentions(found, text), "{pattern} appears"),
            Value::Object(fields) => {
                // A misspelt field would match nothing, and so always pass.
                if let Some(name) = fields.keys().find(|name| found.get(name).is_none()) {
                    bail!("there is no field {name}");
                }
                ensure!(check(pattern, found).is_err(), "{pattern} matches");
            }
            _ => bail!("{pattern} is neither a text nor a table"),
        }
    }
    Ok(())
}

fn mentions(value: &Value, text: &str) -> bool {
    match value {
        Value::String(found) => found.contains(text),
        Value::Array(items) => items.iter().any(|item| mentions(item, text)),
        Value::Object(fields) => fields.values().any(|field| mentions(field, text)),
        _ => false,
    }
}

/// Formats a finding for a failure message, with each hop on its own line.
pub fn show(finding: &Value) -> String {
    let line = |(name, value): (&String, &Value)| match value {
        Value::Array(items) => items.iter().map(|item| format!("  {name}: {item}\n")).collect(),
        _ => format!("  {name}: {value}\n"),
    };
    finding.as_object().into_iter().flatten().map(line).collect()
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn matches(pattern: &Value) -> bool {
        let hops = json!([{"step": "in"}, {"step": "route", "rule": 5}, {"step": "out", "device": "eth0"}]);
        check(pattern, &json!({"summary": "table 2 has no route", "hops": hops, "changes": []})).is_ok()
    }

    #[test]
    fn a_pattern_rejects_what_differs() {
        assert!(matches(&json!({"summary": ["table 2"], "hops": [{"step": "in"}, {"step": "out"}]})));
        for wrong in [
            json!({"summary": "table 2"}),
            json!({"summary": ["table 3"]}),
            json!({"hops": [{"step": "out"}, {"step": "in"}]}),
            json!({"hops": [{"rule": 6}]}),
            json!({"absent": 1}),
        ] {
            assert!(!matches(&wrong), "{wrong}");
        }
    }

    #[test]
    fn an_empty_list_matches_only_an_empty_list() {
        assert!(matches(&json!({"changes": []})));
        for field in ["hops", "summary", "absent"] {
            assert!(!matches(&json!({field: []})), "{field}");
        }
    }

    #[test]
    fn never_rejects_what_appears() {
        assert!(matches(&json!({"never": ["eth1", {"summary": ["eth0"]}, {"hops": [{"step": "drop"}]}]})));
        for present in [json!("eth0"), json!({"summary": ["no route"]}), json!({"hops": [{"step": "out"}]})] {
            assert!(!matches(&json!({"never": ["eth1", present]})), "{present}");
        }
    }

    #[test]
    fn a_malformed_never_fails() {
        for malformed in [json!([]), json!("eth1"), json!([7]), json!([{"sumary": ["eth1"]}])] {
            assert!(!matches(&json!({"never": malformed})), "{malformed}");
        }
    }
}
