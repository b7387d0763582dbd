//! Bridged packets skip netfilter, so a reply from a backend on the client's own bridge is not translated back.

use std::{collections::BTreeSet, net::IpAddr};

use podpath_model::{LinkKind, NetnsSnapshot, NodeState};

use super::{Cause, Class};
use crate::{
    Culprit, Diagnosis, Edit, Effect, PermanentFix, Verdict,
    case::{Case, NodeCase, on_node},
    datapaths::bridge,
    flow::DropKind,
    names::sysctl_name,
};

pub static CAUSE: Cause =
    Cause { on_failure: Some(explain), on_node: Some(check), ..Cause::new("bridge-netfilter-off", Class::Root) };

fn explain(case: &Case) -> Option<Diagnosis> {
    bridge::client_and_backend_ports(case)?;
    let is_untranslated_reply =
        case.last().packet.tuple.src == case.flow.destination() && case.drop_kind()? != DropKind::Netfilter;
    let sysctl = switch_if_off(case.node_snapshot()?, case.flow.tuple.src.address).filter(|_| is_untranslated_reply)?;
    Some(diagnose(case.state, sysctl).so(Effect::ReplyNotTranslatedBack))
}

fn check(node: NodeCase) -> Vec<Diagnosis> {
    let has_services =
        |address: IpAddr| node.state.cluster_ips.iter().any(|service| service.is_ipv4() == address.is_ipv4());
    let bridged =
        node.routed_addresses().filter(|&(address, entry)| entry.kind == LinkKind::Bridge && has_services(address));
    let sysctls: BTreeSet<_> = bridged.filter_map(|(address, _)| switch_if_off(node.snapshot, address)).collect();
    sysctls.into_iter().map(|sysctl| diagnose(node.state, sysctl).so(Effect::BridgedServicesFail)).collect()
}

/// The sysctl does not exist while br_netfilter is not loaded, which is the same as 0.
fn switch_if_off(snapshot: &NetnsSnapshot, family_of: IpAddr) -> Option<String> {
    let path = if family_of.is_ipv4() { "bridge/bridge-nf-call-iptables" } else { "bridge/bridge-nf-call-ip6tables" };
    let sysctls = snapshot.sysctls.value()?;
    sysctls.get(path).is_none_or(|&value| value == 0).then(|| sysctl_name(path))
}

fn diagnose(state: &NodeState, name: String) -> Diagnosis {
    Diagnosis::from_state(Verdict::Dropped, Culprit::Sysctl { name: name.clone(), value: 0 })
        .quick_fix(on_node(state, Edit::SetSysctl { name, value: 1 }))
        .permanent_fix(PermanentFix::LoadBridgeNetfilter)
}
