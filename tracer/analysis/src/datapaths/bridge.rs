//! Pods on a Linux bridge, as the bridge plugin and flannel wire them.

use std::net::IpAddr;

use podpath_model::{Link, LinkKind, NodeState};

use crate::case::Case;

/// The bridge ports of a dropped Service connection whose client and backend are on one bridge.
pub fn client_and_backend_ports<'a>(case: &Case<'a>) -> Option<(&'a Link, &'a Link)> {
    case.drop_kind()?;
    let client = port_of(case.state, case.flow.tuple.src.address)?;
    let backend = port_of(case.state, case.flow.backend?.address)?;
    (client.master == backend.master).then_some((client, backend))
}

fn port_of(state: &NodeState, address: IpAddr) -> Option<&Link> {
    let port = state.node.link(*state.pod_at(address)?.devices.first()?)?;
    (state.node.link(port.master?)?.kind == LinkKind::Bridge).then_some(port)
}
