//! Redacts what a node holds.

use std::sync::Arc;

use podpath_model::*;

use super::Redactor;

impl Redactor {
    pub(super) fn netns(
        &mut self,
        Netns { id, mut links, mut addresses, mut neighbours, rules, routes }: Netns,
    ) -> Netns {
        for Link { name, mac, index: _, kind: _, up: _, mtu: _, hairpin: _, master: _, peer: _ } in &mut links {
            (*name, *mac) = (self.device(name), mac.map(|mac| self.addresses.mac(mac)));
        }
        for LinkAddress { address, device: _ } in &mut addresses {
            *address = self.addresses.host(*address);
        }
        for Neighbour { address, mac, device: _, permanent: _ } in &mut neighbours {
            (*address, *mac) = (self.addresses.ip(*address), self.addresses.mac(*mac));
        }
        let rules = rules.into_iter().map(|rule| self.rule(rule)).collect();
        Netns {
            id,
            links,
            addresses,
            neighbours,
            rules,
            routes: routes.into_iter().map(|route| self.route(route)).collect(),
        }
    }

    pub(super) fn rule(&mut self, mut rule: Rule) -> Rule {
        let Rule {
            src,
            dst,
            ingress,
            priority: _,
            mark: _,
            protocol: _,
            src_ports: _,
            dst_ports: _,
            has_other_selectors: _,
            inverted: _,
            suppress_prefix: _,
            action: _,
        } = &mut rule;
        (*src, *dst) = (self.addresses.range(*src), dst.map(|dst| self.addresses.range(dst)));
        *ingress = ingress.as_deref().map(|name| self.device(name));
        rule
    }

    pub(super) fn route(&mut self, Route { table, dst, metric, kind, next_hops }: Route) -> Route {
        Route {
            table,
            dst: self.addresses.range(dst),
            metric,
            kind,
            next_hops: next_hops.into_iter().map(|hop| self.next_hop(hop)).collect(),
        }
    }

    pub(super) fn next_hop(&mut self, NextHop { device, gateway }: NextHop) -> NextHop {
        NextHop { device, gateway: gateway.map(|gateway| self.addresses.ip(gateway)) }
    }

    pub(super) fn pod(&mut self, Pod { name, netns, devices, addresses, eni }: Pod) -> Pod {
        let addresses = self.ips(addresses);
        Pod { name: name.map(|name| self.name(&name)), netns, devices, addresses, eni }
    }

    pub(super) fn service(&mut self, Service { name, port_name, entry, protocol, port }: Service) -> Service {
        let entry = match entry {
            ServiceEntry::ClusterIp(address) => ServiceEntry::ClusterIp(self.addresses.ip(address)),
            ServiceEntry::External(address) => ServiceEntry::External(self.addresses.ip(address)),
            ServiceEntry::NodePort => entry,
        };
        Service { name: self.name(&name), port_name: port_name.map(|name| self.text(&name)), entry, protocol, port }
    }

    pub(super) fn snapshot(&mut self, mut snapshot: NetnsSnapshot) -> NetnsSnapshot {
        let NetnsSnapshot {
            netns,
            sysctls,
            listeners,
            ruleset,
            tc_programs,
            virtual_services,
            time: _,
            listen_overflows: _,
            neighbour_tables: _,
            queues: _,
        } = &mut snapshot;
        let sysctl = |(path, value): (String, i64)| match path.split('/').collect::<Vec<_>>()[..] {
            [family, "conf", device, name] => (format!("{family}/conf/{}/{name}", self.device(device)), value),
            _ => (path, value),
        };
        *sysctls = std::mem::take(sysctls).map(|sysctls| sysctls.into_iter().map(sysctl).collect());
        for Listener { endpoint, protocol: _, queued: _ } in listeners.value_mut().into_iter().flatten() {
            *endpoint = self.endpoint(*endpoint);
        }
        for TcProgram { name, device: _, on_ingress: _ } in tc_programs.value_mut().into_iter().flatten() {
            *name = self.text(name);
        }
        for VirtualService { endpoint, backends, protocol: _ } in virtual_services.value_mut().into_iter().flatten() {
            backends.iter_mut().chain([endpoint]).for_each(|end| *end = self.endpoint(*end));
        }
        let Some(ruleset) = ruleset.value_mut() else { return snapshot };
        let known = self.rulesets.remove(netns).filter(|(old, _)| Arc::ptr_eq(old, ruleset));
        let pair = known.unwrap_or_else(|| (ruleset.clone(), self.ruleset(ruleset).into()));
        *ruleset = self.rulesets.entry(*netns).or_insert(pair).1.clone();
        snapshot
    }
}
