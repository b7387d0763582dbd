//! A tc program or filter, or a netkit device's program, dropped the packet.

use podpath_model::{Content, Point};

use super::{Cause, Class};
use crate::{
    Culprit, Diagnosis, Fact, Note, Task, TrafficSide, Verdict,
    case::Case,
    datapaths::{cilium, policy_checks},
    flow::DropKind,
    names::{host_name, netns_name},
};

pub static CAUSE: Cause = Cause { on_failure: Some(explain), ..Cause::new("tc-program-drop", Class::Root) };

fn explain(case: &Case) -> Option<Diagnosis> {
    let drop = diagnose(case)?;
    if matches!(case.last().packet.content, Content::Fragment { .. }) {
        return Some(drop.note(Note::LaterFragment).quick_fix(Task::AvoidFragments));
    }
    // Cilium has given another reason than a policy.
    if matches!(drop.culprit, Culprit::TcProgram { cilium_reason: Some(_), .. }) {
        return Some(drop.quick_fix(Task::ReadCiliumLog));
    }
    let drop = drop.note(Note::MayBeNetworkPolicy).quick_fix(check_policies(case));
    Some(policy_checks::weigh_drop(case, &policy_checks::BOTH_SIDES, drop))
}

/// The drop and its programs, without advice.
pub fn diagnose(case: &Case) -> Option<Diagnosis> {
    let side = match case.drop_kind()? {
        DropKind::TcIngress => TrafficSide::Ingress,
        DropKind::TcEgress => TrafficSide::Egress,
        // Linux 5.10 gives no reason and inlines the egress hook, which runs before a packet is seen to be sent.
        DropKind::Transmit if case.sent_just_before().is_none_or(|sent| sent.device != case.last().device) => {
            TrafficSide::Egress
        }
        DropKind::Netkit if case.ended_in_node() => TrafficSide::Ingress,
        DropKind::Netkit => TrafficSide::Egress,
        _ => return None,
    };
    let Point::Drop(site) = &case.last().point else { return None };
    let (mut netns, mut device) = (case.netns(), case.device()?);
    // A netkit pair has all its programs on the node's end, and drops a packet at the end that it was going to.
    if case.drop_kind() == Some(DropKind::Netkit) && !case.ended_in_node() {
        device = case.state.far_end(netns, device.index)?.into();
        netns = case.state.node.id;
    }
    let attached = case.state.snapshot(netns)?.programs_at(device.index, side == TrafficSide::Ingress);
    let programs: Vec<_> = attached.into_iter().map(str::to_owned).collect();
    if programs.is_empty() {
        return None;
    }
    let cilium_reason = cilium::drop_reason(&programs, site.tc_code);
    let culprit = Culprit::TcProgram { place: netns_name(case.state, netns), device, side, programs, cilium_reason };
    let diagnosis = Diagnosis::new(Verdict::Dropped, case.drop_confidence(), culprit);
    Some(match cilium_reason {
        Some(reason) => diagnosis.note(Note::CiliumReason(reason)).observed(Fact::CiliumReason(reason)),
        None => diagnosis,
    })
}

pub fn check_policies(case: &Case) -> Task {
    let tuple = case.last().packet.tuple;
    Task::CheckNetworkPolicies {
        from: host_name(case.state, tuple.src.address),
        to: host_name(case.state, tuple.dst.address),
    }
}
