//! Takes a packet through one base chain and the chains that it calls.

use podpath_model::{Action, Chain, FirewallRule, SetElement};

use super::{
    CandidateRule, HookedChain, Mark, PacketFields,
    matching::{self, Answer, Lookup},
    unreached::target,
};

/// nftables allows 16 nested jumps, and legacy iptables any number. This limit stops the loops of a damaged recording.
const MAX_DEPTH: usize = 64;
/// Bounds the search in a ruleset whose unknown matches fan out.
const MAX_RULES_TRIED: usize = 1_000_000;

/// A rule or policy whose action the search is looking for.
pub struct Match<'a> {
    pub rule: CandidateRule<'a>,
    /// The packet's mark when it gets there.
    pub mark: Mark,
}

pub struct Outcome<'a> {
    pub matches: Vec<Match<'a>>,
    /// `None` if the packet cannot get past this base chain.
    pub mark_afterwards: Option<Mark>,
    pub connection_mark: Option<u32>,
}

pub struct Traversal<'a> {
    packet: PacketFields,
    is_sought: fn(&Action) -> bool,
    /// The chains, map element and jumps that lead to the current rule. Each match starts as a copy of it.
    trail: CandidateRule<'a>,
    matches: Vec<Match<'a>>,
    /// The mark with which the rules so far may have accepted the packet.
    accepted: Option<Mark>,
    rules_tried: usize,
    /// The chains on the way to a Service's backend, once one has been picked. Of the jumps that are in doubt, the
    /// packet takes those to these chains and no others.
    picked: Option<Vec<&'a Chain>>,
}

impl<'a> Traversal<'a> {
    pub fn run(
        hooked: HookedChain<'a>,
        packet: PacketFields,
        is_sought: fn(&Action) -> bool,
        picked: Option<Vec<&'a Chain>>,
    ) -> Outcome<'a> {
        let trail = CandidateRule {
            table: hooked.table,
            chains: Vec::new(),
            rule: None,
            element: None,
            action: &Action::Drop,
            is_certain: false,
            entered: Vec::new(),
        };
        let mut traversal =
            Self { packet, is_sought, trail, matches: Vec::new(), accepted: None, rules_tried: 0, picked };
        let mut undecided = traversal.enter(hooked.chain, true);
        let Self { packet, trail, mut matches, accepted, .. } = traversal;
        if let Some(mark) = undecided.take_if(|_| hooked.base.policy_drops && is_sought(&Action::Drop)) {
            matches.push(Match { rule: CandidateRule { chains: vec![hooked.chain], ..trail }, mark });
        }
        Outcome { matches, mark_afterwards: Mark::either(accepted, undecided), connection_mark: packet.connection_mark }
    }

    /// The mark with which the packet comes back from the chain, if it can. `is_certain` says that it is sure to enter.
    fn enter(&mut self, chain: &'a Chain, is_certain: bool) -> Option<Mark> {
        if self.trail.chains.len() >= MAX_DEPTH {
            return Some(self.packet.mark);
        }
        self.trail.chains.push(chain);
        let returned = self.try_rules(chain, is_certain);
        self.trail.chains.pop();
        returned
    }

    fn try_rules(&mut self, chain: &'a Chain, is_reached: bool) -> Option<Mark> {
        let mut returned = None;
        for (position, rule) in chain.rules.iter().enumerate() {
            self.rules_tried += 1;
            if self.rules_tried > MAX_RULES_TRIED {
                self.accepted = Mark::either(self.accepted, Some(self.packet.mark));
                return None;
            }
            let matches = matching::all_hold(&rule.conditions, self.trail.table, &self.packet);
            if matches == Answer::No {
                continue;
            }
            let before = self.packet.mark;
            let mut skipped = (matches == Answer::Maybe).then(|| before.given(rule, false));
            let mut goes_on = Some(before.given(rule, true));
            for action in &rule.actions {
                let Some(mark) = goes_on else { break };
                self.packet.mark = mark;
                let (mut alternatives, mut is_decided) = self.alternatives(action);
                if skipped.is_some() || !is_decided {
                    let is_picked = self.keep_picked(&mut alternatives);
                    is_decided |= is_picked;
                    skipped.take_if(|_| is_picked);
                }
                goes_on = goes_on.filter(|_| alternatives.is_empty() || !is_decided);
                for (action, element) in alternatives {
                    // A packet that may have gone back to the calling chain may have skipped this rule.
                    let is_certain = is_reached && returned.is_none() && skipped.is_none() && is_decided;
                    let outer_element = self.trail.element;
                    self.trail.element = element.or(outer_element);
                    self.packet.mark = mark;
                    let after = self.apply(action, (position, rule), is_certain);
                    self.trail.element = outer_element;
                    let way =
                        if matches!(action, Action::Return | Action::Goto(_)) { &mut returned } else { &mut goes_on };
                    *way = Mark::either(*way, after);
                }
            }
            let Some(mark) = Mark::either(skipped, goes_on) else { return returned };
            self.packet.mark = mark;
        }
        Mark::either(returned, Some(self.packet.mark))
    }

    /// Removes the jumps that do not lead to the picked backend. Returns whether one that does is left.
    fn keep_picked(&self, alternatives: &mut Vec<(&Action, Option<&SetElement>)>) -> bool {
        let Some(picked) = &self.picked else { return false };
        alternatives
            .retain(|(action, _)| target(action).is_none_or(|name| picked.iter().any(|chain| chain.name == name)));
        alternatives.iter().any(|(action, _)| target(action).is_some())
    }

    /// The action itself, or the verdicts that a map can give. The flag says whether the lookup is decided.
    fn alternatives(&self, action: &'a Action) -> (Vec<(&'a Action, Option<&'a SetElement>)>, bool) {
        let Action::VerdictMap { fields, set } = action else { return (vec![(action, None)], true) };
        let (elements, is_decided) = match matching::look_up(fields, set, self.trail.table, &self.packet) {
            Lookup::Missed => (Vec::new(), true),
            Lookup::Found(element) => (vec![element], true),
            Lookup::Undecided(elements) => (elements, false),
        };
        let verdicts = elements.into_iter().filter_map(|element| Some((element.verdict.as_ref()?, Some(element))));
        (verdicts.collect(), is_decided)
    }

    /// The mark with which the packet comes out of the action, unless that is a verdict.
    fn apply(&mut self, action: &'a Action, rule: (usize, &'a FirewallRule), is_certain: bool) -> Option<Mark> {
        let mark = self.packet.mark;
        if (self.is_sought)(action) {
            let rule = CandidateRule { rule: Some(rule), action, is_certain, ..self.trail.clone() };
            self.matches.push(Match { rule, mark });
        }
        match action {
            Action::Drop | Action::Reject => None,
            Action::Accept
            | Action::Dnat { .. }
            | Action::Snat { .. }
            | Action::Redirect { .. }
            | Action::Queue { .. }
            | Action::Tproxy { .. }
            | Action::Final(_) => {
                self.accepted = Mark::either(self.accepted, Some(mark));
                None
            }
            Action::Jump(name) | Action::Goto(name) => {
                let Some(chain) = self.trail.table.chain(name) else { return Some(mark) };
                self.trail.entered.push((rule.1, chain));
                self.enter(chain, is_certain)
            }
            &Action::SetMark { keep, flip } => Some(mark.changed(keep, flip)),
            &Action::SetConnectionMark { keep, flip } if is_certain => {
                self.packet.connection_mark = self.packet.connection_mark.map(|mark| mark & keep ^ flip);
                Some(mark)
            }
            // The rule's mask is not read, so the bits that the packet has are kept.
            Action::RestoreMark => {
                let restored = self.packet.connection_mark.unwrap_or(0);
                Some(mark.changed(!restored, restored))
            }
            Action::Return | Action::VerdictMap { .. } | Action::SetConnectionMark { .. } | Action::Untrack => {
                Some(mark)
            }
        }
    }
}
