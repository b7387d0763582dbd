//! Network policies: why their chains deny a packet.

use std::{net::IpAddr, ops::RangeInclusive, ptr};

use podpath_model::{Action, Chain, Condition, Field, FirewallRule, LinkKind};

use super::{calico, kube_router, policy_checks};
use crate::{
    Culprit, Diagnosis, Note, PolicyMatch, Task, TrafficSide,
    case::{Case, MatchedRule},
    firewall,
    names::host_name,
};

/// More near misses than this say little.
const MAX_MISSES: usize = 3;

/// A drop in the chain that a policy engine has for a pod.
pub struct Denial<'a> {
    pub side: TrafficSide,
    /// Those that the packet was tried against, in order.
    pub policies: Vec<PolicyChain<'a>>,
}

pub struct PolicyChain<'a> {
    pub name: String,
    pub chain: &'a Chain,
}

pub fn diagnose(case: &Case, rule: &MatchedRule) -> Option<Diagnosis> {
    let Denial { side, policies } = calico::denial(rule).or_else(|| kube_router::denial(rule))?;
    let tuple = rule.fields.tuple();
    let (source, destination) = (tuple.src.address, tuple.dst.address);
    let holds_rule = |policy: &&PolicyChain| rule.candidate.chains.iter().any(|chain| ptr::eq(*chain, policy.chain));
    let denying = policies.iter().find(holds_rule);
    let culprit = Culprit::NetworkPolicy {
        pod: host_name(case.state, if side == TrafficSide::Ingress { destination } else { source }),
        side,
        source,
        policies: policies.iter().map(|policy| policy.name.clone()).collect(),
        denied_by: denying.map(|policy| policy.name.clone()),
    };
    let mut matches: Vec<_> = match denying {
        Some(policy) => set_that_denies(policy, rule).into_iter().collect(),
        None => policies.iter().flat_map(|policy| near_misses(policy, rule)).collect(),
    };
    matches.dedup();
    matches.truncate(MAX_MISSES);
    // The rule is the same for every denial, and says least.
    let reason = if matches.is_empty() { rule.note() } else { Note::Policy(matches) };
    let diagnosis = rule.blame(case, culprit).note(node_behind(case, source)).note(reason);
    Some(match denying {
        Some(policy) => diagnosis.quick_fix(Task::ChangeDenyRule(policy.name.clone())),
        None => policy_checks::weigh_drop(case, &[side], diagnosis.quick_fix(Task::AllowInNetworkPolicy)),
    })
}

/// A policy that names a node's address misses the node's tunnel or bridge, which it sends and masquerades from.
fn node_behind(case: &Case, source: IpAddr) -> Option<Note> {
    let node = &case.state.node;
    if let Some(own) = node.holder_of(source).and_then(|index| node.link(index)) {
        return Some(Note::SourceIsOn { source, device: own.into(), is_own: true });
    }
    let mut next_hops = node.routes.iter().flat_map(|route| &route.next_hops);
    let tunnel = node.link(next_hops.find(|hop| hop.gateway == Some(source))?.device)?;
    // The gateway of an IPIP route is the other node's uplink.
    matches!(tunnel.kind, LinkKind::Vxlan { .. }).then(|| Note::SourceIsOn {
        source,
        device: tunnel.into(),
        is_own: false,
    })
}

/// The policy's rules that only one set, or only the port, keeps from matching.
fn near_misses<'a>(policy: &'a PolicyChain, matched: &'a MatchedRule) -> impl Iterator<Item = PolicyMatch> {
    policy.chain.rules.iter().filter(|rule| allows(rule, policy.chain)).filter_map(|rule| {
        let policy = policy.name.clone();
        let denied = matched.fields.tuple().dst.port;
        match firewall::only_miss(rule, matched.candidate.table, &matched.fields)? {
            Condition::InSet { fields, .. } if *fields == [Field::DST_PORT] => {
                Some(PolicyMatch::OtherPorts { policy, allowed: Vec::new(), denied })
            }
            Condition::Compare { field: Field::DST_PORT, ranges, negated, .. } => {
                let allowed =
                    ranges.iter().filter(|_| !negated).filter_map(|(from, to)| port_range(from, to)).collect();
                Some(PolicyMatch::OtherPorts { policy, allowed, denied })
            }
            Condition::InSet { fields, set, negated: false } => {
                Some(PolicyMatch::NotInSet { policy, set: set.clone(), address: address_in(fields, matched)? })
            }
            _ => None,
        }
    })
}

fn port_range(from: &[u8], to: &[u8]) -> Option<RangeInclusive<u16>> {
    Some(u16::from_be_bytes(from.try_into().ok()?)..=u16::from_be_bytes(to.try_into().ok()?))
}

/// Policies allow by setting a mark. Calico denies by setting another, which a rule of the same chain then drops by.
fn allows(rule: &FirewallRule, chain: &Chain) -> bool {
    let drops_by = |other: &FirewallRule, bits: u32| {
        let tests_bits = |condition: &Condition| matches!(condition, Condition::Compare { field: Field::Mark, mask: Some(mask), .. } if *mask == bits.to_ne_bytes());
        matches!(other.actions[..], [Action::Drop | Action::Reject]) && other.conditions.iter().any(tests_bits)
    };
    matches!(rule.actions[..], [Action::SetMark { flip, .. }] if !chain.rules.iter().any(|other| drops_by(other, flip)))
}

fn set_that_denies(policy: &PolicyChain, matched: &MatchedRule) -> Option<PolicyMatch> {
    let (position, _) = matched.candidate.rule?;
    let mut earlier = policy.chain.rules.get(..=position)?.iter().filter(|rule| !rule.actions.is_empty());
    let deny = earlier.find(|rule| firewall::surely_matches(rule, matched.candidate.table, &matched.fields))?;
    deny.conditions.iter().find_map(|condition| {
        let Condition::InSet { fields, set, negated: false } = condition else { return None };
        Some(PolicyMatch::InSet { set: set.clone(), address: address_in(fields, matched)? })
    })
}

/// The packet's address that a set is looked up by.
fn address_in(fields: &[Field], matched: &MatchedRule) -> Option<IpAddr> {
    let tuple = matched.fields.tuple();
    let is_ipv6 = tuple.src.address.is_ipv6();
    let ends = [(Field::src(is_ipv6), tuple.src.address), (Field::dst(is_ipv6), tuple.dst.address)];
    ends.into_iter().find(|(field, _)| fields.contains(field)).map(|(_, address)| address)
}
