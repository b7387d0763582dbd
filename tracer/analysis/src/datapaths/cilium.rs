//! Cilium, whose tc programs leave the reason for a drop in the packet's control block.

use std::ops::RangeInclusive;

use podpath_model::{Content, NodeState, PacketEvent, Point};

use crate::{
    Confidence, Culprit, Datapath, Diagnosis, Effect, Fact, Mode, Program, Verdict, case::Case,
    causes::tc_program_drop, flow::End,
};

const DROP_REASONS: RangeInclusive<u8> = 130..=220;
pub const DENY_RULE: u8 = 181;
/// No policy allows the packet, or one denies it.
const POLICY_REASONS: [u8; 2] = [133, DENY_RULE];
const NO_BACKEND: u8 = 158;
const HOST_DEVICE: &str = "cilium_host";

pub fn recognise(state: &NodeState) -> Option<Datapath> {
    let devices = || super::devices_named(state, "cilium_");
    devices().next()?;
    Some(Datapath { program: Program::Cilium, mode: super::mode_of(devices()).or(Some(Mode::Routed)) })
}

/// The byte means nothing unless one of the programs is Cilium's.
pub fn drop_reason(programs: &[String], code: u8) -> Option<u8> {
    (DROP_REASONS.contains(&code) && programs.iter().any(|name| is_own(name))).then_some(code)
}

pub fn is_policy(reason: u8) -> bool {
    POLICY_REASONS.contains(&reason)
}

fn is_own(program: &str) -> bool {
    program.starts_with("cil_")
}

/// Whether any of its programs is attached to a device of the node.
pub fn has_programs(state: &NodeState) -> bool {
    let snapshot = state.snapshot(state.node.id);
    snapshot.is_some_and(|snapshot| snapshot.tc_programs.items().any(|program| is_own(&program.name)))
}

/// Whether one of its programs can have chosen the device that the node sends this packet by.
pub fn may_redirect(state: &NodeState, sent: &PacketEvent) -> bool {
    if sent.netns != Some(state.node.id) {
        return false;
    }
    match state.snapshot(state.node.id) {
        Some(_) => has_programs(state),
        // A node on which nothing failed may have no snapshot.
        None => state.node.links.iter().any(|link| link.name == HOST_DEVICE),
    }
}

/// Whether the event shows an ICMP error that a program has made out of a pod's packet, on its way back to that pod.
pub fn is_turned_round(state: &NodeState, event: &PacketEvent) -> bool {
    let is_sent_back =
        matches!(event.point, Point::Transmit(_)) && event.ingress.is_none_or(|entry| event.device == Some(entry));
    is_sent_back
        && matches!(event.packet.content, Content::IcmpError(error) if !state.hosts(error.reporter))
        && event.device.is_some_and(|device| state.pod_behind(device).is_some())
        && may_redirect(state, event)
}

/// A program dropped the packet because it has no backend for the Service.
pub fn dropped_without_backend(case: &Case) -> Option<Diagnosis> {
    let drop = tc_program_drop::diagnose(case)?;
    if !matches!(drop.culprit, Culprit::TcProgram { cilium_reason: Some(NO_BACKEND), .. }) {
        return None;
    }
    let culprit = Culprit::Service { service: case.flow.asked_for() };
    Some(Diagnosis { culprit, notes: Vec::new(), ..drop }.so(Effect::Dropped { place: case.state.name.clone() }))
}

/// By default it rejects such a packet instead, with a "port unreachable" from the Service's address.
pub fn rejected_without_backend(case: &Case) -> Option<Diagnosis> {
    let Content::IcmpError(error) = case.refusal()?.content else { return None };
    let is_from_service = error.is_port_unreachable() && error.reporter == case.flow.tuple.dst.address;
    // If the request has got past the node, the error may be a real host's.
    let has_left = case.failure.path.end != End::InTransit;
    if !is_from_service || has_left || !is_turned_round(case.state, case.failure.answer.as_ref()?.first()) {
        return None;
    }
    let diagnosis =
        Diagnosis::new(Verdict::Refused, Confidence::Inferred, Culprit::Service { service: case.flow.asked_for() });
    Some(
        diagnosis
            .so(Effect::Rejected { place: case.state.name.clone() })
            .observed(Fact::ErrorReplyFrom(error.reporter)),
    )
}
