//! Works out which of the node's devices get hooks of their own, and where each packet is counted.

use std::collections::{BTreeMap, BTreeSet};

use ipnet::IpNet;
use podpath_ebpf::settings::{device, pod_end};
use podpath_model::{IfIndex, Link, LinkKind, NodeState, Pod, Role};

/// Each tcx attach and detach holds the RTNL lock for an RCU grace period, so only a few devices get one.
pub const MAX_TC_DEVICES: usize = 12;
/// While the tracepoints are attached anyway, tc programs go on no more pods than this.
const MAX_FOLLOWED_POD_DEVICES: usize = 4;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Device {
    pub index: IfIndex,
    pub name: String,
    pub is_ethernet: bool,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct HookPlan {
    /// Those that most need tc programs come first.
    pub hooked: Vec<Device>,
    pub tunnels: BTreeSet<u32>,
    /// Each device's [`device`] flags.
    pub flags: BTreeMap<IfIndex, u32>,
    /// The pods' ends of the veths that have no hook, where the transmit tracepoint counts.
    pub pod_ends: BTreeSet<u64>,
    /// Whether `hooked` and `pod_ends` see all that enters the node, so that the receive tracepoint can go.
    pub covers_receiving: bool,
    /// Whether tc programs on `hooked` would see all that the node sends, so that the transmit tracepoint can go too.
    pub covers_sending: bool,
}

impl HookPlan {
    /// For when the tracepoints stay attached. tc programs go on tunnels, uplinks in use, and the pods with these addresses.
    pub fn following(state: &NodeState, pod_addresses: &BTreeSet<IpNet>) -> Self {
        let node = &state.node;
        let mut pod_devices = devices_of_pods(state, pod_addresses);
        if pod_devices.len() > MAX_FOLLOWED_POD_DEVICES {
            pod_devices.clear();
        }
        // A veth that is not yet known to lead to a pod has no address, so this also keeps tc off pods being set up.
        let in_use = |link: &Link| {
            link.kind == LinkKind::Physical
                || node.reachable_addresses().any(|address| node.holder_of(address) == Some(link.index))
        };
        let is_wanted = |link: &&Link| match state.role(node.id, link.index) {
            Some(Role::Tunnel) => true,
            Some(Role::Uplink) => link.up && !link.has_lower_device() && in_use(link),
            _ => pod_devices.contains(&link.index),
        };
        let hooked = node.links.iter().filter(|link| link.mac.is_some()).filter(is_wanted).map(Device::from).collect();
        let tunnels = node.links.iter().filter(|link| link.kind.encapsulation().is_some());
        Self { hooked, tunnels: tunnels.map(|link| link.index.0).collect(), ..Self::default() }
    }

    /// The cheapest hooks that count each packet. `pod_addresses` are those that a filter of pods has selected.
    pub fn counting(state: &NodeState, pod_addresses: Option<&BTreeSet<IpNet>>, has_tcx: bool) -> Self {
        let following = Self::following(state, pod_addresses.unwrap_or(&BTreeSet::new()));
        let node = &state.node;
        // Programs take packets past a netkit device's peer, so nothing can be inferred there.
        if node.links.iter().any(|link| link.kind == LinkKind::Netkit) {
            return following;
        }
        let (pod_links, mut others): (Vec<&Link>, Vec<_>) = (node.links.iter())
            .filter(|link| link.up && link.kind != LinkKind::Loopback)
            .partition(|link| state.pod_behind(link.index).is_some());
        others.sort_by_key(|link| !following.hooked.iter().any(|device| device.index == link.index));

        let selected = pod_addresses.map(|addresses| devices_of_pods(state, addresses));
        let is_selected = |link: &&&Link| selected.as_ref().is_none_or(|devices| devices.contains(&link.index));
        let mut hooked: Vec<&Link> = others.iter().chain(pod_links.iter().filter(is_selected)).copied().collect();
        let covers_sending = has_tcx && hooked.len() <= MAX_TC_DEVICES && hooked.iter().all(|link| suits_tc(link));
        let mut plan = Self { tunnels: following.tunnels, covers_receiving: true, covers_sending, ..Self::default() };
        if !covers_sending {
            // A bond or a VLAN gets its packets from a NIC, where they are first seen.
            hooked = others.into_iter().filter(|link| !link.has_lower_device() && !link.is_dummy).collect();
            for link in pod_links {
                match sending_end(state, link) {
                    Some(end) => {
                        plan.pod_ends.insert(end);
                        plan.flags.insert(link.index, device::COUNTED_ON_ENTRY | device::COUNTED_IN_POD);
                    }
                    None => hooked.push(link),
                }
            }
        }
        plan.flags.extend(hooked.iter().map(|link| (link.index, device::COUNTED_ON_ENTRY)));
        let is_switched = |port: &&Link| port.master.and_then(|master| node.link(master)).is_some_and(is_switch);
        for port in node.links.iter().filter(is_switched) {
            *plan.flags.entry(port.index).or_default() |= device::GETS_COPIES;
        }
        plan.hooked = hooked.into_iter().map(Device::from).collect();
        plan
    }
}

impl From<&Link> for Device {
    fn from(link: &Link) -> Self {
        Self { index: link.index, name: link.name.clone(), is_ethernet: link.mac.is_some() }
    }
}

fn devices_of_pods(state: &NodeState, addresses: &BTreeSet<IpNet>) -> Vec<IfIndex> {
    let is_selected = |pod: &&Pod| pod.addresses.iter().any(|&address| addresses.contains(&address.into()));
    state.pods.iter().filter(is_selected).flat_map(|pod| &pod.devices).copied().collect()
}

fn is_switch(link: &Link) -> bool {
    matches!(link.kind, LinkKind::Bridge | LinkKind::OpenVswitch)
}

/// On a device with a lower one, tc would count each packet a second time.
fn suits_tc(link: &Link) -> bool {
    link.mac.is_some() && !link.has_lower_device()
}

/// The pod's end of this veth, if the pod sends through the kernel. A sandbox such as gVisor takes the address away.
fn sending_end(state: &NodeState, link: &Link) -> Option<u64> {
    let pod = state.netns(state.pod_behind(link.index)?.netns?)?;
    let end = state.far_end(state.node.id, link.index)?.index;
    pod.reachable_addresses().any(|address| pod.holder_of(address) == Some(end)).then(|| pod_end(pod.id.0, end.0))
}

#[cfg(test)]
mod tests {
    use podpath_model::{Mac, Netns, NetnsId, Record, testing::*};

    use super::*;

    /// A node with one uplink, whose pods have the addresses 10.0.1.100 and up.
    fn node_with(pods: u8, kind: LinkKind) -> NodeState {
        let link = |index: u32, name: &str| Link { mac: Some(Mac([2; 6])), ..veth(index, name, 0) };
        let mut node = Netns { id: NODE, links: vec![link(UPLINK, "eth0")], ..Netns::default() };
        let mut state = NodeState::default();
        state.apply(&Record::Node { name: "n1".to_owned(), netns: NODE });
        let mut listed = Vec::new();
        for number in 100..100 + u32::from(pods) {
            node.links.push(Link { kind, ..link(number, "eni") });
            let (id, addresses) = (NetnsId(1000 + number), vec![address(PEER_INDEX, &format!("10.0.1.{number}/32"))]);
            let own = vec![addresses[0].address.addr()];
            listed.push(Pod { netns: Some(id), devices: vec![IfIndex(number)], addresses: own, ..Pod::default() });
            let inside = Netns { id, links: vec![link(PEER_INDEX, "eth0")], addresses, ..Netns::default() };
            state.apply(&Record::Netns(inside.into()));
        }
        state.apply(&Record::Netns(node.into()));
        state.apply(&Record::Pods(listed.into()));
        state
    }

    /// How many devices and pods' ends count, and whether the receive and transmit tracepoints can go.
    fn outline(plan: &HookPlan) -> (usize, usize, bool, bool) {
        (plan.hooked.len(), plan.pod_ends.len(), plan.covers_receiving, plan.covers_sending)
    }

    #[test]
    fn the_transmit_tracepoint_goes_only_where_tc_can_be_on_every_device() {
        let plan = |pods, has_tcx| outline(&HookPlan::counting(&node_with(pods, LinkKind::Veth), None, has_tcx));
        assert_eq!(plan(11, true), (12, 0, true, true));
        assert_eq!(plan(12, true), (1, 12, true, false));
        assert_eq!(plan(2, false), (1, 2, true, false));
    }

    #[test]
    fn a_filter_of_pods_leaves_the_others_without_a_hook() {
        let selected = BTreeSet::from([ip("10.0.1.107").into()]);
        let plan = HookPlan::counting(&node_with(50, LinkKind::Veth), Some(&selected), true);
        assert_eq!(outline(&plan), (2, 0, true, true));
        assert_eq!(plan.hooked[1].index, IfIndex(107));
    }

    #[test]
    fn both_tracepoints_stay_on_a_node_with_netkit() {
        assert!(!HookPlan::counting(&node_with(1, LinkKind::Netkit), None, true).covers_receiving);
    }
}
