//! The conntrack table has no room for a new connection.

use podpath_model::{NetnsSnapshot, NodeState, TableUse, connection_state};

use super::{Cause, Class};
use crate::{
    Culprit, Diagnosis, Edit, Effect, Fact, KernelTable, PermanentFix, Verdict,
    case::{Case, NodeCase, on_node},
    flow::DropKind,
    names::sysctl_name,
};

pub static CAUSE: Cause =
    Cause { on_failure: Some(explain), on_node: Some(check), ..Cause::new("conntrack-full", Class::Root) };

const LIMIT: &str = "netfilter/nf_conntrack_max";

fn explain(case: &Case) -> Option<Diagnosis> {
    let last = case.last();
    let has_no_entry = last.connection_state == connection_state::INVALID && last.packet.tunnel.is_none();
    if case.drop_kind()? != DropKind::Netfilter || !has_no_entry {
        return None;
    }
    // Entries come and go, so the count that is read a moment later can be a little below the limit.
    let usage = usage(case.snapshot()?).filter(|usage| usage.is_fuller_than(99))?;
    let full = Effect::TableFull { table: KernelTable::Conntrack, entries: usage.entries, place: case.place() };
    Some(diagnose(case.state, usage).so(full).observed(Fact::NoConntrackEntry))
}

fn check(node: NodeCase) -> Vec<Diagnosis> {
    let Some(usage) = usage(node.snapshot).filter(|usage| usage.is_nearly_full()) else { return Vec::new() };
    vec![
        diagnose(node.state, usage)
            .so(Effect::TableNearlyFull { table: KernelTable::Conntrack, entries: usage.entries }),
    ]
}

fn usage(snapshot: &NetnsSnapshot) -> Option<TableUse> {
    let limit = snapshot.sysctl(LIMIT).filter(|&limit| limit > 0)?;
    Some(TableUse { entries: snapshot.sysctl("netfilter/nf_conntrack_count")?, limit })
}

fn diagnose(state: &NodeState, usage: TableUse) -> Diagnosis {
    let name = sysctl_name(LIMIT);
    Diagnosis::from_state(Verdict::Dropped, Culprit::Sysctl { name: name.clone(), value: usage.limit })
        .quick_fix(on_node(state, Edit::SetSysctl { name, value: usage.limit.saturating_mul(2) }))
        .permanent_fix(PermanentFix::RaiseConntrackLimit { has_kube_proxy: !state.services.is_empty() })
}
