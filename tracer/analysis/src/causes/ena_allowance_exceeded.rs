//! The packet vanished while its AWS network card counted packets over one of the instance's allowances.

use std::net::IpAddr;

use super::{Cause, Class};
use crate::{Allowance, Confidence, Culprit, Diagnosis, Fact, Note, Task, Verdict, case::Case};

pub static CAUSE: Cause = Cause { on_failure: Some(explain), ..Cause::new("ena-allowance-exceeded", Class::Root) };

fn explain(case: &Case) -> Option<Diagnosis> {
    let (last, device) = (case.last(), case.device().filter(|_| case.vanished())?);
    let dst = last.packet.tunnel.map_or(last.packet.tuple.dst, |outer| outer.dst);
    let can_hit_packet = |allowance: &Allowance| match allowance {
        // The VPC's own DNS is counted with the link-local services.
        Allowance::LinkLocal => dst.port == 53 || matches!(dst.address, IpAddr::V4(v4) if v4.is_link_local()),
        Allowance::Conntrack => last.packet.segment().is_none_or(|segment| segment.syn),
        Allowance::BandwidthOrPackets => true,
    };
    let rises = case.state.allowance_rises.iter().filter(|rise| rise.device == device.index && rise.time > last.time);
    let relevant = rises.filter_map(|rise| Some((allowance_of(&rise.counter).filter(can_hit_packet)?, rise)));
    // The bandwidth and packet counters also count packets that were only queued, so they say the least.
    let (allowance, rise) = relevant.min_by_key(|(allowance, _)| *allowance == Allowance::BandwidthOrPackets)?;
    let culprit = Culprit::EnaAllowance { device, counter: rise.counter.clone() };
    let diagnosis = Diagnosis::new(Verdict::Lost, Confidence::Suspected, culprit)
        .note(Note::OrSecurityGroup)
        .quick_fix(Task::RelieveAllowance(allowance))
        .inferred(Fact::CounterRose(rise.packets));
    Some(diagnosis)
}

fn allowance_of(counter: &str) -> Option<Allowance> {
    match counter.split('_').next()? {
        "linklocal" => Some(Allowance::LinkLocal),
        "conntrack" => Some(Allowance::Conntrack),
        "bw" | "pps" => Some(Allowance::BandwidthOrPackets),
        _ => None,
    }
}
