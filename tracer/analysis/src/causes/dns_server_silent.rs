//! A DNS query reached its server, which did not answer.

use super::{Cause, Class};
use crate::{Address, Confidence, Culprit, Diagnosis, Task, Verdict, case::Case, flow::End};

pub static CAUSE: Cause = Cause { on_failure: Some(explain), ..Cause::new("dns-server-silent", Class::Unexplained) };

fn explain(case: &Case) -> Option<Diagnosis> {
    let flow = case.flow;
    if case.unanswered_end()? != End::Arrived || !flow.tuple.is_dns() || !case.is_request() {
        return None;
    }
    let server = Address::of(flow.tuple.dst, flow.tuple.protocol);
    let culprit = Culprit::DnsServer { server, replica: Some(flow.server()), code: None };
    Some(Diagnosis::new(Verdict::Lost, Confidence::Inferred, culprit).quick_fix(Task::FindWhyItHangs))
}
