//! Runs the commands of a finding, and sees what they do to the traffic.

use anyhow::Result;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::{
    flow::{Flow, Health, health_of},
    plan::{NODES, Plan},
};
use crate::namespace::Namespace;

/// These act on one network namespace. A command such as `systemctl` would act on this machine, and is not run.
const PROGRAMS: [&str; 11] = [
    "bridge",
    "conntrack",
    "ethtool",
    "ip",
    "ipset",
    "iptables",
    "iptables-legacy",
    "iptables-nft",
    "nft",
    "sysctl",
    "tc",
];

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum Repair {
    NoCommands,
    /// They need more than a lab has, or a recording now gives other commands than were run.
    NotTried,
    Restored,
    /// The flow that podpath was asked about works again. Others that the fault broke do not, as after a narrow ACCEPT.
    RestoredOneFlow,
    CommandFailed,
    StillBroken,
    BrokeAnotherFlow,
}

/// `before` is the health of each flow with the fault in place.
pub fn attempt(plan: &Plan, commands: &[Value], asked: &Flow, before: &[Health]) -> Result<Repair> {
    if commands.is_empty() {
        return Ok(Repair::NoCommands);
    }
    let Some(commands) = commands.iter().map(|command| parse(plan, command)).collect::<Option<Vec<_>>>() else {
        return Ok(Repair::NotTried);
    };
    for (namespace, words) in commands {
        if namespace.feed(&words.iter().map(String::as_str).collect::<Vec<_>>(), "").is_err() {
            return Ok(Repair::CommandFailed);
        }
    }
    plan.flush_neighbours()?;
    let after = health_of(&plan.flows)?;
    Ok(if before.iter().zip(&after).any(|(&before, &after)| before == Health::Works && after != Health::Works) {
        Repair::BrokeAnotherFlow
    } else if after.iter().all(|&health| health == Health::Works) {
        Repair::Restored
    } else if plan.flows.iter().zip(&after).any(|(flow, &health)| flow == asked && health == Health::Works) {
        Repair::RestoredOneFlow
    } else {
        Repair::StillBroken
    })
}

/// A command's namespace and words, if it is one that a lab can run.
fn parse<'a>(plan: &'a Plan, command: &Value) -> Option<(Namespace<'a>, Vec<String>)> {
    let namespace = match command["where"].as_str()?.split_once('/')? {
        ("node", name) => NODES.into_iter().find(|node| *node == name)?,
        ("pod", name) => plan.pods().iter().find(|(_, pod)| pod.name == name)?.0,
        _ => return None,
    };
    let words = shlex::split(command["run"].as_str()?)?;
    let (program, arguments) = words.split_first()?;
    let is_of_namespace = |argument: &String| argument == "-w" || argument.starts_with("net.");
    let is_safe =
        PROGRAMS.contains(&program.as_str()) && (program != "sysctl" || arguments.iter().all(is_of_namespace));
    is_safe.then_some((Namespace(namespace), words))
}
