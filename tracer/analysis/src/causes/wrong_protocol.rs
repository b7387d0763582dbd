//! The server answers, and not in the protocol of the URL's scheme.

use podpath_model::WebFailure;

use super::{Cause, Class};
use crate::{ApplicationProblem, Diagnosis, Task, Verdict, case::CheckCase};

pub static CAUSE: Cause = Cause { on_check: Some(explain), ..Cause::new("wrong-protocol", Class::Root) };

fn explain(case: &CheckCase) -> Option<Diagnosis> {
    let (stage, WebFailure::OtherProtocol) = case.web_failure()? else { return None };
    Some(case.blame_server(Verdict::Refused, stage, ApplicationProblem::OtherProtocol).quick_fix(Task::UseOtherScheme))
}
