//! A wildcard under a search domain answers for a name that was meant as it stands.

use podpath_model::Lookup;

use super::{Cause, Class};
use crate::{Confidence, Culprit, Diagnosis, Note, Task, Verdict, case::ProbeCase};

pub static CAUSE: Cause = Cause { on_probe: Some(explain), ..Cause::new("dns-search-captures", Class::Root) };

fn explain(case: &ProbeCase) -> Option<Diagnosis> {
    let ProbeCase::Lookup { name, result: Lookup::Captured { whole_name, address, ndots }, .. } = case else {
        return None;
    };
    let culprit = Culprit::SearchDomain { name: name.to_string(), answered_as: whole_name.clone(), address: *address };
    let diagnosis = Diagnosis::new(Verdict::NoPath, Confidence::Proven, culprit);
    Some(diagnosis.note(Note::Ndots(*ndots)).quick_fix(Task::EscapeSearchDomain))
}
