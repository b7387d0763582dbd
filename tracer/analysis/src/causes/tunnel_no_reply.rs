//! An encapsulated packet got no answer, and nothing else has come back from that node.

use super::{Cause, Class};
use crate::{
    Confidence, Diagnosis, Fact, Note, PermanentFix, Task, TrafficSide, Verdict, case::Case, datapaths::policy,
};

pub static CAUSE: Cause = Cause { on_failure: Some(explain), ..Cause::new("tunnel-no-reply", Class::Unexplained) };

fn explain(case: &Case) -> Option<Diagnosis> {
    if case.has_worked() {
        return None;
    }
    let packet = &case.last().packet;
    let outer = packet.tunnel.filter(|_| case.vanished())?;
    let diagnosis = Diagnosis::new(Verdict::Lost, Confidence::Suspected, case.network().culprit())
        .note(Note::OrFarHost(outer.dst.address))
        .note(case.encapsulated(outer))
        .quick_fix(Task::AllowTunnel(outer))
        .quick_fix(Task::TraceThere(outer.dst.address))
        .permanent_fix(PermanentFix::OpenTunnel(outer.protocol(), outer.port()))
        .observed(Fact::OuterPacket(outer));
    Some(policy::with_selecting(case, &[TrafficSide::Ingress], diagnosis))
}
