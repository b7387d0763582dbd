//! The cluster's DNS answers for the cluster's own names, and fails for one outside.

use podpath_model::{DnsFault, Lookup, Protocol};

use super::{Cause, Class};
use crate::{
    Address, Confidence, Culprit, Diagnosis, NamedAddress, Note, Task, Verdict,
    case::{CheckCase, ProbeCase},
};

pub static CAUSE: Cause =
    Cause { on_probe: Some(of_lookup), on_check: Some(of_replica), ..Cause::new("dns-upstream-fails", Class::Root) };

fn of_lookup(case: &ProbeCase) -> Option<Diagnosis> {
    let &ProbeCase::Lookup { server, replica, result: Lookup::UpstreamFails(code), .. } = case else { return None };
    let server = NamedAddress { address: Address::of(server, Protocol::Udp), name: None };
    Some(diagnose(replica.cloned().unwrap_or(server), code.clone()).note(Note::AnswersForCluster))
}

fn of_replica(case: &CheckCase) -> Option<Diagnosis> {
    let answer = case.checks.dns.as_ref().filter(|answer| answer.fault == Some(DnsFault::Upstream))?;
    Some(diagnose(case.server.clone(), Some(answer.code.clone())))
}

fn diagnose(replica: NamedAddress, code: Option<String>) -> Diagnosis {
    let culprit = Culprit::DnsUpstream { replica, address: None, code };
    Diagnosis::new(Verdict::NoPath, Confidence::Inferred, culprit).quick_fix(Task::CheckDnsUpstream)
}
