//! An IPsec policy turned the packet away.

use super::{Cause, Class};
use crate::{Culprit, Diagnosis, Task, Verdict, case::Case, flow::DropKind};

pub static CAUSE: Cause = Cause { on_failure: Some(explain), ..Cause::new("ipsec-policy", Class::Root) };

fn explain(case: &Case) -> Option<Diagnosis> {
    (case.drop_kind()? == DropKind::IpsecPolicy).then(|| {
        let (from, to) = case.last().packet.wire_ends();
        Diagnosis::new(Verdict::Dropped, case.drop_confidence(), Culprit::IpsecPolicy { place: case.place(), from, to })
            .so(case.dropped())
            .quick_fix(Task::ForDrop(DropKind::IpsecPolicy))
    })
}
