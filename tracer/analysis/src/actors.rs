//! Names what acted at a hop: the rule that translated or marked the packet, or the programs that redirected it.

use podpath_model::{Action, Endpoint, NetfilterHook, NetnsId, NodeState, PacketEvent, Point, Ruleset};
use serde::Serialize;

use super::{
    Basis, Hop, HopStep,
    firewall::{self, CandidateRule, PacketFields},
};
use crate::flow::{Direction, Path};

#[derive(Clone, Debug, Serialize)]
pub struct AppliedBy {
    /// The chain, or the programs.
    pub name: String,
    /// What it did, in full.
    pub text: String,
    pub basis: Basis,
}

/// `hops` are those of `path`. Only namespaces that have been inspected get actors.
pub fn name(state: &NodeState, path: &Path, hops: &mut [Hop]) {
    let mut entered_by = None;
    for hop in hops {
        let entry = || Entry::of(state, path, hop.netns);
        hop.by = match &hop.step {
            HopStep::In { device, .. } => {
                entered_by = Some((hop.netns, device.clone()));
                continue;
            }
            HopStep::Dnat { .. } if hop.direction == Direction::Request => {
                entry().and_then(|entry| entry.translator(state))
            }
            HopStep::Route(route) if route.mark != 0 => {
                entry().and_then(|entry| entry.marker(route.mark, hop.direction))
            }
            HopStep::Redirect { .. } => {
                entered_by.as_ref().and_then(|(netns, device)| redirector(state, *netns, device))
            }
            _ => None,
        };
    }
}

fn redirector(state: &NodeState, netns: NetnsId, device: &str) -> Option<AppliedBy> {
    let link = state.netns(netns)?.links.iter().find(|link| link.name == device)?;
    let name = Some(state.snapshot(netns)?.programs_at(link.index, true).join(", ")).filter(|name| !name.is_empty())?;
    Some(AppliedBy {
        text: format!("it was redirected at tc ingress of {device}, which has {name}"),
        name,
        basis: Basis::Inferred,
    })
}

/// A packet as the first netfilter hook of one namespace met it.
pub struct Entry<'a> {
    netns: NetnsId,
    ruleset: &'a Ruleset,
    hook: NetfilterHook,
    facts: PacketFields,
    asked_for: Endpoint,
    /// Its destination after that hook.
    sent_to: Endpoint,
    /// The handles of the rules that probes saw act in that hook.
    acted: Vec<u64>,
}

impl<'a> Entry<'a> {
    pub fn of(state: &'a NodeState, path: &Path, netns: NetnsId) -> Option<Self> {
        let steps = || path.steps.iter().filter(|step| step.event.netns == Some(netns));
        let first = steps().map(|step| &*step.event).find(|seen| seen.packet.tunnel.is_none())?;
        let tracked = steps().map(|step| &*step.event).find(|seen| seen.conntrack.is_some()).unwrap_or(first);
        let was_seen_entering = matches!(first.point, Point::Receive(_));
        let entering = PacketEvent {
            ingress: if was_seen_entering { first.device } else { first.ingress },
            mark: if was_seen_entering { first.mark } else { 0 },
            ..tracked.clone()
        };
        let hook = NetfilterHook::ip(if entering.ingress.is_some() {
            NetfilterHook::PREROUTING
        } else {
            NetfilterHook::OUTPUT
        });
        let in_hook = steps().filter(
            |step| matches!(step.event.point, Point::Netfilter { hook: seen, .. } if seen.number == hook.number),
        );
        Some(Self {
            netns,
            ruleset: state.snapshot(netns)?.ruleset.value()?,
            hook,
            facts: PacketFields::of(&entering, state.netns(netns)?),
            asked_for: tracked.conntrack.map_or(first.packet.tuple, |entry| entry.untranslated()).dst,
            sent_to: tracked.conntrack.map_or(path.last().packet.tuple.dst, |entry| entry.reply.src),
            acted: in_hook.flat_map(|step| step.rules.iter().copied()).collect(),
        })
    }

    /// The rules that a new connection like this one can be translated by.
    pub fn translators(&self) -> Vec<CandidateRule<'a>> {
        firewall::translators(self.ruleset, self.hook, &self.facts)
    }

    /// Whether the rule can have sent the packet where it went.
    pub fn fits(&self, translator: &CandidateRule) -> bool {
        let &Action::Dnat { address, port } = translator.action else { return true };
        address.is_none_or(|address| address == self.sent_to.address)
            && port.is_none_or(|port| port == self.sent_to.port)
    }

    fn translator(&self, state: &NodeState) -> Option<AppliedBy> {
        let protocol = self.facts.protocol();
        if let Some(service) = state.snapshot(self.netns)?.virtual_service(protocol, self.asked_for) {
            let text =
                format!("it was translated by the IPVS virtual service {service}{}", share(service.backends.len()));
            return Some(AppliedBy { name: "IPVS".to_owned(), text, basis: Basis::Inferred });
        }
        let translators = self.translators();
        let mut targets: Vec<_> = translators.iter().map(|translator| translator.action).collect();
        targets.dedup();
        let fitting = translators.iter().filter(|translator| self.fits(translator));
        let mut actor = self.choose(fitting.collect(), "it was translated")?;
        actor.text += &share(targets.len());
        Some(actor)
    }

    fn marker(&self, mark: u32, direction: Direction) -> Option<AppliedBy> {
        let markers = firewall::markers(self.ruleset, self.hook, &self.facts, direction == Direction::Reply);
        let sets_it = |marker: &&CandidateRule| matches!(*marker.action, Action::SetMark { flip, .. } | Action::SetConnectionMark { flip, .. } if flip & mark != 0);
        let restores = || markers.iter().filter(|marker| *marker.action == Action::RestoreMark).take(1).collect();
        let what = format!("mark {mark:#x} was set");
        self.choose(markers.iter().filter(sets_it).collect(), &what).or_else(|| self.choose(restores(), &what))
    }

    /// The one that a probe saw, or that is certain, or the only one. One rule can be reached in several ways.
    fn choose(&self, suspects: Vec<&CandidateRule>, what: &str) -> Option<AppliedBy> {
        let seen = suspects.iter().find(|suspect| suspect.is_among(&self.acted));
        let certain = suspects.iter().find(|suspect| suspect.is_certain);
        let only = suspects.first().filter(|first| suspects.iter().all(|other| other.rule == first.rule));
        let culprit = seen.or(certain).or(only)?;
        Some(AppliedBy {
            name: culprit.chain().to_owned(),
            text: format!("{what} in {}, by {}", culprit.place(), culprit.culprit()),
            basis: if seen.is_some() { Basis::Observed } else { Basis::Inferred },
        })
    }
}

fn share(backends: usize) -> String {
    if backends > 1 { format!(", to 1 of {backends} backends") } else { String::new() }
}
