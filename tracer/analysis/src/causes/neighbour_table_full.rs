//! The machine's neighbour table has no room for a new neighbour.

use podpath_model::{NetnsSnapshot, NodeState, TableUse};

use super::{Cause, Class};
use crate::{
    AddressFamily, Culprit, Diagnosis, Edit, Effect, KernelTable, PermanentFix, Verdict,
    case::{Case, NodeCase, on_node},
    flow::DropKind,
    names::sysctl_name,
};

pub static CAUSE: Cause =
    Cause { on_failure: Some(explain), on_node: Some(check), ..Cause::new("neighbour-table-full", Class::Root) };

fn explain(case: &Case) -> Option<Diagnosis> {
    let (name, usage) = usage(case.node_snapshot()?, AddressFamily::of(case.last().packet.sender()))?;
    let is_full = match case.drop_kind()? {
        DropKind::NeighbourTableFull => true,
        DropKind::NeighbourOutput => usage.entries >= usage.limit,
        _ => false,
    };
    let effect = Effect::TableFull { table: KernelTable::Neighbour, entries: usage.entries, place: case.place() };
    is_full.then(|| diagnose(case.state, name, usage).so(effect))
}

fn check(node: NodeCase) -> Vec<Diagnosis> {
    let check_family = |family| {
        let (name, usage) = usage(node.snapshot, family).filter(|(_, usage)| usage.is_nearly_full())?;
        Some(
            diagnose(node.state, name, usage)
                .so(Effect::TableNearlyFull { table: KernelTable::Neighbour, entries: usage.entries }),
        )
    };
    [AddressFamily::Ipv4, AddressFamily::Ipv6].into_iter().filter_map(check_family).collect()
}

/// With the name of the limit's sysctl.
fn usage(snapshot: &NetnsSnapshot, family: AddressFamily) -> Option<(String, TableUse)> {
    let [ipv4, ipv6] = *snapshot.neighbour_tables.value()?;
    Some(match family {
        AddressFamily::Ipv4 => (sysctl_name("ipv4/neigh/default/gc_thresh3"), ipv4?),
        AddressFamily::Ipv6 => (sysctl_name("ipv6/neigh/default/gc_thresh3"), ipv6?),
    })
}

fn diagnose(state: &NodeState, name: String, usage: TableUse) -> Diagnosis {
    Diagnosis::from_state(Verdict::Dropped, Culprit::Sysctl { name: name.clone(), value: usage.limit })
        .quick_fix(on_node(state, Edit::SetSysctl { name, value: usage.limit.saturating_mul(2) }))
        .permanent_fix(PermanentFix::RaiseNeighbourLimit)
}
