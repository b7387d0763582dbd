//! The pod's network namespace has only `lo`, or is gone.

use podpath_model::{NodeState, Pod};

use super::{Cause, Class};
use crate::{
    Culprit, Diagnosis, Effect, Fact, Note, PermanentFix, RuleOwner, Task, Verdict,
    case::{NodeCase, ProbeCase},
    firewall::owner,
};

pub static CAUSE: Cause =
    Cause { on_pod: Some(check), on_probe: Some(explain), ..Cause::new("pod-has-no-address", Class::Root) };

fn explain(case: &ProbeCase) -> Option<Diagnosis> {
    let &ProbeCase::NoAddress { state, pod, has_namespace, event } = case else { return None };
    if super::own_network_stack::explain(case).is_some() {
        return None;
    }
    let diagnosis = diagnose(pod.to_owned(), has_namespace);
    let Some(event) = event else {
        return Some(blame_cni(diagnosis.note(Note::CniGaveNoAddress), runs_aws_cni(state)));
    };
    let diagnosis = diagnosis.note(Note::PodEvent(event.to_owned())).inferred(Fact::PodEvent(event.to_owned()));
    // The kubelet's events about the sandbox's network say "network". Others are about volumes, images and the like.
    let is_about_network = event.to_lowercase().contains("network");
    let is_aws = runs_aws_cni(state) || event.contains("aws-cni");
    Some(if is_about_network { blame_cni(diagnosis, is_aws) } else { diagnosis.quick_fix(Task::ReadPodEvents) })
}

fn check(node: NodeCase, pod: &Pod) -> Vec<Diagnosis> {
    // A pod that the CNI gave an address has lost it, or keeps it in a network stack of its own, as under gVisor.
    if !pod.addresses.is_empty() || !pod.assigned.is_empty() || pod.netns.is_none() {
        return Vec::new();
    }
    vec![blame_cni(diagnose(pod.label(), true).note(Note::CniGaveNoAddress), runs_aws_cni(node.state))]
}

fn diagnose(pod: String, has_namespace: bool) -> Diagnosis {
    Diagnosis::from_state(Verdict::NoPath, Culprit::PodAddress { pod, has_namespace }).so(Effect::CannotSend)
}

fn blame_cni(diagnosis: Diagnosis, is_aws: bool) -> Diagnosis {
    if is_aws {
        diagnosis.quick_fix(Task::ReadAwsCniLog).permanent_fix(PermanentFix::AwsCniPermissions)
    } else {
        diagnosis.quick_fix(Task::ReadCniLog)
    }
}

/// By its result for another pod, or by its rules.
fn runs_aws_cni(state: &NodeState) -> bool {
    let ruleset = state.snapshot(state.node.id).and_then(|snapshot| snapshot.ruleset.value());
    let mut tables = ruleset.into_iter().flat_map(|ruleset| &ruleset.tables);
    state.pods.iter().any(|pod| pod.eni.is_some()) || tables.any(|table| owner::has_rules_of(table, RuleOwner::AwsCni))
}
