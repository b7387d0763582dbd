//! The server has accepted the connection, and ends it without a whole answer.

use podpath_model::WebFailure;

use super::{Cause, Class};
use crate::{ApplicationProblem, Diagnosis, Task, Verdict, case::CheckCase};

pub static CAUSE: Cause = Cause { on_check: Some(explain), ..Cause::new("application-closes", Class::Root) };

fn explain(case: &CheckCase) -> Option<Diagnosis> {
    let (stage, problem) = match case.web_failure()? {
        (stage, WebFailure::Reset) => (stage, ApplicationProblem::Resets),
        (stage, WebFailure::Closed) => (stage, ApplicationProblem::Closes),
        _ => return None,
    };
    Some(case.blame_server(Verdict::Refused, stage, problem).quick_fix(Task::ReadServerLog).quick_fix(Task::JoinMesh))
}
