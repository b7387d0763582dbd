//! An encapsulated packet got no answer, while other flows through the same tunnel do.

use super::{Cause, Class};
use crate::{Confidence, Culprit, Diagnosis, Fact, Task, Verdict, case::Case, datapaths::policy_checks};

pub static CAUSE: Cause = Cause { on_failure: Some(explain), ..Cause::new("peer-no-reply", Class::Unexplained) };

fn explain(case: &Case) -> Option<Diagnosis> {
    let packet = &case.last().packet;
    let outer = packet.tunnel.filter(|_| case.vanished() && case.others_answered().is_none())?;
    let peer = outer.dst.address;
    if case.flows.last_reply_through(peer) <= Some(case.failure.path.first().time) {
        return None;
    }
    let culprit = Culprit::FarNode { address: peer, destination: packet.tuple.dst.address };
    let diagnosis = Diagnosis::new(Verdict::Lost, Confidence::Suspected, culprit)
        .note(case.encapsulated(outer))
        .quick_fix(Task::TraceThere(peer))
        .observed(Fact::OuterPacket(outer))
        .observed(Fact::RepliesThroughTunnel { peer });
    Some(policy_checks::weigh_loss(case, diagnosis))
}
