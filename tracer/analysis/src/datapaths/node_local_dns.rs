//! NodeLocal DNSCache. It holds its addresses on a dummy device, the DNS Service's among them, and keeps queries to
//! them from conntrack. So kube-proxy's rules never see them, and nothing answers while the cache does not listen.

use std::net::IpAddr;

use podpath_model::{Link, NodeState};

use crate::{Datapath, Program};

pub const PORT: u16 = 53;

pub fn recognise(state: &NodeState) -> Option<Datapath> {
    device(state).map(|_| Datapath { program: Program::NodeLocalDns, mode: None })
}

pub fn addresses(state: &NodeState) -> impl Iterator<Item = IpAddr> {
    let device = device(state).map(|link| link.index);
    state.node.addresses.iter().filter(move |held| Some(held.device) == device).map(|held| held.address.addr())
}

fn device(state: &NodeState) -> Option<&Link> {
    super::devices_named(state, "nodelocaldns").next()
}
