//! A node's namespaces as they would be after some commands, so that advice can be tried before it is given.

use std::net::IpAddr;

use ipnet::IpNet;
use podpath_model::{
    FdbEntry, IfIndex, Link, LinkAddress, LinkKind, Neighbour, Netns, NetnsId, NextHop, NodeState, Pod, Role, Route,
    RouteKind, Rule, RuleAction, TableId,
};

use super::is_same_family;
use crate::{Command, Edit, RoutingRule, RuleSelector, Site, names::sysctl_name};

pub struct Namespaces<'a> {
    pub state: &'a NodeState,
    /// Copies of the namespaces that a command has changed.
    edited: Vec<Netns>,
    sysctls: Vec<(String, i64)>,
}

impl<'a> Namespaces<'a> {
    pub fn of(state: &'a NodeState) -> Self {
        Self { state, edited: Vec::new(), sysctls: Vec::new() }
    }

    pub fn get(&self, id: NetnsId) -> Option<&Netns> {
        self.edited.iter().find(|netns| netns.id == id).or_else(|| self.state.netns(id))
    }

    pub fn node(&self) -> &Netns {
        self.get(self.state.node.id).unwrap_or(&self.state.node)
    }

    /// One of the node's, by its path under `/proc/sys/net`. `None` if it was not read.
    pub fn sysctl(&self, path: &str) -> Option<i64> {
        let name = sysctl_name(path);
        let edited = self.sysctls.iter().rfind(|(edited, _)| *edited == name).map(|(_, value)| *value);
        edited.or_else(|| self.state.snapshot(self.state.node.id)?.sysctl(path))
    }

    /// The pod on this node that has the address, or was given it by the CNI.
    pub fn pod_with(&self, address: IpAddr) -> Option<&'a Pod> {
        let was_given_it = |pod: &&Pod| pod.assigned.iter().any(|assigned| assigned.address.addr() == address);
        self.state.pod_at(address).or_else(|| self.state.pods.iter().find(was_given_it))
    }

    /// The devices that lead off the node by themselves: no dummies, and no members of a bond or bridge.
    pub fn uplinks(&self) -> impl Iterator<Item = &Link> {
        let is_uplink = |link: &&Link| self.state.role(self.state.node.id, link.index) == Some(Role::Uplink);
        self.node().links.iter().filter(is_uplink).filter(|link| !link.is_dummy && link.master.is_none())
    }

    /// Whether the address is in one of the device's subnets, and so needs no gateway.
    pub fn is_on_link(&self, device: IfIndex, address: IpAddr) -> bool {
        self.subnets(device, address).any(|subnet| subnet.contains(&address))
    }

    /// The subnets of a device of the node, in one address family.
    pub fn subnets(&self, device: IfIndex, family_of: IpAddr) -> impl Iterator<Item = IpNet> {
        let held = self.node().addresses.iter().filter(move |held| held.device == device).map(|held| held.address);
        held.filter(move |subnet| is_same_family(subnet.addr(), family_of) && !is_ipv6_link_local(subnet.addr()))
    }

    /// Does to the copies what the kernel would do.
    pub fn run(&mut self, command: &Command) {
        if let Edit::SetSysctl { name, value } = &command.edit {
            return self.sysctls.push((name.clone(), *value));
        }
        let id = match &command.site {
            Site::Node(_) => Some(self.state.node.id),
            Site::Pod(name) => self.state.pods.iter().find(|pod| pod.label() == *name).and_then(|pod| pod.netns),
        };
        let Some(mut netns) = id.and_then(|id| self.get(id)).cloned() else { return };
        apply(&mut netns, &command.edit);
        self.edited.retain(|edited| edited.id != netns.id);
        self.edited.push(netns);
    }
}

fn is_ipv6_link_local(address: IpAddr) -> bool {
    matches!(address, IpAddr::V6(v6) if v6.is_unicast_link_local())
}

pub(super) fn apply(netns: &mut Netns, edit: &Edit) {
    let link = |links: &[Link], index| links.iter().position(|link| link.index == index);
    match edit {
        Edit::SetLinkUp { device } => {
            if let Some(position) = link(&netns.links, device.index) {
                netns.links[position].up = true;
                netns.links[position].has_carrier = true;
                if let Some(master) = netns.links[position].master.and_then(|master| link(&netns.links, master)) {
                    netns.links[master].has_carrier = true;
                }
            }
            let held: Vec<_> = netns.addresses.iter().filter(|held| held.device == device.index).copied().collect();
            held.into_iter().for_each(|held| add_subnet_route(netns, held));
        }
        Edit::SetMaster { device, bridge } => {
            if let Some(position) = link(&netns.links, device.index) {
                netns.links[position].master = Some(bridge.index);
            }
        }
        Edit::SetMac { device, mac } => {
            if let Some(position) = link(&netns.links, device.index) {
                netns.links[position].mac = Some(*mac);
            }
        }
        Edit::AddAddress { address, device } => {
            let held = LinkAddress { device: device.index, address: *address };
            netns.addresses.push(held);
            netns.routes.push(local_route(address.addr(), device.index));
            add_subnet_route(netns, held);
        }
        Edit::AddLocalRoute { address, device } => netns.routes.push(local_route(*address, device.index)),
        Edit::AddRoute { prefix, gateway, device, table } => {
            netns.routes.push(route(*table, *prefix, device.index, *gateway))
        }
        Edit::DeleteRoute { prefix, table, metric, .. } => {
            let is_it = |route: &Route| (route.dst, route.table, route.metric) == (*prefix, *table, *metric);
            if let Some(first) = netns.routes.iter().position(is_it) {
                netns.routes.remove(first);
            }
        }
        Edit::AddRule(rule) => {
            let position = netns.rules.partition_point(|other| other.priority <= rule.priority);
            netns.rules.insert(position, kernel_rule(rule));
        }
        Edit::DeleteRule(rule) => netns.rules.retain(|other| other != rule),
        Edit::SetNeighbour { address, mac, device } => {
            netns.neighbours.retain(|entry| (entry.device, entry.address) != (device.index, *address));
            netns.neighbours.push(Neighbour { device: device.index, address: *address, mac: *mac, permanent: true });
        }
        Edit::SetFdbEntry { mac, device, remote } => {
            let fdb = netns.fdb.get_or_insert_default();
            fdb.retain(|entry| (entry.device, entry.mac) != (device.index, *mac));
            fdb.push(FdbEntry { device: device.index, mac: *mac, remote: *remote });
        }
        // No condition of a leg depends on the others.
        _ => {}
    }
}

fn add_subnet_route(netns: &mut Netns, held: LinkAddress) {
    let is_switch_port =
        netns.link(held.device).is_some_and(|link| link.kind != LinkKind::Bridge && link.master.is_some());
    if held.address.prefix_len() < held.address.max_prefix_len() && !is_switch_port {
        netns.routes.push(route(TableId::MAIN, held.address.trunc(), held.device, None));
    }
}

fn route(table: TableId, dst: IpNet, device: IfIndex, gateway: Option<IpAddr>) -> Route {
    let next_hops = vec![NextHop { device, gateway }];
    Route { table, dst, metric: 0, kind: RouteKind::Unicast, next_hops, protocol: 0, is_onlink: gateway.is_some() }
}

fn local_route(address: IpAddr, device: IfIndex) -> Route {
    Route { kind: RouteKind::Local, ..route(TableId::LOCAL, address.into(), device, None) }
}

fn kernel_rule(rule: &RoutingRule) -> Rule {
    let all = IpNet::new_assert(rule.family.anywhere(), 0);
    let plain = Rule::new(rule.priority, all, RuleAction::Lookup(rule.table));
    match rule.selector {
        Some(RuleSelector::From(address)) => Rule { src: address.into(), ..plain },
        Some(RuleSelector::To(address)) => Rule { dst: Some(address.into()), ..plain },
        Some(RuleSelector::Fwmark(bits)) => Rule { mark: Some((bits, bits)), ..plain },
        None => plain,
    }
}
