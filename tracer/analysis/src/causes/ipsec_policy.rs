//! An IPsec policy turned the packet away.

use podpath_model::IpsecPolicy;

use super::{Cause, Class};
use crate::{
    Culprit, Diagnosis, Task, Verdict, case::Case, datapaths::ipsec::Policies, expected::RemoteLeg, flow::DropKind,
};

pub static CAUSE: Cause =
    Cause { on_failure: Some(explain), on_remote_leg: Some(blocking), ..Cause::new("ipsec-policy", Class::Root) };

fn explain(case: &Case) -> Option<Diagnosis> {
    (case.drop_kind()? == DropKind::IpsecPolicy).then(|| {
        let (from, to) = case.last().packet.wire_ends();
        Diagnosis::new(Verdict::Dropped, case.drop_confidence(), Culprit::IpsecPolicy { place: case.place(), from, to })
            .so(case.dropped())
            .quick_fix(Task::ForDrop(DropKind::IpsecPolicy))
    })
}

/// This needs no drop reason from the kernel.
fn blocking(leg: &RemoteLeg) -> Option<Diagnosis> {
    let Policies { outgoing, incoming } = Policies::of(leg)?;
    let (own, other) = (leg.end.other, leg.end.address);
    let blocks = |policy: Option<&IpsecPolicy>| policy.is_some_and(|policy| policy.blocks);
    let (from, to) = blocks(outgoing).then_some((own, other)).or(blocks(incoming).then_some((other, own)))?;
    let culprit = Culprit::IpsecPolicy { place: leg.node_name(), from, to };
    Some(leg.blame(culprit).quick_fix(Task::ForDrop(DropKind::IpsecPolicy)))
}
