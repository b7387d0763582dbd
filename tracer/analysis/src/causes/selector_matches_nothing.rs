//! A Service has no endpoints because no pod has the labels that it selects.

use super::{Cause, Class};
use crate::{Culprit, Diagnosis, NextCheck, Task, case::NoBackend, datapaths::kube_proxy};

pub static CAUSE: Cause = Cause {
    on_failure: Some(|case| explain(NoBackend::of(case)?)),
    on_probe: Some(|case| explain(NoBackend::at_socket(case)?)),
    ..Cause::new("selector-matches-nothing", Class::Root)
};

fn explain(NoBackend { rejection, service, .. }: NoBackend) -> Option<Diagnosis> {
    let service = service?;
    let (selector, _) = service.selected_pods().filter(|(_, pods)| pods.is_empty())?;
    let list_labels = NextCheck::ListPodLabels { namespace: service.name.namespace.to_string() };
    let culprit = Culprit::Selector { service: service.name.clone(), selector: selector.to_string() };
    Some(kube_proxy::blame_instead(rejection, culprit).quick_fix(Task::CorrectSelector).quick_fix(list_labels))
}
