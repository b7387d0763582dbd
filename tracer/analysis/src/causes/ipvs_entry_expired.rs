//! IPVS has forgotten a connection, and leaves its packets to the node's own sockets, which reset it.

use super::{Cause, Class};
use crate::{
    Address, Confidence, Culprit, Diagnosis, Effect, Note, PermanentFix, Task, Verdict, case::Case,
    datapaths::kube_proxy, flow,
};

pub static CAUSE: Cause = Cause { on_failure: Some(explain), ..Cause::new("ipvs-entry-expired", Class::Root) };

fn explain(case: &Case) -> Option<Diagnosis> {
    let service = kube_proxy::virtual_service(case)?;
    let is_mid_connection = case.last().packet.segment().is_some_and(|segment| !segment.opens());
    if !is_mid_connection || !flow::found_no_tcp_socket(case.last()) {
        return None;
    }
    let culprit =
        Culprit::IpvsTimeout { protocol: service.protocol, address: Address::of(service.endpoint, service.protocol) };
    let diagnosis = Diagnosis::new(Verdict::Dropped, Confidence::Inferred, culprit)
        .so(Effect::ResetByNode)
        .note(Note::IpvsForgets)
        .quick_fix(Task::SendKeepAlives)
        .permanent_fix(PermanentFix::RaiseIpvsTimeout);
    Some(diagnosis)
}
