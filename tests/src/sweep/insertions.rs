//! Addresses, routes, rules, marks, translations and drops that compete with the lab's own, as a VPN or an operator would add them.

use std::net::IpAddr;

use super::{
    changes::{Changes, Link, Rule},
    piece::Piece,
    plan::Plan,
};
use crate::pods::Pod;

/// A table and a mark that no lab uses.
const SPARE_TABLE: u32 = 77;
const SPARE_MARK: &str = "0x200";

/// Each form is aimed at addresses that the seed picks from those of the lab's traffic. All of them would outnumber the
/// other changes many times.
pub fn insert_each(changes: &mut Changes, plan: &Plan, links: &[Link], rules: &[Rule]) {
    let namespace = changes.namespace.0;
    let is_pod = plan.pods().contains_key(namespace);
    let flows = plan.flows.iter().filter(|flow| !is_pod || flow.from == namespace);
    let targets: Vec<_> = flows.map(|flow| flow.target.ip()).collect();
    let pods = plan.pods().values().flat_map(|pod| pod.addresses.iter().copied());
    // By the time that a node routes a packet, a Service's address has become a pod's.
    let routed: Vec<_> = if is_pod { targets.clone() } else { pods.collect() };
    let own: Vec<_> = links.iter().flat_map(Link::addresses).collect();

    let devices: Vec<_> = links.iter().filter(|link| link.master.is_none()).map(|link| &link.ifname).collect();
    let mut ways = vec!["blackhole PREFIX".to_owned(), "unreachable PREFIX".to_owned()];
    ways.extend(devices.iter().map(|device| format!("PREFIX dev {device}")));
    for way in &ways {
        let address = pick(changes, &routed);
        // The protocol keeps it apart from a route of the lab's that is otherwise the same.
        let command = format!("ip route prepend {} proto static", way.replace("PREFIX", &address.to_string()));
        changes.add(Piece::RouteInserted { prefix: address.into() }, command);
        let priority = changes.random.u32(1..500);
        let selector = if is_pod || changes.random.bool() { "to" } else { "from" };
        let rule = format!("ip rule add priority {priority} {selector} {}", pick(changes, &routed));
        changes.add(Piece::RuleInserted { priority }, format!("{}; {rule} lookup {SPARE_TABLE}", spare_route(way)));
    }

    let first_hook = if is_pod { "OUTPUT" } else { "PREROUTING" };
    let mut hooks = vec![("filter", "INPUT", "-d", &own), ("filter", "OUTPUT", "-s", &own)];
    hooks.extend([("raw", first_hook, "-d", &targets), ("mangle", "POSTROUTING", "-d", &routed)]);
    if !is_pod {
        hooks.extend([("filter", "FORWARD", "-s", &routed), ("filter", "FORWARD", "-d", &routed)]);
    }
    for (table, chain, side, addresses) in hooks {
        let address = pick(changes, addresses);
        let program = ["iptables-nft", "iptables-legacy", "nft"][changes.random.usize(..3)];
        if program == "nft" {
            let (hook, field) = (chain.to_lowercase(), if side == "-s" { "saddr" } else { "daddr" });
            let rule = format!("type filter hook {hook} priority -5; ip {field} {address} drop;");
            let command = format!("nft 'table inet extra {{ chain guard {{ {rule} }}; }}'");
            changes.add(Piece::DropInserted { table: "extra".into(), chain: "guard".into() }, command);
        } else {
            let command = format!("{program} -t {table} -I {chain} {side} {address} -j DROP");
            changes.add(Piece::DropInserted { table: table.into(), chain: chain.into() }, command);
        }
    }

    let near = pick(changes, &routed);
    for destination in [changes.unused_near(near).to_string(), format!("{near}:81")] {
        let rule = format!("-p tcp -d {} -j DNAT --to-destination {destination}", pick(changes, &targets));
        let piece = Piece::DnatInserted { table: "nat".into(), chain: first_hook.into() };
        changes.add(piece, format!("iptables-nft -t nat -I {first_hook} {rule}"));
    }

    let mark = |address: IpAddr, mark: &str| {
        format!("iptables-nft -t mangle -I {first_hook} -d {address} -j MARK --or-mark {mark}")
    };
    let piece = |priority| Piece::MarkInserted { table: "mangle".into(), chain: first_hook.into(), priority };
    for listed in rules.iter().filter_map(|rule| rule.fwmark.as_deref()) {
        routed.iter().for_each(|&address| changes.add(piece(None), mark(address, listed)));
    }
    let priority = changes.random.u32(1..500);
    let route = spare_route(&ways[changes.random.usize(..ways.len())]);
    let rule = format!("ip rule add priority {priority} fwmark {SPARE_MARK}/{SPARE_MARK} lookup {SPARE_TABLE}");
    let command = format!("{route}; {rule}; {}", mark(pick(changes, &targets), SPARE_MARK));
    changes.add(piece(Some(priority)), command);

    if !is_pod {
        let rule = format!("-d {} -j SNAT --to-source {}", pick(changes, &routed), changes.unused_near(own[0]));
        let piece = Piece::SnatInserted { table: "nat".into(), chain: "POSTROUTING".into() };
        changes.add(piece, format!("iptables-nft -t nat -I POSTROUTING {rule}"));
    }
    let is_neighbour = |(name, pod): &(&String, &Pod)| *name != namespace && plan.node_of(namespace) == Some(&pod.node);
    let neighbours: Vec<_> = plan.pods().iter().filter(is_neighbour).map(|(_, pod)| pod.addresses[0]).collect();
    let (address, device) = (pick(changes, &neighbours), devices[0]);
    let piece = Piece::AddressDuplicated { device: device.clone(), address };
    changes.add(piece, format!("ip address add {address} dev {device}"));
}

fn pick(changes: &mut Changes, addresses: &[IpAddr]) -> IpAddr {
    addresses[changes.random.usize(..addresses.len())]
}

fn spare_route(way: &str) -> String {
    format!("ip route add {} table {SPARE_TABLE}", way.replace("PREFIX", "default"))
}
