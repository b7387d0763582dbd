//! A pod's interfaces that the node does not route for, such as those that Multus adds.

use std::net::IpAddr;

use podpath_model::{IfIndex, Link, Netns, NodeState, Pod, Role};

use super::{End, is_same_family, look_up};
use crate::{Command, Culprit, Diagnosis, Edit, Effect, Site, Task, Verdict};

#[derive(Clone, Copy)]
pub struct SecondInterface<'a> {
    state: &'a NodeState,
    pod: &'a Pod,
    inside: &'a Netns,
    link: &'a Link,
    pub address: IpAddr,
}

impl<'a> SecondInterface<'a> {
    /// One for each of their addresses.
    pub fn all(state: &'a NodeState, pod: &'a Pod) -> impl Iterator<Item = Self> {
        let inside = pod.netns.and_then(|id| state.netns(id));
        inside.into_iter().flat_map(move |inside| {
            inside.reachable_addresses().filter_map(move |address| {
                Some(Self { state, pod, inside, link: state.second_interface(pod, address)?, address })
            })
        })
    }

    /// A device that is down between a pod's second interface and `target`.
    pub fn down_towards(state: &'a NodeState, pod: &'a Pod, target: IpAddr) -> Option<Diagnosis> {
        let own = Self::all(state, pod).find(|own| own.leads_to(target))?;
        match state.pod_at(target) {
            Some(server) => {
                let far = || Self::all(state, server).find(|far| far.address == target)?.down_link();
                own.down_link().or_else(far)
            }
            None => own.down_link().or_else(|| own.down_uplink()),
        }
    }

    /// An interface that is down has lost its routes, and the default route then takes its subnet's packets.
    fn leads_to(self, target: IpAddr) -> bool {
        if !is_same_family(self.address, target) {
            return false;
        }
        let route = look_up(self.inside, End::between(target, self.address).towards(IfIndex::LOOPBACK));
        let mut held = self.inside.addresses.iter().filter(|held| held.address.addr() == self.address);
        let is_on_link = held.any(|held| held.address.contains(&target));
        route.leaves_by(self.link.index)
            || !self.link.up && is_on_link && route.prefix().is_none_or(|prefix| prefix.prefix_len() == 0)
    }

    /// The interface itself, its host veth, or that veth's bridge.
    pub fn down_link(self) -> Option<Diagnosis> {
        if !self.link.up {
            return Some(self.set_up(Site::Pod(self.pod.label()), self.link));
        }
        if let Some(down) = [self.host_veth(), self.bridge()].into_iter().flatten().find(|link| !link.up) {
            return Some(self.set_up(Site::Node(self.state.name.clone()), down));
        }
        // A subinterface has the carrier of its NIC, which podpath cannot tell from the node's other NICs.
        (self.link.kind.is_subinterface() && !self.link.has_carrier)
            .then(|| self.blame(self.pod.label(), self.link).quick_fix(Task::RestoreParent(self.link.into())))
    }

    /// The bridge's way off the node, if no port that leads there works.
    pub fn down_uplink(self) -> Option<Diagnosis> {
        let bridge = self.bridge()?;
        let is_uplink = |port: &&Link| {
            port.master == Some(bridge.index) && self.state.role(self.state.node.id, port.index) == Some(Role::Uplink)
        };
        let uplinks: Vec<_> = self.state.node.links.iter().filter(is_uplink).collect();
        let &down = uplinks.first().filter(|_| uplinks.iter().all(|port| !port.up || !port.has_carrier))?;
        if !down.up {
            return Some(self.set_up(Site::Node(self.state.name.clone()), down));
        }
        Some(self.blame(self.state.name.clone(), down).quick_fix(Task::RestoreCarrier(down.into())))
    }

    fn host_veth(self) -> Option<&'a Link> {
        self.state.far_end(self.inside.id, self.link.index)
    }

    fn bridge(self) -> Option<&'a Link> {
        self.state.node.link(self.host_veth()?.master?)
    }

    fn set_up(self, site: Site, link: &Link) -> Diagnosis {
        let (Site::Node(place) | Site::Pod(place)) = site.clone();
        self.blame(place, link).quick_fix(Command { site, edit: Edit::SetLinkUp { device: link.into() } })
    }

    fn blame(self, place: String, link: &Link) -> Diagnosis {
        Diagnosis::from_state(Verdict::Dropped, Culprit::LinkDown { place, device: link.into(), is_up: link.up })
            .so(Effect::OffNetwork { pod: self.pod.label(), device: self.link.into() })
    }
}
