//! The devices by which a pod's traffic leaves the node. A management NIC is not among them.

use std::net::IpAddr;

use podpath_model::Link;

use super::{End, Namespaces, PeerRouting, RemoteLeg, is_same_family};
use crate::AddressFamily;

/// That of the pod's default route, and those of the routes to other nodes' pods. One can come twice.
pub fn exits<'a>(namespaces: &'a Namespaces<'a>, pod_address: IpAddr) -> impl Iterator<Item = &'a Link> {
    let (node, anywhere) = (namespaces.node(), AddressFamily::of(pod_address).anywhere());
    let by_default = RemoteLeg::of(namespaces, End::between(anywhere, pod_address)).and_then(|leg| leg.exit());
    let peers = PeerRouting::of(namespaces, pod_address);
    let mut to_peers = Vec::new();
    for route in node.routes.iter().filter(|route| is_same_family(route.dst.addr(), pod_address)) {
        for hop in route.next_hops.iter().filter(|hop| hop.gateway.is_some()) {
            if !to_peers.contains(&hop.device) && peers.is_some_and(|peers| peers.covers(namespaces, route.dst.addr()))
            {
                to_peers.push(hop.device);
            }
        }
    }
    by_default.into_iter().chain(to_peers.into_iter().filter_map(|device| node.link(device)))
}
