//! Redacts a node's state: its network namespaces, pods, Services and snapshots.

use std::sync::Arc;

use podpath_model::*;

use super::Redactor;

impl Redactor {
    pub(super) fn netns(
        &mut self,
        Netns { id, mut links, mut addresses, mut neighbours, rules, routes, mut fdb, mut wireguard_peers }: Netns,
    ) -> Netns {
        for link in &mut links {
            let Link {
                name,
                mac,
                local,
                index: _,
                kind: _,
                up: _,
                mtu: _,
                hairpin: _,
                master: _,
                peer: _,
                has_carrier: _,
                parent: _,
                is_dummy: _,
            } = link;
            *local = local.map(|local| self.addresses.ip(local));
            *name = self.device(name);
            *mac = mac.map(|mac| self.addresses.mac(mac));
        }
        for LinkAddress { address, device: _ } in &mut addresses {
            *address = self.addresses.host(*address);
        }
        for Neighbour { address, mac, device: _, permanent: _ } in &mut neighbours {
            *address = self.addresses.ip(*address);
            *mac = self.addresses.mac(*mac);
        }
        for FdbEntry { mac, remote, device: _ } in fdb.iter_mut().flatten() {
            *mac = self.addresses.mac(*mac);
            *remote = self.addresses.ip(*remote);
        }
        self.reading_error(&mut wireguard_peers);
        for peer in wireguard_peers.value_mut().into_iter().flatten() {
            let WireGuardPeer { endpoint, allowed, device: _, listen_port: _, mark: _ } = peer;
            *endpoint = endpoint.map(|endpoint| self.endpoint(endpoint));
            allowed.iter_mut().for_each(|prefix| *prefix = self.addresses.range(*prefix));
        }
        let rules = rules.into_iter().map(|rule| self.rule(rule)).collect();
        Netns {
            id,
            links,
            addresses,
            neighbours,
            rules,
            routes: routes.into_iter().map(|route| self.route(route)).collect(),
            fdb,
            wireguard_peers,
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
        *src = self.addresses.range(*src);
        *dst = dst.map(|dst| self.addresses.range(dst));
        *ingress = ingress.as_deref().map(|name| self.device(name));
        rule
    }

    pub(super) fn route(&mut self, Route { table, dst, metric, kind, next_hops, protocol, is_onlink }: Route) -> Route {
        Route {
            table,
            dst: self.addresses.range(dst),
            metric,
            kind,
            next_hops: next_hops.into_iter().map(|hop| self.next_hop(hop)).collect(),
            protocol,
            is_onlink,
        }
    }

    pub(super) fn next_hop(&mut self, NextHop { device, gateway }: NextHop) -> NextHop {
        NextHop { device, gateway: gateway.map(|gateway| self.addresses.ip(gateway)) }
    }

    pub(super) fn pod(&mut self, Pod { name, netns, devices, addresses, eni, mut assigned }: Pod) -> Pod {
        for AssignedAddress { address, gateway, eni: _ } in &mut assigned {
            *address = self.addresses.host(*address);
            *gateway = gateway.map(|gateway| self.addresses.ip(gateway));
        }
        let addresses = self.ips(addresses);
        Pod { name: name.map(|name| self.name(&name)), netns, devices, addresses, eni, assigned }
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
            listen_overflows,
            neighbour_tables,
            queues,
            ipsec,
            silent_neighbours,
            time: _,
            daemons: _,
        } = &mut snapshot;
        self.reading_error(sysctls);
        self.reading_error(listeners);
        self.reading_error(ruleset);
        self.reading_error(tc_programs);
        self.reading_error(virtual_services);
        self.reading_error(listen_overflows);
        self.reading_error(neighbour_tables);
        self.reading_error(queues);
        self.reading_error(ipsec);
        if let Some(ipsec) = ipsec.value_mut() {
            self.ipsec(ipsec);
        }
        // podpath chooses which sysctls to read, so only a device's name in the path comes from outside.
        let sysctl = |(path, value): (String, i64)| match path.split('/').collect::<Vec<_>>()[..] {
            [family, group, device, name] => (format!("{family}/{group}/{}/{name}", self.device(device)), value),
            _ => (path, value),
        };
        *sysctls = std::mem::take(sysctls).map(|sysctls| sysctls.into_iter().map(sysctl).collect());
        for Listener { endpoint, protocol: _, queued: _ } in listeners.value_mut().into_iter().flatten() {
            *endpoint = self.endpoint(*endpoint);
        }
        for (_, address) in silent_neighbours {
            *address = self.addresses.ip(*address);
        }
        for TcProgram { name, device: _, on_ingress: _ } in tc_programs.value_mut().into_iter().flatten() {
            *name = self.identifier(name);
        }
        for Queue { description, device: _, drops: _ } in queues.value_mut().into_iter().flatten() {
            *description = self.qdisc(description);
        }
        for VirtualService { endpoint, backends, protocol: _ } in virtual_services.value_mut().into_iter().flatten() {
            backends.iter_mut().chain([endpoint]).for_each(|end| *end = self.endpoint(*end));
        }
        if let Some(ruleset) = ruleset.value_mut() {
            *ruleset = self.ruleset_of(*netns, ruleset);
        }
        snapshot
    }

    fn ipsec(&mut self, Ipsec { policies, states, forward_policies }: &mut Ipsec) {
        let mut policies: Vec<_> = policies.iter_mut().chain(forward_policies.iter_mut().flatten()).collect();
        for policy in &mut policies {
            policy.src = self.addresses.range(policy.src);
            policy.dst = self.addresses.range(policy.dst);
        }
        let templates = policies.iter_mut().filter_map(|policy| policy.template.as_mut());
        for IpsecState { src, dst, reqid: _ } in templates.chain(states) {
            *src = self.addresses.ip(*src);
            *dst = self.addresses.ip(*dst);
        }
    }

    fn ruleset_of(&mut self, netns: NetnsId, ruleset: &Arc<Ruleset>) -> Arc<Ruleset> {
        if let Some((before, after)) = self.rulesets.get(&netns)
            && Arc::ptr_eq(before, ruleset)
        {
            return after.clone();
        }
        let redacted = Arc::new(self.ruleset(ruleset));
        self.rulesets.insert(netns, (ruleset.clone(), redacted.clone()));
        redacted
    }
}
