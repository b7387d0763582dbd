//! The DNS server answers, and has no address for the name.

use podpath_model::{Lookup, Protocol};

use super::{Cause, Class};
use crate::{Address, Confidence, Culprit, Diagnosis, Note, Task, Verdict, case::ProbeCase};

pub static CAUSE: Cause = Cause { on_probe: Some(explain), ..Cause::new("dns-no-such-name", Class::Root) };

fn explain(case: &ProbeCase) -> Option<Diagnosis> {
    let ProbeCase::Lookup { name, server, result: Lookup::NoSuchName(tried), .. } = case else { return None };
    let culprit = Culprit::DnsName { name: name.to_string(), server: Address::of(*server, Protocol::Udp) };
    Some(
        Diagnosis::new(Verdict::NoPath, Confidence::Proven, culprit)
            .note(Note::NamesTried(tried.clone()))
            .quick_fix(Task::CheckName),
    )
}
