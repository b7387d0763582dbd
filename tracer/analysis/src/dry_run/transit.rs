//! One made-up packet's way through the namespaces of a node, in the kernel's order of hooks and route lookups.

use std::net::IpAddr;

use podpath_model::{
    Action, Conntrack, DropSite, IfIndex, NetfilterHook, Netns, NetnsId, NodeState, Observer, Packet, PacketEvent, Pod,
    Point, RouteKey, Ruleset, Tuple, connection_state,
};

use super::{Connection, FirewallDrop, Trip};
use crate::{
    RouteDecision, RouteResult,
    datapaths::cilium,
    doctor::is_outside,
    expected::{self, Namespaces, is_same_family},
    firewall::{self, Fate, PacketFields, Passage},
    flow::{Direction, End, Path},
    route::{self, Router},
};

/// The kernel's names for the drops that a dry run can foresee.
const NETFILTER_DROP: &str = "NETFILTER_DROP";
const NO_ROUTE: &str = "IP_INNOROUTES";
const LOCAL_SOURCE: &str = "IP_LOCAL_SOURCE";
const REVERSE_PATH: &str = "IP_RPFILTER";
const NO_NEIGHBOUR: &str = "NEIGH_FAILED";

/// It keeps the connection's conntrack entries from one packet to the next.
pub struct Transit<'a> {
    state: &'a NodeState,
    backend: Option<IpAddr>,
    edited: Option<(NetnsId, &'a Ruleset)>,
    /// Cilium's programs pass this connection to the node's routing.
    is_left_to_node: bool,
    entries: Vec<Entry>,
    events: Vec<PacketEvent>,
    firewall_drop: Option<FirewallDrop>,
}

struct Wiring<'a> {
    inside: &'a Netns,
    interface: IfIndex,
    veth: IfIndex,
    /// The node's routing and firewall are known to get this connection. If not, only the pod's own can be tested.
    is_routed: bool,
}

struct Entry {
    netns: NetnsId,
    original: Tuple,
    reply: Tuple,
    mark: u32,
}

/// A packet inside one namespace.
struct Visit<'a> {
    netns: &'a Netns,
    event: PacketEvent,
    /// Its position among the conntrack entries.
    entry: usize,
    mark_in_doubt: u32,
}

/// Why a packet gets no further.
enum Stop {
    Dropped,
    Arrived,
    InDoubt,
}

impl<'a> Transit<'a> {
    pub fn new(state: &'a NodeState, connection: Connection, edited: Option<(NetnsId, &'a Ruleset)>) -> Self {
        let Connection { tuple, backend } = connection;
        let is_with_outside = is_outside(tuple.src.address) || is_outside(tuple.dst.address);
        // To try a command, it does no harm to suppose that a program leaves the packet to the node.
        let is_left_to_node = edited.is_some() || is_with_outside && cilium::leaves_outside_to_node(state);
        Self { state, backend, edited, is_left_to_node, entries: Vec::new(), events: Vec::new(), firewall_drop: None }
    }

    /// `None` if podpath cannot tell what would happen. A packet from another host comes in by `entry`, or else by the
    /// device that an answer would leave by.
    pub fn send(&mut self, direction: Direction, packet: Packet, entry: Option<IfIndex>) -> Option<Trip> {
        let end = match self.carry(packet, entry) {
            Ok(()) => End::Left,
            Err(Stop::Dropped) => End::Dropped,
            Err(Stop::Arrived) => End::Arrived,
            Err(Stop::InDoubt) => return None,
        };
        let events = Some(std::mem::take(&mut self.events)).filter(|events| !events.is_empty())?;
        Some(Trip { direction, path: Path::made_of(events, end), firewall_drop: self.firewall_drop.take() })
    }

    /// Returns once the packet has left the node.
    fn carry(&mut self, mut packet: Packet, entry: Option<IfIndex>) -> Result<(), Stop> {
        let (state, source) = (self.state, packet.sender());
        let ingress = match state.pod_at(source) {
            Some(pod) => {
                let Wiring { inside, interface, veth, is_routed } = self.wiring(pod, source)?;
                let sent = self.cross(inside, packet, None)?;
                packet = sent.packet;
                Some(Some(veth).filter(|_| is_routed && sent.device == Some(interface)).ok_or(Stop::InDoubt)?)
            }
            None if state.node.owns(source) => None,
            None => {
                let destination = packet.tuple.dst.address;
                match state.pod_at(destination).and_then(|pod| self.wiring(pod, destination).ok()) {
                    Some(wiring) if !wiring.is_routed => return self.deliver(&wiring, packet),
                    _ => Some(entry.or_else(|| self.way_back(packet.tuple)).ok_or(Stop::InDoubt)?),
                }
            }
        };
        let sent = self.cross(&state.node, packet, ingress)?;
        let (exit, destination) = (sent.device.ok_or(Stop::InDoubt)?, sent.packet.tuple.dst.address);
        let is_behind_exit = |pod: &&Pod| {
            pod.devices.iter().filter_map(|&veth| state.node.link(veth)).any(|veth| {
                let way_in = cilium::way_to_pod(&state.node, veth).unwrap_or(veth);
                way_in.master.unwrap_or(way_in.index) == exit
            })
        };
        let Some(pod) = state.pod_at(destination).filter(is_behind_exit) else {
            let is_ciliums = cilium::host_device(&state.node).is_some_and(|host| host.index == exit);
            let leads_to_pods = !is_ciliums && state.pods.iter().any(|pod| is_behind_exit(&pod));
            return if leads_to_pods { Err(self.drop(sent, NO_NEIGHBOUR)) } else { Ok(()) };
        };
        let wiring = self.wiring(pod, destination)?;
        self.events.extend((wiring.veth != exit).then(|| PacketEvent { device: Some(wiring.veth), ..sent.clone() }));
        self.deliver(&wiring, sent.packet)
    }

    fn deliver(&mut self, to: &Wiring<'a>, packet: Packet) -> Result<(), Stop> {
        self.cross(to.inside, packet, Some(to.interface))?;
        // The pod forwards it.
        Err(Stop::InDoubt)
    }

    fn wiring(&self, pod: &Pod, address: IpAddr) -> Result<Wiring<'a>, Stop> {
        let namespaces = Namespaces::of(self.state);
        let leg = expected::PodLeg::of(&namespaces, pod, expected::End::anywhere(address));
        let leg = leg.filter(|leg| leg.way_in().is_some()).ok_or(Stop::InDoubt)?;
        Ok(Wiring {
            inside: self.state.netns(leg.inside.id).ok_or(Stop::InDoubt)?,
            interface: leg.interface.index,
            veth: leg.veth.index,
            is_routed: self.is_left_to_node || leg.routed_by().is_some(),
        })
    }

    fn way_back(&self, tuple: Tuple) -> Option<IfIndex> {
        let key = RouteKey { src: tuple.src.address, dst: tuple.dst.address, mark: 0, ingress: IfIndex::LOOPBACK };
        let by_route = || Some(route::way_back(&self.state.node, key, tuple).device?.index);
        self.state.node.holder_of(tuple.dst.address).or_else(by_route)
    }

    /// Returns the packet as it is sent on.
    fn cross(&mut self, netns: &'a Netns, packet: Packet, ingress: Option<IfIndex>) -> Result<PacketEvent, Stop> {
        let mut visit = self.enter(netns, packet, ingress);
        if ingress.is_some() {
            let seen_by_ip = std::mem::replace(&mut visit.event.device, ingress);
            self.hook(&mut visit, NetfilterHook::INGRESS)?;
            visit.event.device = seen_by_ip;
        }
        let route = if ingress.is_some() { self.receive(&mut visit)? } else { self.originate(&mut visit)? };
        match route.winner().map(|winner| &winner.result) {
            Some(RouteResult::Forward { device, .. }) => visit.event.routed_to = Some(device.index),
            Some(RouteResult::Local { .. }) => {
                visit.event.routed_to = Some(IfIndex::LOOPBACK);
                self.hook(&mut visit, NetfilterHook::ip(NetfilterHook::INPUT))?;
                // No later event shows what NAT has made of it.
                self.events.last_mut().into_iter().for_each(|last| last.conntrack = visit.event.conntrack);
                return Err(Stop::Arrived);
            }
            _ => return Err(self.drop(visit.event, NO_ROUTE)),
        }
        if ingress.is_some() {
            self.hook(&mut visit, NetfilterHook::ip(NetfilterHook::FORWARD))?;
            visit.event.packet.ttl -= 1;
        }
        visit.event.device = visit.event.routed_to;
        self.hook(&mut visit, NetfilterHook::ip(NetfilterHook::POSTROUTING))?;
        visit.event.packet.tuple = self.translated(&visit);
        self.hook(&mut visit, NetfilterHook::EGRESS)?;
        self.events.push(visit.event.clone());
        Ok(visit.event)
    }

    /// Finds or makes the packet's conntrack entry, and gives it the destination that the entry has for it.
    fn enter(&mut self, netns: &'a Netns, packet: Packet, ingress: Option<IfIndex>) -> Visit<'a> {
        // Rules and routes see a bridge in place of its port.
        let bridge = ingress.and_then(|port| netns.bridge_of(port));
        let mut event = super::event(netns.id, packet, bridge.map(|bridge| bridge.index).or(ingress));
        if ingress.is_some() {
            self.events.push(PacketEvent {
                point: Point::Receive(Observer::Tracepoint),
                device: ingress,
                ..event.clone()
            });
        }
        let tuple = packet.tuple;
        let known = self
            .entries
            .iter()
            .position(|entry| entry.netns == netns.id && [entry.original, entry.reply].contains(&tuple));
        match known {
            Some(_) => event.connection_state = connection_state::ESTABLISHED,
            None => self.entries.push(Entry { netns: netns.id, original: tuple, reply: tuple.reversed(), mark: 0 }),
        }
        let entry = known.unwrap_or(self.entries.len() - 1);
        let Entry { original, reply, .. } = self.entries[entry];
        event.conntrack = Some(Conntrack { original, reply, is_reply: tuple != original });
        let mut visit = Visit { netns, event, entry, mark_in_doubt: 0 };
        visit.event.packet.tuple.dst = self.translated(&visit).dst;
        visit
    }

    fn translated(&self, visit: &Visit) -> Tuple {
        let entry = &self.entries[visit.entry];
        let is_reply = visit.event.conntrack.is_some_and(|tracked| tracked.is_reply);
        if is_reply { entry.original.reversed() } else { entry.reply.reversed() }
    }

    fn receive(&mut self, visit: &mut Visit) -> Result<RouteDecision, Stop> {
        self.hook(visit, NetfilterHook::ip(NetfilterHook::PREROUTING))?;
        let (netns, event) = (visit.netns, visit.event.clone());
        if netns.owns(event.packet.sender()) {
            return Err(self.drop(event, LOCAL_SOURCE));
        }
        let snapshot = self.state.snapshot(netns.id);
        if snapshot
            .and_then(|snapshot| route::failed_reverse_path(netns, snapshot, visit.key(), event.packet.tuple))
            .is_some()
        {
            return Err(self.drop(event, REVERSE_PATH));
        }
        Ok(visit.route())
    }

    /// A socket looks its route up first, and the kernel does so again after the hook.
    fn originate(&mut self, visit: &mut Visit) -> Result<RouteDecision, Stop> {
        let first = visit.route();
        let Some(device) = &first.device else { return Ok(first) };
        visit.event.routed_to = Some(device.index);
        self.hook(visit, NetfilterHook::ip(NetfilterHook::OUTPUT))?;
        visit.event.routed_to = None;
        Ok(visit.route())
    }

    fn hook(&mut self, visit: &mut Visit, hook: NetfilterHook) -> Result<(), Stop> {
        let id = visit.netns.id;
        let recorded = || self.state.snapshot(id)?.ruleset.value().map(|ruleset| &**ruleset);
        let ruleset = self.edited.filter(|(netns, _)| *netns == id).map(|(_, ruleset)| ruleset).or_else(recorded);
        let mut fields = PacketFields::of(&visit.event, visit.netns);
        fields.connection_mark = Some(self.entries[visit.entry].mark);
        fields.mark.in_doubt = visit.mark_in_doubt;
        let passage = ruleset.map(|ruleset| firewall::pass(ruleset, hook, fields, self.backend));
        let routed_bits =
            visit.netns.rules.iter().filter_map(|rule| rule.mark).fold(0, |bits, (value, _)| bits | value);
        let is_decided = |passage: &Passage| {
            passage.fate != Fate::InDoubt && (passage.bits_in_doubt | passage.fields.mark.in_doubt) & routed_bits == 0
        };
        let Some(passage) = passage.filter(is_decided) else {
            // A pod's sidecar passes the connection on as its own, so the node sees much the same packet.
            return if id == self.state.node.id { Err(Stop::InDoubt) } else { Ok(()) };
        };

        let entry = &mut self.entries[visit.entry];
        if passage.fields.is_untracked() {
            // The entry's NAT has already been applied.
            if entry.reply != entry.original.reversed() {
                return Err(Stop::InDoubt);
            }
            visit.event.connection_state = connection_state::UNTRACKED;
        }
        entry.mark = passage.fields.connection_mark.unwrap_or_default();
        match passage.translated_by.map(|rule| rule.action) {
            Some(Action::Dnat { .. }) => entry.reply.src = passage.fields.tuple().dst,
            Some(Action::Snat { address }) => {
                entry.reply.dst.address = address.or_else(|| visit.masquerade()).ok_or(Stop::InDoubt)?
            }
            _ => {}
        }
        visit.event.conntrack.iter_mut().for_each(|tracked| tracked.reply = entry.reply);
        visit.event.packet.tuple.dst = passage.fields.tuple().dst;
        (visit.event.mark, visit.mark_in_doubt) = (passage.fields.mark.value, passage.fields.mark.in_doubt);
        if passage.fate == Fate::Dropped {
            self.firewall_drop =
                Some(FirewallDrop { netns: id, hook, fields: PacketFields::of(&visit.event, visit.netns) });
            return Err(self.drop(visit.event.clone(), NETFILTER_DROP));
        }
        Ok(())
    }

    fn drop(&mut self, event: PacketEvent, reason: &str) -> Stop {
        let site = DropSite { reason: Some(reason.into()), ..DropSite::default() };
        self.events.push(PacketEvent { point: Point::Drop(site), ..event });
        Stop::Dropped
    }
}

impl Visit<'_> {
    fn key(&self) -> RouteKey {
        let PacketEvent { packet, mark, ingress, .. } = &self.event;
        RouteKey {
            src: packet.sender(),
            dst: packet.tuple.dst.address,
            mark: *mark,
            ingress: ingress.unwrap_or(IfIndex::LOOPBACK),
        }
    }

    fn route(&self) -> RouteDecision {
        Router::for_packet(self.netns, self.key(), self.event.packet.tuple).inferred()
    }

    fn masquerade(&self) -> Option<IpAddr> {
        let own = self.netns.reachable_addresses().filter(|&own| is_same_family(own, self.event.packet.sender()));
        own.min_by_key(|&own| self.netns.holder_of(own) != self.event.routed_to)
    }
}
