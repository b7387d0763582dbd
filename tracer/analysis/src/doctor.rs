//! Faults that the node's state proves by itself, with no traffic.

use std::net::IpAddr;

use podpath_model::{Link, LinkKind, NetnsSnapshot, NodeState, Pod, Protocol, Role, TableUse};

use super::{
    Finding, Verdict,
    case::bare_finding,
    causes::{bridge, conntrack, eni, link, mac, no_path, routing},
    finding::Explanation,
};

/// A table this full, in percent, is about to drop packets.
const NEARLY_FULL: i64 = 90;

/// The node's own faults first, then each pod's. The state must hold a snapshot of the node.
pub fn examine(state: &NodeState) -> Vec<Finding> {
    let Some(snapshot) = state.snapshot(state.node.id) else { return Vec::new() };
    let doctor = Doctor { state, snapshot };
    let of_node = doctor
        .switches()
        .into_iter()
        .chain(doctor.tables())
        .chain(doctor.tunnel_mtus())
        .map(|fault| (state.name.clone(), fault));
    let of_pods = state.pods.iter().flat_map(|pod| doctor.pod(pod).into_iter().map(|fault| (pod.label(), fault)));
    let finding = |(source, fault)| {
        bare_finding(state, (source, "any".to_owned()), Protocol::Tcp, "from the node's state".to_owned(), fault)
    };
    of_node.chain(of_pods).map(finding).collect()
}

/// Whether the state shows a fault of this pod's own.
pub fn is_cut_off(state: &NodeState, pod: &Pod) -> bool {
    state.snapshot(state.node.id).is_some_and(|snapshot| !Doctor { state, snapshot }.pod(pod).is_empty())
}

struct Doctor<'a> {
    state: &'a NodeState,
    snapshot: &'a NetnsSnapshot,
}

impl Doctor<'_> {
    /// The pod's veth, unless a tc program there may carry its traffic past the node's routing.
    fn routed_veth(&self, pod: &Pod) -> Option<&Link> {
        let veth = self.state.node.link(*pod.devices.first()?)?;
        (pod.eni.is_some() || self.snapshot.tc_programs.items().all(|program| program.device != veth.index))
            .then_some(veth)
    }

    fn switches(&self) -> Vec<Explanation> {
        let (node, name) = (&self.state.node, &self.state.name);
        let uplinks = node.links.iter().filter(|link| node.addresses.iter().any(|held| held.device == link.index));
        let uplinks: Vec<_> = uplinks
            .filter(|link| matches!(self.state.role(node.id, link.index), Some(Role::Uplink | Role::Tunnel)))
            .collect();
        let (mut forwarding, mut bridging) = (Vec::new(), Vec::new());
        for (pod, veth) in self.state.pods.iter().filter_map(|pod| Some((pod, self.routed_veth(pod)?))) {
            let entry = veth.master.and_then(|master| node.link(master)).unwrap_or(veth);
            for &address in &pod.addresses {
                let devices = uplinks.iter().copied().chain([entry]);
                forwarding.extend(
                    devices.filter_map(|device| routing::forwarding_switch(self.snapshot, address, &device.name)),
                );
                let has_services = self.state.cluster_ips.iter().any(|service| service.is_ipv4() == address.is_ipv4());
                bridging.extend(
                    bridge::netfilter_switch(self.snapshot, address)
                        .filter(|_| has_services && entry.kind == LinkKind::Bridge),
                );
            }
        }
        let distinct = |mut sysctls: Vec<String>| {
            sysctls.sort();
            sysctls.dedup();
            sysctls
        };
        let forwarding = distinct(forwarding).into_iter().map(|sysctl| {
            let summary = format!("{name} drops the pod traffic that it should forward, because {sysctl} is 0.");
            routing::forwarding_fix(Explanation::new(Verdict::Dropped, routing::FORWARDING_OFF, summary), &sysctl)
        });
        let bridging = distinct(bridging).into_iter().map(|sysctl| {
            let summary =
                format!("{sysctl} is off, so a Service fails whenever it picks a backend on its client's bridge.");
            bridge::netfilter_fix(Explanation::new(Verdict::Dropped, bridge::BRIDGE_NETFILTER_OFF, summary), &sysctl)
        });
        forwarding.chain(bridging).collect()
    }

    fn tables(&self) -> Vec<Explanation> {
        let is_nearly_full = |count: i64, limit: i64| count * 100 >= limit * NEARLY_FULL;
        let connections = conntrack::conntrack_use(self.snapshot).filter(|&(count, limit)| is_nearly_full(count, limit)).map(|(count, limit)| {
            let summary = format!("The conntrack table has {count} entries, and nf_conntrack_max is {limit}. New connections are dropped when it is full.");
            conntrack::conntrack_fix(Explanation::new(Verdict::Dropped, conntrack::CONNTRACK_FULL, summary), limit)
        });
        let neighbours = [false, true].into_iter().filter_map(|is_ipv6| {
            let (sysctl, usage) = link::neighbour_use(self.snapshot, is_ipv6);
            let TableUse { entries: count, limit } = usage.filter(|usage| is_nearly_full(usage.entries, usage.limit))?;
            let summary = format!("The neighbour table has {count} entries, and {sysctl} is {limit}. Packets to new neighbours are dropped when it is full.");
            Some(Explanation::new(Verdict::Dropped, link::NEIGHBOUR_TABLE_FULL, summary).now(format!("sysctl -w {sysctl}={}", limit * 2)))
        });
        connections.into_iter().chain(neighbours).collect()
    }

    /// The VXLAN devices that routes lead into.
    fn tunnels(&self) -> impl Iterator<Item = &Link> {
        let node = &self.state.node;
        let is_routed = |link: &&Link| {
            node.routes
                .iter()
                .any(|route| route.next_hops.iter().any(|hop| hop.device == link.index && hop.gateway.is_some()))
        };
        node.links.iter().filter(|link| matches!(link.kind, LinkKind::Vxlan { .. })).filter(is_routed)
    }

    fn tunnel_mtus(&self) -> Vec<Explanation> {
        /// Over IPv4. IPv6 takes 20 more.
        const VXLAN_OVERHEAD: u32 = 50;
        let node = &self.state.node;
        let uplinks =
            node.links.iter().filter(|link| link.up && self.state.role(node.id, link.index) == Some(Role::Uplink));
        let Some(widest) = uplinks.max_by_key(|link| link.mtu) else { return Vec::new() };
        let too_wide = self.tunnels().filter(|tunnel| tunnel.mtu + VXLAN_OVERHEAD > widest.mtu);
        too_wide
            .map(|tunnel| {
                misfit(&format!("{} (MTU {}, and {VXLAN_OVERHEAD} for VXLAN)", tunnel.name, tunnel.mtu), widest)
            })
            .collect()
    }

    fn pod(&self, pod: &Pod) -> Vec<Explanation> {
        let state = self.state;
        if pod.addresses.is_empty() {
            return pod.netns.map(|_| no_path::without_address(&pod.label(), true)).into_iter().collect();
        }
        let mut faults: Vec<_> = mac::from_state(state, pod).into_iter().collect();
        let Some(veth) = self.routed_veth(pod) else { return faults };
        for &address in &pod.addresses {
            faults.extend(eni::from_state(state, pod, address));
            faults.extend(
                routing::lack_of_way_in(state, pod, address).filter(|_| is_routed_by_node(pod, veth, address)).map(
                    |(lack, command)| {
                        Explanation::new(
                            Verdict::Lost,
                            routing::MISSING_POD_ROUTE,
                            format!("Packets for {} can leave the node: {lack}.", pod.label()),
                        )
                        .now(command)
                    },
                ),
            );
        }
        if let Some(own) = state.far_end(state.node.id, veth.index) {
            let narrowest = self.tunnels().chain([veth]).min_by_key(|link| link.mtu).filter(|link| link.mtu < own.mtu);
            faults.extend(narrowest.map(|link| misfit(&format!("{} (MTU {})", pod.label(), own.mtu), link)));
        }
        faults
    }
}

/// A bridge may be only a switch for its pods, and the AWS CNI gives IPv6 pods a link-local IPv4 address of their own.
fn is_routed_by_node(pod: &Pod, veth: &Link, address: IpAddr) -> bool {
    veth.master.is_none() && pod.devices.len() == 1 && !matches!(address, IpAddr::V4(v4) if v4.is_link_local())
}

fn misfit(sender: &str, narrow: &Link) -> Explanation {
    let summary = format!("Full-size packets from {sender} cannot fit {}, whose MTU is {}.", narrow.name, narrow.mtu);
    Explanation::new(Verdict::Dropped, link::MTU_TOO_SMALL, summary)
        .now(format!("Raise the MTU of {}, or lower the CNI's and recreate the pods.", narrow.name))
}
