//! firewalld. Each packet belongs to a zone, and is rejected unless that zone allows it.

use podpath_model::{Condition, Field, FirewallRule, NetfilterHook};

use crate::{
    Edit,
    case::Blocked,
    firewall::{self, CandidateRule, owner},
};

/// The command that opens firewalld for the traffic. `None` if somebody has denied it on purpose, or if it takes more
/// than one command.
pub fn open(blocked: &Blocked, candidate: &CandidateRule) -> Option<Edit> {
    let (_, rule) = candidate.rule?;
    let zone = zone_of(blocked, candidate);
    let is_banned = zone.as_ref().is_some_and(|zone| zone.is_by_source && matches!(zone.name, "drop" | "block"));
    let is_default = rule.conditions.is_empty() && !candidate.chains.iter().any(|chain| is_for_denials(&chain.name));
    if !is_default || is_banned {
        return None;
    }
    match (blocked.hook.number, blocked.pod_range) {
        // A source can be in one zone only.
        (NetfilterHook::FORWARD, Some(range)) if !zone.as_ref().is_some_and(|zone| zone.is_by_source) => {
            Some(Edit::FirewalldTrust { source: range })
        }
        (NetfilterHook::INPUT, _) if blocked.can_be_opened() => Some(Edit::FirewalldOpenPort {
            zone: zone?.name.to_owned(),
            source: blocked.source(),
            protocol: blocked.traffic.protocol,
            port: blocked.traffic.port,
        }),
        _ => None,
    }
}

/// The chains that hold rich rules and policies, which people write.
fn is_for_denials(chain: &str) -> bool {
    ["_deny", "_pre", "_post"].iter().any(|end| chain.ends_with(end)) || chain.contains("_policy_")
}

struct Zone<'a> {
    name: &'a str,
    /// The packet's source address chose it, and not its device.
    is_by_source: bool,
}

/// Before version 1.0 the final reject lies outside the zone's chain, so the zone is looked up where it is chosen.
fn zone_of<'a>(blocked: &Blocked, candidate: &CandidateRule<'a>) -> Option<Zone<'a>> {
    let table = candidate.table;
    let called = candidate.chains.first()?.rules.iter().filter_map(owner::target);
    let dispatch = called.filter(|name| name.contains("_ZONES") || name.ends_with("_POLICIES"));
    let mut rules = dispatch.filter_map(|name| table.chain(name)).flat_map(|chain| &chain.rules);
    rules.find_map(|rule| {
        let chain = owner::target(rule)?.trim_start_matches("filter_");
        let name = ["IN_", "FWD_", "FWDI_"].iter().find_map(|start| chain.strip_prefix(start))?;
        let is_zone = !name.starts_with("policy_") && name != "allow-host-ipv6";
        (is_zone && firewall::surely_matches(rule, table, &blocked.fields))
            .then(|| Zone { name, is_by_source: tests_address(rule) })
    })
}

fn tests_address(rule: &FirewallRule) -> bool {
    rule.conditions.iter().any(|condition| {
        matches!(condition, Condition::Compare { field: Field::Network { .. }, .. } | Condition::InSet { .. })
    })
}
