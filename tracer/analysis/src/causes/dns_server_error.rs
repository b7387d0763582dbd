//! The DNS server answers with an error.

use podpath_model::{Lookup, Protocol};

use super::{Cause, Class};
use crate::{Address, Confidence, Culprit, Diagnosis, NextCheck, Task, Verdict, case::ProbeCase};

pub static CAUSE: Cause = Cause { on_probe: Some(explain), ..Cause::new("dns-server-error", Class::Root) };

fn explain(case: &ProbeCase) -> Option<Diagnosis> {
    let ProbeCase::Lookup { server, replica, result: Lookup::Error(code), .. } = case else { return None };
    let culprit = Culprit::DnsServer { server: Address::of(*server, Protocol::Udp), code: code.clone() };
    let diagnosis = Diagnosis::new(Verdict::NoPath, Confidence::Proven, culprit);
    Some(diagnosis.quick_fix(Task::ReadDnsLog).quick_fix(NextCheck::Why { pod: replica.to_string() }))
}
