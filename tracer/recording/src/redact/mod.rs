//! Replaces the addresses, MACs and names in recordings, and keeps what the findings depend on.
//!
//! Records are taken apart field by field, so a new field does not compile until it is dealt with here. Text keeps only
//! the words that `vocabulary` lists.

mod addresses;
mod api_cache;
mod firewall;
mod probe;
mod state;
mod text;
mod versions;
mod vocabulary;
mod words;

use std::{collections::BTreeSet, net::IpAddr, sync::Arc};

use podpath_model::{Filter, Header, PodSelector, spec::NamePattern, *};

use self::{addresses::Addresses, words::Words};

/// Files can be joined afterwards only if the same `Redactor` has redacted them all.
#[derive(Default)]
pub struct Redactor {
    addresses: Addresses,
    words: Words,
    /// A filter or a rule can give a prefix of these names, and then gets each whole name that has it.
    pods: BTreeSet<ObjectName>,
    services: BTreeSet<ObjectName>,
    devices: BTreeSet<String>,
    functions: foldhash::HashMap<Arc<str>, Arc<str>>,
    /// Each namespace's last ruleset, before and after, since most snapshots repeat it.
    rulesets: foldhash::HashMap<NetnsId, (Arc<Ruleset>, Arc<Ruleset>)>,
}

impl Redactor {
    /// Every record must have been shown here before the first is redacted.
    pub fn learn(&mut self, record: &Record) {
        match record {
            Record::Pods(pods) => self.pods.extend(pods.iter().filter_map(|pod| pod.name.clone())),
            Record::Services(services) => self.services.extend(services.iter().map(|service| service.name.clone())),
            Record::Api(changes) => {
                for change in changes.iter() {
                    let ApiChange::Put(name, object) = change else { continue };
                    match object.kind() {
                        Kind::Pod => _ = self.pods.insert(name.clone()),
                        Kind::Service => _ = self.services.insert(name.clone()),
                        Kind::Node | Kind::EndpointSlice | Kind::NetworkPolicy | Kind::Namespace => {}
                    }
                }
            }
            Record::Packet(event) => self.pods.extend(event.sender.as_deref().cloned()),
            Record::Netns(netns) => {
                for link in &netns.links {
                    if self.devices.insert(link.name.clone()) {
                        self.words.learn_device(&link.name);
                    }
                }
            }
            _ => {}
        }
    }

    pub fn header(&mut self, Header { node, versions, clock, filter, redacted: _, thinned }: Header) -> Header {
        Header {
            node: self.text(&node),
            versions: versions::redact(versions),
            clock: Clock { boot: clock.boot.map(|boot| self.addresses.boot_id(boot)), ..clock },
            filter: self.filter(filter),
            redacted: true,
            thinned,
        }
    }

    fn filter(
        &mut self,
        Filter { pods, namespaces, services, hosts, ports, protocols, mut restrictions }: Filter,
    ) -> Filter {
        let Restrictions { other_hosts, excluded_hosts, excluded_ports: _ } = &mut restrictions;
        other_hosts.iter_mut().chain(excluded_hosts).for_each(|range| *range = self.addresses.range(*range));
        Filter {
            pods: pods.into_iter().flat_map(|selector| self.pod_selectors(selector)).collect(),
            namespaces: namespaces.iter().map(|namespace| self.text(namespace)).collect(),
            services: services.iter().flat_map(|pattern| self.service_patterns(pattern)).collect(),
            hosts: hosts.into_iter().map(|range| self.addresses.range(range)).collect(),
            ports,
            protocols,
            restrictions,
        }
    }

    fn pod_selectors(&mut self, selector: PodSelector) -> Vec<PodSelector> {
        match selector {
            PodSelector::Name(pattern) => self.pod_patterns(&pattern).into_iter().map(PodSelector::Name).collect(),
            PodSelector::Addresses(addresses) => vec![PodSelector::Addresses(self.ips(addresses))],
            PodSelector::HostNetwork(pattern, addresses) => {
                let addresses = self.ips(addresses);
                let patterns = self.pod_patterns(&pattern).into_iter();
                patterns.map(|pattern| PodSelector::HostNetwork(pattern, addresses.clone())).collect()
            }
        }
    }

    fn pod_patterns(&mut self, pattern: &NamePattern) -> Vec<NamePattern> {
        self.patterns_for(self.pods.iter().filter(|name| pattern.matches(name)).cloned().collect())
    }

    fn service_patterns(&mut self, pattern: &NamePattern) -> Vec<NamePattern> {
        self.patterns_for(self.services.iter().filter(|name| pattern.matches_whole(name)).cloned().collect())
    }

    /// Never empty, since a filter with an empty list admits everything.
    fn patterns_for(&mut self, names: Vec<ObjectName>) -> Vec<NamePattern> {
        if names.is_empty() {
            return vec![NamePattern::from(&ObjectName::new("no", "match"))];
        }
        names.iter().map(|name| NamePattern::from(&self.name(name))).collect()
    }

    pub fn record(&mut self, record: Record) -> Record {
        match record {
            Record::Node { name, netns } => Record::Node { name: self.text(&name), netns },
            Record::Coverage(Coverage { missing, tc_devices, tier }) => Record::Coverage(Coverage {
                tier,
                missing: missing
                    .into_iter()
                    .map(|MissingProbe { probe, why }| MissingProbe { probe, why: self.message(&why) })
                    .collect(),
                tc_devices: tc_devices.iter().map(|name| self.device(name)).collect(),
            }),
            Record::Netns(netns) => Record::Netns(self.netns(Arc::unwrap_or_clone(netns)).into()),
            Record::ChangedBy { entry, process } => {
                let entry = match entry {
                    RoutingEntry::Rule(rule) => RoutingEntry::Rule(self.rule(rule)),
                    RoutingEntry::Route(route) => RoutingEntry::Route(self.route(route)),
                };
                Record::ChangedBy { entry, process: self.process(&process) }
            }
            Record::Pods(pods) => Record::Pods(pods.iter().map(|pod| self.pod(pod.clone())).collect()),
            Record::Services(services) => {
                Record::Services(services.iter().map(|service| self.service(service.clone())).collect())
            }
            Record::Snapshot(snapshot) => Record::Snapshot(self.snapshot(Arc::unwrap_or_clone(snapshot)).into()),
            Record::Selection(Selection { addresses, ports, protocols, follow_all }) => {
                let addresses =
                    addresses.map(|ranges| ranges.into_iter().map(|range| self.addresses.range(range)).collect());
                Record::Selection(Selection { addresses, ports, protocols, follow_all })
            }
            Record::Api(changes) => Record::Api(changes.iter().map(|change| self.api_change(change.clone())).collect()),
            Record::Probe(step) => Record::Probe(self.probe_step(step)),
            Record::Packet(event) => Record::Packet(self.event(Arc::unwrap_or_clone(event)).into()),
            Record::DropCounter(DropCounter { after, tuple, packets }) => {
                Record::DropCounter(DropCounter { after, tuple: self.tuple(tuple), packets })
            }
            Record::QueueWait(QueueWait { enqueued, dequeued, tuple, netns, device }) => {
                Record::QueueWait(QueueWait { enqueued, dequeued, tuple: self.tuple(tuple), netns, device })
            }
            Record::FlowCounters(FlowCounters { time, tuple, counts }) => {
                Record::FlowCounters(FlowCounters { time, tuple: self.tuple(tuple), counts })
            }
            Record::Route(RouteStep { buffer, netns, key: RouteKey { src, dst, mark, ingress }, mut action }) => {
                if let RouteAction::Lookup { result: LookupResult::Found(hop), .. } = &mut action {
                    *hop = self.next_hop(*hop);
                }
                let key = RouteKey { src: self.addresses.ip(src), dst: self.addresses.ip(dst), mark, ingress };
                Record::Route(RouteStep { buffer, netns, key, action })
            }
            Record::NetnsGone(netns) => {
                self.rulesets.remove(&netns);
                record
            }
            Record::EnaAllowanceRise(EnaAllowanceRise { time, device, counter, packets }) => {
                Record::EnaAllowanceRise(EnaAllowanceRise { time, device, counter: self.identifier(&counter), packets })
            }
            Record::Summed(sum) => {
                let ConnectionSum { time, tuple, backend, connections, request, reply } = *sum;
                let (tuple, backend) = (self.tuple(tuple), backend.map(|backend| self.endpoint(backend)));
                Record::Summed(ConnectionSum { time, tuple, backend, connections, request, reply }.into())
            }
            Record::Lost(LostEvents { time, count, between }) => {
                let mut pair = |(one, other)| (self.addresses.ip(one), self.addresses.ip(other));
                let between = between.map(|pairs| pairs.into_iter().map(&mut pair).collect());
                Record::Lost(LostEvents { time, count, between })
            }
            Record::HookVerdict(_) | Record::RuleActed { .. } | Record::Tick(_) => record,
        }
    }

    fn event(&mut self, mut event: PacketEvent) -> PacketEvent {
        let PacketEvent {
            packet,
            conntrack,
            frame,
            sender,
            point,
            time: _,
            buffer: _,
            followed: _,
            netns: _,
            device: _,
            connection_state: _,
            ingress: _,
            routed_to: _,
            mark: _,
            counts: _,
            repeat: _,
            while_counting: _,
            is_podpaths: _,
            dns,
        } = &mut event;
        let Packet { tuple, content, tunnel, ip_id: _, ttl: _, length: _, payload: _, segment_size: _, digest: _ } =
            packet;
        *tuple = self.tuple(*tuple);
        *sender = sender.as_ref().map(|pod| self.name(pod).into());
        if let Some(DnsMessage { name: Some(name), id: _, code: _, record_type: _, stem: _ }) =
            dns.as_mut().map(Arc::make_mut)
        {
            *name = self.text(name);
        }
        if let Content::IcmpError(error) = content {
            error.reporter = self.addresses.ip(error.reporter);
            // In other errors than "packet too big", this word can hold an address.
            if error.mtu().is_none() {
                error.info = 0;
            }
        }
        // The reason is a constant of the kernel's own.
        if let Point::Drop(DropSite { function, reason: _, other_host: _, in_socket: _, tc_code: _ }) = point {
            *function = function.as_ref().map(|name| self.kernel_function(name));
        }
        *tunnel = tunnel.map(|outer| Tunnel { src: self.endpoint(outer.src), dst: self.endpoint(outer.dst), ..outer });
        *conntrack = conntrack.map(|entry| Conntrack {
            original: self.tuple(entry.original),
            reply: self.tuple(entry.reply),
            ..entry
        });
        *frame = frame.map(|Frame { dst, src, device }| {
            let [dst, src, device] = [dst, src, device].map(|mac| self.addresses.mac(mac));
            Frame { dst, src, device }
        });
        event
    }

    fn ips(&mut self, addresses: Vec<IpAddr>) -> Vec<IpAddr> {
        addresses.into_iter().map(|address| self.addresses.ip(address)).collect()
    }

    fn tuple(&mut self, Tuple { protocol, src, dst }: Tuple) -> Tuple {
        Tuple { protocol, src: self.endpoint(src), dst: self.endpoint(dst) }
    }

    fn endpoint(&mut self, Endpoint { address, port }: Endpoint) -> Endpoint {
        Endpoint { address: self.addresses.ip(address), port }
    }
}

#[cfg(test)]
mod tests;
