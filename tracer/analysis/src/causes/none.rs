//! Nothing fails.

use podpath_model::{Protocol, SocketOutcome};

use super::{Cause, Class};
use crate::{
    Confidence, Culprit, Diagnosis, Note, Verdict,
    case::{FlowCase, ProbeCase},
};

pub static CAUSE: Cause =
    Cause { on_flow: Some(describe), on_probe: Some(untraced), ..Cause::new("none", Class::Unexplained) };

fn describe(case: &FlowCase) -> Option<Diagnosis> {
    let limit = match case.flow.tuple.protocol {
        Protocol::Tcp if case.is_probe => Some(Note::OnlyHandshakeTried),
        _ if !case.flow.has_paths => Some(Note::PathsNotKept),
        _ => None,
    };
    case.is_answered().then(|| delivered().note(limit))
}

fn untraced(case: &ProbeCase) -> Option<Diagnosis> {
    let ProbeCase::Untraced { attempt, outcome: SocketOutcome::Answered, .. } = case else { return None };
    Some(
        delivered()
            .note(Note::AnsweredUnseen)
            .note((attempt.protocol == Protocol::Tcp).then_some(Note::OnlyHandshakeTried)),
    )
}

pub fn delivered() -> Diagnosis {
    Diagnosis::new(Verdict::Delivered, Confidence::Proven, Culprit::None)
}
