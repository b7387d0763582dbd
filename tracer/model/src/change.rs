//! What differs between two states of a namespace.

use std::net::IpAddr;

use super::{IfIndex, Link, Mac, Neighbour, Netns, NetnsId, Route, Rule, Time};

#[derive(Clone, Debug)]
pub struct StateChange {
    pub time: Time,
    pub netns: NetnsId,
    pub change: Change,
    /// The process that made it.
    pub made_by: Option<String>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum RoutingEntry {
    Rule(Rule),
    Route(Route),
}

/// An AWS network card has counted more packets over one of the instance's allowances.
#[derive(Clone, Debug)]
pub struct EnaAllowanceRise {
    /// When the counter was read.
    pub time: Time,
    pub device: IfIndex,
    pub counter: String,
    pub packets: u64,
}

/// Devices come with their names, since they may be gone by the time that the change is shown.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Change {
    Link {
        device: IfIndex,
        name: String,
        what: LinkChange,
    },
    /// `device` is the name of the route's first device.
    Routing {
        entry: RoutingEntry,
        device: Option<String>,
        was_added: bool,
    },
    /// `new_mac` is `None` if the entry was deleted.
    Neighbour {
        entry: Neighbour,
        device: String,
        new_mac: Option<Mac>,
    },
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum LinkChange {
    Deleted,
    SetUp,
    SetDown,
    Mac { from: Mac, to: Mac },
    Mtu { from: u32, to: u32 },
}

/// Leaves out what happens all the time: new devices, and neighbours that are learnt and forgotten.
pub fn differences(old: &Netns, new: &Netns) -> Vec<Change> {
    let name = |device| new.link(device).or(old.link(device)).map_or("?", |link| &link.name).to_owned();
    let link = |before: &Link| {
        let what = match new.link(before.index) {
            None => LinkChange::Deleted,
            Some(after) if after.up && !before.up => LinkChange::SetUp,
            Some(after) if before.up && !after.up => LinkChange::SetDown,
            Some(after) if after.mac != before.mac => LinkChange::Mac { from: before.mac?, to: after.mac? },
            Some(after) if after.mtu != before.mtu => LinkChange::Mtu { from: before.mtu, to: after.mtu },
            Some(_) => return None,
        };
        Some(Change::Link { device: before.index, name: before.name.clone(), what })
    };
    let rule = |(rule, was_added): (&Rule, bool)| Change::Routing {
        entry: RoutingEntry::Rule(rule.clone()),
        device: None,
        was_added,
    };
    let route = |(route, was_added): (&Route, bool)| Change::Routing {
        entry: RoutingEntry::Route(route.clone()),
        device: route.next_hops.first().map(|hop| name(hop.device)),
        was_added,
    };
    let neighbour = |before: &Neighbour| {
        let after =
            new.neighbours.iter().find(|after| (after.device, after.address) == (before.device, before.address));
        let is_news = after.map_or(before.permanent, |after| after.mac != before.mac);
        is_news.then(|| Change::Neighbour {
            entry: *before,
            device: name(before.device),
            new_mac: after.map(|after| after.mac),
        })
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

/// Each item that only one of the lists has, with whether that is the new one.
fn deleted_and_added<'a, T: Eq + std::hash::Hash>(old: &'a [T], new: &'a [T]) -> impl Iterator<Item = (&'a T, bool)> {
    let only_in = |these: &'a [T], those: &'a [T], was_added| {
        let those: foldhash::HashSet<_> = those.iter().collect();
        these.iter().filter(move |item| !those.contains(item)).map(move |item| (item, was_added))
    };
    only_in(old, new, false).chain(only_in(new, old, true))
}
