//! The AWS VPC CNI. Each ENI has a route table, and a rule sends each pod's packets to the table of its ENI.

use std::net::IpAddr;

use podpath_model::{Eni, IfIndex, Link, Netns, NodeState, Pod, Role, Route, Rule, RuleAction, TableId};

use crate::{
    Confidence, Culprit, Device, Diagnosis, Edit, Effect, Fact, Note, QuickFix, RouteDecision, RoutingRule,
    RuleSelector, Task, Verdict,
    case::{Case, NodeCase, on_node},
};

const SOURCE_RULE_PRIORITY: u32 = 1536;
const DESTINATION_RULE_PRIORITY: u32 = 512;

/// The rule that keeps packets for a local pod out of the ENIs' tables.
pub fn destination_rule(address: IpAddr) -> RoutingRule {
    RoutingRule { selector: RuleSelector::To(address), table: TableId::MAIN, priority: DESTINATION_RULE_PRIORITY }
}

/// How the packets from one address of a pod should leave the node.
pub struct EniPath<'a> {
    state: &'a NodeState,
    pod: &'a Pod,
    pub source: IpAddr,
    pub table: TableId,
    /// The ENI that has the address.
    pub owner: Option<&'a Link>,
}

impl<'a> EniPath<'a> {
    fn of(state: &'a NodeState, pod: &'a Pod, source: IpAddr) -> Option<Self> {
        let by_rule = || state.node.rules.iter().find_map(|rule| source_table(rule, source));
        let table = pod.eni.map(|eni| eni.table).or_else(by_rule)?;
        Some(Self { state, pod, source, table, owner: owner_of(state, table, pod.eni, source) })
    }

    /// For each address that the CNI's result puts on a secondary ENI.
    pub fn of_secondary(node: NodeCase<'a>, pod: &'a Pod) -> impl Iterator<Item = Self> {
        // A pod with two interfaces has a second address behind SNAT, which needs no rule.
        let is_secondary = pod.eni.is_some_and(|eni| eni.table != TableId::MAIN) && pod.devices.len() == 1;
        let is_routed = move |address: &&IpAddr| {
            is_secondary && default_device(&node.state.node, TableId::MAIN, **address).is_some()
        };
        pod.addresses.iter().filter(is_routed).filter_map(move |&address| Self::of(node.state, pod, address))
    }

    pub fn lacks_rule(&self) -> bool {
        let names_table = |rule: &Rule| source_table(rule, self.source) == Some(self.table);
        self.table != TableId::MAIN && !self.state.node.rules.iter().any(names_table)
    }

    pub fn lacks_default_route(&self) -> bool {
        default_device(&self.state.node, self.table, self.source).is_none()
    }

    pub fn rule(&self) -> RoutingRule {
        RoutingRule { selector: RuleSelector::From(self.source), table: self.table, priority: SOURCE_RULE_PRIORITY }
    }

    pub fn owner_device(&self) -> Option<Device> {
        self.owner.map(Device::from)
    }

    /// For `doctor`.
    pub fn blame(&self, culprit: Culprit) -> Diagnosis {
        Diagnosis::from_state(Verdict::Lost, culprit)
            .so(Effect::LeavesByWrongEni { pod: self.pod.label() })
            .note(Note::SourceCheck { is_vpc: true })
    }

    pub fn restore_route(&self) -> QuickFix {
        let (node, source) = (&self.state.node, self.source);
        let Some(owner) = self.owner else { return Task::RestartAwsNode.into() };
        // A VPC's router is the first address of the ENI's subnet. Over IPv6 it is the same on every ENI.
        let held = node.addresses.iter().find(|held| held.device == owner.index && held.address.contains(&source));
        let subnet = held.map(|held| held.address).filter(|subnet| source.is_ipv4() && subnet.prefix_len() < 31);
        let mut in_use = default_routes(node, source).filter_map(|route| route.next_hops.first()?.gateway);
        let known = in_use.find(|gateway| subnet.is_none_or(|subnet| subnet.contains(gateway)));
        match known.or_else(|| subnet?.hosts().next()) {
            Some(gateway) => {
                on_node(self.state, Edit::AddDefaultRoute { gateway, device: owner.into(), table: self.table }).into()
            }
            None => Task::RestartAwsNode.into(),
        }
    }
}

/// A pod's packet that left by another ENI than its own, and got no answer.
pub struct WrongExit<'a> {
    pub path: EniPath<'a>,
    pub route: &'a RouteDecision,
    used: Device,
}

impl<'a> WrongExit<'a> {
    pub fn of(case: &'a Case) -> Option<Self> {
        let (state, last) = (case.state, case.last());
        if !case.vanished() || last.packet.tunnel.is_some() || !case.ended_in_node() {
            return None;
        }
        let source = last.packet.sender();
        let path = EniPath::of(state, state.pod_at(source)?, source)?;
        let (route, used) = (case.route()?, case.device()?);
        let is_right = match path.owner {
            Some(owner) => owner.index == used.index,
            None => route.winner().is_some_and(|winner| winner.table == Some(path.table)),
        };
        (!is_right).then_some(Self { path, route, used })
    }

    pub fn missed_its_table(&self) -> bool {
        self.route.tables.iter().any(|tried| tried.missed() && tried.table == Some(self.path.table))
    }

    pub fn blame(&self, culprit: Culprit) -> Diagnosis {
        let EniPath { pod, source, table, .. } = self.path;
        let (confidence, why_this_table) = match pod.eni {
            Some(eni) => (self.route.basis.into(), Fact::CniResult { pod: pod.label(), eni: eni.device_number, table }),
            None => (Confidence::Inferred, Fact::TableOfRule { source, table }),
        };
        Diagnosis::new(Verdict::Lost, confidence, culprit)
            .so(Effect::LeftByWrongEni { source, used: self.used.clone(), owner: self.path.owner_device() })
            .note(Note::SourceCheck { is_vpc: pod.eni.is_some() })
            .inferred(why_this_table)
    }
}

/// The table that a rule for this very address names.
fn source_table(rule: &Rule, source: IpAddr) -> Option<TableId> {
    match rule.action {
        RuleAction::Lookup(table) if rule.src == source.into() && !rule.inverted => Some(table),
        _ => None,
    }
}

fn default_routes(node: &Netns, family_of: IpAddr) -> impl Iterator<Item = &Route> {
    node.routes.iter().filter(move |route| route.is_default() && route.dst.contains(&family_of))
}

fn default_device(node: &Netns, table: TableId, family_of: IpAddr) -> Option<IfIndex> {
    let defaults = default_routes(node, family_of).filter(|route| route.table == table);
    Some(defaults.min_by_key(|route| route.metric)?.next_hops.first()?.device)
}

/// The ENI that a table is for. An emptied table no longer says, so the other signs are tried in turn.
fn owner_of(state: &NodeState, table: TableId, eni: Option<Eni>, source: IpAddr) -> Option<&Link> {
    let node = &state.node;
    let by_own_rule = || {
        let has_rule = |&address: &IpAddr| node.rules.iter().any(|rule| source_table(rule, address) == Some(table));
        node.holder_of(node.reachable_addresses().find(has_rule)?)
    };
    let by_elimination = || {
        let routed: Vec<_> =
            default_routes(node, source).flat_map(|route| &route.next_hops).map(|hop| hop.device).collect();
        let mut spare: Vec<_> = node.reachable_addresses().filter_map(|address| node.holder_of(address)).collect();
        spare.retain(|device| state.role(node.id, *device) == Some(Role::Uplink) && !routed.contains(device));
        spare.sort();
        spare.dedup();
        if let [only] = spare[..] { Some(only) } else { None }
    };
    let by_name = || {
        let name = format!("eth{}", eni?.device_number);
        Some(node.links.iter().find(|link| link.name == name)?.index)
    };
    node.link(by_own_rule().or_else(|| default_device(node, table, source)).or_else(by_name).or_else(by_elimination)?)
}
