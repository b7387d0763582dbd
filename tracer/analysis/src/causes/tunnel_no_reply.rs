//! An encapsulated packet got no answer, and nothing else has come back from that node.

use podpath_model::Tunnel;

use super::{Cause, Class};
use crate::{
    Confidence, Diagnosis, Fact, Note, PermanentFix, Task, Verdict,
    case::{Case, Network},
    datapaths::{encryption, policy_checks},
};

pub static CAUSE: Cause = Cause { on_failure: Some(explain), ..Cause::new("tunnel-no-reply", Class::Unexplained) };

fn explain(case: &Case) -> Option<Diagnosis> {
    if case.has_worked() {
        return None;
    }
    let diagnosis = match case.last().packet.tunnel.filter(|_| case.vanished()) {
        Some(outer) => suspect_network(outer).note(case.encapsulated(outer)).observed(Fact::OuterPacket(outer)),
        None => {
            let outer = encryption::awaiting_handshake(case).filter(|_| case.unanswered_end().is_some())?;
            suspect_network(outer)
                .note(Note::NoHandshake(case.device()?))
                .quick_fix(Task::CompareKeys(outer.encapsulation))
        }
    };
    Some(policy_checks::weigh_loss(case, diagnosis))
}

fn suspect_network(outer: Tunnel) -> Diagnosis {
    let (from, to) = (outer.src.address, outer.dst.address);
    let network = Network { from, to, protocol: outer.protocol(), port: outer.port() };
    Diagnosis::new(Verdict::Lost, Confidence::Suspected, network.culprit())
        .note(Note::OrFarHost(to))
        .quick_fix(Task::AllowTunnel(outer))
        .quick_fix(Task::TraceThere(outer.dst.address))
        .permanent_fix(PermanentFix::OpenTunnel(outer.protocol(), outer.port()))
}
