//! The pod's network namespace has only `lo`, or is gone.

use podpath_model::Pod;

use super::{Cause, Class};
use crate::{
    Culprit, Diagnosis, Effect, Fact, Note, PermanentFix, Task, Verdict,
    case::{NodeCase, ProbeCase},
};

pub static CAUSE: Cause =
    Cause { on_pod: Some(check), on_probe: Some(explain), ..Cause::new("pod-has-no-address", Class::Root) };

fn explain(case: &ProbeCase) -> Option<Diagnosis> {
    let &ProbeCase::NoAddress { pod, has_namespace, event } = case else { return None };
    let diagnosis = diagnose(pod.to_owned(), has_namespace);
    let Some(event) = event else { return Some(blame_cni(diagnosis.note(Note::CniGaveNoAddress))) };
    let diagnosis = diagnosis.note(Note::PodEvent(event.to_owned())).inferred(Fact::PodEvent(event.to_owned()));
    // The kubelet's events about the sandbox's network say "network". Others are about volumes, images and the like.
    let is_about_network = event.to_lowercase().contains("network");
    Some(if is_about_network { blame_cni(diagnosis) } else { diagnosis.quick_fix(Task::ReadPodEvents) })
}

fn check(_: NodeCase, pod: &Pod) -> Vec<Diagnosis> {
    if !pod.addresses.is_empty() || pod.netns.is_none() {
        return Vec::new();
    }
    vec![blame_cni(diagnose(pod.label(), true).note(Note::CniGaveNoAddress))]
}

fn diagnose(pod: String, has_namespace: bool) -> Diagnosis {
    Diagnosis::from_state(Verdict::NoPath, Culprit::PodAddress { pod, has_namespace }).so(Effect::CannotSend)
}

fn blame_cni(diagnosis: Diagnosis) -> Diagnosis {
    diagnosis.quick_fix(Task::ReadCniLog).permanent_fix(PermanentFix::AwsCniPermissions)
}
