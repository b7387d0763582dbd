//! Matches podpath's JSON against what a scenario expects.
//!
//! A table matches an object that has at least those fields. A list matches a list that has those items in that order,
//! or a text that contains each of them. Anything else must be equal.

use anyhow::{Context, Result, bail, ensure};
use serde_json::Value;

pub fn check(pattern: &Value, found: &Value) -> Result<()> {
    match (pattern, found) {
        (Value::Object(fields), Value::Object(_)) => {
            fields.iter().try_for_each(|(name, pattern)| check(pattern, &found[name]).with_context(|| name.clone()))
        }
        (Value::Array(patterns), Value::Array(items)) => {
            let mut items = items.iter();
            match patterns.iter().find(|pattern| !items.any(|item| check(pattern, item).is_ok())) {
                Some(pattern) => bail!("nothing matches {pattern} in its place"),
                None => Ok(()),
            }
        }
        (Value::Array(parts), Value::String(text)) => parts.iter().try_for_each(|part| {
            ensure!(part.as_str().is_some_and(|part| text.contains(part)), "{found} lacks {part}");
            Ok(())
        }),
        _ if pattern == found => Ok(()),
        _ => bail!("{found} is not {pattern}"),
    }
}

/// A finding for a failure message, a hop to a line.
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

    #[test]
    fn a_pattern_rejects_what_differs() {
        let found = json!({"summary": "table 2 has no route", "hops": [{"step": "in"}, {"step": "route", "rule": 5}, {"step": "out"}]});
        assert!(check(&json!({"summary": ["table 2"], "hops": [{"step": "in"}, {"step": "out"}]}), &found).is_ok());
        for wrong in [
            json!({"summary": "table 2"}),
            json!({"summary": ["table 3"]}),
            json!({"hops": [{"step": "out"}, {"step": "in"}]}),
            json!({"hops": [{"rule": 6}]}),
            json!({"absent": 1}),
        ] {
            assert!(check(&wrong, &found).is_err(), "{wrong}");
        }
    }
}
