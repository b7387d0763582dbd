//! ufw. By default it drops what comes in and what is forwarded, by the policies of iptables' built-in chains.

use podpath_model::{NetfilterHook, Protocol};

use crate::{Edit, Traffic, UfwDirection, case::Blocked, firewall::CandidateRule};

/// The command that opens ufw for the traffic. `None` if somebody has denied it on purpose, or ufw cannot say it.
pub fn open(blocked: &Blocked, candidate: &CandidateRule) -> Option<Edit> {
    if !is_default(candidate) {
        return None;
    }
    let direction = match blocked.hook.number {
        NetfilterHook::INPUT => UfwDirection::In,
        NetfilterHook::OUTPUT => UfwDirection::Out,
        _ => UfwDirection::Routed,
    };
    if let (UfwDirection::Routed, Some(range)) = (direction, blocked.pod_range) {
        return Some(Edit::UfwRouteFrom { source: range });
    }
    let Traffic { to, protocol, port, .. } = blocked.traffic;
    (blocked.can_be_opened() && protocol != Protocol::Ipip).then(|| Edit::UfwAllow {
        direction,
        source: blocked.source(),
        to,
        protocol,
        port,
    })
}

/// Whether only a rule in its files can open it. Its commands could open every protocol, but not IPIP alone.
pub fn needs_own_rule(blocked: &Blocked, candidate: &CandidateRule) -> bool {
    blocked.traffic.protocol == Protocol::Ipip && blocked.hook.number == NetfilterHook::INPUT && is_default(candidate)
}

fn is_default(candidate: &CandidateRule) -> bool {
    let is_for_policy = |name: &str| name.contains("-reject-") || name.contains("-skip-to-policy-");
    candidate.rule.is_none() || candidate.chains.last().is_some_and(|chain| is_for_policy(&chain.name))
}
