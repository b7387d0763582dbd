//! ufw. By default it drops what comes in and what is forwarded, by the policies of iptables' built-in chains.

use podpath_model::NetfilterHook;

use crate::{Edit, UfwDirection, case::Blocked, firewall::CandidateRule};

/// The command that opens ufw for the traffic. `None` if somebody has denied it on purpose, or ufw cannot say it.
pub fn open(blocked: &Blocked, candidate: &CandidateRule) -> Option<Edit> {
    let chain = &candidate.chains.last()?.name;
    let is_default = candidate.rule.is_none() || chain.contains("-reject-") || chain.contains("-skip-to-policy-");
    if !is_default {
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
    let traffic = blocked.traffic;
    let port = traffic.port.filter(|_| !traffic.is_reply)?;
    Some(Edit::UfwAllow { direction, source: blocked.source(), to: traffic.to, protocol: traffic.protocol, port })
}
