//! What differs between a run that works and one that fails: on the failing connection's way, if there is one.

use std::{collections::BTreeSet, net::IpAddr, sync::Arc, time::Duration};

use podpath_model::{Chain, FirewallRule, FirewallTable, NodeState, Route, RouteKind, Time, Versions};
use podpath_recording::ReadError;
use serde::Serialize;

use super::{Report, Timeline};
use crate::{Cluster, Destination, Finding, HopStep, NamedRule, Verdict, datapaths, firewall, flow::Health};

/// Flows are kept for longer than this after their last packet, so a look this often misses none.
const LOOK_INTERVAL: Duration = Duration::from_secs(2);

pub struct Diff {
    /// The first root cause of the bad run.
    pub failing: Option<Arc<Finding>>,
    /// A connection to the same destination in the good run, from the same source if there is one.
    pub working: Option<Arc<Finding>>,
    pub nodes: Vec<NodeDiff>,
}

pub struct NodeDiff {
    /// In the good run, and in the bad one. Every pair here is in that order.
    pub names: [String; 2],
    pub differences: Vec<Difference>,
    /// Unless both runs have read them, the sysctls and the firewall are not compared.
    pub has_snapshots: bool,
}

pub enum Difference {
    Value { part: Part, name: String, values: [String; 2] },
    Entry { part: Part, text: String, is_in_bad: bool },
    FirewallRule { rule: NamedRule, is_in_bad: bool },
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum Part {
    Version,
    Sysctl,
    Device,
    RoutingRule,
    Route,
    Firewall,
}

/// What the two connections pass. If there is no address, everything counts as passed.
#[derive(Default)]
struct Way {
    addresses: BTreeSet<IpAddr>,
    devices: BTreeSet<String>,
    nodes: BTreeSet<String>,
    destination: String,
}

struct RunNode<'a> {
    state: &'a NodeState,
    versions: &'a Versions,
}

impl Diff {
    pub fn read(good: &Timeline, bad: &Timeline) -> Result<Self, ReadError> {
        let (report, bad_cluster) = Report::read_keeping(bad, None)?;
        let mut failures = report.findings.into_iter().map(|reported| reported.finding);
        let failing = failures.find(|finding| finding.verdict.is_failure());
        let (working, good_cluster) = counterpart(good, failing.as_deref())?;

        let way = Way::of([&failing, &working].into_iter().flatten());
        let [in_good, in_bad] = [(good, &good_cluster), (bad, &bad_cluster)].map(|(run, cluster)| nodes(run, cluster));
        let mut pairs = Vec::new();
        for node in in_bad.iter().filter(|node| way.nodes.is_empty() || way.nodes.contains(&node.state.name)) {
            let by_name = |name: &String| in_good.iter().find(|other| other.state.name == *name);
            // A node that has been replaced is compared with the one that had its role.
            let is_first = pairs.is_empty();
            let stand_in = || working.as_ref().and_then(|working| by_name(&working.node)).or(in_good.first());
            let other = by_name(&node.state.name).or_else(|| stand_in().filter(|_| is_first));
            pairs.extend(other.map(|other| way.compare([other, node])));
        }
        Ok(Self { failing, working, nodes: pairs })
    }
}

/// Each once. A recording of `check` has a node for each trace, and the last has most of its state.
fn nodes<'a>(run: &'a Timeline, cluster: &'a Cluster) -> Vec<RunNode<'a>> {
    let mut nodes: Vec<RunNode> = Vec::new();
    for (recording, member) in run.recordings.iter().zip(&cluster.members) {
        let node = RunNode { state: &member.analysis.state, versions: &recording.header.versions };
        match nodes.iter_mut().find(|known| known.state.name == node.state.name) {
            Some(known) => *known = node,
            None => nodes.push(node),
        }
    }
    nodes
}

fn counterpart(run: &Timeline, failing: Option<&Finding>) -> Result<(Option<Arc<Finding>>, Cluster), ReadError> {
    let (mut playback, mut cluster) = run.play()?;
    let asked = failing.filter(|failing| failing.destination != Destination::Any);
    let likeness = |source: &str, destination: &Destination| {
        let failing = asked.filter(|failing| failing.destination.to_string() == destination.to_string())?;
        Some(source == failing.source)
    };
    let (mut best, mut next_look, mut has_more) = (None::<(bool, Arc<Finding>)>, Time::default(), true);
    while has_more {
        has_more = playback.step(&mut cluster, Time(u64::MAX), |_, _, _| {});
        let mut found = cluster.take_news();
        let is_settled = asked.is_none() || best.as_ref().is_some_and(|(is_same_source, _)| *is_same_source);
        if !is_settled && (cluster.now >= next_look || !has_more) {
            next_look = cluster.now + LOOK_INTERVAL;
            let flows = cluster.listed_flows().filter_map(|(flow_ref, flow)| {
                let source = flow.source_name(&cluster.members[flow_ref.node].analysis.state);
                let works = matches!(cluster.health(flow_ref, flow), Health::Answered | Health::Closed);
                Some((likeness(&source, &flow.asked_for()).filter(|_| works)?, flow_ref))
            });
            found.extend(flows.max_by_key(|(likeness, _)| *likeness).and_then(|(_, flow)| cluster.describe(flow)));
        }
        for finding in found.into_iter().filter(|finding| finding.verdict == Verdict::Delivered) {
            let likeness = likeness(&finding.source, &finding.destination);
            if likeness > best.as_ref().map(|(known, _)| *known) {
                best = likeness.zip(Some(finding));
            }
        }
    }
    playback.check()?;
    Ok((best.map(|(_, finding)| finding), cluster))
}

impl Way {
    fn of<'a>(findings: impl Iterator<Item = &'a Arc<Finding>>) -> Self {
        let mut way = Self::default();
        for finding in findings {
            way.destination = finding.destination.to_string();
            way.nodes.insert(finding.node.clone());
            for hop in &finding.hops {
                way.nodes.insert(hop.name.clone());
                match &hop.step {
                    HopStep::In { device, packet } | HopStep::Out { device, packet } => {
                        way.devices.insert(device.name.clone());
                        way.addresses.extend([packet.src.address, packet.dst.address]);
                    }
                    HopStep::Dnat { to, .. } => _ = way.addresses.insert(to.address.ip),
                    HopStep::Route(route) => way.devices.extend(route.device.iter().map(|device| device.name.clone())),
                    HopStep::Bridge { device } => _ = way.devices.insert(device.name.clone()),
                    HopStep::Encapsulate { tunnel: Some(outer), .. } => _ = way.addresses.insert(outer.dst.address),
                    _ => {}
                }
            }
        }
        way
    }

    fn is_in(&self, range: ipnet::IpNet) -> bool {
        self.addresses.is_empty() || self.addresses.iter().any(|address| range.contains(address))
    }

    fn has_device(&self, name: &str) -> bool {
        self.addresses.is_empty() || self.devices.contains(name)
    }

    fn compare(&self, nodes: [&RunNode; 2]) -> NodeDiff {
        let states = nodes.map(|node| node.state);
        let mut differences = values(Part::Version, nodes.map(versions));
        differences.extend(values(Part::Sysctl, states.map(|state| self.sysctls(state))));
        differences
            .extend(values(Part::Device, states.map(|state| self.devices(state, states[0].name == states[1].name))));
        differences.extend(entries(Part::RoutingRule, states.map(|state| self.rules(state))));
        differences.extend(entries(Part::Route, states.map(|state| self.routes(state))));
        let rulesets = states.map(|state| state.snapshot(state.node.id)?.ruleset.value());
        if let [Some(good), Some(bad)] = rulesets {
            for (own, other, is_in_bad) in [(good, bad, false), (bad, good, true)] {
                let rules = own.tables.iter().flat_map(|table| self.rules_only_in(table, &other.tables));
                differences.extend(rules.map(|rule| Difference::FirewallRule { rule, is_in_bad }));
            }
        }
        let has_snapshots = rulesets.iter().all(Option::is_some);
        NodeDiff { names: states.map(|state| state.name.clone()), differences, has_snapshots }
    }

    fn sysctls(&self, state: &NodeState) -> Vec<(String, String)> {
        let is_setting_on_way = |path: &str| match path.split('/').collect::<Vec<_>>()[..] {
            [_, "conf", device, _] => device == "all" || device == "default" || self.has_device(device),
            _ => !path.ends_with("_count"),
        };
        let all = state.snapshot(state.node.id).and_then(|snapshot| snapshot.sysctls.value()).into_iter().flatten();
        let on_way = all.filter(|(path, _)| is_setting_on_way(path));
        on_way.map(|(path, value)| (format!("net/{path}"), value.to_string())).collect()
    }

    fn devices(&self, state: &NodeState, is_same_node: bool) -> Vec<(String, String)> {
        let mut settings = Vec::new();
        for link in state.node.links.iter().filter(|link| self.has_device(&link.name)) {
            let mut add = |what, value: String| settings.push((format!("{} {what}", link.name), value));
            add("MTU", link.mtu.to_string());
            add("state", if link.up { "up" } else { "down" }.to_owned());
            add("master", link.master.map_or("none".to_owned(), |master| state.device_name(state.node.id, master)));
            link.mac.filter(|_| is_same_node).into_iter().for_each(|mac| add("MAC", mac.to_string()));
        }
        settings
    }

    fn rules(&self, state: &NodeState) -> BTreeSet<String> {
        let rules = state.node.rules.iter();
        let on_way =
            rules.filter(|rule| rule.inverted || self.is_in(rule.src) && rule.dst.is_none_or(|dst| self.is_in(dst)));
        on_way.map(ToString::to_string).collect()
    }

    fn routes(&self, state: &NodeState) -> BTreeSet<String> {
        let spell = |route: &Route| {
            let mut text = format!("table {}: {}", route.table, route.destination());
            for hop in route.next_hops.iter().filter(|_| !matches!(route.kind, RouteKind::Reject(_))) {
                text.extend(hop.gateway.map(|gateway| format!(" via {gateway}")));
                text += &format!(" dev {}", state.device_name(state.node.id, hop.device));
            }
            if let RouteKind::Reject(rejection) = route.kind {
                text += &format!(" {rejection}");
            }
            text + &if route.metric > 0 { format!(" metric {}", route.metric) } else { String::new() }
        };
        state.node.routes.iter().filter(|route| self.is_in(route.dst)).map(spell).collect()
    }

    /// With a chain's policy, if that drops only here.
    fn rules_only_in(&self, table: &FirewallTable, others: &[FirewallTable]) -> Vec<NamedRule> {
        let key = |table: &FirewallTable| (table.backend, table.family, table.name.clone());
        let other_table = others.iter().find(|other| key(other) == key(table));
        let mut found = Vec::new();
        for chain in table.chains.iter().filter(|chain| self.can_enter(chain)) {
            let other = other_table.and_then(|other| other.chain(&chain.name));
            let named = |rule: Option<(usize, &FirewallRule)>| NamedRule {
                backend: table.backend,
                family: table.family,
                table: table.name.clone(),
                chains: vec![chain.name.clone()],
                comment: rule.and_then(|(_, rule)| rule.comment.clone()),
                rule: rule.map(|(index, rule)| (index + 1, rule.clone())),
                owner: None,
                inline_sets: Vec::new(),
            };
            // Handles and comments differ from run to run, and change nothing.
            let text = |rule: &FirewallRule| format!("{:?}{:?}", rule.conditions, rule.actions);
            let known: BTreeSet<_> = other.iter().flat_map(|other| &other.rules).map(text).collect();
            let is_news = |(_, rule): &(_, &FirewallRule)| self.can_match(rule) && !known.contains(&text(rule));
            found.extend(chain.rules.iter().enumerate().filter(is_news).map(Some).map(named));
            let drops = |chain: &Chain| chain.base.is_some_and(|base| base.policy_drops);
            found.extend((drops(chain) && !other.is_some_and(drops)).then(|| named(None)));
        }
        found
    }

    /// The chains of other Services are not on the way.
    fn can_enter(&self, chain: &Chain) -> bool {
        let is_for_one = chain.name.starts_with("KUBE-S") && chain.name != "KUBE-SERVICES" || chain.name.contains('/');
        let service = chain.service_port().filter(|_| is_for_one && !self.addresses.is_empty());
        service.is_none_or(|(service, _)| self.destination.starts_with(&format!("{service}:")))
    }

    fn can_match(&self, rule: &FirewallRule) -> bool {
        firewall::ranges_named(rule).all(|range| self.is_in(range))
    }
}

fn versions(node: &RunNode) -> Vec<(String, String)> {
    let Versions { podpath: _, kernel, architecture, os_image, systemd, cni } = node.versions.clone();
    let datapaths = Some(format!("{:?}", datapaths::found(node.state)).to_lowercase());
    let all = [
        ("kernel", Some(kernel)),
        ("architecture", Some(architecture)),
        ("OS", os_image),
        ("systemd", systemd),
        ("CNI", cni),
        ("datapath", datapaths),
    ];
    all.into_iter().filter_map(|(name, value)| Some((name.to_owned(), value?))).collect()
}

/// Of the names that both have.
fn values(part: Part, [good, bad]: [Vec<(String, String)>; 2]) -> Vec<Difference> {
    let good: foldhash::HashMap<_, _> = good.into_iter().collect();
    let differs = |(name, value): (String, String)| {
        let before = good.get(&name).filter(|before| **before != value)?.clone();
        Some(Difference::Value { part, name, values: [before, value] })
    };
    bad.into_iter().filter_map(differs).collect()
}

fn entries(part: Part, [good, bad]: [BTreeSet<String>; 2]) -> Vec<Difference> {
    let entry = |is_in_bad| move |text: &String| Difference::Entry { part, text: text.clone(), is_in_bad };
    good.difference(&bad).map(entry(false)).chain(bad.difference(&good).map(entry(true))).collect()
}
