//! `check`, as data: what to test across a cluster, what the failed tests have in common, and what that comes to.

mod hosts;
mod inventory;
mod pattern;
mod plan;
mod problems;
pub mod simulation;

use std::net::IpAddr;

use podpath_model::connectivity::{Inventory, Outcome, Probe};
use serde::Serialize;

pub use self::{
    inventory::inventory,
    pattern::{Pattern, Place, Side, Symptom},
    problems::{Example, Problem, Traced},
};

/// One run. Its parts refer to each other by their places in these lists.
#[derive(Default)]
pub struct Check {
    pub nodes: Vec<Node>,
    pub hosts: Vec<Host>,
    pub tests: Vec<Test>,
    /// Whether each pod was tested against only a few of the others.
    pub is_sampled: bool,
    /// Root causes first, and of those the ones on most nodes.
    pub problems: Vec<Problem>,
}

pub struct Node {
    pub name: String,
    pub zone: Option<String>,
    pub presence: Presence,
}

/// Whether podpath runs on a node.
pub enum Presence {
    Running(Inventory),
    /// It was meant to, and does not for this reason.
    Failed(String),
    NotAsked,
}

/// One end of a test.
pub struct Host {
    pub role: Role,
    pub label: String,
    /// `None` where it is not known, and for a Service.
    pub node: Option<usize>,
    pub eni: Option<u32>,
    /// One of each family, with the port of podpath's listener there.
    pub addresses: Vec<(IpAddr, Option<u16>)>,
    pub dns_server: Option<IpAddr>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    Node,
    /// It stands for the pods of its node and ENI.
    Delegate,
    /// A further pod there, with fewer tests.
    Neighbour,
    /// A Service, one of its backends, or the outside.
    Server,
}

pub struct Test {
    pub kind: TestKind,
    pub from: usize,
    pub to: usize,
    /// The address of `from`, in the family that is tested.
    pub source: IpAddr,
    pub probe: Probe,
    pub outcome: Outcome,
    /// It failed because a NetworkPolicy says so.
    pub is_denied: bool,
}

/// The simplest comes first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum TestKind {
    /// From a pod to its own node, which is its first hop.
    Gateway,
    SameNode,
    OtherPod,
    OtherNode,
    DnsReplica,
    Dns,
    ApiServer,
    Outside,
}

impl Check {
    pub fn has_tested_pods(&self) -> bool {
        self.tests
            .iter()
            .any(|test| self.hosts[test.from].role != Role::Node && (test.has_passed() || test.has_failed()))
    }
}

impl Node {
    pub fn inventory(&self) -> Option<&Inventory> {
        if let Presence::Running(inventory) = &self.presence { Some(inventory) } else { None }
    }
}

impl Host {
    pub fn is_on_secondary_eni(&self) -> bool {
        self.eni.is_some_and(|number| number > 0)
    }

    fn has_listener(&self) -> bool {
        self.addresses.iter().any(|(_, port)| port.is_some())
    }
}

impl Test {
    pub fn has_failed(&self) -> bool {
        self.outcome.is_failure() && !self.is_denied
    }

    pub fn has_passed(&self) -> bool {
        matches!(self.outcome, Outcome::Passed { .. })
    }
}

#[cfg(test)]
mod tests;
