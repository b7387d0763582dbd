//! The API server reaches a webhook's server, and would not trust it.

use podpath_model::WebhookCheck;

use super::{Cause, Class};
use crate::{Confidence, Culprit, Diagnosis, InboundTask, Task, Verdict, case::ProbeCase};

pub static CAUSE: Cause = Cause { on_probe: Some(explain), ..Cause::new("webhook-certificate", Class::Root) };

fn explain(case: &ProbeCase) -> Option<Diagnosis> {
    let ProbeCase::Webhook { service, check: WebhookCheck { configuration, flaw } } = case else { return None };
    let culprit = Culprit::WebhookCertificate {
        configuration: configuration.clone(),
        dns_name: format!("{}.{}.svc", service.name, service.namespace),
        flaw: (*flaw)?,
    };
    let diagnosis = Diagnosis::new(Verdict::Refused, Confidence::Proven, culprit);
    Some(diagnosis.quick_fix(Task::Inbound(InboundTask::MendCertificate)))
}
