//! A device's qdisc was full, or over its rate.

use podpath_model::Queue;

use super::{Cause, Class};
use crate::{Culprit, Diagnosis, Fact, Task, Verdict, case::Case, flow::DropKind};

pub static CAUSE: Cause = Cause { on_failure: Some(explain), ..Cause::new("queue-drop", Class::Root) };

fn explain(case: &Case) -> Option<Diagnosis> {
    let is_in_queue = match case.drop_kind()? {
        DropKind::Qdisc => true,
        DropKind::Transmit => case.sent_just_before().is_some_and(|sent| sent.device == case.last().device),
        _ => false,
    };
    let device = case.device().filter(|_| is_in_queue)?;
    // A parent comes before its children, and counts their drops too.
    let queue = case.snapshot()?.queues.items().find(|queue| queue.device == device.index && queue.drops > 0)?;
    let task = if may_limit_a_pod(queue) { Task::RaiseBandwidthLimit } else { Task::LengthenQueue(device.clone()) };
    let culprit = Culprit::Qdisc { place: case.place(), device, qdisc: queue.description.clone() };
    let diagnosis = Diagnosis::new(Verdict::Dropped, case.drop_confidence(), culprit);
    Some(diagnosis.so(case.dropped()).quick_fix(task).inferred(Fact::QdiscDrops(queue.drops)))
}

/// The bandwidth plugin limits a pod with this kind.
pub fn may_limit_a_pod(queue: &Queue) -> bool {
    queue.description.starts_with("tbf")
}
