//! An ICMP error came back about the tunnel's outer packet.

use super::{Cause, Class};
use crate::{Confidence, Culprit, Diagnosis, Fact, Note, Task, Verdict, case::Case};

pub static CAUSE: Cause = Cause { on_failure: Some(explain), ..Cause::new("tunnel-rejected", Class::Root) };

fn explain(case: &Case) -> Option<Diagnosis> {
    let error = &case.failure.answer.as_ref()?.first().packet;
    let outer = case.last().packet.tunnel.filter(|_| error.rejects_tunnel())?;
    let diagnosis = Diagnosis::new(
        Verdict::Refused,
        Confidence::Inferred,
        Culprit::TunnelRefusal {
            by: error.sender(),
            peer: outer.dst.address,
            encapsulation: outer.encapsulation,
            port: outer.port(),
        },
    )
    .note(Note::TunnelRefusalCauses)
    .quick_fix(Task::CheckTunnelPeer(outer))
    .observed(Fact::OuterPacket(outer))
    .observed(Fact::ErrorReplyFrom(error.sender()));
    Some(diagnosis)
}
