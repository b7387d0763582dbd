//! Pod traffic that leaves by an ENI other than the one that holds its source address.

use std::net::IpAddr;

use podpath_model::{Eni, IfIndex, Link, Netns, NodeState, Pod, Role, Route, Rule, RuleAction, TableId};

use crate::{
    Cause, Verdict,
    case::Case,
    finding::Explanation,
    words::{ip_command, shell_word, table_label},
};

const EMPTY_ROUTE_TABLE: Cause = Cause("empty-route-table");
const MISSING_SOURCE_RULE: Cause = Cause("missing-source-rule");
const WRONG_ENI: Cause = Cause("wrong-eni");

/// The AWS CNI's priority for a pod's source rule.
const SOURCE_RULE_PRIORITY: u32 = 1536;

pub fn explain(case: &Case) -> Option<Explanation> {
    let (state, last) = (case.state, case.last());
    if !case.vanished() || last.packet.tunnel.is_some() || last.netns != Some(state.node.id) {
        return None;
    }
    let (source, exit, used) = (last.packet.sender(), last.device?, case.device()?);
    let (pod, route) = (state.pod_at(source)?, case.route()?);
    let rule = state.node.rules.iter().find_map(|rule| Some((rule.priority, source_table(rule, source)?)));
    let table = pod.eni.map(|eni| eni.table).or(rule.map(|(_, table)| table))?;
    let owner = owner_of(state, table, pod.eni, source);
    if owner.is_some_and(|owner| owner.index == exit)
        || route.winner().is_some_and(|won| won.table == Some(table)) && owner.is_none()
    {
        return None;
    }

    let (name, ip) = (table_label(table), ip_command(source));
    let right = owner.map_or_else(|| format!("the ENI of {name}"), |owner| owner.name.clone());
    let misrouted = format!("{source} left by {used} although it belongs to {right}");
    let source_check = match pod.eni {
        Some(_) => "The VPC discards a packet whose source is not its ENI's.",
        None => "A network that checks sources, as an AWS VPC does, discards such a packet.",
    };
    let explanation = if route.tables.iter().any(|tried| tried.missed && tried.table == Some(table)) {
        let summary = format!(
            "{} has no route, so {misrouted}. {source_check}{}",
            capitalised(&name),
            bystander(state, pod, &used)
        );
        empty_table(summary, &state.node, table, owner, source)
    } else if table != TableId::MAIN && rule.is_none_or(|(_, found)| found != table) {
        let summary = format!(
            "The rule `from {source} lookup {table}` (priority {SOURCE_RULE_PRIORITY}) is missing, so {name} was never \
             tried and {misrouted}. {source_check}{}",
            bystander(state, pod, &used),
        );
        missing_rule(summary, &state.node, table, owner, source)
    } else {
        let summary = format!("{misrouted}, because it was routed with {}. {source_check}", route.describe());
        Explanation::new(Verdict::Lost, WRONG_ENI, summary).now(format!(
            "Remove or correct that rule or route, so that packets from {source} leave by {right} (`{ip} rule`)."
        ))
    };
    let explanation = explanation.observed(format!("the packet left by {used} with source {source}"));
    Some(match pod.eni {
        Some(eni) => explanation.inferred(format!(
            "the CNI's result puts {} on ENI number {}, which uses {name}",
            pod.label(),
            eni.device_number
        )),
        None => explanation.inferred(format!("a rule gives {source} {name}, which is taken to be its ENI's")),
    })
}

/// A pod on a secondary ENI whose rule or table is gone.
pub fn from_state(state: &NodeState, pod: &Pod, source: IpAddr) -> Option<Explanation> {
    let (node, eni) = (&state.node, pod.eni.filter(|eni| eni.table != TableId::MAIN)?);
    // Only the address that the ENI holds has a rule: the pod may have a second one, behind SNAT.
    default_device(node, TableId::MAIN, source).filter(|_| pod.devices.len() == 1)?;
    let (table, owner) = (eni.table, owner_of(state, eni.table, Some(eni), source));
    let effect = format!("so packets from {} leave by the wrong ENI, and the VPC discards them.", pod.label());
    if node.rules.iter().all(|rule| source_table(rule, source) != Some(table)) {
        Some(missing_rule(
            format!("The rule `from {source} lookup {table}` is missing, {effect}"),
            node,
            table,
            owner,
            source,
        ))
    } else {
        default_device(node, table, source)
            .is_none()
            .then(|| empty_table(format!("Table {table} has no default route, {effect}"), node, table, owner, source))
    }
}

fn empty_table(summary: String, node: &Netns, table: TableId, owner: Option<&Link>, source: IpAddr) -> Explanation {
    Explanation::new(Verdict::Lost, EMPTY_ROUTE_TABLE, summary).now(restore_route(node, table, owner, source)).for_good(
        "systemd-networkd removes these routes when it manages secondary ENIs: mark them Unmanaged=yes in the node \
             image, or set ManageForeignRoutes=no.",
    )
}

fn missing_rule(summary: String, node: &Netns, table: TableId, owner: Option<&Link>, source: IpAddr) -> Explanation {
    let (name, ip) = (table_label(table), ip_command(source));
    let explanation = Explanation::new(Verdict::Lost, MISSING_SOURCE_RULE, summary)
        .now(format!("{ip} rule add from {source} lookup {table} priority {SOURCE_RULE_PRIORITY}"))
        .for_good(
            "systemd-networkd removes rules that it did not make whenever it reconfigures a link: set \
                 ManageForeignRoutingPolicyRules=no in the node image's networkd.conf.",
        )
        .inferred(format!("no rule sends packets from {source} to {name}"));
    if default_device(node, table, source).is_some() {
        explanation
    } else {
        explanation.now(restore_route(node, table, owner, source))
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

fn restore_route(node: &Netns, table: TableId, owner: Option<&Link>, source: IpAddr) -> String {
    // A VPC's router is the first address of the ENI's subnet; over IPv6 it is the same on every ENI.
    let subnet = node
        .addresses
        .iter()
        .find(|held| Some(held.device) == owner.map(|owner| owner.index) && held.address.contains(&source));
    let subnet = subnet.map(|held| held.address).filter(|subnet| source.is_ipv4() && subnet.prefix_len() < 31);
    let mut in_use = default_routes(node, source).filter_map(|route| route.next_hops.first()?.gateway);
    let gateway =
        in_use.find(|gateway| subnet.is_none_or(|subnet| subnet.contains(gateway))).or_else(|| subnet?.hosts().next());
    match gateway.zip(owner) {
        Some((gateway, owner)) => {
            format!(
                "{} route add default via {gateway} dev {} onlink table {table}",
                ip_command(source),
                shell_word(&owner.name)
            )
        }
        None => "Restart the aws-node pod on this node, which rewrites each ENI's table.".to_owned(),
    }
}

/// " shop/web, on eth0, is not affected."
fn bystander(state: &NodeState, pod: &Pod, primary: &str) -> String {
    let on_primary = |other: &&Pod| *other != pod && other.eni.is_some_and(|eni| eni.table == TableId::MAIN);
    state
        .pods
        .iter()
        .find(on_primary)
        .map(|other| format!(" {}, on {primary}, is not affected.", other.label()))
        .unwrap_or_default()
}

fn capitalised(text: &str) -> String {
    text.char_indices().map(|(index, letter)| if index == 0 { letter.to_ascii_uppercase() } else { letter }).collect()
}
