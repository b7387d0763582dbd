//! Works out what undid the CNI's work, so that the permanent fix is about that program and no other.

use std::ops::Range;

use podpath_model::{Change, Link, NetworkDaemon, NodeState, RoutingEntry, RuleAction, TableId};

use crate::{Author, Culprit, Diagnosis, PermanentFix, RoutingRule, RuleSelector};

/// nm-cloud-setup gives each NIC a table from 30200 on for its subnet, and one from 30400 on for its default route.
const NM_CLOUD_SETUP_TABLES: [Range<u32>; 2] = [30_200..30_300, 30_400..30_500];

/// The route protocols of network managers: static, router advertisement and DHCP. The AWS CNI uses none of them.
const MANAGED_PROTOCOLS: [u8; 3] = [4, 9, 16];

/// For one of the AWS CNI's rules that is gone.
pub fn of_missing_rule(state: &NodeState, missing: RoutingRule) -> PermanentFix {
    let deleter = deleter(state, |entry| {
        let RoutingEntry::Rule(rule) = entry else { return false };
        let selects_alike = match missing.selector {
            Some(RuleSelector::From(address)) => rule.src == address.into(),
            Some(RuleSelector::To(address)) => rule.dst == Some(address.into()),
            _ => rule.priority == missing.priority,
        };
        selects_alike && rule.action == RuleAction::Lookup(missing.table)
    });
    // A networkd that is set to keep foreign rules has not removed this one.
    let running = manager(state).filter(|author| !matches!(author, Author::Networkd { keeps_foreign_rules: true, .. }));
    PermanentFix::Restrain(deleter.or(running).unwrap_or(Author::UnknownOfRouting))
}

/// For an ENI's table that has lost its default route.
pub fn of_empty_table(state: &NodeState, table: TableId, eni: Option<&Link>) -> PermanentFix {
    let deleter = deleter(
        state,
        |entry| matches!(entry, RoutingEntry::Route(route) if route.table == table && route.is_default()),
    );
    let is_managed = |eni: &&Link| {
        let mut managed = state.node.routes.iter().filter(|route| MANAGED_PROTOCOLS.contains(&route.protocol));
        managed.any(|route| route.next_hops.iter().any(|hop| hop.device == eni.index))
    };
    let by_routes = || eni.filter(is_managed).map(|eni| Author::ManagerOf(eni.into()));
    PermanentFix::Restrain(deleter.or_else(|| manager(state)).or_else(by_routes).unwrap_or(Author::UnknownOfRouting))
}

/// For a host veth whose MAC has changed. The kernel does not announce who changes a link.
pub fn of_changed_mac(state: &NodeState) -> PermanentFix {
    let udevd = daemons(state).iter().find_map(|daemon| match daemon {
        NetworkDaemon::Udevd { keeps_veth_macs: false } => Some(Author::Udevd),
        NetworkDaemon::Udevd { keeps_veth_macs: true } => Some(Author::NotUdevd),
        _ => None,
    });
    PermanentFix::Restrain(udevd.unwrap_or(Author::UnknownOfMac))
}

/// Adds a permanent fix if the culprit is a route whose owner is known, and would put it back.
pub fn with_route_owner(diagnosis: Diagnosis) -> Diagnosis {
    match diagnosis.culprit {
        Culprit::Route { table: Some(table), .. } if is_nm_cloud_setups(table) => {
            diagnosis.permanent_fix(PermanentFix::Restrain(Author::NmCloudSetup))
        }
        _ => diagnosis,
    }
}

/// The process that was recorded deleting the entry, the last time that it went.
fn deleter(state: &NodeState, is_it: impl Fn(&RoutingEntry) -> bool) -> Option<Author> {
    let mut on_node = state.changes.iter().filter(|made| made.netns == state.node.id);
    let deletion = on_node
        .rfind(|made| matches!(&made.change, Change::Routing { entry, was_added: false, .. } if is_it(entry)))?;
    let process = deletion.made_by.as_ref()?;
    let name = process.rsplit_once(" (pid ").map_or("", |(name, _)| name);
    Some(match NetworkDaemon::named(name) {
        Some(NetworkDaemon::Networkd { .. }) => {
            let keeps_foreign_rules = daemons(state).contains(&NetworkDaemon::Networkd { keeps_foreign_rules: true });
            Author::Networkd { was_seen: true, keeps_foreign_rules }
        }
        // nm-cloud-setup has NetworkManager make its changes.
        Some(NetworkDaemon::NetworkManager) if has_nm_cloud_setup(state) => Author::NmCloudSetup,
        Some(NetworkDaemon::NetworkManager) => Author::NetworkManager { was_seen: true },
        _ => Author::Process(process.clone()),
    })
}

/// The network manager that runs on the node.
fn manager(state: &NodeState) -> Option<Author> {
    if has_nm_cloud_setup(state) {
        return Some(Author::NmCloudSetup);
    }
    daemons(state).iter().find_map(|&daemon| match daemon {
        NetworkDaemon::Networkd { keeps_foreign_rules } => {
            Some(Author::Networkd { was_seen: false, keeps_foreign_rules })
        }
        NetworkDaemon::NetworkManager => Some(Author::NetworkManager { was_seen: false }),
        NetworkDaemon::Udevd { .. } => None,
    })
}

fn daemons(state: &NodeState) -> &[NetworkDaemon] {
    state.snapshot(state.node.id).map_or(&[], |snapshot| &snapshot.daemons)
}

/// It runs from a timer, so its process is seldom there to be seen.
fn has_nm_cloud_setup(state: &NodeState) -> bool {
    state.node.rules.iter().any(|rule| matches!(rule.action, RuleAction::Lookup(table) if is_nm_cloud_setups(table)))
}

fn is_nm_cloud_setups(table: TableId) -> bool {
    NM_CLOUD_SETUP_TABLES.iter().any(|tables| tables.contains(&table.0))
}
