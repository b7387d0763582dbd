//! Pods and Services.

use std::{fmt, net::IpAddr, sync::Arc};

use ipnet::IpNet;

use super::{IfIndex, NetnsId, Protocol, TableId};

/// A pod's or a Service's name.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct ObjectName {
    pub namespace: Arc<str>,
    pub name: Arc<str>,
}

impl ObjectName {
    pub fn new(namespace: impl Into<Arc<str>>, name: impl Into<Arc<str>>) -> Self {
        Self { namespace: namespace.into(), name: name.into() }
    }

    /// A pod's name without the suffixes that its controllers have added, as in `shop/orders`.
    pub fn workload(&self) -> String {
        // Kubernetes leaves the vowels, and the digits that look like them, out of its random text.
        let is_random = |part: &str| part.chars().all(|letter| "bcdfghjklmnpqrstvwxz2456789".contains(letter));
        let is_number = |part: &str| !part.is_empty() && part.bytes().all(|byte| byte.is_ascii_digit());
        let name = match self.name.rsplit_once('-') {
            Some((owner, suffix)) if suffix.len() == 5 && is_random(suffix) => match owner.rsplit_once('-') {
                // A ReplicaSet's hash, or the time of a CronJob's run.
                Some((name, hash)) if (6..=10).contains(&hash.len()) && (is_random(hash) || is_number(hash)) => name,
                _ => owner,
            },
            Some((stateful_set, ordinal)) if is_number(ordinal) => stateful_set,
            _ => &self.name,
        };
        format!("{}/{name}", self.namespace)
    }
}

impl fmt::Display for ObjectName {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        [&self.namespace, "/", &self.name].into_iter().try_for_each(|part| f.write_str(part))
    }
}

/// A pod whose network is on this node.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Pod {
    /// `None` for a namespace that only its default route shows to be a pod.
    pub name: Option<ObjectName>,
    /// `None` if its namespace cannot be opened.
    pub netns: Option<NetnsId>,
    /// The node's ends of its veths.
    pub devices: Vec<IfIndex>,
    /// The assigned addresses that it still has, or else those on its ends of its veths.
    pub addresses: Vec<IpAddr>,
    /// That of its first address.
    pub eni: Option<Eni>,
    /// What the CNI's cached result gave it, whether or not it still has that. Empty if there is no result.
    pub assigned: Vec<AssignedAddress>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct AssignedAddress {
    pub address: IpNet,
    pub gateway: Option<IpAddr>,
    pub eni: Option<Eni>,
}

impl Pod {
    /// Its name, or else its address.
    pub fn label(&self) -> String {
        match (&self.name, self.addresses.first()) {
            (Some(name), _) => name.to_string(),
            (None, Some(address)) => address.to_string(),
            (None, None) => "an unnamed pod".to_owned(),
        }
    }
}

/// Whether the AWS CNI uses the address for a pod's outbound traffic in the family that the cluster lacks. The node
/// translates it, and rejects new connections to it.
pub fn is_egress_only(address: IpAddr) -> bool {
    match address {
        IpAddr::V4(v4) => matches!(v4.octets(), [169, 254, 172..=175, _]),
        IpAddr::V6(v6) => matches!(v6.segments(), [0xfd00, 0, 0, 0, 0, 0, 0xac, ..0x400]),
    }
}

/// The AWS network interface that holds a pod's address.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Eni {
    pub device_number: u32,
    pub table: TableId,
}

/// One address and port that a Service is reached at.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Service {
    pub name: ObjectName,
    pub port_name: Option<String>,
    pub entry: ServiceEntry,
    pub protocol: Protocol,
    pub port: u16,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum ServiceEntry {
    ClusterIp(IpAddr),
    /// An external or load-balancer address.
    External(IpAddr),
    NodePort,
}

impl Service {
    pub(super) fn key(&self) -> (Protocol, Option<IpAddr>, u16) {
        (self.protocol, self.entry.address(), self.port)
    }
}

impl ServiceEntry {
    pub fn address(self) -> Option<IpAddr> {
        match self {
            Self::ClusterIp(address) | Self::External(address) => Some(address),
            Self::NodePort => None,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_workload_is_its_pods_name_less_what_controllers_add() {
        for (pod, workload) in [
            ("order-api-5d8f7c9b6-x2k4p", "order-api"),
            ("node-exporter-x2k4p", "node-exporter"),
            ("backup-29310480-x2k4p", "backup"),
            ("redis-12", "redis"),
            ("ingress-nginx", "ingress-nginx"),
        ] {
            assert_eq!(ObjectName::new("shop", pod).workload(), format!("shop/{workload}"));
        }
    }
}
