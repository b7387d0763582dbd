//! Finds the rule that dropped a packet, by running the packet through the rules as they were read.
//!
//! The packet is known to have been dropped, which settles most of what podpath cannot work out. Such a match is
//! tried both ways, and if only one way ends in a drop, that is the one the packet took.

mod facts;
mod print;

use std::ops::ControlFlow;

use foldhash::HashMap;

pub use self::facts::Facts;
use crate::trace::{
    Action, Chain, Condition, Field, FirewallRule, FirewallTable, NetfilterHook, Ruleset, SetElement, TableFamily,
};

/// The kernel's own limit on nested jumps in nftables.
const MAX_DEPTH: usize = 16;
/// Bounds the search in a ruleset whose unknown matches fan out.
const MAX_RULES_TRIED: usize = 1_000_000;

/// A rule or a policy that may have dropped the packet.
#[derive(Clone)]
pub struct Suspect<'a> {
    pub table: &'a FirewallTable,
    /// From the base chain to the one that holds the rule.
    pub chains: Vec<&'a Chain>,
    /// With its position. `None` for the base chain's policy.
    pub rule: Option<(usize, &'a FirewallRule)>,
    /// The element of a verdict map that gave the verdict or led to the rule.
    pub element: Option<&'a SetElement>,
    pub rejects: bool,
    /// Comments of the rules passed on the way, which is where policy engines name their policies.
    pub comments_passed: Vec<&'a str>,
}

/// In the order that the packet would have met them.
pub fn suspects<'a>(ruleset: &'a Ruleset, hook: NetfilterHook, facts: &Facts) -> Vec<Suspect<'a>> {
    let family = if facts.is_ipv6() { TableFamily::Ip6 } else { TableFamily::Ip };
    let tables = ruleset.tables.iter().filter(|table| table.family == family || table.family == TableFamily::Inet);
    let mut bases: Vec<_> = tables
        .flat_map(|table| table.chains.iter().filter_map(move |chain| Some((chain.base?, table, chain))))
        .collect();
    bases.retain(|(base, ..)| base.hook == hook.number && !base.is_nat);
    bases.sort_by_key(|(base, ..)| base.priority);

    let mut found = Vec::new();
    for (base, table, chain) in bases {
        let here = Suspect {
            table,
            chains: Vec::new(),
            rule: None,
            element: None,
            rejects: false,
            comments_passed: Vec::new(),
        };
        let chains = table.chains.iter().map(|chain| (&*chain.name, chain)).collect();
        let mut walk =
            Walk { chains, facts: facts.at(hook, base.priority), here, found: &mut found, budget: MAX_RULES_TRIED };
        match walk.chain(chain, true) {
            ControlFlow::Break(Fate::Dropped) => break,
            ControlFlow::Continue(()) if base.policy_drops => {
                let policy = Suspect { chains: vec![chain], element: None, ..walk.here };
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
    chains: HashMap<&'a str, &'a Chain>,
    facts: Facts,
    /// The way so far.
    here: Suspect<'a>,
    found: &'b mut Vec<Suspect<'a>>,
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
            self.here.comments_passed.extend(rule.comment.as_deref().filter(|_| index == 0));
            let outcomes: Vec<_> = rule
                .conditions
                .iter()
                .map(|condition| self.holds(condition))
                .take_while(|holds| *holds != Some(false))
                .collect();
            if outcomes.len() < rule.conditions.len() {
                continue;
            }
            let matches = outcomes.iter().all(Option::is_some);
            for mut action in &rule.actions {
                let outer_element = self.here.element;
                if let Action::VerdictMap { fields, set } = action {
                    let Some(element) = self.look_up(fields, set).flatten() else { break };
                    (action, self.here.element) = (element.verdict.as_ref().unwrap_or(action), Some(element));
                }
                let leaves_chain = self.act(action, (index, rule), sure && matches)?;
                self.here.element = outer_element;
                if leaves_chain && matches {
                    return ControlFlow::Continue(());
                }
                // It may have gone back to the calling chain, and so past the rules that follow.
                sure &= !matches!(action, Action::Return | Action::Goto(_));
            }
        }
        ControlFlow::Continue(())
    }

    /// Continues with whether a packet that takes this action sees no more of the chain.
    fn act(&mut self, action: &'a Action, rule: (usize, &'a FirewallRule), sure: bool) -> ControlFlow<Fate, bool> {
        match action {
            Action::Drop | Action::Reject => {
                self.found.push(Suspect { rule: Some(rule), rejects: *action == Action::Reject, ..self.here.clone() });
                if sure {
                    return ControlFlow::Break(Fate::Dropped);
                }
            }
            Action::Accept | Action::Final(_) if sure => return ControlFlow::Break(Fate::Passed),
            Action::Jump(name) | Action::Goto(name) => {
                if let Some(&chain) = self.chains.get(&**name) {
                    self.chain(chain, sure)?;
                }
            }
            // A mark set by a rule that is in doubt is taken as not set: policy engines mark what they allow.
            &Action::SetMark { keep, flip } if sure => self.facts.mark = self.facts.mark & keep ^ flip,
            _ => {}
        }
        ControlFlow::Continue(!matches!(action, Action::Jump(_) | Action::SetMark { .. } | Action::VerdictMap { .. }))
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
        let set = self.here.table.sets.iter().find(|found| found.name == set)?;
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
