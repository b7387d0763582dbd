//! A scenario's check that records on both nodes, and joins the files.

use std::{thread, time::Duration};

use anyhow::{Context, Result, ensure};
use serde::Deserialize;
use serde_json::{Value, json};

use crate::{fixtures, pattern, podpath::Tracer, recordings, scenario, traffic::Traffic};

/// To prove that a packet never arrived, podpath needs the far node's recording to extend past it. This is enough.
const MARGIN: Duration = Duration::from_millis(400);

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Joined {
    /// The filter options for podpath on n2.
    far_options: String,
    /// n2 starts to record only after the traffic.
    far_is_late: bool,
    works: Vec<Traffic>,
    fails: Vec<Traffic>,
    /// All the findings, in order, whichever file comes first.
    expect: Vec<Value>,
    /// Replaces `expect` when n2's clocks are minutes off. Only files that share no packet should need it.
    with_skew: Option<Vec<Value>>,
    flows: Vec<Value>,
    /// The commands of the first finding mend what `fails`.
    fix_mends: bool,
}

impl Joined {
    pub fn check(&self) -> Result<()> {
        ensure!(!self.expect.is_empty() || !self.flows.is_empty(), "it checks nothing");
        let start_far = || Tracer::record("n2", &self.far_options);
        let (mut near, far) = (Tracer::record("n1", "")?, (!self.far_is_late).then(start_far).transpose()?);
        thread::sleep(MARGIN);
        self.works.iter().try_for_each(Traffic::must_work)?;
        self.fails.iter().try_for_each(Traffic::must_fail)?;
        if !self.fails.is_empty() {
            near.await_finding(&json!({}))?;
        }
        let far = far.map_or_else(start_far, Ok)?;
        thread::sleep(MARGIN);
        let [n1, n2] = [near.finish_recording()?, far.finish_recording()?];
        let skewed = recordings::with_skew(&n2)?;
        let with_skew = self.with_skew.as_ref().unwrap_or(&self.expect);
        let first = self.fix_mends.then(|| recordings::report(&[&n1, &n2])).transpose()?;
        for (kind, files, expected) in [("joined", [&*n1, &n2], &self.expect), ("skewed", [&skewed, &n1], with_skew)] {
            let report = recordings::report(&files)?;
            let findings = recordings::list(&report, "findings");
            let shown = || {
                format!(
                    "joining {files:?} gives:\n{}",
                    findings.iter().map(pattern::show).collect::<Vec<_>>().join("\n")
                )
            };
            ensure!(findings.len() == expected.len(), shown());
            pattern::check(&json!(expected), &report["findings"]).with_context(shown)?;
            if !self.flows.is_empty() {
                pattern::check(&json!(self.flows), &report["flows"]).with_context(|| report["flows"].to_string())?;
            }
            recordings::must_survive_redaction(&files, &report)?;
            fixtures::keep(kind, &files)?;
        }
        if let Some(report) = first {
            scenario::mend(&report["findings"][0])?;
            self.fails.iter().try_for_each(Traffic::must_work).context("after the suggested fix")?;
        }
        Ok(())
    }
}
