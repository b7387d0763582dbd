//! Near misses for what is particular to one datapath.

use podpath_analysis::testing::{address, fixtures, ip, route};
use podpath_model::*;

use crate::{causes, edits::*, replay};

/// The fixture shows the cause, and after the edit it does not.
fn assert_gone(fixture: &str, cause: &str, edit: Edit) {
    let folder = fixtures().into_iter().find(|folder| folder.ends_with(fixture)).expect(fixture);
    assert!(causes(&replay(&folder, &nothing())).contains(&cause), "{fixture} does not show {cause}");
    assert!(!causes(&replay(&folder, &edit)).contains(&cause), "{fixture} still shows {cause}");
}

#[test]
fn a_dns_cache_that_listens_is_not_said_to_be_down() {
    for fixture in ["node-local-dns.why", "node-local-dns.doctor"] {
        let listening = snapshots(|snapshot| {
            let on = |address| Listener {
                protocol: Protocol::Udp,
                endpoint: Endpoint { address: ip(address), port: 53 },
                queued: 0,
            };
            snapshot.listeners = Reading::Value(vec![on("169.254.20.10"), on("10.96.0.10")]);
        });
        assert_gone(fixture, "local-dns-cache-down", listening);
    }
}

/// It leaves such nodes to the router.
#[test]
fn kube_router_needs_no_route_to_a_node_on_another_subnet() {
    let alone_on_link = netns(|netns| {
        for held in netns.addresses.iter_mut().filter(|held| held.address.addr().to_string().starts_with("192.168.")) {
            held.address = held.address.addr().into();
        }
    });
    assert_gone("kube-router.case-03.why", "missing-peer-route", alone_on_link);
}

fn with_route_by(device: &'static str, prefix: &'static str) -> Edit {
    netns(move |netns| {
        let devices = netns.links.iter().filter(|link| link.name.starts_with(device));
        netns.routes.extend(devices.map(|link| route(254, prefix, link.index.0, None)).take(1));
    })
}

#[test]
fn a_missing_rule_is_not_blamed_if_its_table_has_no_route_either() {
    let unrouted = netns(|netns| {
        if !netns.owns(ip("10.44.1.17")) {
            netns.routes.retain(|route| !route.dst.contains(&ip("10.44.1.17")));
        }
    });
    assert_gone("redirect-node.case-11.why", "missing-routing-rule", unrouted);
}

#[test]
fn an_old_gateway_does_no_harm_while_cilium_has_its_routes() {
    assert_gone("redirect-node.case-12.why", "missing-address", with_route_by("cilium_host", "10.44.1.0/24"));
}

#[test]
fn cilium_with_endpoint_routes_needs_no_route_by_its_host_device() {
    assert_gone("redirect-node.case-09.why", "missing-pod-route", with_route_by("lxc", "10.44.1.17/32"));
}

#[test]
fn a_tunnel_with_two_addresses_does_not_tell_the_lease() {
    let with_old_address = netns(|netns| {
        let tunnel = netns.links.iter().find(|link| link.name == "flannel.1");
        netns.addresses.extend(tunnel.map(|tunnel| address(tunnel.index.0, "10.44.1.0/32")));
    });
    assert_gone("flannel-lease.why", "stale-pod-subnet", with_old_address);
}
