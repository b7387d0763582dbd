//! Turns a packet's path into hops: devices, translations, route decisions, tunnels and the drop.
//!
//! The path is cut into legs, in each of which the packet is routed at most once: one for every namespace it visits,
//! and one more for the outer packet of a tunnel.

use podpath_model::*;

use crate::{
    Address, Basis, Device, Hop, HopStep, LinkDetails, NamedAddress, PlaceKind, applied_by,
    datapaths::cilium,
    flow::{Direction, DropDetails, End, Flow, Path, PathStep, subinterface_taking},
    names::netns_name,
    route::{Query, Router},
};

/// With the rules and programs that acted, which takes a search of the rules.
pub fn hops_with_rules(state: &NodeState, flow: &Flow, direction: Direction, path: &Path) -> Vec<Hop> {
    let mut hops = hops(state, flow, direction, path);
    applied_by::fill_in(state, path, &mut hops);
    hops
}

pub fn hops(state: &NodeState, flow: &Flow, direction: Direction, path: &Path) -> Vec<Hop> {
    let netns = path.first().netns.unwrap_or(state.node.id);
    let mut builder = HopBuilder { state, flow, direction, path, netns, tuple: path.first_tuple(), hops: Vec::new() };
    builder.unseen_start();
    for leg in path.steps.chunk_by(|before, after| !starts_leg(state, &before.event, &after.event)) {
        builder.leg(leg);
    }
    builder.hand_to_subinterface(path.last());
    // No event comes from inside the pod after a redirect, so only the reply shows that the packet got there.
    if path.end == End::InTransit && flow.failure.is_none() && flow.reply.path.is_some() {
        builder.redirect_into_pod(state.pod_at(builder.tuple.dst.address).and_then(|pod| pod.netns));
    }
    builder.hops
}

fn starts_leg(state: &NodeState, before: &PacketEvent, after: &PacketEvent) -> bool {
    let is_at_tunnel = |event: &PacketEvent| {
        event.netns.zip(event.device).and_then(|(netns, device)| state.role(netns, device)) == Some(Role::Tunnel)
    };
    match (&before.point, &after.point) {
        (Point::Transmit(_), Point::Receive(_)) => true,
        (Point::Transmit(_), _) if is_at_tunnel(before) => true,
        // IPVS takes the packet as the node's own, and routes it anew.
        (Point::Netfilter { hook, .. }, _)
            if hook.is_ip()
                && hook.number == NetfilterHook::INPUT
                && before.packet.tuple.dst != after.packet.tuple.dst =>
        {
            true
        }
        (_, Point::Receive(_)) => before.netns != after.netns || before.packet.tunnel != after.packet.tunnel,
        _ if is_encrypted_between(before, after) => true,
        _ => after.netns.is_some_and(|netns| Some(netns) != before.netns),
    }
}

/// An IPsec policy encrypts a packet without sending it into a device.
fn is_encrypted_between(before: &PacketEvent, after: &PacketEvent) -> bool {
    before.packet.tunnel != after.packet.tunnel
        && after.packet.tunnel.is_some_and(|outer| outer.encapsulation.is_encrypted())
}

/// Whether a packet at this point has been routed already.
fn is_past_routing(event: &PacketEvent) -> bool {
    match event.point {
        Point::Receive(_) | Point::Encapsulate => false,
        Point::Netfilter { hook, .. } => !hook.precedes_routing() && hook.is_ip(),
        Point::Transmit(_) | Point::Decapsulate | Point::Drop(_) => true,
    }
}

struct HopBuilder<'a> {
    state: &'a NodeState,
    flow: &'a Flow,
    direction: Direction,
    path: &'a Path,
    netns: NetnsId,
    /// As translated so far.
    tuple: Tuple,
    hops: Vec<Hop>,
}

impl<'a> HopBuilder<'a> {
    fn push(&mut self, step: HopStep, basis: Basis) -> &mut Hop {
        let place = if self.netns == self.state.node.id { PlaceKind::Node } else { PlaceKind::Pod };
        let hop = Hop::new(self.direction, place, netns_name(self.state, self.netns), self.netns, step);
        self.hops.push_mut(Hop { basis, ..hop })
    }

    /// An event that has no device gets one without a name.
    fn device(&self, index: Option<IfIndex>) -> Device {
        index.map_or(Device { index: IfIndex(0), name: String::new() }, |index| {
            Device::of(self.state, self.netns, index)
        })
    }

    /// The hops before the first event, as far as the packet shows where it came from.
    fn unseen_start(&mut self) {
        let first = self.path.first();
        if self.netns == self.state.node.id
            && let Some((inside, link)) = self.sent_without_veth(first)
        {
            let node = std::mem::replace(&mut self.netns, inside);
            self.push(HopStep::Out { device: link.into(), packet: self.tuple }, Basis::Inferred);
            self.netns = node;
            return;
        }
        if cilium::is_turned_round(self.state, first) {
            return;
        }
        let was_seen_entering = matches!(first.point, Point::Receive(_));
        let Some(entry) = (if was_seen_entering { first.device } else { first.ingress }) else { return };
        let on_bridge = || {
            self.state
                .pod_at(self.tuple.src.address)
                .filter(|_| self.state.role(self.netns, entry) == Some(Role::Bridge))
        };
        let pod = self.state.pod_behind(entry).or_else(on_bridge).filter(|_| self.netns == self.state.node.id);
        if let Some((inside, &veth)) = pod.and_then(|pod| pod.netns.zip(pod.devices.first())) {
            let node = std::mem::replace(&mut self.netns, inside);
            let device = self.device(self.state.link(node, veth).and_then(|link| link.peer).map(|peer| peer.index));
            self.push(HopStep::Out { device, packet: self.tuple }, Basis::Inferred);
            self.netns = node;
        }
        if !was_seen_entering {
            self.push(HopStep::In { device: self.device(Some(entry)), packet: self.tuple }, Basis::Observed);
        }
    }

    /// The pod and its device, if that can hand this packet straight to a device of the node: a subinterface, or a
    /// netkit device whose program redirects it.
    fn sent_without_veth(&self, event: &PacketEvent) -> Option<(NetnsId, &'a Link)> {
        let source = self.path.first().packet.sender();
        if let Some(subinterface) = self.state.subinterface_with(source) {
            return Some(subinterface);
        }
        let was_received = matches!(event.point, Point::Receive(_)) || event.ingress.is_some();
        let inside = self.state.netns(self.state.pod_at(source).filter(|_| !was_received)?.netns?)?;
        let link = inside.link(inside.holder_of(source)?).filter(|link| link.kind == LinkKind::Netkit)?;
        Some((inside.id, link))
    }

    /// Adds the hop into the pod whose subinterface takes this packet from the NIC, and returns whether there is one.
    fn hand_to_subinterface(&mut self, received: &PacketEvent) -> bool {
        let Some((netns, link)) = subinterface_taking(received, self.state) else { return false };
        self.netns = netns;
        self.push(HopStep::In { device: link.into(), packet: self.tuple }, Basis::Inferred);
        true
    }

    /// A packet that gets from a device of the node into a pod without being sent was put there by `bpf_redirect_peer`.
    fn redirect_into_pod(&mut self, netns: Option<NetnsId>) {
        let last = self.hops.iter().rfind(|hop| !hop.is_minor);
        let was_received =
            last.is_some_and(|hop| matches!(hop.step, HopStep::In { .. }) && hop.netns == self.state.node.id);
        let pod = netns.and_then(|netns| self.state.pod_in(netns)).filter(|_| was_received);
        let inside = pod.and_then(|pod| self.state.far_end(self.netns, *pod.devices.first()?));
        if let Some((inside, netns)) = inside.zip(netns) {
            self.push(HopStep::Redirect { device: inside.into() }, Basis::Inferred);
            self.netns = netns;
            self.push(HopStep::In { device: inside.into(), packet: self.tuple }, Basis::Inferred);
        }
    }

    fn leg(&mut self, leg: &[PathStep]) {
        let first = &leg[0].event;
        if first.netns.is_some_and(|netns| netns != self.netns)
            && !matches!(first.point, Point::Receive(_))
            && !self.step_before(leg).is_some_and(|before| self.hand_to_subinterface(&before.event))
        {
            self.redirect_into_pod(first.netns);
        }
        self.netns = first.netns.unwrap_or(self.netns);
        let encapsulates =
            leg.iter().all(|step| step.event.point != Point::Encapsulate) && first.packet.tunnel.is_some();
        if encapsulates && let Some(before) = self.tunnel_before(leg) {
            let device = self.device(before.event.device.filter(|_| matches!(before.event.point, Point::Transmit(_))));
            self.push(HopStep::Encapsulate { device, tunnel: first.packet.tunnel }, Basis::Observed);
        }
        let routing = leg.iter().position(|step| is_past_routing(&step.event)).unwrap_or(leg.len());
        let source = if first.packet.sender() == first.packet.tuple.src.address {
            self.tuple.src.address
        } else {
            first.packet.sender()
        };
        for (index, step) in leg.iter().enumerate() {
            self.translate_destination(step.event.packet.tuple.dst);
            if index == routing {
                self.route(leg, routing, source);
            }
            self.translate_source(step.event.packet.tuple.src);
            self.step(step, leg);
        }
        let is_last = std::ptr::eq(&*leg[leg.len() - 1].event, self.path.last());
        if routing == leg.len() {
            // Nothing after NAT was seen, but the reply has shown where the request went.
            if is_last && self.direction == Direction::Request && first.packet.tunnel.is_none() {
                self.translate_destination(self.flow.destination());
            }
            self.route(leg, routing, source);
        }
        let last = &leg[leg.len() - 1].event;
        let decapsulates =
            matches!(first.point, Point::Receive(_)) && !is_last && !matches!(last.point, Point::Transmit(_));
        if decapsulates && last.packet.tunnel.is_some() && leg.iter().all(|step| step.event.point != Point::Decapsulate)
        {
            self.push(HopStep::Decapsulate { tunnel: last.packet.tunnel }, Basis::Observed);
        }
    }

    fn step_before(&self, leg: &[PathStep]) -> Option<&'a PathStep> {
        self.path.steps.iter().take_while(|step| !std::ptr::eq(*step, &leg[0])).last()
    }

    /// The transmission into a tunnel that this leg follows, or the last step before a policy encrypted the packet.
    fn tunnel_before(&self, leg: &[PathStep]) -> Option<&'a PathStep> {
        let before = self.step_before(leg)?;
        ((matches!(before.event.point, Point::Transmit(_)) || is_encrypted_between(&before.event, &leg[0].event))
            && !matches!(leg[0].event.point, Point::Receive(_))
            && before.event.netns == leg[0].event.netns)
            .then_some(before)
    }

    fn translate_destination(&mut self, to: Endpoint) {
        let from = std::mem::replace(&mut self.tuple.dst, to);
        if from != to {
            let protocol = self.tuple.protocol;
            let to = if to == self.flow.destination() {
                self.flow.server()
            } else {
                NamedAddress { address: Address::of(to, protocol), name: None }
            };
            self.push(HopStep::Dnat { from: Address::of(from, protocol), to, at_socket: false }, Basis::Observed);
        }
    }

    fn translate_source(&mut self, to: Endpoint) {
        let from = std::mem::replace(&mut self.tuple.src, to);
        if from != to {
            let protocol = self.tuple.protocol;
            self.push(
                HopStep::Snat { from: Address::of(from, protocol), to: Address::of(to, protocol) },
                Basis::Observed,
            );
        }
    }

    /// `leg[routing]`, if there is one, is the first step after routing. `source` is the sender before SNAT.
    fn route(&mut self, leg: &[PathStep], routing: usize, source: std::net::IpAddr) {
        let Some(netns) = self.state.netns(self.netns) else { return };
        let (before, after) = leg.split_at(routing);
        let nearest = after.first().or(before.last()).map_or(self.path.last(), |step| &*step.event);
        let sent = after.iter().map(|step| &*step.event).find(|event| matches!(event.point, Point::Transmit(_)));
        let tunnel = self.tunnel_before(leg);
        let observed = (before.iter().rev().chain(tunnel).find_map(|step| step.route_after.as_deref()))
            .or_else(|| after.iter().find_map(|step| step.route_before.as_deref()))
            .filter(|decision| sent.is_none_or(|sent| sent.packet.wire_ends().1 == decision.key.dst));

        if netns.id == self.state.node.id && tunnel.is_none() {
            match self.sent_without_veth(&leg[0].event).map(|(_, link)| link.kind) {
                Some(LinkKind::Netkit) => {
                    if let Some(sent) = sent {
                        self.push(HopStep::Redirect { device: self.device(sent.device) }, Basis::Inferred);
                    }
                    return;
                }
                // It is routed here only if it has come back in, addressed to the node.
                Some(LinkKind::Macvlan | LinkKind::Vlan | LinkKind::Ipvlan { is_routed: false })
                    if !matches!(leg[0].event.point, Point::Receive(_)) =>
                {
                    return;
                }
                _ => {}
            }
        }
        let bridge = sent
            .and_then(|sent| netns.link(sent.device?)?.master)
            .filter(|&master| matches!(self.state.role(netns.id, master), Some(Role::Bridge | Role::OpenVswitch)));
        if let Some(bridge) = bridge {
            self.push(HopStep::Bridge { device: self.device(Some(bridge)) }, Basis::Inferred);
            return;
        }
        // Forwarding takes one off the TTL.
        let entry = Some(&leg[0].event).filter(|entry| matches!(entry.point, Point::Receive(_)) && observed.is_none());
        if let Some(sent) = sent.filter(|sent| entry.is_some_and(|entry| entry.packet.ttl == sent.packet.ttl)) {
            self.push(HopStep::Redirect { device: self.device(sent.device) }, Basis::Inferred);
            return;
        }
        let exit = sent.map_or(nearest.routed_to, |sent| sent.device);
        let outer = nearest.packet.tunnel;
        let query = Query {
            key: observed.map_or_else(
                || RouteKey {
                    src: outer.map_or(source, |outer| outer.src.address),
                    dst: outer.map_or(self.tuple.dst.address, |outer| outer.dst.address),
                    mark: nearest.mark,
                    ingress: (if matches!(nearest.point, Point::Receive(_)) {
                        nearest.device
                    } else {
                        nearest.ingress
                    })
                    .filter(|_| tunnel.is_none())
                    .unwrap_or(IfIndex::LOOPBACK),
                },
                |decision| decision.key,
            ),
            protocol: outer.map_or(self.tuple.protocol, Tunnel::protocol),
            ports: outer.map_or((self.tuple.src.port, self.tuple.dst.port), |outer| (outer.src.port, outer.dst.port)),
        };
        // Without kprobes or a reply, only the lookup shows that a queued packet was translated.
        if outer.is_none() && query.key.dst != self.tuple.dst.address {
            let from = Address::of(self.tuple.dst, self.tuple.protocol);
            let to = NamedAddress { address: Address { ip: query.key.dst, port: None }, name: None };
            self.push(HopStep::Dnat { from, to, at_socket: false }, Basis::Observed);
        }
        let in_node = netns.id == self.state.node.id;
        let is_delivery = netns.owns(query.key.dst) && sent.is_none();
        let was_routed = exit.is_some() || is_delivery && self.path.end != End::Dropped;
        let router = Router { netns, query, exit };
        let decision = match observed {
            Some(decision) => router.observed(decision),
            None if in_node && was_routed => router.inferred(),
            None => return,
        };
        // A program may lower the TTL as forwarding does, and send the packet where no route leads.
        if let Some(sent) = sent.filter(|sent| decision.tables.is_empty() && cilium::may_redirect(self.state, sent)) {
            self.push(HopStep::Redirect { device: self.device(sent.device) }, Basis::Inferred);
            return;
        }
        // A pod's own routing, and the receipt of a tunnel's outer packet, seldom matter.
        let is_minor = decision.device.is_some() && (!in_node || is_delivery && outer.is_some());
        let basis = decision.basis;
        self.push(HopStep::Route(decision), basis).is_minor = is_minor;
    }

    fn step(&mut self, step: &PathStep, leg: &[PathStep]) {
        let event = &step.event;
        let (device, packet) = (self.device(event.device), self.tuple);
        let tunnel = leg.iter().find_map(|step| step.event.packet.tunnel);
        let (hop_step, seen_by) = match &event.point {
            Point::Receive(observer) => (HopStep::In { device, packet }, *observer),
            Point::Transmit(observer) => (HopStep::Out { device, packet }, *observer),
            Point::Netfilter { hook, .. } => {
                (HopStep::Netfilter { hook: *hook, verdict: step.verdict }, Observer::Kprobe)
            }
            Point::Encapsulate => (HopStep::Encapsulate { device, tunnel }, Observer::Kprobe),
            Point::Decapsulate => (HopStep::Decapsulate { tunnel }, Observer::Kprobe),
            // The packet arrived, and its protocol freed it as a duplicate.
            Point::Drop(_) if self.path.end != End::Dropped && self.flow.failure.is_none() => return,
            Point::Drop(site) => (
                HopStep::Drop { details: DropDetails::of(site), device: event.device.map(|_| device) },
                Observer::Tracepoint,
            ),
        };
        let microseconds = event.time.since(self.path.first().time).as_micros() as u64;
        let is_at_device = matches!(hop_step, HopStep::In { .. } | HopStep::Out { .. } | HopStep::Drop { .. });
        let link = event.device.filter(|_| is_at_device).map(|device| LinkDetails {
            device_kind: self.state.device_kind(self.netns, device),
            frame: event.frame,
            length: event.packet.wire_length(),
            ttl: event.packet.ttl,
        });
        if seen_by == Observer::Inferred {
            self.push(hop_step, Basis::Inferred).link = link;
            return;
        }
        let hop = self.push(hop_step, Basis::Observed);
        (hop.seen_by, hop.microseconds, hop.link) = (Some(seen_by), Some(microseconds), link);
        hop.is_minor = matches!(hop.step, HopStep::Netfilter { verdict, .. } if verdict != Some(HookResult::Drop));
    }
}
