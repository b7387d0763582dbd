//! flannel: pods on a bridge, and a route to each other node's block. With VXLAN each block also needs a neighbour and
//! an FDB entry, which flanneld writes once, when it learns of the node.

use podpath_model::NodeState;

use crate::{Datapath, Mode, Program, RuleOwner};

/// Its host-gw back end makes no device, and shows only in the firewall.
pub fn recognise(state: &NodeState) -> Option<Datapath> {
    let by_rules = || super::table_of(state, RuleOwner::Flannel).map(|_| Mode::Routed);
    let mode = super::mode_of(super::devices_named(state, "flannel")).or_else(by_rules)?;
    Some(Datapath { program: Program::Flannel, mode: Some(mode) })
}
