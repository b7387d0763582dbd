//! No packet of the traffic in question came to any node that was traced.

use podpath_model::{Filter, InboundAttempt, InboundClient, Protocol, SocketOutcome};

use super::{Cause, Class};
use crate::{Confidence, Culprit, Diagnosis, InboundNote, InboundTask, Note, Task, Verdict, case::ProbeCase};

pub static CAUSE: Cause = Cause { on_probe: Some(explain), ..Cause::new("nothing-arrived", Class::Root) };

fn explain(case: &ProbeCase) -> Option<Diagnosis> {
    match *case {
        ProbeCase::NotArrived { attempt, nodes, others, has_gaps } => {
            Some(of_attempt(attempt, nodes, others, has_gaps))
        }
        ProbeCase::NothingMatched { filter, nodes } => Some(of_filter(filter, nodes)),
        _ => None,
    }
}

fn of_attempt(attempt: &InboundAttempt, nodes: &[String], others: usize, has_gaps: bool) -> Diagnosis {
    let (verdict, note) = match &attempt.outcome {
        SocketOutcome::Waiting => (Verdict::Lost, None),
        SocketOutcome::Answered => (Verdict::Unknown, Some(Note::Inbound(InboundNote::AnsweredBeforeNodes))),
        SocketOutcome::NotSent(error) => (Verdict::NoPath, Some(Note::SocketSaid(error.message.clone()))),
        SocketOutcome::Failed(error) => {
            let verdict = if error.was_refused { Verdict::Refused } else { Verdict::Lost };
            (verdict, Some(Note::SocketSaid(error.message.clone())))
        }
    };
    let culprit = Culprit::WayIn {
        from: attempt.from.clone(),
        to: vec![attempt.dialled.address.into()],
        protocol: Some(Protocol::Tcp),
        ports: vec![attempt.dialled.port],
        nodes: nodes.to_vec(),
    };
    // Behind NAT, one of the others may have been this connection.
    let confidence = if others > 0 || has_gaps { Confidence::Suspected } else { Confidence::Inferred };
    let is_balanced = attempt.client == InboundClient::Here && attempt.node_port != Some(attempt.dialled.port);
    let task =
        InboundTask::OpenWayIn { client: Some(attempt.client), node_port: attempt.node_port.filter(|_| is_balanced) };
    Diagnosis::new(verdict, confidence, culprit)
        .note(note)
        .note((others > 0).then_some(Note::Inbound(InboundNote::OthersArrive(others))))
        .quick_fix(Task::Inbound(task))
}

/// Perhaps nobody has tried, so this is no failure.
fn of_filter(filter: &Filter, nodes: &[String]) -> Diagnosis {
    let culprit = Culprit::WayIn {
        from: Vec::new(),
        to: filter.hosts.clone(),
        protocol: if let [only] = filter.protocols[..] { Some(only) } else { None },
        ports: filter.ports.clone(),
        nodes: nodes.to_vec(),
    };
    Diagnosis::unknown(culprit).quick_fix(Task::Inbound(InboundTask::OpenWayIn { client: None, node_port: None }))
}
