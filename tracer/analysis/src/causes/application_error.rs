//! The server answers the request with a status of 500 or more.

use podpath_model::WebStage;

use super::{Cause, Class};
use crate::{ApplicationProblem, Diagnosis, Task, Verdict, case::CheckCase};

pub static CAUSE: Cause = Cause { on_check: Some(explain), ..Cause::new("application-error", Class::Root) };

fn explain(case: &CheckCase) -> Option<Diagnosis> {
    case.checks.web.as_ref()?.status.filter(|&status| status >= 500)?;
    let diagnosis = case.blame_server(Verdict::Refused, WebStage::Response, ApplicationProblem::ErrorStatus);
    Some(diagnosis.quick_fix(Task::ReadServerLog))
}
