//! What the node's state says of a target: which backends it could pick, and whether a proxy would take the connection.

use std::collections::BTreeSet;

use podpath_model::{Action, Endpoint, NetfilterHook, NetnsId, NodeState, Protocol, Survey, Tuple};

use crate::{
    datapaths::mesh,
    dry_run, expected,
    firewall::{self, PacketFields},
};

/// Rules seldom look at it.
const SOURCE_PORT: u16 = 50_000;

pub fn survey(state: &NodeState, netns: NetnsId, protocol: Protocol, target: Endpoint) -> Survey {
    let mut own = state.netns(netns).into_iter().flat_map(|netns| netns.reachable_addresses());
    let Some(address) = own.find(|&own| expected::is_same_family(own, target.address)).filter(|_| protocol.has_ports())
    else {
        return Survey::default();
    };
    let tuple = Tuple { protocol, src: Endpoint { address, port: SOURCE_PORT }, dst: target };
    let service = state.service_at(protocol, target);
    let mut backends = service.map_or(Vec::new(), |service| state.api_cache.backends(service, address.is_ipv4()));
    // The rules know of traffic policies and zones, and are what the application meets even if they are stale.
    if let Some(picked) = picked_by_node(state, netns, tuple) {
        let node_of = |backend| {
            backends.binary_search_by_key(&backend, |(listed, _)| *listed).ok().and_then(|at| backends[at].1.clone())
        };
        backends = picked.into_iter().map(|backend| (backend, node_of(backend))).collect();
    }
    let is_here = |server: &Endpoint| state.hosts(server.address) && !state.is_ipvs_address(server.address);
    let is_redirected = mesh::redirects(state, netns, tuple);
    Survey {
        server_here: backends.iter().map(|(backend, _)| *backend).chain([target]).find(is_here),
        backends,
        is_redirected,
        exemption: mesh::exemption(state, netns).filter(|_| is_redirected),
    }
}

/// By IPVS, or else by any DNAT rule that the connection can meet. `None` if neither has anything for it.
fn picked_by_node(state: &NodeState, netns: NetnsId, tuple: Tuple) -> Option<BTreeSet<Endpoint>> {
    let snapshot = state.snapshot(state.node.id)?;
    if let Some(service) = snapshot.virtual_service(tuple.protocol, tuple.dst) {
        return Some(service.backends.iter().copied().collect());
    }
    let mut event = dry_run::first_event(state.node.id, tuple);
    let veth = state.pod_in(netns).and_then(|pod| state.node.link(*pod.devices.first()?));
    event.ingress = veth.map(|veth| veth.master.unwrap_or(veth.index));
    let hook = if netns == state.node.id { NetfilterHook::OUTPUT } else { NetfilterHook::PREROUTING };
    let (ruleset, fields) = (snapshot.ruleset.value()?, PacketFields::of(&event, &state.node));
    let backend = |rule: firewall::CandidateRule| match *rule.action {
        Action::Dnat { address, port } => Some(Endpoint { address: address?, port: port.unwrap_or(tuple.dst.port) }),
        _ => None,
    };
    let picked: BTreeSet<_> =
        firewall::translators(ruleset, NetfilterHook::ip(hook), &fields).into_iter().filter_map(backend).collect();
    (!picked.is_empty()).then_some(picked)
}
