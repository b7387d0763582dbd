//! Packets that routing turned away or could not hand to their next hop, and those that a pod could not send.

use podpath_model::{AttemptStart, IfIndex, NetnsSnapshot, NodeState, RouteKey, SocketOutcome};

use super::{Case, ProbeCase};
use crate::{
    Culprit, Device, Diagnosis, Effect, Fact, Note, RouteDecision, Verdict,
    flow::{DropKind, End, FailureKind},
    route::{Query, Router},
};

/// A packet that the node received, and dropped while routing it.
pub struct RoutingDrop<'a> {
    pub snapshot: &'a NetnsSnapshot,
    pub key: RouteKey,
    pub entry: Device,
    /// What the node's routes do with it.
    pub onward: RouteDecision,
}

impl<'a> RoutingDrop<'a> {
    pub fn of(case: &Case<'a>) -> Option<Self> {
        use DropKind::{Forwarding, InputRouting, NoRoute, NotForwarding, RejectingRoute, ReversePath};
        let (state, last) = (case.state, case.last());
        let is_routing = match case.drop_kind()? {
            NoRoute | NotForwarding | ReversePath | InputRouting | RejectingRoute => true,
            // This is where IPv6 finds that forwarding is off.
            Forwarding => last.packet.sender().is_ipv6(),
            _ => false,
        };
        if !is_routing || !case.ended_in_node() || last.packet.tunnel.is_some() {
            return None;
        }
        let ingress = last.ingress?;
        let key = RouteKey { src: last.packet.sender(), dst: last.packet.tuple.dst.address, mark: last.mark, ingress };
        Some(Self {
            snapshot: case.node_snapshot()?,
            key,
            entry: Device::of(state, state.node.id, ingress),
            onward: Router::for_packet(&state.node, key, last.packet.tuple).inferred(),
        })
    }
}

impl Case<'_> {
    /// The device on which the packet's next hop has not answered. The kernel has dropped the packet, or still holds it.
    pub fn device_of_silent_neighbour(&self) -> Option<Device> {
        if let Some(kind) = self.drop_kind() {
            return self.device().filter(|_| kind == DropKind::NeighbourUnresolved);
        }
        let is_waiting = self.failure.kind == FailureKind::Unanswered && self.failure.path.end == End::InTransit;
        let last_hop = self.hops.iter().rfind(|hop| !hop.is_minor).filter(|_| is_waiting)?;
        let route = last_hop.route()?;
        let device = route.device.as_ref()?;
        let next_hop = (device.index, route.next_hop().unwrap_or(self.last().packet.wire_ends().1));
        let has_answered_since =
            self.state.netns(last_hop.netns)?.neighbours.iter().any(|entry| (entry.device, entry.address) == next_hop);
        let was_silent = self.state.snapshot(last_hop.netns)?.silent_neighbours.contains(&next_hop);
        (was_silent && !has_answered_since).then(|| device.clone())
    }
}

/// An attempt of `why` whose socket call failed at once.
pub struct Unsent<'a> {
    pub state: &'a NodeState,
    pub attempt: &'a AttemptStart,
    pub error: &'a str,
    /// What the pod's routes do with it. `None` if the pod has no address to send it from.
    pub route: Option<RouteDecision>,
}

impl<'a> Unsent<'a> {
    pub fn of(case: &ProbeCase<'a>) -> Option<Self> {
        let &ProbeCase::Untraced { state, attempt, outcome: SocketOutcome::NotSent(error) } = case else { return None };
        let netns = state.netns(attempt.netns)?;
        let dst = attempt.target.address;
        let own = netns.reachable_addresses().find(|own| own.is_ipv4() == dst.is_ipv4());
        let route = own.map(|src| {
            let key = RouteKey { src, dst, mark: 0, ingress: IfIndex::LOOPBACK };
            let query = Query { key, protocol: attempt.protocol, ports: (attempt.local_port, attempt.target.port) };
            Router { netns, query, exit: None }.inferred()
        });
        Some(Self { state, attempt, error: &error.message, route })
    }

    /// Cilium and Calico's eBPF mode balance Services in a cgroup program, which fails the call with EPERM or
    /// EHOSTUNREACH if there is no backend. A route that rejects gives the latter too.
    pub fn may_be_refused_by_balancer(&self) -> bool {
        const ERRORS: [&str; 3] = ["Operation not permitted", "No route to host", "Host is unreachable"];
        ERRORS.contains(&self.error) && self.route.as_ref().is_some_and(|route| route.device.is_some())
    }

    pub fn blame(&self, culprit: Culprit) -> Diagnosis {
        Diagnosis::from_state(Verdict::NoPath, culprit)
            .so(Effect::CannotSend)
            .note(Note::SocketSaid(self.error.to_owned()))
            .observed(Fact::SocketError(self.error.to_owned()))
    }
}
