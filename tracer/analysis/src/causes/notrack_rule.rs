//! A rule keeps conntrack from a packet that needs it, for NAT or to be accepted.

use podpath_model::{Action, NetfilterHook, PacketEvent, Point, connection_state};

use super::{Cause, Class};
use crate::{
    Confidence, Culprit, Diagnosis, NamedRule, Note, Task, UntrackedLoses, Verdict,
    applied_by::FirstHook,
    case::{Case, remedy},
    datapaths::node_local_dns,
    firewall::{self, PacketFields},
    flow::Path,
    names::netns_name,
};

pub static CAUSE: Cause =
    Cause { on_failure: Some(explain), misdirects: true, ..Cause::new("notrack-rule", Class::Root) };

fn explain(case: &Case) -> Option<Diagnosis> {
    // An untracked request leaves its reply without a connection too.
    let request = case.flow.request.path.as_deref().filter(|_| !case.is_request());
    let (path, event) = [Some(&*case.failure.path), request].into_iter().flatten().find_map(untracked_in)?;
    let netns = event.netns?;
    let first_hook = FirstHook::of(case.state, path, netns)?;
    let rules = first_hook.rules_that(|action| *action == Action::Untrack);
    let rule = Box::new(NamedRule::from(rules.iter().find(|rule| rule.is_certain).or(rules.first())?));
    let is_request = case.is_request() || request.is_some_and(|request| std::ptr::eq(request, path));
    let loses = if is_request { nat_for_request(case, &first_hook, event) } else { nat_for_reply(case, event) };
    let loses = loses.or_else(|| acceptance(case).filter(|_| case.netns() == netns))?;
    let culprit = Culprit::NotrackRule { place: netns_name(case.state, netns), rule: rule.clone() };
    let verdict = if case.verdict().is_failure() { case.verdict() } else { Verdict::Dropped };
    let task = if rule.owner.is_some() { Task::ChangeRule(rule) } else { Task::ReviewRule(rule) };
    Some(Diagnosis::new(verdict, Confidence::Inferred, culprit).note(Note::Untracked(loses)).quick_fix(task))
}

/// Tunnels' outer packets are often untracked on purpose.
fn untracked_in(path: &Path) -> Option<(&Path, &PacketEvent)> {
    let shows_it = |event: &&PacketEvent| {
        event.connection_state == connection_state::UNTRACKED
            && event.packet.tunnel.is_none()
            && !matches!(event.point, Point::Receive(_))
    };
    let first = path.events().find(shows_it)?;
    Some((path, path.events().filter(shows_it).rfind(|event| event.netns == first.netns)?))
}

fn nat_for_request(case: &Case, first_hook: &FirstHook, event: &PacketEvent) -> Option<UntrackedLoses> {
    let netns = case.state.netns(event.netns?)?;
    // That is how a local cache takes a Service's place.
    if netns.owns(event.packet.tuple.dst.address) && case.flow.destination().port == node_local_dns::PORT {
        return None;
    }
    if first_hook.nat_rules().iter().any(|rule| matches!(rule.action, Action::Dnat { .. })) {
        return Some(UntrackedLoses::Dnat);
    }
    let ruleset = case.state.snapshot(netns.id)?.ruleset.value()?;
    let leaving =
        PacketFields::of(&PacketEvent { routed_to: event.routed_to.or(event.device), ..event.clone() }, netns);
    let rules = firewall::translators(ruleset, NetfilterHook::ip(NetfilterHook::POSTROUTING), &leaving);
    let would_masquerade = rules.iter().any(|rule| rule.is_certain && matches!(rule.action, Action::Snat { .. }));
    (would_masquerade && case.vanished()).then_some(UntrackedLoses::Snat)
}

fn nat_for_reply(case: &Case, event: &PacketEvent) -> Option<UntrackedLoses> {
    let mut request = case.flow.request.path.as_ref()?.events().filter(|seen| seen.netns == event.netns);
    let was_translated = request.any(|seen| seen.conntrack.is_some_and(|entry| entry.has_nat()));
    was_translated.then_some(UntrackedLoses::WayBack)
}

fn acceptance(case: &Case) -> Option<UntrackedLoses> {
    let (dropped, ruleset) = (case.firewall().rule()?, case.snapshot()?.ruleset.value()?);
    let would_pass = remedy::obstacles(ruleset, dropped.hook, &dropped.fields.as_tracked(case.is_request())).is_empty();
    would_pass.then_some(UntrackedLoses::Acceptance)
}
