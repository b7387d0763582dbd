//! OVN, as ovn-kubernetes and Kube-OVN run it. Open vSwitch forwards the pods' packets and balances their Services, so
//! the node's routes and firewall do not have to.

use podpath_model::{LinkKind, NodeState};

use crate::{Datapath, Program};

/// Other users of Open vSwitch have a `br-int` too, but no such port into it.
pub fn recognise(state: &NodeState) -> Option<Datapath> {
    super::devices_named(state, "ovn").find(|link| link.kind == LinkKind::OpenVswitch)?;
    let tunnels = super::devices_named(state, "genev_sys").chain(super::devices_named(state, "vxlan_sys"));
    Some(Datapath { program: Program::Ovn, mode: super::mode_of(tunnels) })
}
