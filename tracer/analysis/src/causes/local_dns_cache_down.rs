//! NodeLocal DNSCache has taken the DNS address for this node, and does not listen on it.

use std::net::IpAddr;

use podpath_model::{Endpoint, NodeState, Protocol};

use super::{Cause, Class};
use crate::{
    Culprit, Diagnosis, Note, Task, Verdict,
    case::{self, Case, Listeners, NodeCase},
    datapaths::node_local_dns::{self, PORT},
};

pub static CAUSE: Cause =
    Cause { on_failure: Some(explain), on_node: Some(check), ..Cause::new("local-dns-cache-down", Class::Root) };

fn explain(case: &Case) -> Option<Diagnosis> {
    let listeners = Listeners::reached_by(case).filter(|listeners| listeners.taking().is_none())?;
    let Endpoint { address, port } = case.flow.destination();
    let is_for_cache = port == PORT && node_local_dns::addresses(case.state).any(|own| own == address);
    is_for_cache.then(|| diagnose(case.state, listeners.verdict, case.flow.tuple.protocol, address))
}

/// The cache removes its device when it stops in good order, and leaves it behind when it is killed.
fn check(node: NodeCase) -> Vec<Diagnosis> {
    let Some(listeners) = node.snapshot.listeners.value() else { return Vec::new() };
    let is_unserved = |&address: &IpAddr| {
        let to = Endpoint { address, port: PORT };
        !listeners.iter().any(|listener| listener.protocol == Protocol::Udp && case::takes(listener, to))
    };
    // Every device has a link-local IPv6 address.
    let is_configured = |address: &IpAddr| !matches!(address, IpAddr::V6(v6) if v6.is_unicast_link_local());
    let unserved = node_local_dns::addresses(node.state).filter(is_configured).find(is_unserved);
    unserved.map(|address| diagnose(node.state, Verdict::Refused, Protocol::Udp, address)).into_iter().collect()
}

fn diagnose(state: &NodeState, verdict: Verdict, protocol: Protocol, address: IpAddr) -> Diagnosis {
    Diagnosis::from_state(verdict, Culprit::MissingListener { place: state.name.clone(), protocol, port: PORT })
        .note(Note::LocalDnsCacheHasAddress(address))
        .quick_fix(Task::RestartLocalDnsCache)
}
