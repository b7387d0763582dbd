//! Finds the rule that dropped, translated or marked a packet, by running the packet through the recorded rules.
//!
//! Some matches cannot be evaluated, such as rate limits. The search follows both outcomes of those, and
//! returns every rule that could have acted. The caller knows what became of the packet, which usually leaves one.

mod facts;
mod marks;
mod matching;
pub mod owner;
mod passage;
mod slot;
mod traversal;
pub mod trial;
mod unreached;

use std::{hash::Hash, ptr};

use ipnet::IpNet;
use podpath_model::{
    Action, BaseChain, Chain, Condition, Field, FirewallBackend, FirewallRule, FirewallTable, NetfilterHook, Ruleset,
    SetElement, TableFamily, address_from, connection_state,
};

use self::traversal::{Match, Traversal};
pub use self::{
    facts::PacketFields,
    marks::Mark,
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
    /// Each jump on the way with its chain, in order, whether or not the packet came back from there.
    pub entered: Vec<Call<'a>>,
}

/// A rule that calls a chain, and that chain.
pub type Call<'a> = (&'a FirewallRule, &'a Chain);

impl<'a> CandidateRule<'a> {
    /// The jump by which the packet last came into the chain, and those that it has taken since.
    pub fn since_entering(&self, chain: &Chain) -> Option<(&'a FirewallRule, &[Call<'a>])> {
        let position = self.entered.iter().rposition(|(_, entered)| ptr::eq(*entered, chain))?;
        Some((self.entered[position].0, &self.entered[position + 1..]))
    }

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

    fn identity(&self) -> impl Hash + Eq + use<> {
        let chain = self.chains.last().map(|chain| ptr::from_ref(*chain));
        (chain, self.rule.map(|(position, _)| position), ptr::from_ref(self.action), self.element.map(ptr::from_ref))
    }
}

/// The rules and policies that can have dropped the packet, in the order that it would have met them.
pub fn droppers<'a>(ruleset: &'a Ruleset, hook: NetfilterHook, fields: &PacketFields) -> Vec<CandidateRule<'a>> {
    let drops = |action: &Action| matches!(action, Action::Drop | Action::Reject);
    let mut chains = base_chains(ruleset, hook, fields, |base| !base.is_nat || fields.is_new());
    // iptables lets no rule of its nat table drop, and that is where most rules are.
    chains.retain(|hooked| !hooked.base.is_nat || hooked.table.backend == FirewallBackend::Nftables);
    let search_with_mark = |mark| search(&chains, hook, fields, mark, drops);
    let with_same_mark = search_with_mark(fields.mark);
    if !fields.was_dropped {
        return rules_of(with_same_mark);
    }

    // A dropped packet has the mark that the rules left it with, and it may have entered the hook with fewer bits set.
    // A rule fits if some such mark leads to it, and has become the packet's mark by then.
    let mark = fields.mark.value;
    let fitting = |bits_before: u32| {
        let entering = marks_within(mark).into_iter().filter(|entering| entering & !bits_before == 0);
        let found = entering.flat_map(|entering| search_with_mark(entering.into()));
        rules_of(found.filter(|found| found.mark.may_be(mark)).collect())
    };
    let certain = |candidates: &[CandidateRule]| candidates.iter().filter(|candidate| candidate.is_certain).count();
    let mut candidates = fitting(!0);
    if certain(&candidates) > 1 {
        let fewer = fitting(bits_set_before(ruleset, hook, fields));
        if certain(&fewer) == 1 {
            return fewer;
        }
        candidates.iter_mut().for_each(|candidate| candidate.is_certain = false);
    }
    // Something that the search cannot follow may have changed the mark.
    if candidates.is_empty() { rules_of(with_same_mark) } else { candidates }
}

/// The bits of the mark that the rules can have set before the packet came to this hook.
fn bits_set_before(ruleset: &Ruleset, hook: NetfilterHook, fields: &PacketFields) -> u32 {
    if !matches!(hook.number, NetfilterHook::INPUT | NetfilterHook::FORWARD) {
        return !0;
    }
    let earlier = markers(ruleset, NetfilterHook::ip(NetfilterHook::PREROUTING), fields, false);
    earlier.iter().fold(0, |bits, rule| bits | if let Action::SetMark { flip, .. } = *rule.action { flip } else { !0 })
}

/// The rules with such an action that the packet can meet, outside the NAT chains.
pub fn rules_that<'a>(
    ruleset: &'a Ruleset,
    hook: NetfilterHook,
    fields: &PacketFields,
    is_sought: fn(&Action) -> bool,
) -> Vec<CandidateRule<'a>> {
    rules_of(search(&base_chains(ruleset, hook, fields, |base| !base.is_nat), hook, fields, fields.mark, is_sought))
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

/// The one condition that keeps the rule from matching.
pub fn only_miss<'a>(rule: &'a FirewallRule, table: &FirewallTable, fields: &PacketFields) -> Option<&'a Condition> {
    let fails = |condition: &&Condition| {
        matching::all_hold(std::slice::from_ref(condition), table, fields) == matching::Answer::No
    };
    let mut failing = rule.conditions.iter().filter(fails);
    failing.next().filter(|_| failing.next().is_none())
}

/// The set that the rule wants the packet's source or destination in, if nothing else keeps the rule from matching.
pub fn only_set_missed<'a>(
    rule: &'a FirewallRule,
    table: &FirewallTable,
    fields: &PacketFields,
) -> Option<(&'a str, &'a [Field])> {
    match only_miss(rule, table, fields)? {
        Condition::InSet { set, fields, negated: false } => Some((set, fields)),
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
    /// The number that the inet family has for the ingress hook.
    const INET_INGRESS: u8 = 5;
    let is_called = |HookedChain { base, table, chain }: &HookedChain| match table.family {
        TableFamily::Bridge => hook == NetfilterHook::bridge(base.hook),
        TableFamily::Netdev => {
            !hook.is_ip() && !hook.is_bridge() && base.hook == hook.number && fields.is_at_one_of(&chain.devices)
        }
        _ if base.hook == INET_INGRESS => hook == NetfilterHook::INGRESS && fields.is_at_one_of(&chain.devices),
        family => hook.is_ip() && base.hook == hook.number && family.has(fields.tuple().dst.address),
    };
    let mut chains: Vec<_> = ruleset
        .tables
        .iter()
        .flat_map(|table| {
            table.chains.iter().filter_map(move |chain| Some(HookedChain { base: chain.base?, table, chain }))
        })
        .filter(|hooked| is_called(hooked) && is_searched(hooked.base))
        .collect();
    chains.sort_by_key(|hooked| hooked.base.priority);
    chains
}

/// Runs the packet through the chains until it is sure to have been dropped. It enters them with `mark`.
fn search<'a>(
    chains: &[HookedChain<'a>],
    hook: NetfilterHook,
    fields: &PacketFields,
    mut mark: Mark,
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

/// A rule that can be reached in several ways counts once, by its surest way.
fn rules_of(matches: Vec<Match>) -> Vec<CandidateRule> {
    let mut rules: Vec<CandidateRule> = Vec::new();
    let mut positions = foldhash::HashMap::default();
    for Match { rule, .. } in matches {
        let position = *positions.entry(rule.identity()).or_insert(rules.len());
        match rules.get_mut(position) {
            None => rules.push(rule),
            Some(known) if rule.is_certain && !known.is_certain => *known = rule,
            Some(_) => {}
        }
    }
    rules
}

/// Every mark that has no bits but this one's, from zero upwards. For a mark with many bits, only zero and itself.
fn marks_within(mark: u32) -> Vec<u32> {
    if mark.count_ones() > MAX_MARK_BITS {
        return vec![0, mark];
    }
    let mut marks = vec![0];
    for bit in (0..u32::BITS).map(|position| 1 << position).filter(|bit| mark & bit != 0) {
        marks.extend(marks.clone().into_iter().map(|smaller| smaller | bit));
    }
    marks
}

#[cfg(test)]
mod tests;
