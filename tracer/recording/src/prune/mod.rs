//! Keeps the rest of the cluster out of a recording.
//!
//! The live analysis knows every API object, and every Service in kube-proxy's rules. A recording gets only those that
//! its node and its traffic involve, from the moment that they do, and so gives the same findings.

mod api_objects;
mod rule_services;
mod traffic;

use std::{net::Ipv4Addr, time::Duration};

use podpath_model::{ApiChange, Endpoint, Kind, NodeState, Object, ObjectName, Record, Service, ServiceEntry, Time};

use self::{
    api_objects::ApiObjects,
    rule_services::RuleServices,
    traffic::{RecentTraffic, Seen},
};

/// An object is withdrawn after this long without traffic, so that a ring does not collect the whole cluster. The
/// analysis keeps a failed flow for six minutes, and can look its ends up until then.
const KEEP_IDLE: Duration = Duration::from_secs(7 * 60);
const EXPIRY_INTERVAL: Duration = Duration::from_secs(30);

/// The stage between one node's records and their encoder.
#[derive(Default)]
pub struct Pruner {
    /// The node's own namespace, and all Services and API objects.
    state: NodeState,
    traffic: RecentTraffic,
    objects: ApiObjects,
    services: RuleServices,
    last_expiry: Time,
}

impl Pruner {
    /// Calls `write` with the records that go into the file for this one.
    pub fn push(&mut self, record: &Record, mut write: impl FnMut(&Record)) {
        match record {
            Record::Node { .. } => self.state.apply(record),
            Record::Netns(netns) if netns.id == self.state.node.id => {
                self.state.node = netns.clone();
                self.traffic.set_own_addresses(netns);
                self.involve_own_node();
            }
            Record::Api(changes) => {
                self.state.apply(record);
                self.take_api_changes(changes);
            }
            Record::Services(services) => {
                self.state.apply(record);
                self.take_rule_services(services);
            }
            Record::Tick(now) => self.tick(*now),
            _ => self.traffic.note(record),
        }
        while let Some(seen) = self.traffic.next_new() {
            self.involve(seen);
        }
        if let Some(changes) = self.objects.take_changes(&self.state.api_cache) {
            write(&Record::Api(changes));
        }
        // Each list replaces the one before, and flows are named only at ticks, so one list serves all of a tick's events.
        if !record.is_event()
            && let Some(services) = self.services.take_list(&self.state, &self.objects)
        {
            write(&Record::Services(services));
        }
        if !matches!(record, Record::Api(_) | Record::Services(_)) {
            write(record);
        }
    }

    fn tick(&mut self, now: Time) {
        self.state.now = now;
        self.traffic.forget_old(now, self.state.api_cache.is_settled());
        if now.since(self.last_expiry) >= EXPIRY_INTERVAL {
            self.last_expiry = now;
            self.involve_own_node();
            self.objects.expire(&self.state);
            self.services.expire(now);
        }
    }

    /// Involves whatever has that address or port.
    fn involve(&mut self, seen: Seen) {
        let service = match seen {
            Seen::Address(address) => {
                self.services.note_address(address, &self.state);
                for kind in [Kind::Pod, Kind::Node] {
                    if let Some(holder) = self.state.api_cache.holder(kind, address) {
                        self.objects.involve(kind, holder, &self.state);
                    }
                }
                // Traffic to a port that a Service does not have is explained by the ports that it has.
                if !self.state.cluster_ips.contains(&address) {
                    return;
                }
                self.state.all_services().find(|service| service.entry == ServiceEntry::ClusterIp(address))
            }
            Seen::Endpoint(protocol, endpoint) => {
                self.state.service_at(protocol, endpoint).filter(|service| Seen::from(*service) == seen)
            }
            Seen::NodePort(protocol, port) => {
                self.state.service_at(protocol, Endpoint { address: Ipv4Addr::LOCALHOST.into(), port })
            }
            Seen::Dropped(protocol, endpoint) => {
                for backend in self.state.sample_backends(protocol, endpoint) {
                    self.traffic.insert(Seen::Address(backend.address));
                }
                return;
            }
        };
        if let Some(name) = service.map(|service| service.name.clone()) {
            self.involve_service(&name);
        }
    }

    fn involve_service(&mut self, name: &ObjectName) {
        if !self.objects.is_involved(Kind::Service, name) {
            self.services.mark_stale();
        }
        self.objects.involve(Kind::Service, name, &self.state);
    }

    fn involve_own_node(&mut self) {
        let api_cache = &self.state.api_cache;
        if let Some(own) = self.state.node.reachable_addresses().find_map(|own| api_cache.holder(Kind::Node, own)) {
            self.objects.involve(Kind::Node, own, &self.state);
        }
    }

    /// An object can be heard of after its first packets.
    fn take_api_changes(&mut self, changes: &[ApiChange]) {
        for change in changes {
            self.objects.follow(change, &self.state.api_cache);
            let ApiChange::Put(name, object) = change else { continue };
            match &**object {
                Object::Service(service) => {
                    self.involve_if_recent(service.entries.iter().map(Seen::from));
                    self.involve_backends_if_dropped(name);
                }
                Object::EndpointSlice(slice) => self.involve_backends_if_dropped(&api_objects::service_of(name, slice)),
                _ => {}
            }
            self.involve_if_recent(object.own_addresses().iter().copied().map(Seen::Address));
        }
        self.involve_own_node();
    }

    fn involve_backends_if_dropped(&mut self, name: &ObjectName) {
        let Some(Object::Service(service)) = self.state.api_cache.get(Kind::Service, name) else { return };
        let dropped = |entry: &Service| {
            Some(Seen::Dropped(entry.protocol, Endpoint { address: entry.entry.address()?, port: entry.port }))
        };
        let candidates: Vec<_> = service.entries.iter().filter_map(dropped).collect();
        self.involve_if_recent(candidates.into_iter());
    }

    fn take_rule_services(&mut self, services: &[Service]) {
        self.services.mark_stale();
        self.involve_if_recent(services.iter().map(Seen::from));
        self.involve_if_recent(services.iter().filter_map(|service| service.entry.address()).map(Seen::Address));
    }

    fn involve_if_recent(&mut self, candidates: impl Iterator<Item = Seen>) {
        for candidate in candidates {
            if self.traffic.contains(candidate) {
                self.involve(candidate);
            }
        }
    }
}

#[cfg(test)]
mod tests;
