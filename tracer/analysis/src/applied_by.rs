//! Names what acted at a hop: the rule that translated or marked the packet, or the programs that redirected it.

use std::net::IpAddr;

use podpath_model::{Action, Endpoint, NetfilterHook, NetnsId, NodeState, PacketEvent, Point, Ruleset};

use crate::{
    AppliedBy, Basis, Device, Hop, HopStep, NamedRule,
    firewall::{self, CandidateRule, PacketFields},
    flow::{Direction, Path},
};

/// `hops` are those of `path`. Nothing is named in a namespace that has no snapshot.
pub fn fill_in(state: &NodeState, path: &Path, hops: &mut [Hop]) {
    let mut entered_by = None;
    for hop in hops {
        let first_hook = || FirstHook::of(state, path, hop.netns);
        hop.by = match &hop.step {
            HopStep::In { device, .. } => {
                entered_by = Some((hop.netns, device.clone()));
                continue;
            }
            HopStep::Dnat { .. } if hop.direction == Direction::Request => {
                first_hook().and_then(|hook| hook.translated_by(state))
            }
            HopStep::Snat { to, .. } if hop.direction == Direction::Request => {
                first_hook().and_then(|hook| hook.source_translated_by(state, path, to.ip))
            }
            HopStep::Route(route) if route.mark != 0 => {
                first_hook().and_then(|hook| hook.marked_by(route.mark, hop.direction))
            }
            HopStep::Redirect { .. } => {
                entered_by.as_ref().and_then(|(netns, device)| redirected_by(state, *netns, device))
            }
            _ => None,
        };
    }
}

fn redirected_by(state: &NodeState, netns: NetnsId, device: &Device) -> Option<AppliedBy> {
    let programs: Vec<_> =
        state.snapshot(netns)?.programs_at(device.index, true).into_iter().map(str::to_owned).collect();
    (!programs.is_empty()).then(|| AppliedBy::TcPrograms { device: device.clone(), programs })
}

/// A packet as the first netfilter hook of one namespace met it.
pub struct FirstHook<'a> {
    netns: NetnsId,
    ruleset: &'a Ruleset,
    hook: NetfilterHook,
    fields: PacketFields,
    asked_for: Endpoint,
    /// Its destination after that hook.
    sent_to: Endpoint,
    /// The handles of the rules that probes saw act in that hook.
    acted: Vec<u64>,
}

impl<'a> FirstHook<'a> {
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
            |step| matches!(step.event.point, Point::Netfilter { hook: seen, .. } if seen.is_ip() && seen.number == hook.number),
        );
        Some(Self {
            netns,
            ruleset: state.snapshot(netns)?.ruleset.value()?,
            hook,
            fields: PacketFields::of(&entering, state.netns(netns)?),
            asked_for: tracked.conntrack.map_or(first.packet.tuple, |entry| entry.untranslated()).dst,
            sent_to: tracked.conntrack.map_or(path.last().packet.tuple.dst, |entry| entry.reply.src),
            acted: in_hook.flat_map(|step| step.rules.iter().copied()).collect(),
        })
    }

    /// The rules that a new connection like this one can be translated by.
    pub fn nat_rules(&self) -> Vec<CandidateRule<'a>> {
        firewall::translators(self.ruleset, self.hook, &self.fields)
    }

    pub fn rules_that(&self, is_sought: fn(&Action) -> bool) -> Vec<CandidateRule<'a>> {
        firewall::rules_that(self.ruleset, self.hook, &self.fields, is_sought)
    }

    /// Whether the rule can have sent the packet where it went.
    pub fn fits(&self, rule: &CandidateRule) -> bool {
        let &Action::Dnat { address, port } = rule.action else { return true };
        address.is_none_or(|address| address == self.sent_to.address)
            && port.is_none_or(|port| port == self.sent_to.port)
    }

    fn translated_by(&self, state: &NodeState) -> Option<AppliedBy> {
        let protocol = self.fields.protocol();
        if let Some(service) = state.snapshot(self.netns)?.virtual_service(protocol, self.asked_for) {
            return Some(AppliedBy::Ipvs { protocol, service: service.endpoint, backends: service.backends.len() });
        }
        let rules = self.nat_rules();
        let mut targets: Vec<_> = rules.iter().map(|rule| rule.action).collect();
        targets.dedup();
        let (rule, basis) = self.choose(rules.iter().filter(|rule| self.fits(rule)).collect())?;
        Some(AppliedBy::NatRule { rule, basis, backends: targets.len() })
    }

    /// The rule that gave it this source on its way out. kube-proxy's rule clears the mark that it goes by, so the mark
    /// is worked out from the first hook's rules.
    fn source_translated_by(&self, state: &NodeState, path: &Path, source: IpAddr) -> Option<AppliedBy> {
        let has_left =
            |event: &&PacketEvent| event.netns == Some(self.netns) && event.packet.tuple.src.address == source;
        let sent = path.events().find(has_left)?;
        let backend = Some(self.sent_to.address);
        let mark = firewall::pass(self.ruleset, self.hook, self.fields.as_first_packet(), backend).fields.mark.value;
        let mut leaving = PacketEvent { mark, routed_to: sent.routed_to.or(sent.device), ..sent.clone() };
        leaving.packet.tuple.src = self.fields.as_first_packet().tuple().src;
        leaving.packet.tunnel = None;
        let netns = state.netns(self.netns)?;
        let fields = PacketFields::of(&leaving, netns);
        let rules = firewall::translators(self.ruleset, NetfilterHook::ip(NetfilterHook::POSTROUTING), &fields);
        // Masquerading names no address, and can give only one that the namespace has.
        let gives_it = |rule: &&CandidateRule| match *rule.action {
            Action::Snat { address } => address.map_or_else(|| netns.owns(source), |address| address == source),
            _ => false,
        };
        let fitting: Vec<_> = rules.iter().filter(gives_it).collect();
        let rule = fitting.first().filter(|first| first.is_certain || fitting.len() == 1)?;
        Some(AppliedBy::NatRule { rule: Box::new((*rule).into()), basis: Basis::Inferred, backends: 1 })
    }

    fn marked_by(&self, mark: u32, direction: Direction) -> Option<AppliedBy> {
        let rules = firewall::markers(self.ruleset, self.hook, &self.fields, direction == Direction::Reply);
        let sets_it = |rule: &&CandidateRule| match *rule.action {
            Action::SetMark { flip, .. } | Action::SetConnectionMark { flip, .. } => flip & mark != 0,
            _ => false,
        };
        let restoring = || rules.iter().filter(|rule| *rule.action == Action::RestoreMark).take(1).collect();
        let (rule, basis) = self.choose(rules.iter().filter(sets_it).collect()).or_else(|| self.choose(restoring()))?;
        Some(AppliedBy::MarkRule { rule, basis, mark })
    }

    /// The one that a probe saw, or that is certain, or the only one. One rule can be reached in several ways.
    fn choose(&self, candidates: Vec<&CandidateRule>) -> Option<(Box<NamedRule>, Basis)> {
        let seen = candidates.iter().find(|candidate| candidate.is_among(&self.acted));
        let certain = candidates.iter().find(|candidate| candidate.is_certain);
        let only = candidates.first().filter(|first| candidates.iter().all(|other| other.rule == first.rule));
        let &chosen = seen.or(certain).or(only)?;
        Some((Box::new(chosen.into()), if seen.is_some() { Basis::Observed } else { Basis::Inferred }))
    }
}
