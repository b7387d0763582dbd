//! The one line through a journey that tells what became of the packet.

use std::{net::IpAddr, sync::Arc};

use podpath_model::{
    Conntrack, DnsMessage, Endpoint, IfIndex, Link, NetnsId, NodeState, Observer, Packet, PacketEvent, Point, Protocol,
    Role, Tuple,
};
use smallvec::SmallVec;

use super::{
    Decision, DropKind, PathStep, arrival, drops,
    journey::{Journey, JourneyId},
};
use crate::prefetch::{prefetch, prefetch_counts};

#[derive(Clone, Debug)]
pub struct Path {
    pub(super) journey: JourneyId,
    /// Never empty.
    pub steps: Box<[PathStep]>,
    pub end: End,
}

/// Equal for packets between the same ends that have ended at the same place.
#[derive(PartialEq, Eq, Hash)]
pub struct FailureKey {
    sender: IpAddr,
    protocol: Protocol,
    destination: Endpoint,
    end: (Option<NetnsId>, Option<IfIndex>, Point),
}

/// Where a path ends. If a packet had several copies, the one with the latest variant tells its fate.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum End {
    Dropped,
    /// Last seen on its way: queued for a neighbour, or taken by something that podpath cannot see.
    InTransit,
    /// Handed to a dummy, or to a device that podpath cannot follow it through.
    Unfollowed,
    /// Sent out by an uplink.
    Left,
    /// It reached the namespace that has its destination address.
    Arrived,
}

impl Path {
    /// `None` for a frame that was flooded here and never meant for this node.
    pub(super) fn of(id: JourneyId, journey: &Journey, state: &NodeState) -> Option<Self> {
        let event = |index: usize| &*journey.steps[index].event;
        let end_at = |index: usize| {
            let step = &journey.steps[index];
            match &step.unseen_arrival {
                Some(arrival) => end_of(arrival, None, state),
                None => end_of(&step.event, step.route_after.as_deref(), state),
            }
        };
        let ends: SmallVec<[_; 2]> = journey.ends().map(|index| (index, end_at(index))).collect();
        // A copy's drop does not matter if a copy of the same bytes got further.
        let copy_got_further = |dropped: &Packet| {
            let same_bytes = |other: &Packet| {
                other.seq_end() == dropped.seq_end() && other.payload == dropped.payload && other.ip_id == dropped.ip_id
            };
            ends.iter().any(|&(index, end)| end != End::Dropped && same_bytes(&event(index).packet))
        };
        let &(last, end) = ends.iter().max_by_key(|&&(index, end)| {
            let is_loss = end == End::Dropped && !copy_got_further(&event(index).packet);
            (is_loss, end, !is_stray(event(index), state), std::cmp::Reverse(index))
        })?;
        if is_stray(event(last), state) && !is_undeliverable(event(last), state) {
            return None;
        }
        let with_arrival = |index: usize| 1 + usize::from(journey.steps[index].unseen_arrival.is_some());
        let mut steps: Vec<PathStep> = Vec::with_capacity(journey.ancestry(last).map(with_arrival).sum());
        for index in journey.ancestry(last) {
            let step = &journey.steps[index];
            let comes_before_next = |arrival: &&Arc<PacketEvent>| {
                steps.last().is_none_or(|next| arrival::precedes(arrival, &step.event, &next.event))
            };
            if let Some(arrival) = step.unseen_arrival.as_ref().filter(comes_before_next) {
                steps.push(PathStep::new(None, arrival.clone()));
            }
            steps.push(PathStep { unseen_arrival: None, ..step.clone() });
        }
        steps.reverse();
        Some(Self { journey: id, steps: steps.into(), end })
    }

    /// In passes, so that the cache misses of all of them overlap. They have not been touched for seconds.
    pub(super) fn drop_all(paths: Vec<Arc<Self>>) {
        paths.iter().for_each(prefetch_counts);
        paths.iter().for_each(|path| prefetch(&*path.steps));
        paths.iter().flat_map(|path| &path.steps).for_each(|step| prefetch_counts(&step.event));
    }

    /// Fetches the event of each that a flow's review reads: where it left the node, or else how it began.
    pub(super) fn prefetch_ends(paths: &[&Arc<Self>]) {
        paths.iter().for_each(|path| prefetch(&***path));
        paths.iter().for_each(|path| prefetch(&*path.steps));
        paths.iter().for_each(|path| prefetch(if path.end == End::Left { path.last() } else { path.first() }));
    }

    pub fn first(&self) -> &PacketEvent {
        &self.steps[0].event
    }

    pub fn last(&self) -> &PacketEvent {
        &self.steps[self.steps.len() - 1].event
    }

    pub fn events(&self) -> impl DoubleEndedIterator<Item = &PacketEvent> {
        self.steps.iter().map(|step| &*step.event)
    }

    pub fn last_netns(&self) -> Option<NetnsId> {
        self.events().rev().find_map(|event| event.netns)
    }

    pub fn conntrack(&self) -> Option<Conntrack> {
        self.events().find_map(|event| event.conntrack)
    }

    /// Its tuple when it was sent or came in, even if it was first seen after NAT.
    pub fn first_tuple(&self) -> Tuple {
        self.first().conntrack.map_or(self.first().packet.tuple, |entry| entry.untranslated())
    }

    pub fn failure_key(&self) -> FailureKey {
        let (packet, last) = (&self.first().packet, self.last());
        let end = (last.netns, last.device, last.point.clone());
        FailureKey { sender: packet.sender(), protocol: packet.tuple.protocol, destination: packet.tuple.dst, end }
    }

    pub fn dns(&self) -> Option<&Arc<DnsMessage>> {
        self.first().dns.as_ref()
    }

    pub(super) fn is_repeat(&self) -> bool {
        self.events().any(|event| event.repeat)
    }

    /// Whether it was seen from where it entered the node or was made.
    pub(super) fn is_whole(&self) -> bool {
        matches!(self.first().point, Point::Receive(_)) || self.first().ingress.is_none()
    }

    /// Whether following the packet would have shown more of its end.
    pub fn has_unseen_end(&self) -> bool {
        self.last().point == Point::Receive(Observer::Inferred)
            || self.end == End::InTransit && self.last().while_counting
    }

    /// Whether to show this path in place of `other`: it is the same packet seen further, a new route, or more detailed.
    pub(super) fn supersedes(&self, other: &Self) -> bool {
        let depth =
            |path: &Self| path.steps.len() + path.steps.iter().filter(|step| step.route_after.is_some()).count();
        let is_new = match (self.has_unseen_end(), other.has_unseen_end()) {
            (false, true) => true,
            (true, false) if self.end == End::InTransit => false,
            _ => self.end != other.end || !self.exits().eq(other.exits()) || depth(self) > depth(other),
        };
        self.journey == other.journey || !other.is_whole() || self.is_whole() && is_new
    }

    fn exits(&self) -> impl Iterator<Item = Option<IfIndex>> {
        self.events().filter(|event| matches!(event.point, Point::Transmit(_))).map(|event| event.device)
    }
}

fn role_at(event: &PacketEvent, state: &NodeState) -> Option<Role> {
    state.role(event.netns?, event.device?)
}

fn link_at<'a>(event: &PacketEvent, state: &'a NodeState) -> Option<&'a Link> {
    state.link(event.netns?, event.device?)
}

/// The pod's macvlan, ipvlan or VLAN device that a packet goes on to from the NIC that has received it. The kernel
/// fires no tracepoint there.
pub fn subinterface_taking<'a>(event: &PacketEvent, state: &'a NodeState) -> Option<(NetnsId, &'a Link)> {
    let (netns, link) = state.subinterface_with(event.packet.wire_ends().1)?;
    let is_for_it = event.frame.is_none_or(|frame| Some(frame.dst) == link.mac);
    (matches!(event.point, Point::Receive(_)) && state.is_at_uplink(event) && is_for_it).then_some((netns, link))
}

fn end_of(event: &PacketEvent, route_after: Option<&Decision>, state: &NodeState) -> End {
    match event.point {
        Point::Drop(_) if drops::was_consumed(event) => End::Arrived,
        Point::Drop(_) => End::Dropped,
        Point::Transmit(_) => match role_at(event, state) {
            // It has not left until the NIC under a bond or a VLAN has it.
            Some(Role::Uplink) if link_at(event, state).is_some_and(Link::has_lower_device) => End::InTransit,
            Some(Role::Uplink) => End::Left,
            Some(Role::Dummy | Role::Unknown) => End::Unfollowed,
            // Only the node's own encryption is followed.
            Some(Role::Tunnel) if event.netns != Some(state.node.id) => End::Unfollowed,
            // podpath cannot see inside a pod whose namespace it could not open.
            Some(Role::PodLink)
                if state.pod_at(event.packet.tuple.dst.address).is_some_and(|pod| pod.netns.is_none()) =>
            {
                End::Arrived
            }
            _ => End::InTransit,
        },
        _ => {
            let dst = route_after.map_or(event.packet.tuple.dst.address, |decision| decision.key.dst);
            let netns = event.netns.and_then(|netns| state.netns(netns));
            let has_arrived = event.packet.tunnel.is_none() && netns.is_some_and(|netns| netns.owns(dst));
            if has_arrived || subinterface_taking(event, state).is_some() { End::Arrived } else { End::InTransit }
        }
    }
}

/// Whether a switch or bridge flooded the frame to a host that it was not meant for, which drops it harmlessly.
fn is_stray(event: &PacketEvent, state: &NodeState) -> bool {
    let netns = event.netns.filter(|_| DropKind::at(event) == Some(DropKind::OtherHost));
    let Some(netns) = netns.and_then(|netns| state.netns(netns)) else { return false };
    let dst = event.packet.tunnel.map_or(event.packet.tuple.dst, |tunnel| tunnel.dst).address;
    let is_for_us = netns.owns(dst)
        || netns.id == state.node.id
            && match role_at(event, state) {
                Some(Role::PodLink) => true,
                Some(Role::Internal) => {
                    link_at(event, state).and_then(|end| netns.other_end(end)).is_some_and(|end| end.master.is_none())
                }
                Some(Role::Bridge) => false,
                _ => state.pod_at(dst).is_some(),
            };
    !is_for_us
}

/// Whether a flooded frame was made here for a MAC that nothing here has. The copy that matters may have gone unreported,
/// so the state has to tell.
fn is_undeliverable(event: &PacketEvent, state: &NodeState) -> bool {
    let (node, sender) = (&state.node, event.packet.sender());
    let namespaces = || state.pod_namespaces().filter_map(|id| state.netns(id)).chain([&**node]);
    let is_owned = |mac| namespaces().flat_map(|netns| &netns.links).any(|link| link.mac == Some(mac));
    let leads_out_of_sight = |port: &Link| state.pod_behind(port.index).is_none_or(|pod| pod.netns.is_none());
    let is_bridge_port =
        |link: &&Link| link.master.and_then(|master| state.role(node.id, master)) == Some(Role::Bridge);
    (node.owns(sender) || state.pod_at(sender).is_some())
        && event.frame.is_some_and(|frame| !is_owned(frame.dst))
        && !node.links.iter().filter(is_bridge_port).any(leads_out_of_sight)
}
