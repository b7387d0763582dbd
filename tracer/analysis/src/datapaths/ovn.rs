//! OVN, as ovn-kubernetes and Kube-OVN run it. Open vSwitch forwards the pods' packets and balances their Services, so
//! the node's routes and firewall do not have to.

use podpath_model::{LinkKind, NodeState};

use crate::{Datapath, Program};

/// Antrea's bridge is also called `br-int`.
pub fn recognise(state: &NodeState) -> Option<Datapath> {
    let has = |start| super::devices_named(state, start).any(|link| link.kind == LinkKind::OpenVswitch);
    if !has("br-int") || has("antrea") {
        return None;
    }
    let tunnels = super::devices_named(state, "genev_sys").chain(super::devices_named(state, "vxlan_sys"));
    Some(Datapath { program: Program::Ovn, mode: super::mode_of(tunnels) })
}
