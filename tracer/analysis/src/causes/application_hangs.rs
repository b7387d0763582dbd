//! The server's kernel has the request, and the process does not answer it.

use podpath_model::WebFailure;

use super::{Cause, Class};
use crate::{ApplicationProblem, Diagnosis, Task, Verdict, case::CheckCase};

pub static CAUSE: Cause = Cause { on_check: Some(explain), ..Cause::new("application-hangs", Class::Root) };

fn explain(case: &CheckCase) -> Option<Diagnosis> {
    let (stage, WebFailure::Silence { was_acknowledged: true }) = case.web_failure()? else { return None };
    Some(case.blame_server(Verdict::Lost, stage, ApplicationProblem::Hangs).quick_fix(Task::FindWhyItHangs))
}
