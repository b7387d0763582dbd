//! Takes a packet that was never sent through all the chains of one hook, NAT included.

use std::net::IpAddr;

use podpath_model::{Action, Chain, NetfilterHook, Ruleset};

use super::{
    CandidateRule, PacketFields, base_chains, may_translate,
    traversal::{Outcome, Traversal},
};
use crate::RuleOwner;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Fate {
    /// A drop that depends on a match which podpath cannot evaluate is taken not to happen.
    Passes,
    Dropped,
    /// Such a match decides where the packet goes, or something other than the rules takes it over.
    InDoubt,
}

pub struct Passage<'a> {
    pub fate: Fate,
    /// The packet with the marks and the destination that the hook left it with.
    pub fields: PacketFields,
    pub translated_by: Option<CandidateRule<'a>>,
    /// The last rule that set bits of its mark.
    pub marked_by: Option<CandidateRule<'a>>,
    /// The bits of its connection's mark that a rule may or may not have set.
    pub bits_in_doubt: u32,
}

/// Where kube-proxy picks a backend at random, it picks `backend` if the Service has that, and else its first.
pub fn pass<'a>(
    ruleset: &'a Ruleset,
    hook: NetfilterHook,
    fields: PacketFields,
    backend: Option<IpAddr>,
) -> Passage<'a> {
    let chains = base_chains(ruleset, hook, &fields, |base| !base.is_nat || fields.is_new());
    let mut passage = Passage { fate: Fate::Passes, fields, translated_by: None, marked_by: None, bits_in_doubt: 0 };
    for hooked in chains {
        if hooked.base.is_nat && (passage.translated_by.is_some() || passage.fields.is_untracked()) {
            continue;
        }
        let seen = passage.fields.as_seen_by(hook, hooked.base, passage.fields.mark);
        let mut outcome = Traversal::run(hooked, seen.clone(), |_| true, None);
        if let Some(picked) = way_to_backend(&outcome, backend) {
            outcome = Traversal::run(hooked, seen, |_| true, Some(picked));
        }
        passage.take(outcome);
        if passage.fate != Fate::Passes {
            break;
        }
    }
    passage
}

/// `None` unless kube-proxy has a choice to make.
fn way_to_backend<'a>(outcome: &Outcome<'a>, backend: Option<IpAddr>) -> Option<Vec<&'a Chain>> {
    let rules = outcome.matches.iter().map(|found| &found.rule);
    let choices = || {
        rules
            .clone()
            .filter(|rule| matches!(rule.action, Action::Dnat { .. }) && rule.owner() == Some(RuleOwner::KubeProxy))
    };
    let first = choices().next().filter(|first| !first.is_certain)?;
    let wanted = choices().find(|rule| matches!(rule.action, Action::Dnat { address, .. } if *address == backend));
    Some(wanted.unwrap_or(first).chains.clone())
}

impl<'a> Passage<'a> {
    fn take(&mut self, outcome: Outcome<'a>) {
        for found in outcome.matches {
            let rule = found.rule;
            self.fields.mark = found.mark;
            match *rule.action {
                Action::Dnat { address: Some(_), .. } | Action::Snat { .. } if rule.is_certain => {
                    if let Action::Dnat { address, port } = *rule.action {
                        self.fields.send_to(address, port);
                    }
                    self.translated_by = Some(rule);
                }
                // No listener is needed to get past such a queue.
                Action::Queue { bypass: true, .. } => {}
                Action::Untrack if rule.is_certain => self.fields.untrack(),
                Action::Queue { .. } | Action::Tproxy { .. } | Action::Untrack => return self.fate = Fate::InDoubt,
                _ if may_translate(rule.action) => return self.fate = Fate::InDoubt,
                Action::SetMark { flip: 1.., .. } if rule.is_certain => self.marked_by = Some(rule),
                Action::SetConnectionMark { flip, .. } if !rule.is_certain => self.bits_in_doubt |= flip,
                _ => {}
            }
        }
        self.fields.connection_mark = outcome.connection_mark;
        match outcome.mark_afterwards {
            Some(mark) => self.fields.mark = mark,
            None => self.fate = Fate::Dropped,
        }
    }
}
