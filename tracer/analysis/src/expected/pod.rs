//! How a pod is wired to its node.

use std::net::IpAddr;

use podpath_model::{
    AssignedAddress, Endpoint, IfIndex, Link, LinkKind, NetfilterHook, Netns, PacketEvent, Pod, RouteKey, Tuple,
};

use super::{End, Namespaces, is_same_family, look_up};
use crate::{
    Command, Culprit, Diagnosis, Edit, Effect, RouteDecision, Site, Verdict,
    datapaths::{branch_eni::BranchEni, cilium, cni, ovn},
    dry_run,
    firewall::{self, CandidateRule, PacketFields},
    route::Query,
};

pub struct PodLeg<'a> {
    pub namespaces: &'a Namespaces<'a>,
    pub pod: &'a Pod,
    pub end: End,
    /// The pod's own namespace.
    pub inside: &'a Netns,
    /// The pod's end of its veth.
    pub interface: &'a Link,
    /// The node's end.
    pub veth: &'a Link,
}

impl<'a> PodLeg<'a> {
    pub fn of(namespaces: &'a Namespaces<'a>, pod: &'a Pod, end: End) -> Option<Self> {
        let inside = namespaces.get(pod.netns?)?;
        let veths = pod.devices.iter().filter_map(|&device| namespaces.node().link(device));
        let mut pairs = veths.filter_map(|veth| Some((veth, inside.link(veth.peer?.index)?)));
        let (veth, interface) = match inside.holder_of(end.address) {
            Some(holder) => pairs.find(|(_, interface)| interface.index == holder)?,
            // With several interfaces, nothing says which one has lost the address.
            None => pairs.next().filter(|_| pod.devices.len() == 1)?,
        };
        Some(Self { namespaces, pod, end, inside, interface, veth })
    }

    pub fn node(&self) -> &'a Netns {
        self.namespaces.node()
    }

    pub fn node_name(&self) -> String {
        self.namespaces.state.name.clone()
    }

    pub fn assigned(&self) -> Option<&'a AssignedAddress> {
        self.pod.assigned.iter().find(|assigned| assigned.address.addr() == self.end.address)
    }

    /// The Linux bridge that the veth is a port of, or else should be: the one whose subnet has the pod's address, or
    /// that the other pods of the pod's subnet are on.
    pub fn bridge(&self) -> Option<&'a Link> {
        let node = self.node();
        let bridge = |index: IfIndex| node.link(index).filter(|link| link.kind == LinkKind::Bridge);
        if let Some(master) = self.veth.master {
            return bridge(master);
        }
        // A routed pod has a host address, and no subnet to share.
        let subnet =
            self.inside.addresses.iter().map(|held| held.address).find(|held| held.addr() == self.end.address)?;
        if subnet.prefix_len() == subnet.max_prefix_len() {
            return None;
        }
        let by_address =
            node.addresses.iter().filter(|held| held.address.trunc() == subnet.trunc()).map(|held| held.device);
        let by_sibling = self.siblings().filter_map(|other| {
            let inside = self.namespaces.get(other.netns?)?;
            let held = inside.addresses.iter().find(|held| subnet.contains(&held.address.addr()))?;
            let veth = inside.link(held.device)?.peer?.index;
            node.link(veth).filter(|_| other.devices.contains(&veth))?.master
        });
        by_address.chain(by_sibling).find_map(bridge)
    }

    /// A sandbox with a network stack of its own, such as gVisor, takes every address and route off the interface.
    pub fn has_own_stack(&self) -> bool {
        let has_address = self.inside.addresses.iter().any(|held| held.device == self.interface.index);
        let is_pinned = self.inside.neighbours.iter().any(|entry| entry.permanent);
        let as_read = self.namespaces.state.link(self.inside.id, self.interface.index);
        !has_address && !is_pinned && as_read.is_some_and(|interface| interface.up)
    }

    pub fn siblings(&self) -> impl Iterator<Item = &'a Pod> {
        self.namespaces.state.pods.iter().filter(|other| other.netns != self.pod.netns)
    }

    /// The device that the node routes the pod's packets in and out by. `None` if the node's routing is not known to
    /// carry them: a tc program may redirect them, or the pod may hang on a switch that reaches another router.
    pub fn routed_by(&self) -> Option<&'a Link> {
        let state = self.namespaces.state;
        if !cni::is_left_to_routing(state, self.pod, self.veth) || ovn::lost_port(self).is_some() {
            return None;
        }
        let Some(bridge) = self.bridge() else { return self.veth.master.is_none().then_some(self.veth) };
        let mut ports = self.node().links.iter().filter(|link| link.master == Some(bridge.index));
        ports.all(|port| state.pod_behind(port.index).is_some()).then_some(bridge)
    }

    /// The device that the node's routing sends the pod's packets by, even if a program takes them from there.
    pub fn way_in(&self) -> Option<&'a Link> {
        self.routed_by().or_else(|| cilium::way_to_pod(self.node(), self.veth))
    }

    /// The lookup that the pod makes for the other end.
    pub fn outward_query(&self) -> Query {
        let End { address, dialled, protocol, ports: (other_port, own_port), .. } = self.end;
        let mark = self.outward_mark().map_or(0, |(mark, _)| mark);
        Query {
            key: RouteKey { src: address, dst: dialled, mark, ingress: IfIndex::LOOPBACK },
            protocol,
            ports: (own_port, other_port),
        }
    }

    /// The mark that the pod's own firewall gives its packets, and the rule that does, if its routing goes by marks.
    pub fn outward_mark(&self) -> Option<(u32, CandidateRule<'a>)> {
        let End { address, dialled, protocol, ports: (other_port, own_port), .. } = self.end;
        self.inside.rules.iter().find(|rule| rule.mark.is_some())?;
        let ruleset = self.namespaces.state.snapshot(self.inside.id)?.ruleset.value()?;
        let (src, dst) = (Endpoint { address, port: own_port }, Endpoint { address: dialled, port: other_port });
        let event = dry_run::first_event(self.inside.id, Tuple { protocol, src, dst });
        let fields = PacketFields::of(&PacketEvent { routed_to: Some(self.interface.index), ..event }, self.inside);
        let passage = firewall::pass(ruleset, NetfilterHook::ip(NetfilterHook::OUTPUT), fields, None);
        Some((passage.fields.mark.value, passage.marked_by?))
    }

    pub fn outward_route(&self) -> RouteDecision {
        look_up(self.inside, self.outward_query())
    }

    /// The lookup that the node makes for packets to the pod.
    pub fn inward_query(&self) -> Query {
        let state = self.namespaces.state;
        // Packets to and from a strict branch ENI's pod cross the VPC, even within the node.
        if let Some(branch) = BranchEni::strict(state, self.pod) {
            return self.end.towards(branch.vlan.index);
        }
        let sender = self.namespaces.pod_with(self.end.other).filter(|pod| BranchEni::strict(state, pod).is_none());
        self.end.towards(sender.and_then(|pod| pod.devices.first().copied()).unwrap_or(IfIndex::LOOPBACK))
    }

    pub fn inward_route(&self) -> RouteDecision {
        look_up(self.node(), self.inward_query())
    }

    /// The gateway that the pod should have: the CNI's, or else that of the pods which are wired alike.
    pub fn expected_gateway(&self) -> Option<IpAddr> {
        let on_bridge = || Some(self.namespaces.subnets(self.bridge()?.index, self.end.address).next()?.addr());
        let pinned = || {
            let mut entries =
                self.inside.neighbours.iter().filter(|entry| entry.permanent && entry.device == self.interface.index);
            entries.find(|entry| is_same_family(entry.address, self.end.address)).map(|entry| entry.address)
        };
        // The AWS CNI's result names no gateway, and Calico's none that is in use.
        self.assigned()
            .and_then(|assigned| assigned.gateway)
            .or_else(on_bridge)
            .or_else(pinned)
            .or_else(|| self.siblings_gateway())
    }

    pub fn siblings_gateway(&self) -> Option<IpAddr> {
        let is_wired_alike = |other: &&Pod| {
            let veth = other.devices.first().and_then(|&device| self.node().link(device));
            veth.is_some_and(|veth| veth.master == self.veth.master)
        };
        let gateway_of = |other: &Pod| {
            let defaults = self.namespaces.get(other.netns?)?.routes.iter().filter(|route| route.is_default());
            defaults
                .filter_map(|route| route.next_hops.first()?.gateway)
                .find(|&gateway| is_same_family(gateway, self.end.address))
        };
        self.siblings().filter(is_wired_alike).find_map(gateway_of)
    }

    /// The pod's gateway, if the node has to answer ARP for it by proxy.
    pub fn proxied_gateway(&self) -> Option<IpAddr> {
        let gateway =
            self.outward_route().next_hop().filter(|gateway| gateway.is_ipv4() && cni::uses_proxy_arp(self.veth))?;
        let is_pinned = self.inside.neighbours.iter().any(|entry| entry.permanent && entry.address == gateway);
        (!is_pinned && !self.node().owns(gateway)).then_some(gateway)
    }

    pub fn in_pod(&self, edit: Edit) -> Command {
        Command { site: Site::Pod(self.pod.label()), edit }
    }

    pub fn on_node(&self, edit: Edit) -> Command {
        Command { site: Site::Node(self.node_name()), edit }
    }

    pub fn blame(&self, culprit: Culprit) -> Diagnosis {
        Diagnosis::from_state(Verdict::Dropped, culprit).so(Effect::CutOff { pod: self.pod.label() })
    }
}
