//! When pods came and went, by their addresses.

use std::{net::IpAddr, time::Duration};

use foldhash::{HashMap, HashSet};

use crate::{ApiCache, ApiChange, Kind, Object, Pod, Time};

/// Longer than anything that is asked about.
const KEEP: Duration = Duration::from_secs(120);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum PodEvent {
    Came,
    Went,
}

#[derive(Clone, Debug, Default)]
pub struct Turnover {
    latest: HashMap<IpAddr, (PodEvent, Time)>,
    last_sweep: Time,
}

/// A pod whose namespace and veth are both gone may still have its CNI result.
fn addresses(pods: &[Pod]) -> HashSet<IpAddr> {
    let present = pods.iter().filter(|pod| pod.netns.is_some() || !pod.devices.is_empty());
    let of_pod = |pod: &Pod| {
        let assigned = pod.assigned.iter().map(|assigned| assigned.address.addr());
        Vec::from_iter(pod.addresses.iter().copied().chain(assigned))
    };
    present.flat_map(of_pod).collect()
}

impl Turnover {
    /// The last thing that happened to a pod with this address, if that was a short while ago.
    pub fn latest(&self, address: IpAddr) -> Option<(PodEvent, Time)> {
        self.latest.get(&address).copied()
    }

    /// Takes the node's pods before and after a change. Those that are there before the first tick have not just come.
    pub(crate) fn compare(&mut self, old: &[Pod], new: &[Pod], now: Time) {
        if now != Time::default() {
            let (old, new) = (addresses(old), addresses(new));
            new.difference(&old).for_each(|&address| self.note(address, PodEvent::Came, now));
            old.difference(&new).for_each(|&address| self.note(address, PodEvent::Went, now));
        }
    }

    /// `cache` has yet to take the change. Only the API tells of other nodes' pods.
    pub(crate) fn follow(&mut self, change: &ApiChange, cache: &ApiCache, now: Time) {
        let known = |name| cache.get(Kind::Pod, name).map(Object::own_addresses).unwrap_or_default();
        match change {
            ApiChange::Gone(Kind::Pod, name) => {
                for &address in known(name).iter().filter(|&&address| cache.holder(Kind::Pod, address) == Some(name)) {
                    // The node has seen its own pods come and go more exactly.
                    if self.latest(address).is_none_or(|(_, time)| now.since(time) >= KEEP / 2) {
                        self.note(address, PodEvent::Went, now);
                    }
                }
            }
            ApiChange::Put(name, object) if object.kind() == Kind::Pod => {
                for address in object.own_addresses().iter().filter(|address| !known(name).contains(address)) {
                    if matches!(self.latest(*address), Some((PodEvent::Went, _))) {
                        self.latest.remove(address);
                    }
                }
            }
            _ => {}
        }
    }

    fn note(&mut self, address: IpAddr, event: PodEvent, now: Time) {
        if now.since(self.last_sweep) >= KEEP {
            self.last_sweep = now;
            self.latest.retain(|_, (_, time)| now.since(*time) < KEEP);
        }
        self.latest.insert(address, (event, now));
    }
}
