//! The DNS server answers with an error.

use podpath_model::{DnsFault, Endpoint, Lookup, Protocol};

use super::{Cause, Class};
use crate::{
    Address, Confidence, Culprit, Diagnosis, NamedAddress, NextCheck, Task, Verdict,
    case::{CheckCase, ProbeCase, SymptomCase},
    flow::SymptomKind,
};

pub static CAUSE: Cause = Cause {
    on_probe: Some(of_lookup),
    on_check: Some(of_replica),
    on_symptom: Some(of_flow),
    ..Cause::new("dns-server-error", Class::Root)
};

fn of_lookup(case: &ProbeCase) -> Option<Diagnosis> {
    let &ProbeCase::Lookup { server, replica, result: Lookup::Error(code), .. } = case else { return None };
    Some(diagnose(server, replica, code))
}

fn of_replica(case: &CheckCase) -> Option<Diagnosis> {
    let answer = case.checks.dns.as_ref().filter(|answer| answer.fault == Some(DnsFault::Server))?;
    Some(diagnose(case.asked, Some(&case.server), &answer.code))
}

fn of_flow(case: &SymptomCase) -> Option<Diagnosis> {
    let SymptomKind::DnsError { code, .. } = case.symptom else { return None };
    Some(diagnose(case.flow.tuple.dst, Some(&case.flow.server()), &code.to_string()))
}

fn diagnose(server: Endpoint, replica: Option<&NamedAddress>, code: &str) -> Diagnosis {
    let pod = replica.map_or(server.address, |replica| replica.address.ip).to_string();
    let server = Address::of(server, Protocol::Udp);
    let culprit = Culprit::DnsServer { server, replica: replica.cloned(), code: Some(code.to_owned()) };
    Diagnosis::new(Verdict::NoPath, Confidence::Proven, culprit)
        .quick_fix(Task::ReadDnsLog)
        .quick_fix(NextCheck::Why { pod })
}
