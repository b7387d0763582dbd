//! A reset ended the connection, and its TTL shows that it did not come from as far as the server.

use podpath_model::WebFailure;

use super::{Cause, Class};
use crate::{Confidence, Culprit, Diagnosis, Note, Task, Verdict, case::CheckCase};

pub static CAUSE: Cause = Cause { on_check: Some(explain), ..Cause::new("reset-on-the-way", Class::Root) };

fn explain(case: &CheckCase) -> Option<Diagnosis> {
    let (stage, WebFailure::Reset) = case.web_failure()? else { return None };
    let landmarks = case.landmarks()?;
    let (server, reset) = (landmarks.reply.as_ref()?.first().packet.ttl, landmarks.reset.as_ref()?.first().packet.ttl);
    let confidence = match server.abs_diff(reset) {
        0 => return None,
        // Two ways from one server can differ by a hop.
        1 => Confidence::Suspected,
        _ => Confidence::Inferred,
    };
    let culprit = Culprit::Middlebox { from: case.flow?.tuple.src.address, to: case.server.address.ip, stage };
    let diagnosis = Diagnosis::new(Verdict::Refused, confidence, culprit);
    Some(diagnosis.note(Note::ResetTtl { server, reset }).quick_fix(Task::FindMiddlebox))
}
