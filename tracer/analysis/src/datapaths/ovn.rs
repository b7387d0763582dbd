//! OVN, as ovn-kubernetes and Kube-OVN run it. Open vSwitch forwards the pods' packets and balances their Services, so
//! the node's routes and firewall do not have to. Each pod's veth must be a port of `br-int`, and the nodes must
//! reach each other at the addresses that OVN's tunnel sends to.

use podpath_model::{Link, LinkKind, NodeState};

use crate::{Datapath, Program, expected::PodLeg};

/// Antrea's bridge is also called `br-int`.
pub fn recognise(state: &NodeState) -> Option<Datapath> {
    let has = |start| super::devices_named(state, start).any(|link| link.kind == LinkKind::OpenVswitch);
    if !has("br-int") || has("antrea") {
        return None;
    }
    Some(Datapath { program: Program::Ovn, mode: super::mode_of(tunnel(state).into_iter()) })
}

/// Open vSwitch makes one device for all peers, and only while it has some.
pub fn tunnel(state: &NodeState) -> Option<&Link> {
    let is_switch = |index| state.node.link(index).is_some_and(|master| master.kind == LinkKind::OpenVswitch);
    state.node.links.iter().find(|link| link.kind.port_and_vni().is_some() && link.master.is_some_and(is_switch))
}

/// `br-int`, if the pod's veth is on no switch and the node does not route to it either.
pub fn lost_port<'a>(leg: &PodLeg<'a>) -> Option<&'a Link> {
    let state = leg.namespaces.state;
    recognise(state).filter(|_| leg.veth.master.is_none())?;
    // A routed pod has a host address, and another network's pod may have a bridge of its own.
    let subnet = leg.inside.addresses.iter().map(|held| held.address).find(|held| held.addr() == leg.end.address)?;
    let is_switched = subnet.prefix_len() < subnet.max_prefix_len() && leg.bridge().is_none();
    super::devices_named(state, "br-int")
        .next()
        .filter(|_| is_switched && !leg.inward_route().leaves_by(leg.veth.index))
}
