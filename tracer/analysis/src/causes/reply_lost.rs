//! The server has answered the request, as its sequence numbers show, and the answer never came.

use podpath_model::{Protocol, WebFailure};

use super::{Cause, Class};
use crate::{Confidence, Culprit, Diagnosis, Note, Task, Verdict, case::CheckCase};

pub static CAUSE: Cause = Cause { on_check: Some(explain), ..Cause::new("reply-lost", Class::Unexplained) };

fn explain(case: &CheckCase) -> Option<Diagnosis> {
    let (_, WebFailure::Silence { .. }) = case.web_failure()? else { return None };
    let (bytes, from, to) = (case.missing_bytes()?, case.server.address.ip, case.flow?.tuple.src.address);
    let culprit = Culprit::Network { from, to, protocol: Protocol::Tcp, port: None };
    let diagnosis = Diagnosis::new(Verdict::Lost, Confidence::Inferred, culprit).note(Note::ReplyMissing(bytes));
    Some(diagnosis.quick_fix(Task::CheckMtuBack).quick_fix(Task::TraceThere(from)))
}
