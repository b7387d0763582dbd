//! Replaces the addresses, MACs and names in recordings, and keeps what the diagnosis rests on.
//!
//! Records are taken apart field by field, so a new field does not compile until it is dealt with here.

mod addresses;
mod api_cache;
mod firewall;
mod state;
mod words;

use std::{collections::BTreeSet, net::IpAddr, sync::Arc};

use podpath_model::{Filter, Header, PodSelector, spec::NamePattern, *};

use self::{addresses::Addresses, words::Words};

/// One serves all the files that are to be joined.
#[derive(Default)]
pub struct Redactor {
    addresses: Addresses,
    words: Words,
    /// A filter or a rule can give just the start of these names.
    pods: BTreeSet<ObjectName>,
    services: BTreeSet<ObjectName>,
    devices: BTreeSet<String>,
    /// The node's is the same in most of its snapshots.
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
                    match change {
                        ApiChange::Put(name, object) if object.kind() == Kind::Pod => self.pods.insert(name.clone()),
                        ApiChange::Put(name, object) if object.kind() == Kind::Service => {
                            self.services.insert(name.clone())
                        }
                        _ => continue,
                    };
                }
            }
            Record::Packet(event) => self.pods.extend(event.sender.as_deref().cloned()),
            Record::Netns(netns) => self.devices.extend(netns.links.iter().map(|link| link.name.clone())),
            _ => {}
        }
    }

    pub fn header(&mut self, Header { node, versions, clock, filter, redacted: _ }: Header) -> Header {
        let Filter { pods, namespaces, services, hosts, ports, protocols } = filter;
        let selectors = |selector| match selector {
            PodSelector::Name(pattern) => self.patterns(&pattern, true).into_iter().map(PodSelector::Name).collect(),
            PodSelector::Addresses(addresses) => vec![PodSelector::Addresses(self.ips(addresses))],
            PodSelector::HostNetwork(pattern, addresses) => {
                let (patterns, addresses) = (self.patterns(&pattern, true), self.ips(addresses));
                patterns.into_iter().map(|pattern| PodSelector::HostNetwork(pattern, addresses.clone())).collect()
            }
        };
        let filter = Filter {
            pods: pods.into_iter().flat_map(selectors).collect(),
            namespaces: namespaces.iter().map(|namespace| self.text(namespace)).collect(),
            services: services.iter().flat_map(|pattern| self.patterns(pattern, false)).collect(),
            hosts: hosts.into_iter().map(|range| self.addresses.range(range)).collect(),
            ports,
            protocols,
        };
        Header { node: self.text(&node), versions, clock, filter, redacted: true }
    }

    /// Never empty, since an empty list admits everything.
    fn patterns(&mut self, pattern: &NamePattern, of_pods: bool) -> Vec<NamePattern> {
        let names: Vec<_> = match of_pods {
            true => self.pods.iter().filter(|name| pattern.matches(name)).cloned().collect(),
            false => self.services.iter().filter(|name| pattern.matches_whole(name)).cloned().collect(),
        };
        let patterns: Vec<_> = names.iter().map(|name| (&self.name(name)).into()).collect();
        if patterns.is_empty() { vec![(&ObjectName::new("no", "match")).into()] } else { patterns }
    }

    pub fn record(&mut self, record: Record) -> Record {
        match record {
            Record::Node { name, netns } => Record::Node { name: self.text(&name), netns },
            Record::Coverage(Coverage { missing, tc_devices }) => Record::Coverage(Coverage {
                missing,
                tc_devices: tc_devices.iter().map(|name| self.device(name)).collect(),
            }),
            Record::Netns(netns) => Record::Netns(self.netns(Arc::unwrap_or_clone(netns)).into()),
            Record::ChangedBy { entry, process } => {
                let entry = match entry {
                    RoutingEntry::Rule(rule) => RoutingEntry::Rule(self.rule(rule)),
                    RoutingEntry::Route(route) => RoutingEntry::Route(self.route(route)),
                };
                // "NAME (pid N)", or a sentence that has only the pid.
                let process = process
                    .rsplit_once(" (pid ")
                    .map_or(process.clone(), |(name, pid)| format!("{} (pid {pid}", self.text(name)));
                Record::ChangedBy { entry, process }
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
            Record::Api(changes) => {
                Record::Api(changes.iter().map(|change| self.catalog_change(change.clone())).collect())
            }
            Record::Probe(step) => Record::Probe(self.probe_run(step)),
            Record::Packet(event) => Record::Packet(self.event(Arc::unwrap_or_clone(event)).into()),
            Record::DropCounter(tally) => Record::DropCounter(DropCounter { tuple: self.tuple(tally.tuple), ..tally }),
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
            Record::EnaAllowanceRise(_)
            | Record::HookVerdict(_)
            | Record::RuleActed { .. }
            | Record::Lost { .. }
            | Record::Tick(_) => record,
        }
    }

    fn probe_run(&mut self, step: ProbeStep) -> ProbeStep {
        match step {
            ProbeStep::NoAddress { source, destination, protocol, has_namespace, reason } => {
                let destination = if destination == "any" { destination } else { self.text(&destination) };
                ProbeStep::NoAddress {
                    source: self.text(&source),
                    destination,
                    protocol,
                    has_namespace,
                    reason: reason.map(|reason| self.text(&reason)),
                }
            }
            ProbeStep::Attempt(AttemptStart { source, netns, protocol, local_port, target, started, timeout }) => {
                ProbeStep::Attempt(AttemptStart {
                    source: self.text(&source),
                    netns,
                    protocol,
                    local_port,
                    target: self.endpoint(target),
                    started,
                    timeout,
                })
            }
            ProbeStep::Lookup { name, server, result } => {
                let result = match result {
                    Lookup::Resolved { whole_name, address } => {
                        Lookup::Resolved { whole_name: self.text(&whole_name), address: self.addresses.ip(address) }
                    }
                    Lookup::NoSuchName(names) => Lookup::NoSuchName(names.iter().map(|name| self.text(name)).collect()),
                    Lookup::Undelivered | Lookup::Error(_) => result,
                };
                ProbeStep::Lookup { name: self.text(&name), server: self.endpoint(server), result }
            }
            ProbeStep::Service { label, protocol, port } => {
                ProbeStep::Service { label: self.text(&label), protocol, port }
            }
            ProbeStep::Checkup { pod } => ProbeStep::Checkup { pod: self.text(&pod) },
            ProbeStep::Outcome(_) | ProbeStep::Examination | ProbeStep::Done => step,
        }
    }

    fn event(&mut self, mut event: PacketEvent) -> PacketEvent {
        let PacketEvent {
            packet,
            conntrack,
            frame,
            sender,
            time: _,
            buffer: _,
            followed: _,
            point: _,
            netns: _,
            device: _,
            connection_state: _,
            ingress: _,
            routed_to: _,
            mark: _,
            counts: _,
            repeat: _,
        } = &mut event;
        let Packet { tuple, content, tunnel, ip_id: _, ttl: _, length: _, payload: _, segment_size: _, digest: _ } =
            packet;
        *tuple = self.tuple(*tuple);
        *sender = sender.as_ref().map(|pod| self.name(pod).into());
        if let Content::IcmpError(error) = content {
            error.reporter = self.addresses.ip(error.reporter);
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

    fn text(&mut self, text: &str) -> String {
        self.words.text(text, &mut self.addresses)
    }

    /// It must fit the 15 bytes that rules compare.
    fn device(&mut self, name: &str) -> String {
        let new = self.text(name);
        if new.len() <= 15 { new } else { self.text(&name.bytes().map(|byte| format!("x{byte}")).collect::<String>()) }
    }

    fn name(&mut self, ObjectName { namespace, name }: &ObjectName) -> ObjectName {
        ObjectName::new(self.text(namespace), self.text(name))
    }
}
