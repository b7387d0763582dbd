//! Finds the rule that dropped, translated or marked a packet, by running the packet through the rules as read.
//!
//! What became of the packet is known, which settles most of what podpath cannot work out. Such a match is tried both
//! ways, and if only one way ends like that, it is the one the packet took.

mod facts;
mod print;

use std::ops::ControlFlow;

use podpath_model::{
    Action, BaseChain, Chain, Condition, Field, FirewallRule, FirewallTable, NamedSet, NetfilterHook, Ruleset,
    SetElement, TableFamily,
};

pub use self::facts::PacketFields;

/// The kernel's own limit on nested jumps in nftables.
const MAX_DEPTH: usize = 16;
/// Bounds the search in a ruleset whose unknown matches fan out.
const MAX_RULES_TRIED: usize = 1_000_000;

/// A rule or a policy that may have acted on the packet.
#[derive(Clone)]
pub struct CandidateRule<'a> {
    pub table: &'a FirewallTable,
    /// From the base chain to the one that holds the rule.
    pub chains: Vec<&'a Chain>,
    /// With its position. `None` for the base chain's policy.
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

    /// `handles` are those that the probes saw. Tables number their rules alike, so this proves nothing by itself.
    pub fn is_among(&self, handles: &[u64]) -> bool {
        self.rule.and_then(|(_, rule)| rule.handle).is_some_and(|handle| handles.contains(&handle))
    }
}

/// What can have dropped the packet, in the order that it would have met them.
pub fn droppers<'a>(ruleset: &'a Ruleset, hook: NetfilterHook, facts: &PacketFields) -> Vec<CandidateRule<'a>> {
    search(ruleset, hook, facts, |base| !base.is_nat, |action| matches!(action, Action::Drop | Action::Reject))
}

/// What can translate a new connection like the packet's.
pub fn translators<'a>(ruleset: &'a Ruleset, hook: NetfilterHook, facts: &PacketFields) -> Vec<CandidateRule<'a>> {
    let translates =
        |action: &Action| matches!(action, Action::Dnat { .. } | Action::Redirect { .. } | Action::Final(_));
    search(ruleset, hook, facts, |base| base.is_nat, translates)
}

/// What can have marked the packet or its connection. A reply meets no NAT chain.
pub fn markers<'a>(
    ruleset: &'a Ruleset,
    hook: NetfilterHook,
    facts: &PacketFields,
    is_reply: bool,
) -> Vec<CandidateRule<'a>> {
    let marks = |action: &Action| {
        matches!(action, Action::SetMark { .. } | Action::SetConnectionMark { .. } | Action::RestoreMark)
    };
    search(ruleset, hook, facts, |base| !(base.is_nat && is_reply), marks)
}

fn search<'a>(
    ruleset: &'a Ruleset,
    hook: NetfilterHook,
    facts: &PacketFields,
    is_searched: impl Fn(BaseChain) -> bool,
    is_sought: fn(&Action) -> bool,
) -> Vec<CandidateRule<'a>> {
    let family = if facts.is_ipv6() { TableFamily::Ip6 } else { TableFamily::Ip };
    let tables = ruleset.tables.iter().filter(|table| table.family == family || table.family == TableFamily::Inet);
    let mut bases: Vec<_> = tables
        .flat_map(|table| table.chains.iter().filter_map(move |chain| Some((chain.base?, table, &**chain))))
        .collect();
    bases.retain(|&(base, ..)| base.hook == hook.number && is_searched(base));
    bases.sort_by_key(|(base, ..)| base.priority);

    let mut found = Vec::new();
    for (base, table, chain) in bases {
        let here = CandidateRule {
            table,
            chains: Vec::new(),
            rule: None,
            element: None,
            action: &Action::Drop,
            is_certain: false,
            comments_passed: Vec::new(),
        };
        let mut walk =
            Walk { facts: facts.at(hook, base), is_sought, here, found: &mut found, budget: MAX_RULES_TRIED };
        match walk.chain(chain, true) {
            ControlFlow::Break(Fate::Dropped) => break,
            ControlFlow::Continue(()) if base.policy_drops && is_sought(&Action::Drop) => {
                let policy = CandidateRule { chains: vec![chain], ..walk.here };
                found.push(policy);
                break;
            }
            _ => {}
        }
    }
    found
}

enum Fate {
    Passed,
    Dropped,
}

struct Walk<'a, 'b> {
    facts: PacketFields,
    is_sought: fn(&Action) -> bool,
    /// The way so far.
    here: CandidateRule<'a>,
    found: &'b mut Vec<CandidateRule<'a>>,
    budget: usize,
}

impl<'a> Walk<'a, '_> {
    /// Breaks with the packet's fate if that is settled. `sure` says that the packet does get to this chain.
    fn chain(&mut self, chain: &'a Chain, sure: bool) -> ControlFlow<Fate> {
        if self.here.chains.len() >= MAX_DEPTH {
            return ControlFlow::Continue(());
        }
        self.here.chains.push(chain);
        let fate = self.rules(chain, sure);
        self.here.chains.pop();
        fate
    }

    fn rules(&mut self, chain: &'a Chain, mut sure: bool) -> ControlFlow<Fate> {
        for (index, rule) in chain.rules.iter().enumerate() {
            let Some(budget) = self.budget.checked_sub(1) else { return ControlFlow::Break(Fate::Passed) };
            self.budget = budget;
            let all_hold = |all, condition| match self.holds(condition) {
                Some(false) => None,
                holds => Some(all && holds.is_some()),
            };
            // `Some(false)` if it may match.
            let matches = rule.conditions.iter().try_fold(true, all_hold);
            let jumps = matches.is_some() && matches!(rule.actions[..], [Action::Jump(_)]);
            self.here.comments_passed.extend(rule.comment.as_deref().filter(|_| index == 0 || jumps));
            let Some(matches) = matches else { continue };
            for action in &rule.actions {
                let (choices, is_known) = self.choices(action);
                for (action, element) in choices {
                    let outer_element = self.here.element;
                    self.here.element = element.or(outer_element);
                    let leaves_chain = self.act(action, (index, rule), sure && matches && is_known)?;
                    self.here.element = outer_element;
                    if leaves_chain && matches && is_known {
                        return ControlFlow::Continue(());
                    }
                    // It may have gone back to the calling chain, and so past the rules that follow.
                    sure &= !matches!(action, Action::Return | Action::Goto(_));
                }
            }
        }
        ControlFlow::Continue(())
    }

    /// The action itself, or the verdicts that a map can give; and whether it is known which.
    fn choices(&self, action: &'a Action) -> (Vec<(&'a Action, Option<&'a SetElement>)>, bool) {
        let Action::VerdictMap { fields, set } = action else { return (vec![(action, None)], true) };
        let choice = |element: &'a SetElement| Some((element.verdict.as_ref()?, Some(element)));
        match self.look_up(fields, set) {
            Some(element) => (element.and_then(choice).into_iter().collect(), true),
            None => (self.set(set).iter().flat_map(|set| &set.elements).filter_map(choice).collect(), false),
        }
    }

    /// Continues with whether a packet that takes this action sees no more of the chain.
    fn act(&mut self, action: &'a Action, rule: (usize, &'a FirewallRule), sure: bool) -> ControlFlow<Fate, bool> {
        if (self.is_sought)(action) {
            self.found.push(CandidateRule { rule: Some(rule), action, is_certain: sure, ..self.here.clone() });
        }
        match action {
            Action::Drop | Action::Reject if sure => return ControlFlow::Break(Fate::Dropped),
            Action::Accept | Action::Dnat { .. } | Action::Redirect { .. } | Action::Final(_) if sure => {
                return ControlFlow::Break(Fate::Passed);
            }
            Action::Jump(name) | Action::Goto(name) => {
                if let Some(chain) = self.here.table.chain(name) {
                    self.chain(chain, sure)?;
                }
            }
            // A mark set by a rule that is in doubt is taken as not set: policy engines mark what they allow.
            &Action::SetMark { keep, flip } if sure => self.facts.mark = self.facts.mark & keep ^ flip,
            _ => {}
        }
        ControlFlow::Continue(!matches!(
            action,
            Action::Jump(_) | Action::SetMark { .. } | Action::SetConnectionMark { .. } | Action::RestoreMark
        ))
    }

    fn set(&self, name: &str) -> Option<&'a NamedSet> {
        self.here.table.sets.iter().find(|set| set.name == name).map(|set| &**set)
    }

    /// `None` if it cannot be told.
    fn holds(&self, condition: &Condition) -> Option<bool> {
        match condition {
            Condition::Compare { field, mask, ranges, negated } => {
                let value = self.facts.masked_value(field, mask.as_deref())?;
                let is_within = |(from, to): &(Vec<u8>, Vec<u8>)| {
                    value.get(..from.len()).is_some_and(|start| (&from[..]..=to).contains(&start))
                };
                Some(ranges.iter().any(is_within) != *negated)
            }
            Condition::InSet { fields, set, negated } => Some(self.look_up(fields, set)?.is_some() != *negated),
            Condition::Unknown(_) => None,
        }
    }

    /// The outer `None` means that it cannot be told.
    fn look_up(&self, fields: &[Field], set: &str) -> Option<Option<&'a SetElement>> {
        let set = self.set(set)?;
        let mut parts = fields.iter().map(|field| self.facts.masked_value(field, None)).collect::<Option<Vec<_>>>()?;
        if parts.len() > 1 {
            parts.iter_mut().for_each(|part| part.resize(part.len().next_multiple_of(4), 0));
        }
        let key = parts.concat();
        if set.has_intervals && parts.len() == 1 {
            let below = set.elements.iter().filter(|element| element.key <= key);
            return Some(
                below
                    .max_by_key(|element| (&element.key, !element.ends_interval))
                    .filter(|element| !element.ends_interval),
            );
        }
        let contains = |element: &&SetElement| {
            let (mut from, mut to) = (&element.key[..], element.key_end.as_deref().unwrap_or(&element.key));
            let mut is_within = |part: &Vec<u8>| {
                from.split_off(..part.len())
                    .zip(to.split_off(..part.len()))
                    .is_some_and(|(from, to)| (from..=to).contains(&&part[..]))
            };
            parts.iter().all(&mut is_within)
        };
        Some(set.elements.iter().find(contains))
    }
}
