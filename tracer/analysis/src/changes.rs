//! The changes to routes, rules, links and neighbours that came shortly before a failure, and on its way.

use std::time::Duration;

use podpath_model::{Change, Neighbour, NodeState, RoutingEntry, StateChange};

use crate::{
    RecentChange,
    flow::{Flow, Path},
    names::netns_name,
};

const RECENT: Duration = Duration::from_secs(5 * 60);
const MAX_SHOWN: usize = 3;

/// The latest first.
pub fn behind(state: &NodeState, flow: &Flow, path: &Path) -> Vec<RecentChange> {
    let (first, last) = (path.first_tuple(), path.last().packet.tuple);
    let sender = state.pod_at(first.src.address).and_then(|pod| pod.netns);
    let earlier = [&flow.request.path, &flow.reply.path].into_iter().flatten().flat_map(|path| path.events());
    let places: Vec<_> = path
        .events()
        .chain(earlier)
        .flat_map(|seen| [seen.device, seen.ingress, seen.routed_to].map(|device| (seen.netns, device)))
        .collect();
    let is_on_its_way = |change: &&StateChange| match change.change {
        _ if change.netns != state.node.id
            && Some(change.netns) != sender
            && Some(change.netns) != path.last_netns() =>
        {
            false
        }
        Change::Link { device, .. } => places.contains(&(Some(change.netns), Some(device))),
        Change::Routing { entry: RoutingEntry::Rule(ref rule), .. } => {
            rule.src.contains(&first.src.address) && rule.dst.is_none_or(|dst| dst.contains(&last.dst.address))
        }
        Change::Routing { entry: RoutingEntry::Route(ref route), .. } => route.dst.contains(&last.dst.address),
        Change::Neighbour { entry: Neighbour { device, address, .. }, .. } => {
            let is_same_family = address.is_ipv4() == last.dst.address.is_ipv4();
            is_same_family && (Some(change.netns) == sender || places.contains(&(Some(change.netns), Some(device))))
        }
    };
    let sent = path.first().time;
    let recent = state.changes.iter().rev().take_while(|change| sent.since(change.time) < RECENT);
    let describe = |made: &StateChange| RecentChange {
        place: netns_name(state, made.netns),
        change: made.change.clone(),
        before: sent.since(made.time),
        by: made.made_by.clone(),
    };
    // The state is read a moment after it changes.
    recent
        .filter(|change| change.time.since(sent) < Duration::from_millis(500))
        .filter(is_on_its_way)
        .take(MAX_SHOWN)
        .map(describe)
        .collect()
}
