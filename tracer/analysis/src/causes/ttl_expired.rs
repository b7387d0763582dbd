//! The packet's TTL ran out, and no loop was seen.

use std::net::IpAddr;

use podpath_model::Content;

use super::{Cause, Class};
use crate::{Confidence, Culprit, Diagnosis, Note, Task, case::Case, flow::DropKind, names::host_name};

/// A loop that is seen, or the missing route behind it, says more.
pub static CAUSE: Cause = Cause { on_failure: Some(explain), ..Cause::new("ttl-expired", Class::Consequence) };

/// No real path has this many routers.
const AMPLE_TTL: u8 = 32;

fn explain(case: &Case) -> Option<Diagnosis> {
    let at = match expiry(case)? {
        Expiry::Here => case.place(),
        Expiry::At(router) => host_name(case.state, router),
    };
    let first = case.failure.path.first();
    let is_from_here = case.state.hosts(first.packet.sender());
    let task = if is_from_here && first.packet.ttl < AMPLE_TTL { Task::RaiseTtl } else { Task::FindLoop };
    let diagnosis = Diagnosis::new(case.verdict(), Confidence::Inferred, Culprit::Ttl { at });
    Some(diagnosis.note(Note::FirstTtl(first.packet.ttl)).quick_fix(task))
}

pub enum Expiry {
    Here,
    /// That router sent "time exceeded".
    At(IpAddr),
}

pub fn expiry(case: &Case) -> Option<Expiry> {
    let packet = &case.last().packet;
    // An event has the TTL of the inner packet only.
    if case.drop_kind() == Some(DropKind::Forwarding) && packet.ttl <= 1 && packet.tunnel.is_none() {
        return Some(Expiry::Here);
    }
    let Content::IcmpError(error) = case.refusal().filter(|error| !error.rejects_tunnel())?.content else {
        return None;
    };
    let time_exceeded = if error.reporter.is_ipv4() { 11 } else { 3 };
    ((error.kind, error.code) == (time_exceeded, 0)).then_some(Expiry::At(error.reporter))
}
