//! Cilium. Its tc programs carry packets between pods, and leave the reason for a drop in the packet's control block.
//!
//! The node's routing still has what the node itself sends, masquerades or translates. It reaches pods through
//! `cilium_host`, which has the pods' gateway address, or with endpoint routes through each pod's own device.

use std::{net::IpAddr, ops::RangeInclusive};

use ipnet::IpNet;
use podpath_model::{
    Action, Chain, Content, FirewallRule, Link, Netns, NextHop, NodeState, PacketEvent, Point, TableId,
};

use crate::{
    Confidence, Culprit, Datapath, Diagnosis, Effect, Fact, Mode, Program, RouteDecision, Verdict,
    case::Case,
    causes::tc_program_drop,
    expected::{Namespaces, is_same_family},
    flow::End,
};

const DROP_REASONS: RangeInclusive<u8> = 130..=220;
pub const DENY_RULE: u8 = 181;
/// No policy allows the packet, or one denies it.
const POLICY_REASONS: [u8; 2] = [133, DENY_RULE];
const NO_BACKEND: u8 = 158;
/// The address is in the node's block, and no pod has it.
const UNROUTABLE: u8 = 151;
const HOST_DEVICE: &str = "cilium_host";
pub const MASQUERADE_CHAIN: &str = "CILIUM_POST_nat";
/// By marks, these take packets to its proxies and to IPsec.
const OWN_TABLES: [TableId; 3] = [TableId(200), TableId(2004), TableId(2005)];
/// The default length of a node's IPv4 block.
const BLOCK_LENGTH: u8 = 24;

pub fn recognise(state: &NodeState) -> Option<Datapath> {
    let devices = || super::devices_named(state, "cilium_");
    devices().next()?;
    Some(Datapath { program: Program::Cilium, mode: super::mode_of(devices()).or(Some(Mode::Routed)) })
}

pub fn host_device(node: &Netns) -> Option<&Link> {
    node.links.iter().find(|link| link.name == HOST_DEVICE)
}

/// Whether Cilium has wired the pod. Behind another CNI it only attaches programs.
pub fn is_own_veth(node: &Netns, veth: &Link) -> bool {
    veth.name.starts_with("lxc") && veth.master.is_none() && host_device(node).is_some()
}

/// Whether iptables masquerades for it. Only then do its programs leave traffic with the outside to the node.
pub fn leaves_outside_to_node(state: &NodeState) -> bool {
    let ruleset = state.snapshot(state.node.id).and_then(|snapshot| snapshot.ruleset.value());
    let mut chains = ruleset.iter().flat_map(|ruleset| &ruleset.tables).flat_map(|table| &table.chains);
    chains.any(|chain| chain.name == MASQUERADE_CHAIN && !chain.rules.is_empty())
}

/// It fills that chain only if it masquerades, and then one rule is for what leaves the cluster.
pub fn lacks_masquerade_rule(chain: &Chain) -> bool {
    let is_for_outside = |rule: &FirewallRule| {
        rule.actions.contains(&Action::Snat { address: None })
            || rule.comment.as_ref().is_some_and(|comment| comment.contains("non-cluster"))
    };
    chain.name == MASQUERADE_CHAIN && !chain.rules.iter().any(is_for_outside)
}

/// Its VXLAN or Geneve device. `None` with native routing.
pub fn tunnel(node: &Netns) -> Option<&Link> {
    node.links.iter().find(|link| link.name.starts_with("cilium_") && link.kind.port_and_vni().is_some())
}

/// The device that the node's route to the pod behind this veth should have.
pub fn way_to_pod<'a>(node: &'a Netns, veth: &'a Link) -> Option<&'a Link> {
    let host = host_device(node).filter(|_| is_own_veth(node, veth))?;
    let is_to_pod = |hop: &NextHop| node.link(hop.device).is_some_and(|link| is_own_veth(node, link));
    let host_routes = node.routes.iter().filter(|route| route.table == TableId::MAIN && route.dst.prefix_len() == 32);
    let mut endpoint_routes = host_routes.filter(|route| route.next_hops.iter().any(is_to_pod));
    let needs_them = endpoint_routes.any(|route| routed_blocks(node).all(|block| !block.contains(&route.dst)));
    Some(if needs_them { veth } else { host })
}

/// Whether the node hands the packet to Cilium, which then finds the pod by itself.
pub fn takes_over(node: &Netns, route: &RouteDecision) -> bool {
    host_device(node).is_some_and(|host| is_by_own_table(route) || route.leaves_by(host.index))
}

pub fn is_by_own_table(route: &RouteDecision) -> bool {
    route.winner().and_then(|winner| winner.table).is_some_and(|table| OWN_TABLES.contains(&table))
}

/// The blocks of pod addresses that the node routes to Cilium: its own, and with a tunnel those of the other nodes.
pub fn routed_blocks(node: &Netns) -> impl Iterator<Item = IpNet> {
    let host = host_device(node).map(|host| host.index);
    let routes = node.routes.iter().filter(|route| route.table == TableId::MAIN);
    let to_cilium = routes.filter(move |route| route.next_hops.iter().any(|hop| Some(hop.device) == host));
    to_cilium
        .map(|route| route.dst)
        .filter(|block| block.prefix_len() < block.max_prefix_len() && block.prefix_len() > 0)
}

/// The block that these addresses of the node's pods are from. With a tunnel there is one, even if its route is gone.
pub fn own_block(node: &Netns, pod_addresses: &[IpAddr]) -> Option<IpNet> {
    let by_route = routed_blocks(node).find(|block| pod_addresses.iter().any(|address| block.contains(address)));
    by_route.or_else(|| {
        let &address = pod_addresses.first().filter(|address| address.is_ipv4() && tunnel(node).is_some())?;
        let other = routed_blocks(node).find(|block| is_same_family(block.addr(), address));
        Some(IpNet::new(address, other.map_or(BLOCK_LENGTH, |block| block.prefix_len())).ok()?.trunc())
    })
}

/// The pods' gateway, if `cilium_host` has lost that address and with it its routes. A pod's gateway alone proves nothing,
/// since Cilium answers ARP for any address.
pub fn lost_gateway<'a>(namespaces: &'a Namespaces) -> Option<(&'a Link, IpAddr)> {
    let node = namespaces.node();
    let host = host_device(node).filter(|host| host.up && routed_blocks(node).all(|block| block.addr().is_ipv6()))?;
    let is_behind_host = |veth| way_to_pod(node, veth).is_some_and(|device| device.index == host.index);
    let mut pods = namespaces.state.pods.iter();
    let pod = pods.find(|pod| pod.devices.iter().filter_map(|&veth| node.link(veth)).any(is_behind_host))?;
    let defaults = namespaces.get(pod.netns?)?.routes.iter().filter(|route| route.is_default());
    let gateway = defaults.filter_map(|route| route.next_hops.first()?.gateway).find(IpAddr::is_ipv4)?;
    (!node.owns(gateway)).then_some((host, gateway))
}

/// Whether a program dropped the packet because it knows no pod with that address.
pub fn knows_no_such_pod(case: &Case) -> bool {
    let drop = tc_program_drop::diagnose(case);
    drop.is_some_and(|drop| matches!(drop.culprit, Culprit::TcProgram { cilium_reason: Some(UNROUTABLE), .. }))
}

/// The byte means nothing unless one of the programs is Cilium's.
pub fn drop_reason(programs: &[String], code: u8) -> Option<u8> {
    (DROP_REASONS.contains(&code) && programs.iter().any(|name| is_own(name))).then_some(code)
}

pub fn is_policy(reason: u8) -> bool {
    POLICY_REASONS.contains(&reason)
}

pub fn is_own(program: &str) -> bool {
    program.starts_with("cil_")
}

/// Whether any of its programs is attached to a device of the node.
pub fn has_programs(state: &NodeState) -> bool {
    let snapshot = state.snapshot(state.node.id);
    snapshot.is_some_and(|snapshot| snapshot.tc_programs.items().any(|program| is_own(&program.name)))
}

/// Whether one of its programs can have chosen the device that the node sends this packet by.
pub fn may_redirect(state: &NodeState, sent: &PacketEvent) -> bool {
    if sent.netns != Some(state.node.id) {
        return false;
    }
    match state.snapshot(state.node.id) {
        Some(_) => has_programs(state),
        // A node on which nothing failed may have no snapshot.
        None => host_device(&state.node).is_some(),
    }
}

/// Whether the event shows an ICMP error that a program has made out of a pod's packet, on its way back to that pod.
pub fn is_turned_round(state: &NodeState, event: &PacketEvent) -> bool {
    let is_sent_back =
        matches!(event.point, Point::Transmit(_)) && event.ingress.is_none_or(|entry| event.device == Some(entry));
    is_sent_back
        && matches!(event.packet.content, Content::IcmpError(error) if !state.hosts(error.reporter))
        && event.device.is_some_and(|device| state.pod_behind(device).is_some())
        && may_redirect(state, event)
}

/// A program dropped the packet because it has no backend for the Service.
pub fn dropped_without_backend(case: &Case) -> Option<Diagnosis> {
    let drop = tc_program_drop::diagnose(case)?;
    if !matches!(drop.culprit, Culprit::TcProgram { cilium_reason: Some(NO_BACKEND), .. }) {
        return None;
    }
    let culprit = Culprit::Service { service: case.flow.asked_for() };
    Some(Diagnosis { culprit, notes: Vec::new(), ..drop }.so(Effect::Dropped { place: case.state.name.clone() }))
}

/// By default it rejects such a packet instead, with a "port unreachable" from the Service's address.
pub fn rejected_without_backend(case: &Case) -> Option<Diagnosis> {
    let Content::IcmpError(error) = case.refusal()?.content else { return None };
    let is_from_service = error.is_port_unreachable() && error.reporter == case.flow.tuple.dst.address;
    // If the request has got past the node, the error may be a real host's.
    let has_left = case.failure.path.end != End::InTransit;
    if !is_from_service || has_left || !is_turned_round(case.state, case.failure.answer.as_ref()?.first()) {
        return None;
    }
    let diagnosis =
        Diagnosis::new(Verdict::Refused, Confidence::Inferred, Culprit::Service { service: case.flow.asked_for() });
    Some(
        diagnosis
            .so(Effect::Rejected { place: case.state.name.clone() })
            .observed(Fact::ErrorReplyFrom(error.reporter)),
    )
}
