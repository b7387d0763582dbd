//! A rule in the client's or the server's pod hands the connection to a proxy, which accepts it whether or not the
//! application is there.

use podpath_model::{Protocol, SocketOutcome, WebCheck, WebFailure};

use super::{Cause, Class};
use crate::{
    Confidence, Culprit, Diagnosis, Effect, Note, Task, Verdict,
    case::{Case, CheckCase, FlowCase, ProbeCase},
    datapaths::mesh,
    flow,
};

pub static CAUSE: Cause = Cause {
    on_failure: Some(explain),
    on_flow: Some(describe),
    on_probe: Some(untraced),
    on_check: Some(of_request),
    ..Cause::new("sidecar-redirect", Class::Root)
};

/// The proxy has not started.
fn explain(case: &Case) -> Option<Diagnosis> {
    if !case.is_request() || case.failure.answer.is_none() || !flow::found_no_tcp_socket(case.last()) {
        return None;
    }
    let proxy = mesh::clients_proxy(case.state, case.flow).or_else(|| mesh::servers_proxy(case.state, case.flow))?;
    Some(
        Diagnosis::new(Verdict::Refused, Confidence::Proven, proxy)
            .note(Note::ProxyNotListening)
            .quick_fix(Task::StartProxy),
    )
}

/// Searching the server's rules takes too long for each flow of a live trace.
fn describe(case: &FlowCase) -> Option<Diagnosis> {
    let (state, flow) = (Some(case.state).filter(|_| case.is_answered())?, case.flow);
    if let Some(proxy) = mesh::clients_proxy(state, flow) {
        return Some(not_tested(Confidence::Proven, proxy));
    }
    let proxy = case.is_probe.then(|| mesh::servers_proxy(state, flow).or_else(|| mesh::listed_proxy(state, flow)))?;
    Some(not_tested(Confidence::Inferred, proxy?))
}

/// With no packet to go by, a redirect anywhere in the pod's rules is reason enough for doubt.
fn untraced(case: &ProbeCase) -> Option<Diagnosis> {
    let ProbeCase::Untraced { state, attempt, outcome: SocketOutcome::Answered } = case else { return None };
    (attempt.protocol == Protocol::Tcp && attempt.exemption.is_none() && mesh::has_proxy(state, attempt.netns))
        .then(|| not_tested(Confidence::Suspected, mesh::culprit(state, attempt.netns, None, false)))
}

fn of_request(case: &CheckCase) -> Option<Diagnosis> {
    behind(case.proxy?, Some(case.checks.web.as_ref()?))
}

/// What is left of a test that the proxy has taken. `None` if the application has had its say.
pub fn behind(proxy: &Culprit, web: Option<&WebCheck>) -> Option<Diagnosis> {
    let Some(web) = web else { return Some(not_tested(Confidence::Inferred, proxy.clone())) };
    let is_ended = matches!(web.failure, Some((_, WebFailure::Reset | WebFailure::Closed))) && web.status.is_none();
    if !is_ended && !web.is_from_proxy {
        return None;
    }
    let diagnosis = Diagnosis::new(Verdict::Refused, Confidence::Inferred, proxy.clone());
    let diagnosis = diagnosis.note(Note::ProxyEnded(web.clone())).quick_fix(Task::ReadProxyLog);
    Some(if matches!(proxy, Culprit::Proxy { is_inbound: true, .. }) && is_ended {
        diagnosis.quick_fix(Task::JoinMesh)
    } else {
        diagnosis
    })
}

fn not_tested(confidence: Confidence, culprit: Culprit) -> Diagnosis {
    Diagnosis::new(Verdict::Unknown, confidence, culprit).so(Effect::TargetNotTested).quick_fix(Task::TestThroughProxy)
}
