//! kube-proxy's rules or IPVS turn away a Service that has no ready endpoint.

use super::{Cause, Class};
use crate::{Diagnosis, Task, case::Case, datapaths::kube_proxy};

pub static CAUSE: Cause =
    Cause { on_failure: Some(explain), ..Cause::new("service-without-endpoints", Class::Consequence) };

fn explain(case: &Case) -> Option<Diagnosis> {
    let rejection = kube_proxy::without_endpoints(case)?.quick_fix(Task::CheckSelectorAndReadiness);
    Some(kube_proxy::point_to_cut_off_pods(case, rejection))
}
