//! Takes a packet through one base chain and the chains that it calls.

use std::ops::ControlFlow;

use podpath_model::{Action, Chain, FirewallRule, SetElement};

use super::{
    CandidateRule, HookedChain, PacketFields,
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
    pub mark: u32,
}

pub struct Outcome<'a> {
    pub matches: Vec<Match<'a>>,
    /// `None` if the packet cannot get past this base chain.
    pub mark_afterwards: Option<u32>,
    pub connection_mark: Option<u32>,
}

/// A verdict that ends the whole base chain.
enum Verdict {
    Accept,
    Drop,
}

pub struct Traversal<'a> {
    packet: PacketFields,
    is_sought: fn(&Action) -> bool,
    /// The chains, map element and comments that lead to the current rule. Each match starts as a copy of it.
    trail: CandidateRule<'a>,
    matches: Vec<Match<'a>>,
    /// A rule that may have matched accepts the packet, so it can reach the next base chain whatever follows here.
    may_be_accepted: bool,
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
            comments_passed: Vec::new(),
        };
        let mut traversal =
            Self { packet, is_sought, trail, matches: Vec::new(), may_be_accepted: false, rules_tried: 0, picked };
        let ending = traversal.enter(hooked.chain, true);
        let Self { packet, trail, mut matches, may_be_accepted, .. } = traversal;

        let is_dropped = match ending {
            ControlFlow::Break(Verdict::Accept) => false,
            ControlFlow::Break(Verdict::Drop) => true,
            ControlFlow::Continue(()) if hooked.base.policy_drops && is_sought(&Action::Drop) => {
                matches.push(Match { rule: CandidateRule { chains: vec![hooked.chain], ..trail }, mark: packet.mark });
                true
            }
            ControlFlow::Continue(()) => false,
        };
        let mark_afterwards = (!is_dropped || may_be_accepted).then_some(packet.mark);
        Outcome { matches, mark_afterwards, connection_mark: packet.connection_mark }
    }

    /// Breaks if the packet is sure to get a verdict. `is_certain` says that it is sure to enter this chain.
    fn enter(&mut self, chain: &'a Chain, is_certain: bool) -> ControlFlow<Verdict> {
        if self.trail.chains.len() >= MAX_DEPTH {
            return ControlFlow::Continue(());
        }
        self.trail.chains.push(chain);
        let ending = self.try_rules(chain, is_certain);
        self.trail.chains.pop();
        ending
    }

    fn try_rules(&mut self, chain: &'a Chain, mut is_reached: bool) -> ControlFlow<Verdict> {
        for (position, rule) in chain.rules.iter().enumerate() {
            self.rules_tried += 1;
            if self.rules_tried > MAX_RULES_TRIED {
                return ControlFlow::Break(Verdict::Accept);
            }
            let matches = matching::all_hold(&rule.conditions, self.trail.table, &self.packet);
            let jumps = matches != Answer::No && matches!(rule.actions[..], [Action::Jump(_)]);
            if position == 0 || jumps {
                self.trail.comments_passed.extend(rule.comment.as_deref());
            }
            if matches == Answer::No {
                continue;
            }
            for action in &rule.actions {
                let (alternatives, is_decided) = self.alternatives(action);
                for (action, element) in alternatives {
                    let mut is_taken = matches == Answer::Yes && is_decided;
                    if let (false, Some(picked), Some(target)) = (is_taken, &self.picked, target(action)) {
                        is_taken = picked.iter().any(|chain| chain.name == target);
                        if !is_taken {
                            continue;
                        }
                    }
                    let outer_element = self.trail.element;
                    self.trail.element = element.or(outer_element);
                    self.apply(action, (position, rule), is_reached && is_taken)?;
                    self.trail.element = outer_element;
                    if is_taken && ends_chain(action) {
                        return ControlFlow::Continue(());
                    }
                    // The packet may have gone back to the calling chain, and so skipped the rules that follow.
                    if matches!(action, Action::Return | Action::Goto(_)) {
                        is_reached = false;
                    }
                }
            }
        }
        ControlFlow::Continue(())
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

    fn apply(&mut self, action: &'a Action, rule: (usize, &'a FirewallRule), is_certain: bool) -> ControlFlow<Verdict> {
        if (self.is_sought)(action) {
            let rule = CandidateRule { rule: Some(rule), action, is_certain, ..self.trail.clone() };
            self.matches.push(Match { rule, mark: self.packet.mark });
        }
        match action {
            Action::Drop | Action::Reject if is_certain => return ControlFlow::Break(Verdict::Drop),
            Action::Accept | Action::Dnat { .. } | Action::Snat { .. } | Action::Redirect { .. } | Action::Final(_) => {
                if is_certain {
                    return ControlFlow::Break(Verdict::Accept);
                }
                self.may_be_accepted = true;
            }
            Action::Jump(name) | Action::Goto(name) => {
                if let Some(chain) = self.trail.table.chain(name) {
                    self.enter(chain, is_certain)?;
                }
            }
            // A rule that only may have matched is assumed to leave the mark alone. Policy engines mark the packets
            // that they allow, so this leads to the rule that drops the others.
            &Action::SetMark { keep, flip } if is_certain => self.packet.mark = self.packet.mark & keep ^ flip,
            &Action::SetConnectionMark { keep, flip } if is_certain => {
                self.packet.connection_mark = self.packet.connection_mark.map(|mark| mark & keep ^ flip)
            }
            // The rule's mask is not read, so the bits that the packet has are kept.
            Action::RestoreMark if is_certain => self.packet.mark |= self.packet.connection_mark.unwrap_or(0),
            _ => {}
        }
        ControlFlow::Continue(())
    }
}

/// Whether a packet that takes this action skips the rest of its chain.
fn ends_chain(action: &Action) -> bool {
    !matches!(action, Action::Jump(_) | Action::SetMark { .. } | Action::SetConnectionMark { .. } | Action::RestoreMark)
}
