//! `doctor`, for one node or for the cluster.

use anyhow::{Result, ensure};
use podpath_analysis::{Checked, Finding};
use podpath_recording::{MAX_NODES, Output};
use podpath_view::{
    self as view,
    nodes::{Checkup, Condition},
};

use super::{
    Common, Exit, Format,
    answer::{self, Answer},
    node, notice,
    plugin::Plugin,
    saving::Saving,
    signals::Signals,
    source::Collected,
};

pub async fn run(saving: &Saving, common: &Common, plugin: Option<&mut Plugin<'_>>) -> Result<Exit> {
    let output = saving.prepare()?;
    match plugin {
        Some(plugin) => of_cluster(plugin, output, common).await,
        None => of_node(output, common).await,
    }
}

async fn of_node(output: Option<Output>, common: &Common) -> Result<Exit> {
    let (source, features) = node::doctor(common)?;
    let answer = Answer::collect(Box::new(source), output, |text| notice(text)).await?;
    let doctor = Some((&features[..], Checked::of(&answer.cluster.members[0].analysis.state)));
    let text = match common.format {
        Format::Json => view::json::list(&answer.findings, doctor),
        _ => view::text::list(&answer.findings, doctor, answer::width(), common.verbose),
    };
    answer.finish(&text)
}

async fn of_cluster(plugin: &mut Plugin<'_>, output: Option<Output>, common: &Common) -> Result<Exit> {
    let check_count = |count| {
        let fits = output.is_none() || count <= MAX_NODES;
        ensure!(fits, "a recording holds at most {MAX_NODES} nodes. Name some with --node");
        Ok(())
    };
    let mut examined = Vec::new();
    let mut errors = Vec::new();
    for (name, result) in Signals::catch()?.complete(plugin.doctor(check_count)).await? {
        errors.push((name, result.as_ref().err().map(|error| format!("{error:#}"))));
        examined.extend(result);
    }
    let is_incomplete = examined.len() < errors.len();
    // A recording needs at least one node.
    let output = output.filter(|_| !examined.is_empty());
    let answer = Answer::collect(Box::new(Collected::new(examined)), output, |text| notice(text)).await?;

    let findings = &answer.findings;
    let checkups: Vec<_> = errors.into_iter().map(|(name, error)| checkup(name, error, findings)).collect();
    let text = match common.format {
        Format::Json => view::nodes::json(&checkups, findings),
        _ => view::nodes::text(&checkups, findings, answer::width(), common.verbose),
    };
    Ok(match answer.finish(&text)? {
        Exit::Healthy if is_incomplete => Exit::CannotTell,
        exit => exit,
    })
}

/// One node's row in the table.
fn checkup(name: String, error: Option<String>, findings: &[Finding]) -> Checkup {
    let own = || findings.iter().filter(|finding| finding.node == name);
    let causes: std::collections::BTreeSet<_> =
        own().filter(|finding| finding.verdict.is_failure()).map(|finding| finding.cause.id).collect();
    // A node whose state could not be read is neither broken nor known to be healthy.
    let error = error.or_else(|| own().next().filter(|_| causes.is_empty()).map(view::words::summary));
    let condition = if error.is_some() {
        Condition::Unexamined
    } else if causes.is_empty() {
        Condition::Healthy
    } else {
        Condition::Broken
    };
    Checkup { name, condition, causes, error }
}
