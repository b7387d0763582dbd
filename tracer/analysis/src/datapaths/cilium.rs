//! Cilium, whose tc programs leave the reason for a drop in the packet's control block.

use std::ops::RangeInclusive;

use podpath_model::NodeState;

use crate::{Datapath, Mode, Program};

const DROP_REASONS: RangeInclusive<u8> = 130..=220;
/// No policy allows the packet, or one denies it.
const POLICY_REASONS: [u8; 2] = [133, 181];

pub fn recognise(state: &NodeState) -> Option<Datapath> {
    let devices = || super::devices_named(state, "cilium_");
    devices().next()?;
    Some(Datapath { program: Program::Cilium, mode: super::mode_of(devices()).or(Some(Mode::Routed)) })
}

/// The byte means nothing unless one of the programs is Cilium's.
pub fn drop_reason(programs: &[String], code: u8) -> Option<u8> {
    (DROP_REASONS.contains(&code) && programs.iter().any(|name| name.starts_with("cil_"))).then_some(code)
}

pub fn is_policy(reason: u8) -> bool {
    POLICY_REASONS.contains(&reason)
}
