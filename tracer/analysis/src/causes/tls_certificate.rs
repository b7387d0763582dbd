//! The server's certificate is out of date, or for other names. Whether its CA is trusted is not judged.

use podpath_model::WebFailure;

use super::{Cause, Class};
use crate::{ApplicationProblem, Diagnosis, Task, Verdict, case::CheckCase};

pub static CAUSE: Cause = Cause { on_check: Some(explain), ..Cause::new("tls-certificate", Class::Root) };

fn explain(case: &CheckCase) -> Option<Diagnosis> {
    let (stage, failure) = case.web_failure()?;
    let (problem, task) = match failure {
        WebFailure::CertificateOutOfDate => (ApplicationProblem::CertificateOutOfDate, Task::RenewCertificate),
        WebFailure::CertificateForOthers => (ApplicationProblem::CertificateForOthers, Task::UseCertifiedName),
        _ => return None,
    };
    Some(case.blame_server(Verdict::Refused, stage, problem).quick_fix(task))
}
