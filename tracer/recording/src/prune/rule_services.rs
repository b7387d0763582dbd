//! The Services from kube-proxy's rules that a recording lists.

use std::{
    collections::{BTreeMap, BTreeSet},
    net::IpAddr,
    sync::Arc,
};

use ipnet::IpNet;
use podpath_model::{Kind, NodeState, ObjectName, Protocol, Service, ServiceEntry, Time};

use super::{KEEP_IDLE, api_objects::ApiObjects};

#[derive(Default)]
pub struct RuleServices {
    /// When each ClusterIP last had traffic, on any port.
    cluster_ips: BTreeMap<IpAddr, Time>,
    written: Arc<[Service]>,
    is_stale: bool,
}

impl RuleServices {
    pub fn mark_stale(&mut self) {
        self.is_stale = true;
    }

    pub fn note_address(&mut self, address: IpAddr, state: &NodeState) {
        if state.cluster_ips.contains(&address) {
            self.is_stale |= self.cluster_ips.insert(address, state.now).is_none();
        }
    }

    pub fn expire(&mut self, now: Time) {
        self.cluster_ips.retain(|_, last_traffic| now.since(*last_traffic) < KEEP_IDLE);
        self.is_stale = true;
    }

    /// The list to write, if it has changed.
    ///
    /// The analysis also asks whether an address is a ClusterIP, or is close to one. For that, the ClusterIPs that have
    /// had traffic and the first and last of each range are listed too, with no name and no port.
    pub fn take_list(&mut self, state: &NodeState, objects: &ApiObjects) -> Option<Arc<[Service]>> {
        if !std::mem::take(&mut self.is_stale) {
            return None;
        }
        let is_involved = |service: &&Service| objects.is_involved(Kind::Service, &service.name);
        let named: Vec<_> = state.services.iter().filter(is_involved).cloned().collect();
        let mut unnamed = ends_of_each_range(&state.cluster_ips);
        unnamed.extend(self.cluster_ips.keys());
        for service in &named {
            if let ServiceEntry::ClusterIp(address) = service.entry {
                unnamed.remove(&address);
            }
        }
        let list: Arc<[Service]> = unnamed.into_iter().map(unnamed_service).chain(named).collect();
        if list == self.written {
            return None;
        }
        self.written = list.clone();
        Some(list)
    }
}

/// A range has 65,536 addresses, which is the most that the analysis takes for close.
fn ends_of_each_range(addresses: &BTreeSet<IpAddr>) -> BTreeSet<IpAddr> {
    let range = |address: IpAddr| IpNet::new_assert(address, if address.is_ipv4() { 16 } else { 112 }).network();
    let sorted = Vec::from_iter(addresses.iter().copied());
    sorted.chunk_by(|a, b| range(*a) == range(*b)).flat_map(|alike| [alike[0], alike[alike.len() - 1]]).collect()
}

fn unnamed_service(address: IpAddr) -> Service {
    let entry = ServiceEntry::ClusterIp(address);
    Service { name: ObjectName::new("", ""), port_name: None, entry, protocol: Protocol::Tcp, port: 0 }
}
