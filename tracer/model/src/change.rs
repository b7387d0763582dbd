//! What differs between two states of a namespace.

use std::net::IpAddr;

use serde::{Deserialize, Serialize};

use super::{IfIndex, Link, Neighbour, Netns, NetnsId, Route, RouteKind, Rule, Time};

#[derive(Clone, Debug)]
pub struct StateChange {
    pub time: Time,
    pub netns: NetnsId,
    pub text: String,
    pub subject: Subject,
    /// The process that made it.
    pub author: Option<String>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum RoutingEntry {
    Rule(Rule),
    Route(Route),
}

/// A rise of one of a network card's counters of packets that went over an allowance.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct EnaAllowanceRise {
    /// When the counter was read.
    pub time: Time,
    pub device: IfIndex,
    pub counter: String,
    pub packets: u64,
}

/// What a change can affect.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Subject {
    Device(IfIndex),
    Routing(RoutingEntry),
    Neighbour(IfIndex, IpAddr),
}

/// Leaves out what happens all the time: new devices, and neighbours that are learnt and forgotten.
pub fn differences(old: &Netns, new: &Netns) -> Vec<(String, Subject)> {
    let name = |device| new.link(device).or(old.link(device)).map_or("?", |link| &link.name);
    let rule = |(rule, verb): (&Rule, _)| {
        (format!("rule {rule} was {verb}"), Subject::Routing(RoutingEntry::Rule(rule.clone())))
    };
    let route = |(route, verb): (&Route, _)| {
        let way = match (route.kind, route.next_hops.first()) {
            (RouteKind::Reject(rejection), _) => format!(" ({rejection})"),
            (_, Some(hop)) => format!(" dev {}", name(hop.device)),
            _ => String::new(),
        };
        (
            format!("route {}{way} in table {} was {verb}", route.destination(), route.table),
            Subject::Routing(RoutingEntry::Route(route.clone())),
        )
    };
    let link = |before: &Link| {
        let what = match new.link(before.index) {
            None => "was deleted".to_owned(),
            Some(after) if after.up != before.up => format!("was set {}", if after.up { "up" } else { "down" }),
            Some(after) if after.mac != before.mac => format!("changed its MAC from {} to {}", before.mac?, after.mac?),
            Some(after) if after.mtu != before.mtu => format!("changed its MTU from {} to {}", before.mtu, after.mtu),
            Some(_) => return None,
        };
        Some((format!("{} {what}", before.name), Subject::Device(before.index)))
    };
    let neighbour = |before: &Neighbour| {
        let what = match new
            .neighbours
            .iter()
            .find(|after| (after.device, after.address) == (before.device, before.address))
        {
            None if before.permanent => "was deleted".to_owned(),
            Some(after) if after.mac != before.mac => format!("changed from {} to {}", before.mac, after.mac),
            _ => return None,
        };
        Some((
            format!("the neighbour entry for {} on {} {what}", before.address, name(before.device)),
            Subject::Neighbour(before.device, before.address),
        ))
    };
    (old.links.iter().filter_map(link))
        .chain(deleted_and_added(&old.rules, &new.rules).map(rule))
        .chain(deleted_and_added(&old.routes, &new.routes).filter(|(route, _)| !is_link_local(route)).map(route))
        .chain(old.neighbours.iter().filter_map(neighbour))
        .collect()
}

/// Every IPv6 link has these.
fn is_link_local(route: &Route) -> bool {
    matches!(route.dst.addr(), IpAddr::V6(v6) if v6.is_unicast_link_local())
}

fn deleted_and_added<'a, T: Eq + std::hash::Hash>(
    old: &'a [T],
    new: &'a [T],
) -> impl Iterator<Item = (&'a T, &'static str)> {
    let only_in = |these: &'a [T], those: &'a [T], verb| {
        let those: foldhash::HashSet<_> = those.iter().collect();
        these.iter().filter(move |item| !those.contains(item)).map(move |item| (item, verb))
    };
    only_in(old, new, "deleted").chain(only_in(new, old, "added"))
}
