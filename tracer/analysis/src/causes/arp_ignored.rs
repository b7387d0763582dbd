//! `arp_ignore` in a pod keeps it from answering the node's ARP requests.

use podpath_model::Pod;

use super::{Cause, Class};
use crate::{
    Culprit, Diagnosis, Edit, Effect, PermanentFix,
    case::{Case, NodeCase},
    expected::{End, Namespaces, PodLeg},
    names::sysctl_name,
};

pub static CAUSE: Cause =
    Cause { on_failure: Some(explain), on_pod: Some(check), ..Cause::new("arp-ignored", Class::Root) };

/// The values with which it answers only senders in its own subnet, and nobody.
const OWN_SUBNET_ONLY: i64 = 2;
const NEVER: i64 = 8;

fn explain(case: &Case) -> Option<Diagnosis> {
    let [_, receiver] = case.ends();
    let pod = case.state.pod_at(receiver.address).filter(|_| case.device_of_silent_neighbour().is_some())?;
    diagnose(&PodLeg::of(&Namespaces::of(case.state), pod, receiver)?)
}

fn check(node: NodeCase, pod: &Pod) -> Vec<Diagnosis> {
    let namespaces = Namespaces::of(node.state);
    // A pod that asks for its gateway's MAC tells the node its own, so the node need not ask.
    let is_unresolved = |end: &End| node.state.node.neighbours.iter().all(|entry| entry.address != end.address);
    End::of_pod(pod)
        .into_iter()
        .filter(is_unresolved)
        .filter_map(|end| diagnose(&PodLeg::of(&namespaces, pod, end)?))
        .collect()
}

fn diagnose(leg: &PodLeg) -> Option<Diagnosis> {
    let subnet = leg.inside.addresses.iter().map(|held| held.address).find(|held| held.addr() == leg.end.address)?;
    let snapshot = leg.namespaces.state.snapshot(leg.inside.id).filter(|_| leg.end.address.is_ipv4())?;
    let (path, value) = snapshot.higher_sysctl(&leg.interface.name, "arp_ignore")?;
    let is_node_in_subnet = leg.node().reachable_addresses().any(|own| subnet.contains(&own));
    if value != NEVER && (value != OWN_SUBNET_ONLY || is_node_in_subnet) {
        return None;
    }
    let culprit = Culprit::PodSysctl { place: leg.pod.label(), name: sysctl_name(&path), value };
    let mut diagnosis = leg.blame(culprit).so(Effect::IgnoresArp).permanent_fix(PermanentFix::KeepPodSysctl);
    for folder in ["all", &leg.interface.name] {
        let path = format!("ipv4/conf/{folder}/arp_ignore");
        if matches!(snapshot.sysctl(&path), Some(OWN_SUBNET_ONLY | NEVER)) {
            diagnosis = diagnosis.quick_fix(leg.in_pod(Edit::SetSysctl { name: sysctl_name(&path), value: 1 }));
        }
    }
    Some(diagnosis)
}
