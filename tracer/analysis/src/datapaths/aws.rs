//! The AWS VPC CNI. Each ENI has a route table, and a rule sends each pod's packets to the table of its ENI.

use std::net::IpAddr;

use ipnet::IpNet;
use podpath_model::{
    Action, Eni, IfIndex, Link, Netns, NodeState, Pod, Role, Route, RouteKey, Rule, RuleAction, Ruleset, TableId,
};

use super::cni;
use crate::{
    AddressFamily, Confidence, Culprit, Datapath, Device, Diagnosis, Edit, Effect, Fact, Note, Program, QuickFix,
    RouteDecision, RoutingRule, RuleSelector, Task, Verdict,
    case::{Case, NodeCase, on_node},
    expected::{Detour, Namespaces, RemoteLeg, look_up},
    firewall,
    firewall::PacketFields,
    route::Query,
};

const SOURCE_RULE_PRIORITY: u32 = 1536;
const DESTINATION_RULE_PRIORITY: u32 = 512;

/// The CNI marks the connections that it translates to the node's address, and a rule routes them by the primary ENI.
pub const PRIMARY_ENI_MARK: u32 = 0x80;
pub const MARK_RULE: RoutingRule = RoutingRule {
    selector: Some(RuleSelector::Fwmark(PRIMARY_ENI_MARK)),
    family: AddressFamily::Ipv4,
    table: TableId::MAIN,
    priority: 1024,
};
pub const SNAT_CHAIN: &str = "AWS-SNAT-CHAIN-0";
const MARK_CHAIN: &str = "AWS-CONNMARK-CHAIN-0";

pub fn is_in_use(state: &NodeState) -> bool {
    state.pods.iter().any(|pod| pod.eni.is_some())
}

pub fn recognise(state: &NodeState) -> Option<Datapath> {
    is_in_use(state).then_some(Datapath { program: Program::AwsCni, mode: None })
}

pub fn is_own_rule(rule: &Rule) -> bool {
    match rule.priority {
        SOURCE_RULE_PRIORITY => rule.src.prefix_len() == rule.src.max_prefix_len(),
        DESTINATION_RULE_PRIORITY => rule.dst.is_some(),
        priority => priority == MARK_RULE.priority && rule.mark.is_some_and(|(value, _)| value == PRIMARY_ENI_MARK),
    }
}

pub fn is_own_chain(name: &str) -> bool {
    // Older versions number a chain for each VPC range, and redaction replaces the number.
    name.starts_with(MARK_CHAIN.trim_end_matches('0')) || name == "snat-mark"
}

/// Whether the CNI is set to translate traffic that leaves the VPC. With external SNAT it has no such chain.
pub fn marks_outbound(ruleset: &Ruleset) -> bool {
    ruleset.tables.iter().flat_map(|table| &table.chains).any(|chain| is_own_chain(&chain.name))
}

/// kube-proxy masquerades, and only the CNI translates to a fixed address.
pub fn has_snat(ruleset: &Ruleset) -> bool {
    firewall::is_reachable(ruleset, |action| matches!(action, Action::Snat { address: Some(_) }))
}

/// Whether the marking chain lets the packet pass because its destination is in the VPC.
pub fn stays_in_vpc(ruleset: &Ruleset, fields: &PacketFields) -> bool {
    ruleset.tables.iter().any(|table| {
        let mut rules = table.chains.iter().filter(|chain| is_own_chain(&chain.name)).flat_map(|chain| &chain.rules);
        rules.any(|rule| rule.actions.contains(&Action::Return) && firewall::surely_matches(rule, table, fields))
    })
}

/// The table and chain that should have marked a packet. The nat table sees only a connection's first.
pub fn chain_that_marks(ruleset: &Ruleset, is_first: bool) -> (&'static str, &'static str) {
    let own = ruleset.tables.iter().flat_map(|table| &table.chains).filter(|chain| is_own_chain(&chain.name));
    let mut actions = own.flat_map(|chain| &chain.rules).flat_map(|rule| &rule.actions);
    match actions.any(|action| matches!(action, Action::SetConnectionMark { .. })) {
        _ if !is_first => ("mangle", "PREROUTING"),
        true => ("nat", "PREROUTING"),
        false => ("nat", MARK_CHAIN),
    }
}

/// The sending pod's ENI, if the lookup tried its table and found no route there.
pub fn eni_with_empty_table<'a>(leg: &RemoteLeg<'a>) -> Option<&'a Link> {
    leg.node().link(EniPath::with_empty_table(leg)?.owner?.index)
}

/// The rule that keeps packets for a local pod out of the ENIs' tables.
pub fn destination_rule(address: IpAddr) -> RoutingRule {
    RoutingRule {
        selector: Some(RuleSelector::To(address)),
        family: AddressFamily::of(address),
        table: TableId::MAIN,
        priority: DESTINATION_RULE_PRIORITY,
    }
}

/// How the packets from one address of a pod should leave the node.
pub struct EniPath<'a> {
    pub state: &'a NodeState,
    pod: &'a Pod,
    pub source: IpAddr,
    pub table: TableId,
    /// The ENI that has the address.
    pub owner: Option<&'a Link>,
}

impl<'a> EniPath<'a> {
    fn of(state: &'a NodeState, pod: &'a Pod, source: IpAddr) -> Option<Self> {
        let by_rule = || state.node.rules.iter().find_map(|rule| source_table(rule, source));
        let eni = eni_of(pod, source);
        let table = eni.map(|eni| eni.table).or_else(by_rule)?;
        Some(Self { state, pod, source, table, owner: owner_of(state, table, eni, source) })
    }

    pub fn with_empty_table(leg: &RemoteLeg<'a>) -> Option<Self> {
        let path = Self::of(leg.namespaces.state, leg.pod.filter(|pod| pod.eni.is_some())?, leg.end.other)?;
        let is_missed = leg.route.tables.iter().any(|tried| tried.missed() && tried.table == Some(path.table));
        (is_missed && path.table != TableId::MAIN).then_some(path)
    }

    /// For each address that the CNI's result puts on a secondary ENI.
    pub fn of_secondary(node: NodeCase<'a>, pod: &'a Pod) -> impl Iterator<Item = Self> {
        let is_routed = move |address: &&IpAddr| {
            // Without the CNI's list, a second interface's address behind SNAT cannot be told from the routed one.
            let is_known = pod.devices.len() == 1
                || pod.assigned.iter().any(|own| own.address.addr() == **address && own.eni.is_some());
            let is_secondary = eni_of(pod, **address).is_some_and(|eni| eni.table != TableId::MAIN);
            is_known && is_secondary && default_device(&node.state.node, TableId::MAIN, **address).is_some()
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
        RoutingRule {
            selector: Some(RuleSelector::From(self.source)),
            family: AddressFamily::of(self.source),
            table: self.table,
            priority: SOURCE_RULE_PRIORITY,
        }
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
        let restart = Task::RestartCniAgent(cni::recognise(self.state));
        let Some(owner) = self.owner else { return restart.into() };
        // A VPC's router is the first address of the ENI's subnet. Over IPv6 it is the same on every ENI.
        let held = node.addresses.iter().find(|held| held.device == owner.index && held.address.contains(&source));
        let subnet = held.map(|held| held.address).filter(|subnet| source.is_ipv4() && subnet.prefix_len() < 31);
        let mut in_use = default_routes(node, source).filter_map(|route| route.next_hops.first()?.gateway);
        let known = in_use.find(|gateway| subnet.is_none_or(|subnet| subnet.contains(gateway)));
        match known.or_else(|| subnet?.hosts().next()) {
            Some(gateway) => {
                let prefix = IpNet::new_assert(AddressFamily::of(source).anywhere(), 0);
                on_node(
                    self.state,
                    Edit::AddRoute { prefix, gateway: Some(gateway), device: owner.into(), table: self.table },
                )
                .into()
            }
            None => restart.into(),
        }
    }
}

/// A pod's packet that left by another ENI than its own, and got no answer.
pub struct WrongExit<'a> {
    pub path: EniPath<'a>,
    pub route: &'a RouteDecision,
    used: Device,
    query: Query,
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
            // A branch ENI is a VLAN on the trunk ENI, so the packet passes both.
            Some(owner) => {
                case.failure.path.events().any(|event| event.netns == last.netns && event.device == Some(owner.index))
            }
            None => route.winner().is_some_and(|winner| winner.table == Some(path.table)),
        };
        let (tuple, ingress) = (last.packet.tuple, last.ingress.unwrap_or(IfIndex::LOOPBACK));
        let key = RouteKey { src: source, dst: tuple.dst.address, mark: route.mark, ingress };
        let query = Query { key, protocol: tuple.protocol, ports: (tuple.src.port, tuple.dst.port) };
        (!is_right).then_some(Self { path, route, used, query })
    }

    fn leaves_by_owner(&self, route: &RouteDecision) -> bool {
        self.path.owner.is_some_and(|owner| route.leaves_by(owner.index))
    }

    /// Whether the packet would have left by its own ENI if it had had no mark.
    pub fn is_due_to_mark(&self) -> bool {
        let unmarked = Query { key: RouteKey { mark: 0, ..self.query.key }, ..self.query };
        self.route.mark != 0 && self.leaves_by_owner(&look_up(&self.path.state.node, unmarked))
    }

    /// Tries the commands. If another rule or route would still send the packet elsewhere, that has to go too.
    pub fn complete(&self, diagnosis: Diagnosis) -> Diagnosis {
        let mut namespaces = Namespaces::of(self.path.state);
        diagnosis.advice.commands().for_each(|command| namespaces.run(command));
        let route = look_up(namespaces.node(), self.query);
        if self.leaves_by_owner(&route) {
            return diagnosis;
        }
        match Detour::find(namespaces.node(), self.query, &route, |route| self.leaves_by_owner(route)) {
            Some(detour) => diagnosis.quick_fix(on_node(self.path.state, detour.edit)),
            None => {
                let mut diagnosis = diagnosis
                    .quick_fix(Task::CorrectRouting { source: self.path.source, owner: self.path.owner_device() });
                diagnosis.advice.mark_as_partial();
                diagnosis
            }
        }
    }

    pub fn missed_its_table(&self) -> bool {
        self.route.tables.iter().any(|tried| tried.missed() && tried.table == Some(self.path.table))
    }

    pub fn blame(&self, culprit: Culprit) -> Diagnosis {
        let EniPath { pod, source, table, .. } = self.path;
        let (confidence, why_this_table) = match eni_of(pod, source) {
            Some(eni) => (self.route.basis.into(), Fact::CniResult { pod: pod.label(), eni: eni.device_number, table }),
            None => (Confidence::Inferred, Fact::TableOfRule { source, table }),
        };
        Diagnosis::new(Verdict::Lost, confidence, culprit)
            .so(Effect::LeftByWrongEni { source, used: self.used.clone(), owner: self.path.owner_device() })
            .note(Note::SourceCheck { is_vpc: pod.eni.is_some() })
            .inferred(why_this_table)
    }
}

/// With several network cards, each address of a pod has an ENI of its own.
fn eni_of(pod: &Pod, address: IpAddr) -> Option<Eni> {
    let assigned = pod.assigned.iter().find(|assigned| assigned.address.addr() == address);
    assigned.and_then(|assigned| assigned.eni).or(pod.eni)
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
        let is_spare = |link: &&Link| {
            state.role(node.id, link.index) == Some(Role::Uplink) && !link.is_dummy && !routed.contains(&link.index)
        };
        let mut spare: Vec<_> = node.links.iter().filter(is_spare).map(|link| link.index).collect();
        // One that has lost its address counts only if no other is left.
        if spare.len() > 1 {
            spare.retain(|&device| node.reachable_addresses().any(|address| node.holder_of(address) == Some(device)));
        }
        if let [only] = spare[..] { Some(only) } else { None }
    };
    let by_name = || {
        // The tables of further network cards are numbered from 10000, and their devices follow no such pattern.
        let name = format!("eth{}", eni.filter(|eni| eni.table.0 < 10_000)?.device_number);
        Some(node.links.iter().find(|link| link.name == name)?.index)
    };
    node.link(by_own_rule().or_else(|| default_device(node, table, source)).or_else(by_name).or_else(by_elimination)?)
}
