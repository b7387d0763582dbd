//! What the causes look at: a failed flow, a working one, a node, a pod, or an attempt of `why` that has no flow.

mod firewall;
mod listeners;
mod other;
pub mod remedy;
mod routing;
mod service;

use std::{cell::OnceCell, net::IpAddr};

use podpath_model::{
    BlindSpot, Endpoint, KernelProbe, Kind, Link, NetnsId, NetnsSnapshot, NodeState, Packet, PacketEvent, Point,
    Protocol, Role, Tunnel,
};

pub use self::{
    firewall::{FirewallDrop, MatchedRule},
    listeners::{Listeners, takes},
    other::{CheckCase, Checks, FlowCase, NodeCase, ProbeCase, SymptomCase},
    remedy::Blocked,
    routing::{RoutingDrop, Unsent},
    service::{AskedService, NoBackend},
};
use crate::{
    Basis, Command, Confidence, Culprit, Device, Edit, Effect, Hop, HopStep, Note, RouteDecision, Site, Task, Verdict,
    datapaths::tunnel,
    expected,
    flow::{Direction, DropKind, End, Failure, FailureKind, Flow, Flows},
    hops::hops_with_rules,
    names::netns_name,
};

/// A flow's failure, with all that is known about it.
pub struct Case<'a> {
    pub state: &'a NodeState,
    pub flows: &'a Flows,
    pub flow: &'a Flow,
    pub failure: &'a Failure,
    /// Those of the packet that failed.
    pub hops: Vec<Hop>,
    /// What the node that the packet was sent to saw of it, if that node was traced too.
    pub far_node: Option<FarNode<'a>>,
    /// The packet was never sent, so its silence is only supposed.
    pub is_dry_run: bool,
    /// The size of the largest packet that `why` got through on the same connection.
    pub largest_passed: Option<u32>,
    /// Several causes ask, and the search of a large ruleset is slow.
    firewall: OnceCell<FirewallDrop<'a>>,
}

#[derive(Clone, Copy)]
pub enum FarNode<'a> {
    NeverGotIt(Absence<'a>),
    /// It got the outer packet, and did not look inside.
    GotOuterPacket(&'a NodeState),
    /// The node of this name got encrypted packets, and no packet came out of them.
    DecryptedNothing(&'a str),
}

/// Proof that a packet never reached a node.
#[derive(Clone, Copy)]
pub struct Absence<'a> {
    pub node: &'a str,
    /// The largest packet that did get there from the same node at about that time, encapsulated alike.
    pub largest_passed: Option<u32>,
    /// Whether any such packet has got there since this one was sent.
    pub others_pass: bool,
}

/// What it means that no answer was seen.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Silence {
    /// An answer was due, and podpath would have seen it.
    Failure,
    /// UDP other than DNS need not answer.
    Allowed,
    EventsLost,
    ProbeMissing(KernelProbe),
    /// It was sent while podpath only counted, and its trail ends before a device that had no hook.
    NotFollowed,
}

impl<'a> Case<'a> {
    pub fn new(state: &'a NodeState, flows: &'a Flows, flow: &'a Flow, failure: &'a Failure) -> Self {
        let hops = hops_with_rules(state, flow, failure.direction, &failure.path);
        Self {
            state,
            flows,
            flow,
            failure,
            hops,
            far_node: None,
            is_dry_run: false,
            largest_passed: None,
            firewall: OnceCell::new(),
        }
    }

    /// Where the packet was last seen.
    pub fn last(&self) -> &'a PacketEvent {
        self.failure.path.last()
    }

    /// The event before the last, if it was a transmission.
    pub fn sent_just_before(&self) -> Option<&'a PacketEvent> {
        self.failure.path.events().rev().nth(1).filter(|before| matches!(before.point, Point::Transmit(_)))
    }

    pub fn is_request(&self) -> bool {
        self.failure.direction == Direction::Request
    }

    pub fn drop_kind(&self) -> Option<DropKind> {
        DropKind::at(self.last())
    }

    /// Whether the kernel itself gave the drop's reason.
    pub fn drop_basis(&self) -> Basis {
        match &self.last().point {
            Point::Drop(site) if site.reason.is_some() => Basis::Observed,
            _ => Basis::Inferred,
        }
    }

    /// How sure a cause is that needs nothing but the drop's reason and device.
    pub fn drop_confidence(&self) -> Confidence {
        self.drop_basis().into()
    }

    /// What comes out of a tunnel device goes to an uplink, which is watched even while podpath only counts.
    fn ends_in_tunnel(&self) -> bool {
        let last = self.last();
        let role = last.netns.zip(last.device).and_then(|(netns, device)| self.state.role(netns, device));
        matches!(last.point, Point::Transmit(_)) && role == Some(Role::Tunnel)
    }

    /// `None` if the packet was dropped or refused.
    pub fn silence(&self) -> Option<Silence> {
        if self.failure.kind != FailureKind::Unanswered {
            return None;
        }
        let (state, tuple) = (self.state, self.flow.tuple);
        let probes = [KernelProbe::Devices, KernelProbe::Drops];
        Some(if let Some(blind_spot) = state.blind_spot(self.flow.tuples(), self.failure.path.first().time, &probes) {
            match blind_spot {
                BlindSpot::LostEvents => Silence::EventsLost,
                BlindSpot::Missing(probe) => Silence::ProbeMissing(probe),
            }
        } else if self.failure.path.end == End::InTransit
            && self.failure.path.has_unseen_end()
            && !self.ends_in_tunnel()
        {
            Silence::NotFollowed
        } else if tuple.protocol == Protocol::Udp && !tuple.is_dns() && self.is_request() {
            Silence::Allowed
        } else {
            Silence::Failure
        })
    }

    /// Where the packet ended, if an answer was due and none came.
    pub fn unanswered_end(&self) -> Option<End> {
        (self.silence() == Some(Silence::Failure)).then_some(self.failure.path.end)
    }

    /// It went out by an uplink, an answer was due, and none came.
    pub fn vanished(&self) -> bool {
        self.unanswered_end() == Some(End::Left)
    }

    /// The proof that it never reached the next node, unless this node's own trace has gaps.
    pub fn absence(&self) -> Option<Absence<'a>> {
        match self.far_node? {
            FarNode::NeverGotIt(absence) if matches!(self.silence()?, Silence::Failure | Silence::Allowed) => {
                Some(absence)
            }
            _ => None,
        }
    }

    /// What the packet's fate says by itself, whatever caused it.
    pub fn verdict(&self) -> Verdict {
        // A closed port or a rejecting rule says no. Other errors only report a packet that could not be carried.
        let said_no =
            self.failure.answer.is_some() && matches!(self.drop_kind(), Some(DropKind::NoSocket | DropKind::Netfilter));
        match self.failure.kind {
            FailureKind::Refused => Verdict::Refused,
            FailureKind::Dropped if said_no => Verdict::Refused,
            FailureKind::Dropped => Verdict::Dropped,
            FailureKind::Unanswered if self.vanished() => Verdict::Lost,
            FailureKind::Unanswered => Verdict::Unknown,
        }
    }

    /// The namespace that it was last seen in.
    pub fn netns(&self) -> NetnsId {
        self.failure.path.last_netns().unwrap_or(self.state.node.id)
    }

    /// The name of that namespace's pod or node.
    pub fn place(&self) -> String {
        netns_name(self.state, self.netns())
    }

    pub fn ended_in_node(&self) -> bool {
        self.last().netns == Some(self.state.node.id)
    }

    pub fn snapshot(&self) -> Option<&'a NetnsSnapshot> {
        self.state.snapshot(self.netns())
    }

    pub fn node_snapshot(&self) -> Option<&'a NetnsSnapshot> {
        self.state.snapshot(self.state.node.id)
    }

    /// The device that it was last seen at.
    pub fn device(&self) -> Option<Device> {
        Some(Device::of(self.state, self.last().netns?, self.last().device?))
    }

    pub fn link(&self) -> Option<&'a Link> {
        self.state.link(self.last().netns?, self.last().device?)
    }

    /// The node's decision for the packet itself, not for a tunnel's outer packet.
    pub fn route(&self) -> Option<&RouteDecision> {
        self.hops.iter().filter(|hop| !hop.is_minor && hop.netns == self.state.node.id).find_map(Hop::route)
    }

    /// The tunnel device that encapsulated the packet on this node.
    pub fn tunnel_device(&self) -> Option<&Device> {
        self.hops.iter().find_map(|hop| match &hop.step {
            HopStep::Encapsulate { device, .. } => Some(device),
            _ => None,
        })
    }

    /// The packet's sender and then its receiver, as they are without NAT.
    pub fn ends(&self) -> [expected::End; 2] {
        let (client, server, protocol) = (self.flow.tuple.src, self.flow.destination(), self.flow.tuple.protocol);
        let (sender, mut receiver) = if self.is_request() { (client, server) } else { (server, client) };
        // A packet that waits for ARP has shown its new destination only to the route lookup.
        for hop in self.hops.iter().filter(|_| !self.is_request() || self.flow.backend.is_none()) {
            if let HopStep::Dnat { to, .. } = &hop.step {
                receiver.address = to.address.ip;
            }
        }
        let end = |own: Endpoint, other: Endpoint, mark, nodes| expected::End {
            nodes,
            address: own.address,
            other: other.address,
            lost_size: 0,
            dialled: if own == client { self.flow.tuple.dst.address } else { other.address },
            mark,
            protocol,
            ports: (other.port, own.port),
        };
        let mark = self.route().map_or(self.last().mark, |route| route.mark);
        let nodes = tunnel::chosen_by_program(self).map(|outer| (outer.src.address, outer.dst.address));
        [end(sender, receiver, 0, nodes), end(receiver, sender, mark, nodes.map(|(from, to)| (to, from)))]
    }

    /// Whether packets of this connection have got there and back, or since then those of another between the same ends.
    pub fn has_worked(&self) -> bool {
        let is_mid_connection = self.last().packet.segment().is_some_and(|segment| !segment.syn);
        is_mid_connection && self.flow.reply.last_packet.is_some()
            || self.has_answers_beside()
            || self.others_answered().is_some()
    }

    /// Whether the packet is a DNS query, and the server has answered another from this client at that time or since.
    pub fn has_answers_beside(&self) -> bool {
        /// A resolver sends its A and AAAA queries within this many nanoseconds, on one socket or on two.
        const AT_ONCE: i64 = 20_000_000;
        let (flow, since) = (self.flow, self.failure.path.first().time.shifted(-AT_ONCE));
        let is_live_query = self.is_request() && self.failure.path.dns().is_some() && flow.landmarks.is_none();
        is_live_query
            && (flow.reply.last_packet >= Some(since) || self.flows.siblings.successes_since(flow, since).is_some())
    }

    /// How many connections between the same two ends have worked, if one has since this packet was sent.
    pub fn others_answered(&self) -> Option<u32> {
        self.flows.siblings.successes_since(self.flow, self.failure.path.first().time)
    }

    pub fn firewall(&self) -> &FirewallDrop<'a> {
        self.firewall.get_or_init(|| FirewallDrop::find(self))
    }

    pub fn dropped(&self) -> Effect {
        Effect::Dropped { place: self.place() }
    }

    /// The reset or ICMP error that came back, if one did.
    pub fn error_reply(&self) -> Option<Note> {
        self.failure.answer.as_ref().map(|_| Note::ErrorReply)
    }

    /// The reset or ICMP error that answered a request which nothing here dropped.
    pub fn refusal(&self) -> Option<&'a Packet> {
        let answer = self.failure.answer.as_ref().filter(|_| self.failure.kind == FailureKind::Refused)?;
        Some(&answer.first().packet)
    }

    pub fn encapsulated(&self, outer: Tunnel) -> Note {
        let node = self.state.api_cache.holder(Kind::Node, outer.dst.address);
        Note::Encapsulated {
            device: self.tunnel_device().filter(|device| !device.name.is_empty()).cloned(),
            outer,
            node: node.map(|node| node.name.to_string()),
        }
    }

    /// No culprit, and the place where the packet was last seen.
    pub fn last_seen(&self) -> Culprit {
        Culprit::Unknown { place: Some(self.place()), device: self.device() }
    }

    /// The network that the packet was handed to, with the port that it would have to let through.
    pub fn network(&self) -> Network {
        let packet = &self.last().packet;
        let (from, to) = packet.wire_ends();
        let tunnel_passes_others = self.absence().is_some_and(|absence| absence.others_pass);
        match (packet.tunnel, packet.tuple.protocol) {
            // A port that has just answered is not blocked.
            (_, protocol) if self.has_worked() => Network { from, to, protocol, port: None },
            (Some(_), protocol) if tunnel_passes_others => Network { from, to, protocol, port: None },
            (Some(outer), _) => Network { from, to, protocol: outer.protocol(), port: outer.port() },
            // Nor is one that has just let the request in.
            (None, protocol) if !self.is_request() => Network { from, to, protocol, port: None },
            (None, protocol) => {
                Network { from, to, protocol, port: protocol.has_ports().then_some(packet.tuple.dst.port) }
            }
        }
    }

    /// What to do about that network.
    pub fn network_task(&self) -> Task {
        let Network { from, to, protocol, port } = self.network();
        let packet = &self.last().packet;
        if port.is_some() || !protocol.has_ports() && !self.has_worked() {
            Task::AllowInNetwork { from, to, protocol, port }
        } else if packet.segment().is_some_and(|segment| !segment.syn) {
            Task::LookForLoss
        } else if self.has_worked() || packet.tunnel.is_some() {
            Task::LookForSporadicLoss
        } else {
            Task::CheckWayBack { from, to }
        }
    }

    /// A command for the namespace that the packet was last seen in.
    pub fn here(&self, edit: Edit) -> Command {
        let site = if self.netns() == self.state.node.id { Site::Node(self.place()) } else { Site::Pod(self.place()) };
        Command { site, edit }
    }
}

#[derive(Clone, Copy)]
pub struct Network {
    pub from: IpAddr,
    pub to: IpAddr,
    pub protocol: Protocol,
    pub port: Option<u16>,
}

impl Network {
    pub fn culprit(self) -> Culprit {
        let Self { from, to, protocol, port } = self;
        Culprit::Network { from, to, protocol, port }
    }
}

pub fn on_node(state: &NodeState, edit: Edit) -> Command {
    Command { site: Site::Node(state.name.clone()), edit }
}
