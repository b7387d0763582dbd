//! A qdisc holds packets for long enough that an application feels it.

use super::{Cause, Class, queue_drop};
use crate::{
    Confidence, Culprit, Device, Diagnosis, SymptomTask, Task, Verdict, case::SymptomCase, flow::SymptomKind,
    names::netns_name,
};

pub static CAUSE: Cause = Cause { on_symptom: Some(explain), ..Cause::new("slow-queue", Class::Root) };

fn explain(case: &SymptomCase) -> Option<Diagnosis> {
    let SymptomKind::Queued(wait) = case.symptom else { return None };
    let device = Device::of(case.state, wait.netns, wait.device);
    let queue = case.state.snapshot(wait.netns).and_then(|snapshot| snapshot.holding_queue(wait.device));
    let qdisc = queue.map(|queue| queue.description.clone());
    let culprit = Culprit::SlowQdisc { place: netns_name(case.state, wait.netns), device: device.clone(), qdisc };
    let mut diagnosis = Diagnosis::new(Verdict::Degraded, Confidence::Proven, culprit);
    if queue.is_some_and(queue_drop::may_limit_a_pod)
        && !case.state.role(wait.netns, wait.device).is_some_and(|role| role == podpath_model::Role::Uplink)
    {
        diagnosis = diagnosis.quick_fix(Task::RaiseBandwidthLimit);
    }
    Some(diagnosis.quick_fix(Task::Symptom(SymptomTask::InspectQueue(device))))
}
