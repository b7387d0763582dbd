//! `kubectl podpath doctor`: which nodes are broken.

use anyhow::{Result, ensure};
use podpath_analysis::{Analysis, ClockOffset, Cluster, Finding};
use podpath_cluster::remote::{Directory, Feed};
use podpath_recording::MAX_NODES;
use podpath_view::{
    nodes,
    nodes::{Checkup, Condition},
};

use super::fleet::{self, AgentPods, SHORT_DEADLINE};
use crate::cli::{Common, Exit, Format, answer, minutes::ProbeSession, print, session::Saving, ticker::Ticker};

pub fn run(saving: &Saving, common: &Common) -> Result<Exit> {
    let (output, (client, home)) = (saving.prepare()?, fleet::connect(common)?);
    let (directory, _) = Directory::read(client, vec![home.clone()], &home)?;
    let names = if common.cluster.node.is_empty() {
        directory.all_nodes()?
    } else {
        directory.known_nodes(&common.cluster.node)?
    };
    ensure!(
        output.is_none() || names.len() <= MAX_NODES,
        "a recording holds at most {MAX_NODES} nodes. Name some with --node"
    );
    let (mut ticker, fleet) = (Ticker::new()?, AgentPods::new(directory.client, &home, common, SHORT_DEADLINE));
    let examined = fleet.deploy(&names, &mut ticker, |_, outpost| {
        let drained = Feed::start(outpost.clone(), &fleet::arguments("doctor", [])).and_then(Feed::drain);
        outpost.dismiss();
        drained
    })?;
    let errors: Vec<_> =
        examined.iter().map(|result| result.as_ref().err().map(|error| format!("{error:#}"))).collect();
    let (headers, records): (Vec<_>, Vec<_>) = examined.into_iter().flatten().unzip();
    let cluster = Cluster::new(headers.iter().map(|_| (Analysis::default(), ClockOffset::default())));
    let mut minutes =
        ProbeSession::of_cluster(cluster, output.filter(|_| !headers.is_empty()).map(|output| (headers, output)))?;
    for (node, records) in records.into_iter().enumerate() {
        records.into_iter().for_each(|record| minutes.apply_at(node, record));
    }
    minutes.close(|findings| {
        let checkup = |(name, error): (String, Option<String>)| {
            let own = || findings.iter().filter(|finding: &&Finding| finding.node == name);
            let condition = match (&error, own().next()) {
                (Some(_), _) => Condition::Unexamined,
                (_, Some(_)) => Condition::Broken,
                _ => Condition::Healthy,
            };
            Checkup { condition, causes: own().map(|finding| finding.cause.0).collect(), error, name }
        };
        let checkups: Vec<_> = names.into_iter().zip(errors).map(checkup).collect();
        print(&match common.format {
            Format::Json => nodes::json(&checkups, findings),
            _ => nodes::text(&checkups, findings, answer::width(), common.verbose),
        })?;
        Ok(match answer::exit(findings.iter()) {
            Exit::Healthy if checkups.iter().any(|node| node.error.is_some()) => Exit::CannotTell,
            exit => exit,
        })
    })
}
