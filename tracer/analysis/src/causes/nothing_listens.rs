//! The packet reached its pod or node, which has no listener on that port.

use std::collections::BTreeSet;

use super::{Cause, Class};
use crate::{
    Culprit, Diagnosis, Note, Task,
    case::{Case, Listeners},
};

pub static CAUSE: Cause = Cause { on_failure: Some(explain), ..Cause::new("nothing-listens", Class::Root) };

const MAX_PORTS_LISTED: usize = 10;

fn explain(case: &Case) -> Option<Diagnosis> {
    let listeners = Listeners::reached_by(case).filter(|_| case.silence().is_none())?;
    if listeners.on_port().next().is_some() || super::service_not_translated::of_node_port(case).is_some() {
        return None;
    }
    let ports: BTreeSet<_> = listeners.all().map(|listener| listener.endpoint.port).collect();
    let task =
        if case.flow.backend.is_some() && !ports.is_empty() { Task::SetTargetPort } else { Task::UseListeningPort };
    let culprit = Culprit::MissingListener {
        place: case.place(),
        protocol: case.flow.tuple.protocol,
        port: case.flow.destination().port,
    };
    let diagnosis = Diagnosis::from_state(listeners.verdict, culprit)
        .note(Note::ListensOn(ports.into_iter().take(MAX_PORTS_LISTED).collect()))
        .note(case.error_reply())
        .quick_fix(task);
    Some(diagnosis)
}
