//! The packet vanished while its AWS NIC counted drops over one of the instance's allowances.

use std::net::IpAddr;

use podpath_model::EnaAllowanceRise;

use super::{Cause, Class};
use crate::{Allowance, Confidence, Culprit, Diagnosis, Fact, Note, Task, Verdict, case::Case};

pub static CAUSE: Cause = Cause { on_failure: Some(explain), ..Cause::new("ena-allowance-exceeded", Class::Root) };

fn explain(case: &Case) -> Option<Diagnosis> {
    let opens_connection = case.last().packet.segment().is_none_or(|segment| segment.syn);
    let (allowance, rise) = rises(case).find_map(|rise| match rise.counter.split('_').next()? {
        "linklocal" if is_for_link_local_service(case) => Some((Allowance::LinkLocal, rise)),
        "conntrack" if opens_connection => Some((Allowance::Conntrack, rise)),
        _ => None,
    })?;
    let culprit = Culprit::EnaAllowance { device: case.device()?, counter: rise.counter.clone() };
    let diagnosis = Diagnosis::new(Verdict::Lost, Confidence::Suspected, culprit)
        .note(case.network().port.map(|_| Note::OrSecurityGroup))
        .quick_fix(Task::RelieveAllowance(allowance))
        .quick_fix(case.network_task())
        .inferred(Fact::CounterRose(rise.packets));
    Some(diagnosis)
}

/// The bandwidth and packet counters also count packets that were only queued, so they are never a cause.
pub fn shaping_note(case: &Case) -> Option<Note> {
    let rise = rises(case).find(|rise| rise.counter.starts_with("bw_") || rise.counter.starts_with("pps_"))?;
    Some(Note::AllowanceRose { device: case.device()?, counter: rise.counter.clone(), packets: rise.packets })
}

/// Those on the NIC that the packet vanished by, since it was sent.
fn rises<'a>(case: &Case<'a>) -> impl Iterator<Item = &'a EnaAllowanceRise> + use<'a> {
    let (last, vanished) = (case.last(), case.vanished());
    let all = case.state.allowance_rises.iter();
    all.filter(move |rise| vanished && Some(rise.device) == last.device && rise.time > last.time)
}

/// The VPC's own resolver counts with them, and a DNS server in a pod does not.
fn is_for_link_local_service(case: &Case) -> bool {
    let packet = &case.last().packet;
    let dst = packet.tuple.dst;
    let is_pod = case.flow.backend.is_some() || case.flow.parties.backend.is_some();
    match dst.address {
        _ if packet.tunnel.is_some() => false,
        IpAddr::V4(v4) => v4.is_link_local() || dst.port == 53 && !is_pod,
        IpAddr::V6(v6) => v6.segments()[..2] == [0xfd00, 0xec2],
    }
}
