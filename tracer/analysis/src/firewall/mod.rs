//! Finds the rule that dropped, translated or marked a packet, by running the packet through the recorded rules.
//!
//! Some matches cannot be evaluated, such as rate limits. The search follows both outcomes of those, and
//! returns every rule that could have acted. The caller knows what became of the packet, which usually leaves one.

mod facts;
mod matching;
pub mod owner;
mod passage;
mod traversal;
pub mod trial;
mod unreached;

use std::ptr;

use ipnet::IpNet;
use podpath_model::{
    Action, BaseChain, Chain, Condition, Field, FirewallRule, FirewallTable, NetfilterHook, Ruleset, SetElement,
    TableFamily, address_from, connection_state,
};

use self::traversal::{Match, Traversal};
pub use self::{
    facts::PacketFields,
    passage::{Fate, Passage, pass},
    unreached::{Reach, is_reachable, target, unreached_chain, unreached_chains},
};

/// A mark with more bits than this has too many subsets to search with each.
const MAX_MARK_BITS: u32 = 3;

/// A rule or a policy that may have acted on the packet.
#[derive(Clone)]
pub struct CandidateRule<'a> {
    pub table: &'a FirewallTable,
    /// From the base chain to the one that holds the rule.
    pub chains: Vec<&'a Chain>,
    /// The rule and its position in the chain, or `None` for the base chain's policy.
    pub rule: Option<(usize, &'a FirewallRule)>,
    /// The element of a verdict map that gave the verdict or led to the rule.
    pub element: Option<&'a SetElement>,
    pub action: &'a Action,
    /// Its own matches and those of the jumps to it are all known to hold.
    pub is_certain: bool,
    /// Comments of the jumps and first rules on the way, which is where policy engines name their policies.
    pub comments_passed: Vec<&'a str>,
}

impl CandidateRule<'_> {
    pub fn rejects(&self) -> bool {
        *self.action == Action::Reject
    }

    /// `handles` are those that the probes saw. Handles repeat from table to table, so a match alone is no proof.
    pub fn is_among(&self, handles: &[u64]) -> bool {
        self.rule.and_then(|(_, rule)| rule.handle).is_some_and(|handle| handles.contains(&handle))
    }

    /// Whether it matches only packets that conntrack holds INVALID.
    pub fn is_only_for_invalid(&self) -> bool {
        let invalid = connection_state::INVALID.to_ne_bytes();
        let has_only_invalid = |name: &str| {
            self.table.set(name).is_some_and(|set| set.elements.iter().all(|element| element.key == invalid))
        };
        self.rule.iter().flat_map(|(_, rule)| &rule.conditions).any(|condition| match condition {
            // The masked state is not zero.
            Condition::Compare { field: Field::ConnectionState, mask: Some(mask), negated: true, .. } => {
                *mask == invalid
            }
            Condition::Compare { field: Field::ConnectionState, mask: None, ranges, negated: false } => {
                ranges.iter().all(|(from, to)| *from == invalid && *to == invalid)
            }
            Condition::InSet { fields, set, negated: false } => {
                *fields == [Field::ConnectionState] && has_only_invalid(set)
            }
            _ => false,
        })
    }

    fn is_same_as(&self, other: &Self) -> bool {
        let position = |candidate: &Self| candidate.rule.map(|(position, _)| position);
        let is_same_chain = self.chains.last().zip(other.chains.last()).is_some_and(|(a, b)| ptr::eq(*a, *b));
        is_same_chain && position(self) == position(other) && self.element == other.element
    }
}

/// The rules and policies that can have dropped the packet, in the order that it would have met them.
pub fn droppers<'a>(ruleset: &'a Ruleset, hook: NetfilterHook, fields: &PacketFields) -> Vec<CandidateRule<'a>> {
    let chains = base_chains(ruleset, hook, fields, |base| !base.is_nat);
    let search_with_mark =
        |mark| search(&chains, hook, fields, mark, |action| matches!(action, Action::Drop | Action::Reject));
    let with_same_mark = search_with_mark(fields.mark);
    if !fields.was_dropped {
        return rules_of(with_same_mark);
    }

    // A dropped packet has the mark that the rules left it with, and it may have entered the hook with fewer bits set.
    // A rule fits if some such mark leads to it, and has become the packet's mark by then.
    let with_fewer_bits: Vec<_> = marks_with_fewer_bits(fields.mark).into_iter().flat_map(search_with_mark).collect();
    let mut fitting: Vec<CandidateRule> = Vec::new();
    for found in with_fewer_bits.iter().chain(&with_same_mark).filter(|found| found.mark == fields.mark) {
        if !fitting.iter().any(|known| known.is_same_as(&found.rule)) {
            fitting.push(found.rule.clone());
        }
    }
    if fitting.is_empty() {
        // Something that the search cannot follow has changed the mark, such as a rule with a rate limit.
        return rules_of(with_same_mark);
    }
    if fitting.iter().filter(|candidate| candidate.is_certain).count() > 1 {
        fitting.iter_mut().for_each(|candidate| candidate.is_certain = false);
    }
    fitting
}

/// Whether all of the rule's conditions are known to hold for the packet.
pub fn surely_matches(rule: &FirewallRule, table: &FirewallTable, fields: &PacketFields) -> bool {
    matching::all_hold(&rule.conditions, table, fields) == matching::Answer::Yes
}

/// The ranges that the rule wants the source or the destination in.
pub fn ranges_named(rule: &FirewallRule) -> impl Iterator<Item = IpNet> {
    rule.conditions.iter().filter_map(|condition| {
        let Condition::Compare { field: Field::Network { offset, length }, mask, ranges, negated: false } = condition
        else {
            return None;
        };
        let size = match (offset, length) {
            (12 | 16, ..=4) => 4,
            (8 | 24, 2..) => 16,
            _ => return None,
        };
        // A prefix of whole bytes is compared without a mask, by loading only those bytes.
        let mut bytes = ranges.first()?.0.clone();
        let bits = mask.as_ref().map_or(bytes.len() as u32 * 8, |mask| mask.iter().map(|byte| byte.count_ones()).sum());
        bytes.resize(size, 0);
        IpNet::new(address_from(&bytes)?, bits.try_into().ok()?).ok()
    })
}

/// The set that the rule wants the packet's source or destination in, if nothing else keeps the rule from matching.
pub fn only_set_missed<'a>(
    rule: &'a FirewallRule,
    table: &FirewallTable,
    fields: &PacketFields,
) -> Option<(&'a str, &'a [Field])> {
    let fails = |condition: &&Condition| {
        matching::all_hold(std::slice::from_ref(condition), table, fields) == matching::Answer::No
    };
    match rule.conditions.iter().filter(fails).collect::<Vec<_>>()[..] {
        [Condition::InSet { set, fields, negated: false }] => Some((set, fields)),
        _ => None,
    }
}

/// The rules that can translate a new connection like the packet's.
pub fn translators<'a>(ruleset: &'a Ruleset, hook: NetfilterHook, fields: &PacketFields) -> Vec<CandidateRule<'a>> {
    let chains = base_chains(ruleset, hook, fields, |base| base.is_nat);
    rules_of(search(&chains, hook, fields, fields.mark, may_translate))
}

fn may_translate(action: &Action) -> bool {
    matches!(action, Action::Dnat { .. } | Action::Snat { .. } | Action::Redirect { .. } | Action::Final(_))
}

/// The rules that can have marked the packet or its connection. A reply does not pass the NAT chains.
pub fn markers<'a>(
    ruleset: &'a Ruleset,
    hook: NetfilterHook,
    fields: &PacketFields,
    is_reply: bool,
) -> Vec<CandidateRule<'a>> {
    let chains = base_chains(ruleset, hook, fields, |base| !(base.is_nat && is_reply));
    let marks = |action: &Action| {
        matches!(action, Action::SetMark { .. } | Action::SetConnectionMark { .. } | Action::RestoreMark)
    };
    rules_of(search(&chains, hook, fields, fields.mark, marks))
}

/// A chain that a hook calls.
#[derive(Clone, Copy)]
struct HookedChain<'a> {
    base: BaseChain,
    table: &'a FirewallTable,
    chain: &'a Chain,
}

/// The hook's chains for the packet's address family, in order of priority.
fn base_chains<'a>(
    ruleset: &'a Ruleset,
    hook: NetfilterHook,
    fields: &PacketFields,
    is_searched: impl Fn(BaseChain) -> bool,
) -> Vec<HookedChain<'a>> {
    let family = if fields.is_ipv6() { TableFamily::Ip6 } else { TableFamily::Ip };
    let tables = ruleset.tables.iter().filter(|table| table.family == family || table.family == TableFamily::Inet);
    let mut chains: Vec<_> = tables
        .flat_map(|table| {
            table.chains.iter().filter_map(move |chain| Some(HookedChain { base: chain.base?, table, chain }))
        })
        .filter(|hooked| hooked.base.hook == hook.number && is_searched(hooked.base))
        .collect();
    chains.sort_by_key(|hooked| hooked.base.priority);
    chains
}

/// Runs the packet through the chains until it is sure to have been dropped. It enters them with `mark`.
fn search<'a>(
    chains: &[HookedChain<'a>],
    hook: NetfilterHook,
    fields: &PacketFields,
    mut mark: u32,
    is_sought: fn(&Action) -> bool,
) -> Vec<Match<'a>> {
    let mut matches = Vec::new();
    // Chains of equal priority run in the reverse order of their creation, which the kernel does not report. Any of
    // them may come first, so a drop in one does not rule out the others.
    for same_priority in chains.chunk_by(|a, b| a.base.priority == b.base.priority) {
        let mut is_dropped = false;
        for &hooked in same_priority {
            let outcome = Traversal::run(hooked, fields.as_seen_by(hook, hooked.base, mark), is_sought, None);
            matches.extend(outcome.matches);
            match outcome.mark_afterwards {
                Some(changed) => mark = changed,
                None => is_dropped = true,
            }
        }
        if is_dropped {
            break;
        }
    }
    matches
}

fn rules_of(matches: Vec<Match>) -> Vec<CandidateRule> {
    matches.into_iter().map(|found| found.rule).collect()
}

/// Every mark that has only some of this one's bits, from zero upwards. For a mark with many bits, only zero.
fn marks_with_fewer_bits(mark: u32) -> Vec<u32> {
    if mark.count_ones() > MAX_MARK_BITS {
        return vec![0];
    }
    let mut marks = vec![0];
    for bit in (0..u32::BITS).map(|position| 1 << position).filter(|bit| mark & bit != 0) {
        marks.extend(marks.clone().into_iter().map(|smaller| smaller | bit));
    }
    marks.pop();
    marks
}

#[cfg(test)]
mod tests;
