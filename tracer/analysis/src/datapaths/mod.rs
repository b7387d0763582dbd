//! What podpath knows of the programs and devices that carry pod traffic. Several causes draw on each.

pub mod aws;
pub mod bridge;
pub mod calico;
pub mod cilium;
pub mod cni;
pub mod encryption;
pub mod firewalld;
pub mod kube_proxy;
pub mod mesh;
pub mod policy;
pub mod tunnel;
pub mod ufw;

use podpath_model::FirewallRule;

use crate::{RuleOwner, RulePurpose};

/// A rule that a program always writes, and that its chain lacks.
pub struct Gap<'a> {
    pub owner: RuleOwner,
    pub chain: &'a str,
    pub purpose: RulePurpose,
    /// Enough of the rule to try whether it would help.
    pub rule: FirewallRule,
}
