//! Decides which namespaces are this node's pods, and what they are called.
//!
//! A namespace behind a veth is a pod when the CNI's records say so, or when its default route leads into this node
//! and it is not a plain container. Any other veth is an uplink, and what lies beyond it is never looked at.

use std::net::IpAddr;

use podpath_model::{IfIndex, Link, Netns, NetnsId, NextHop, Pod};

use super::Sandbox;

/// A namespace that might be a pod.
pub struct Candidate<'a> {
    pub netns: &'a Netns,
    /// The nsid by which the node knows it. Every namespace behind a veth has one.
    pub nsid: Option<i32>,
    /// It has been a pod so far, so losing its default route is a fault of the pod.
    pub was_pod: bool,
}

/// `sandboxes` come newest first, each with the namespace that its path opens, if any.
pub fn identify(node: &Netns, namespaces: &[Candidate], sandboxes: &[(Sandbox, Option<NetnsId>)]) -> Vec<Pod> {
    let unlocated = || sandboxes.iter().filter(|(_, netns)| netns.is_none()).map(|(sandbox, _)| sandbox);
    let mut pods = Vec::new();
    for &Candidate { netns, nsid, was_pod } in namespaces {
        let veths: Vec<_> = node.links.iter().filter(|link| nsid.is_some() && peer_nsid(link) == nsid).collect();
        let mut located = sandboxes.iter().filter(|(_, found)| *found == Some(netns.id)).map(|(sandbox, _)| sandbox);
        // A deleted pod's record can remain after another pod has got its address, so matching by address comes last.
        let sandbox = located
            .next()
            .or_else(|| unlocated().find(|sandbox| veths.iter().any(|veth| sandbox.host_devices.contains(&veth.name))))
            .or_else(|| {
                let has_address =
                    |sandbox: &&Sandbox| sandbox.addresses().any(|address| netns.holder_of(address).is_some());
                unlocated().filter(|sandbox| sandbox.host_devices.is_empty() && !veths.is_empty()).find(has_address)
            });
        let is_pod = match sandbox {
            // A sandbox whose veth leads to some other namespace belongs to another node.
            Some(_) => !veths.is_empty() || netns.links.iter().all(|link| peer_nsid(link).is_none()),
            None => veths.iter().any(|veth| {
                let is_uplink = default_hops(node).any(|hop| hop.device == veth.index);
                !is_uplink
                    && !is_on_container_bridge(node, veth)
                    && (was_pod || default_route_leads_in(node, veth, netns))
            }),
        };
        if is_pod {
            pods.push(Pod {
                name: sandbox.and_then(|sandbox| sandbox.pod.clone()),
                netns: Some(netns.id),
                devices: veths.iter().map(|veth| veth.index).collect(),
                addresses: pod_addresses(netns, &veths, sandbox),
                eni: sandbox.and_then(|sandbox| sandbox.eni),
                assigned: sandbox.map(|sandbox| sandbox.assigned.clone()).unwrap_or_default(),
            });
        }
    }
    // A pod whose namespace cannot be opened is still known by the veth that its CNI result names.
    for veth in node.links.iter().filter(|link| peer_nsid(link).is_some()) {
        if namespaces.iter().all(|known| known.nsid != peer_nsid(veth))
            && let Some(sandbox) = unlocated().find(|sandbox| sandbox.host_devices.contains(&veth.name))
        {
            pods.push(Pod {
                name: sandbox.pod.clone(),
                netns: None,
                devices: vec![veth.index],
                addresses: sandbox.addresses().collect(),
                eni: sandbox.eni,
                assigned: sandbox.assigned.clone(),
            });
        }
    }
    pods
}

/// The assigned addresses that the pod still has, or else those on its ends of its veths. Others, such as docker0's or
/// a VPN's, are the pod's own affair, and the node is not meant to route them.
fn pod_addresses(netns: &Netns, veths: &[&Link], sandbox: Option<&Sandbox>) -> Vec<IpAddr> {
    let assigned = sandbox.into_iter().flat_map(Sandbox::addresses);
    let held: Vec<_> = assigned.filter(|&address| netns.holder_of(address).is_some()).collect();
    if !held.is_empty() {
        return held;
    }
    let faces_the_node = |device: IfIndex| match veths {
        [] => device != IfIndex::LOOPBACK,
        _ => veths.iter().any(|veth| veth.peer.is_some_and(|peer| peer.index == device)),
    };
    netns.reachable_addresses().filter(|&address| netns.holder_of(address).is_some_and(faces_the_node)).collect()
}

/// Whether the veth is a port of a bridge that Docker or Podman makes for plain containers.
pub fn is_on_container_bridge(node: &Netns, veth: &Link) -> bool {
    let Some(bridge) = veth.master.and_then(|master| node.link(master)) else { return false };
    let is_network_id = |id: &str| id.len() == 12 && id.bytes().all(|digit| digit.is_ascii_hexdigit());
    bridge.name.starts_with("docker")
        || bridge.name.starts_with("podman")
        || bridge.name.strip_prefix("br-").is_some_and(is_network_id)
}

fn peer_nsid(link: &Link) -> Option<i32> {
    link.peer?.nsid
}

fn default_hops(netns: &Netns) -> impl Iterator<Item = &NextHop> {
    netns.routes.iter().filter(|route| route.is_default()).flat_map(|route| &route.next_hops)
}

fn default_route_leads_in(node: &Netns, veth: &Link, other: &Netns) -> bool {
    let far_end: Option<IfIndex> = veth.peer.map(|peer| peer.index);
    // Calico's and AWS's gateways are link-local addresses that nobody holds.
    let is_the_node = |gateway: IpAddr| match gateway {
        _ if node.owns(gateway) => true,
        IpAddr::V4(v4) => v4.is_link_local() && veth.master.is_none(),
        IpAddr::V6(v6) => v6.is_unicast_link_local() && veth.master.is_none(),
    };
    default_hops(other).any(|hop| Some(hop.device) == far_end && hop.gateway.is_none_or(is_the_node))
}

#[cfg(test)]
mod tests {
    use podpath_model::{AssignedAddress, ObjectName, testing::*};

    use super::*;

    fn node() -> Netns {
        Netns {
            links: vec![veth(2, "eth0", 0), veth(3, "eth1", 1), veth(4, "eni1", 2)],
            addresses: vec![address(2, "10.0.1.10/24")],
            routes: vec![route(254, "0.0.0.0/0", 2, Some("10.0.1.1"))],
            ..Netns::default()
        }
    }

    fn behind(id: u32, own_address: &str, gateway: Option<&str>) -> Netns {
        Netns {
            id: NetnsId(id),
            links: vec![veth(PEER_INDEX, "eth0", 0)],
            addresses: vec![address(PEER_INDEX, own_address)],
            routes: gateway.map(|gateway| route(254, "0.0.0.0/0", PEER_INDEX, Some(gateway))).into_iter().collect(),
            ..Netns::default()
        }
    }

    fn sandbox(name: &str, device: &str) -> Sandbox {
        let pod = Some(ObjectName::new("shop", name));
        let assigned = vec![AssignedAddress { address: "10.0.1.21/32".parse().unwrap(), gateway: None, eni: None }];
        Sandbox { pod, host_devices: vec![device.to_owned()], assigned, ..Sandbox::default() }
    }

    fn labels(namespaces: &[(&Netns, Option<i32>)], sandboxes: &[(Sandbox, Option<NetnsId>)]) -> Vec<String> {
        let namespaces: Vec<_> =
            namespaces.iter().map(|&(netns, nsid)| Candidate { netns, nsid, was_pod: false }).collect();
        identify(&node(), &namespaces, sandboxes).iter().map(Pod::label).collect()
    }

    #[test]
    fn only_a_default_route_into_the_node_makes_an_unrecorded_pod() {
        let router = behind(10, "10.0.1.1/24", Some("10.0.1.10"));
        let elsewhere = behind(11, "10.0.3.1/24", Some("10.0.3.254"));
        let pod = behind(12, "10.0.1.21/32", Some("169.254.1.1"));
        assert_eq!(labels(&[(&router, Some(0)), (&elsewhere, Some(1)), (&pod, Some(2))], &[]), ["10.0.1.21"]);
    }

    #[test]
    fn a_pod_has_only_its_assigned_addresses_or_else_those_of_its_veth() {
        let mut pod = behind(12, "10.0.1.21/32", Some("169.254.1.1"));
        pod.addresses.extend([
            address(1, "10.9.9.9/32"),
            address(7, "172.17.0.1/16"),
            address(PEER_INDEX, "10.0.1.99/32"),
        ]);
        let addresses = |netns: &Netns, sandboxes: &[_]| {
            identify(&node(), &[Candidate { netns, nsid: Some(2), was_pod: false }], sandboxes).remove(0).addresses
        };
        let recorded = [(sandbox("cart", "eni1"), None)];
        assert_eq!(addresses(&pod, &recorded), [ip("10.0.1.21")]);
        assert_eq!(addresses(&pod, &[]), [ip("10.0.1.21"), ip("10.0.1.99")]);
        pod.addresses.remove(0);
        assert_eq!(addresses(&pod, &recorded), [ip("10.0.1.99")]);
    }

    #[test]
    fn a_container_on_dockers_bridge_is_a_pod_only_if_the_kubelet_runs_it() {
        let container = behind(12, "172.17.0.2/16", Some("172.17.0.1"));
        let count = |bridge: &str, sandboxes: &[_]| {
            let mut node = node();
            node.links[2].master = IfIndex::new(9);
            node.links.push(Link { peer: None, ..veth(9, bridge, 0) });
            node.addresses.push(address(9, "172.17.0.1/16"));
            identify(&node, &[Candidate { netns: &container, nsid: Some(2), was_pod: false }], sandboxes).len()
        };
        assert_eq!(["docker0", "br-0123456789ab", "podman0", "cni0"].map(|bridge| count(bridge, &[])), [0, 0, 0, 1]);
        assert_eq!(count("docker0", &[(sandbox("cart", ""), Some(container.id))]), 1);
    }

    #[test]
    fn a_pod_that_reuses_an_address_does_not_get_the_deleted_pods_name() {
        let pod = behind(12, "10.0.1.21/32", Some("169.254.1.1"));
        let dead = (sandbox("old", "eni0"), None);
        assert_eq!(labels(&[(&pod, Some(2))], &[dead.clone(), (sandbox("new", "eni1"), None)]), ["shop/new"]);
        assert_eq!(labels(&[(&pod, Some(2))], &[dead]), ["10.0.1.21"]);
    }

    #[test]
    fn a_recorded_pod_counts_without_its_namespace_but_not_on_another_node() {
        assert_eq!(labels(&[], &[(sandbox("cart", "eni1"), None)]), ["shop/cart"]);
        let foreign = behind(12, "10.0.1.21/32", None);
        assert!(labels(&[(&foreign, None)], &[(sandbox("cart", "eni9"), Some(foreign.id))]).is_empty());
    }
}
