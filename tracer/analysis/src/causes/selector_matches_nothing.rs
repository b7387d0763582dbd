//! A Service has no endpoints because no pod has the labels that it selects.

use super::{Cause, Class};
use crate::{Culprit, Diagnosis, NextCheck, Task, case::Case, datapaths::kube_proxy};

pub static CAUSE: Cause = Cause { on_failure: Some(explain), ..Cause::new("selector-matches-nothing", Class::Root) };

fn explain(case: &Case) -> Option<Diagnosis> {
    let rejection = kube_proxy::without_endpoints(case)?;
    let (selector, _) = kube_proxy::selected_pods(case).filter(|(_, pods)| pods.is_empty())?;
    let service = case.flow.parties.service.clone()?;
    let list_labels = NextCheck::ListPodLabels { namespace: service.namespace.to_string() };
    let culprit = Culprit::Selector { service, selector: selector.to_string() };
    Some(kube_proxy::blame_instead(rejection, culprit).quick_fix(Task::CorrectSelector).quick_fix(list_labels))
}
