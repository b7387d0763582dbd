//! A packet for a ClusterIP left by the default route, or one for a NodePort stayed on the node, because no rule
//! translated it.

use std::{net::IpAddr, ops::RangeInclusive};

use ipnet::IpNet;
use podpath_model::{Action, Chain, NodeState, ServiceEntry};

use super::{Cause, Class};
use crate::{
    Address, Confidence, Culprit, Diagnosis, Effect, Note, Task, Verdict,
    case::{Case, Listeners, NodeCase},
    datapaths::kube_proxy,
    firewall,
};

pub static CAUSE: Cause =
    Cause { on_failure: Some(explain), on_node: Some(check), ..Cause::new("service-not-translated", Class::Root) };

/// The API server's default range.
const NODE_PORTS: RangeInclusive<u16> = 30000..=32767;

fn explain(case: &Case) -> Option<Diagnosis> {
    let diagnosis = of_node_port(case).or_else(|| of_cluster_ip(case))?;
    let ruleset = case.node_snapshot().and_then(|snapshot| snapshot.ruleset.value());
    let is_dnat = |action: &Action| matches!(action, Action::Dnat { .. });
    let unreached =
        ruleset.and_then(|ruleset| firewall::unreached_chain(ruleset, case.flow.tuple.dst.address, is_dnat));
    Some(diagnosis.note(unreached.map(Note::NothingJumpsTo)))
}

/// A dry run needs a Service's address, and that is gone with its rule.
fn check(node: NodeCase) -> Vec<Diagnosis> {
    const MAX_LISTED: usize = 3;
    // kube-proxy leaves the chains of another mode behind.
    let is_ipvs = node.snapshot.virtual_services.items().next().is_some();
    let Some(ruleset) = node.snapshot.ruleset.value().filter(|_| !is_ipvs && node.routes_for_pods()) else {
        return Vec::new();
    };
    let diagnose = |(service, chain): (_, &Chain)| {
        Diagnosis::from_state(Verdict::Lost, Culprit::ServiceChain { service, chain: chain.name.clone() })
            .quick_fix(Task::RestartKubeProxy)
    };
    kube_proxy::chains_without_entry(ruleset).into_iter().take(MAX_LISTED).map(diagnose).collect()
}

pub fn of_node_port(case: &Case) -> Option<Diagnosis> {
    let (protocol, asked) = (case.flow.tuple.protocol, case.flow.tuple.dst);
    let listeners = Listeners::reached_by(case).filter(|listeners| listeners.taking().is_none())?;
    // Only kube-proxy in iptables mode serves NodePorts on loopback, and only if it is told to.
    if !case.ended_in_node() || case.flow.backend.is_some() || asked.address.is_loopback() || case.silence().is_some() {
        return None;
    }
    let is_in_range = NODE_PORTS.contains(&asked.port) && !case.state.cluster_ips.is_empty();
    let confidence = match case.state.service_at(protocol, asked) {
        Some(_) => Confidence::Inferred,
        None if is_in_range && listeners.on_port().next().is_none() => Confidence::Suspected,
        None => return None,
    };
    let diagnosis = Diagnosis::new(
        listeners.verdict,
        confidence,
        Culprit::MissingServiceRule { address: Address::of(asked, protocol) },
    );
    Some(diagnosis.so(Effect::StayedUntranslated).quick_fix(Task::CheckServiceAndKubeProxy))
}

fn of_cluster_ip(case: &Case) -> Option<Diagnosis> {
    let (state, protocol, asked) = (case.state, case.flow.tuple.protocol, case.flow.tuple.dst);
    let route = case.route().filter(|route| route.prefix().is_some_and(|prefix| prefix.prefix_len() == 0))?;
    if !case.vanished() || case.last().packet.tuple.dst != asked {
        return None;
    }
    let is_listed = state
        .service_at(protocol, asked)
        .is_some_and(|service| service.entry == ServiceEntry::ClusterIp(asked.address));
    let culprit = Culprit::MissingServiceRule { address: Address::of(asked, protocol) };
    let diagnosis = if is_listed || state.cluster_ips.contains(&asked.address) {
        Diagnosis::from_state(Verdict::Lost, culprit)
    } else {
        Diagnosis::new(Verdict::Lost, Confidence::Suspected, culprit)
            .note(Note::NearClusterIp(cluster_ip_near(state, asked.address)?))
    };
    Some(
        diagnosis
            .so(Effect::LeftUntranslated { device: route.device.clone()? })
            .quick_fix(Task::CheckServiceAndKubeProxy),
    )
}

/// No node knows the Service range. It holds every prefix between its ClusterIPs, is rarely narrower than a /24 or
/// wider than a /16, and has none of the node's own addresses.
fn cluster_ip_near(state: &NodeState, address: IpAddr) -> Option<IpAddr> {
    let widest = IpNet::new(address, if address.is_ipv4() { 16 } else { 112 }).ok()?;
    let known = || state.cluster_ips.range(widest.network()..=widest.broadcast());
    let (&lowest, highest) = (known().next()?, known().next_back()?);
    let mut range = IpNet::new(lowest, widest.prefix_len() + 8).ok()?;
    while !range.contains(highest) {
        range = range.supernet()?;
    }
    let has_own = state.node.reachable_addresses().any(|own| range.contains(&own));
    (range.contains(&address) && !has_own).then_some(lowest)
}
