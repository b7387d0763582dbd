//! A Service has no endpoints because none of the pods that it selects is ready.

use super::{Cause, Class};
use crate::{Culprit, Diagnosis, NextCheck, Note, case::NoBackend, datapaths::kube_proxy};

pub static CAUSE: Cause = Cause {
    on_failure: Some(|case| explain(NoBackend::of(case)?)),
    on_probe: Some(|case| explain(NoBackend::at_socket(case)?)),
    ..Cause::new("endpoints-not-ready", Class::Consequence)
};

fn explain(NoBackend { state, rejection, service }: NoBackend) -> Option<Diagnosis> {
    let service = service?;
    let (_, pods) = service.selected_pods()?;
    let &(first, _) = pods.first().filter(|_| pods.iter().all(|(_, pod)| !pod.is_ready))?;
    let unready = pods.iter().map(|&(name, pod)| (name.clone(), pod.waiting.clone())).collect();
    let diagnosis = kube_proxy::blame_instead(rejection, Culprit::UnreadyPods { service: service.name.clone() })
        .note(Note::UnreadyPods(unready))
        .quick_fix(NextCheck::DescribePod { pod: first.clone() });
    let diagnosis = kube_proxy::point_to_cut_off_pods(state, service.name, diagnosis);
    let has_local_lead = diagnosis.advice.quick.len() > 1;
    Some(if has_local_lead { diagnosis } else { diagnosis.quick_fix(NextCheck::PluginWhy { pod: first.clone() }) })
}
