//! The server speaks TLS, and not with podpath. The application's own client may have what it wants.

use podpath_model::{WebFailure, WebStage};

use super::{Cause, Class};
use crate::{ApplicationProblem, Diagnosis, Task, Verdict, case::CheckCase};

pub static CAUSE: Cause = Cause { on_check: Some(explain), ..Cause::new("tls-declined", Class::Root) };

/// No client could avoid these alerts: the server has no certificate at all, or none for the name.
const INTERNAL_ERROR: u8 = 80;
const UNRECOGNIZED_NAME: u8 = 112;

fn explain(case: &CheckCase) -> Option<Diagnosis> {
    let (_, &WebFailure::TlsDeclined { alert, wants_certificate }) = case.web_failure()? else { return None };
    let (verdict, problem, task) = match alert {
        _ if wants_certificate => {
            (Verdict::Unknown, ApplicationProblem::WantsClientCertificate, Task::TryWithOwnClient)
        }
        Some(INTERNAL_ERROR | UNRECOGNIZED_NAME) => {
            (Verdict::Refused, ApplicationProblem::DeclinesTls, Task::ReadServerLog)
        }
        _ => (Verdict::Unknown, ApplicationProblem::DeclinesTls, Task::TryWithOwnClient),
    };
    Some(case.blame_server(verdict, WebStage::Tls, problem).quick_fix(task))
}
