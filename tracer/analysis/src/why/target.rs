//! One finding for a target: the worst of the attempts at it and at its backends.

use std::{cmp::Reverse, collections::BTreeSet, sync::Arc};

use super::{attempt::Attempt, checks, proxy, tried};
use crate::{Analysis, Conclusion, Finding, HopStep, NamedAddress, Note, Outcome, Verdict, case::ProbeCase, causes};

/// An attempt that has its finding.
#[derive(Clone, Copy)]
pub struct Judged<'a> {
    pub attempt: &'a Attempt,
    pub finding: &'a Finding,
}

impl Judged<'_> {
    /// podpath has made it by a way that the application does not take.
    fn is_indirect(self) -> bool {
        !self.attempt.start.is_plain() && self.attempt.proxied.is_none()
    }

    fn is_delivered(self) -> bool {
        self.finding.verdict == Verdict::Delivered
    }

    pub fn has_failed(self) -> bool {
        self.finding.verdict.is_failure()
    }

    fn has_server_of(self, other: Self) -> bool {
        checks::server(self.attempt).address.ip == checks::server(other.attempt).address.ip
    }
}

/// The lowest is the worst.
pub fn severity(verdict: Verdict) -> impl Ord {
    (verdict == Verdict::Delivered, verdict == Verdict::Unknown, verdict == Verdict::Degraded)
}

pub fn judged<'a>(attempts: &[&'a Attempt]) -> Vec<Judged<'a>> {
    attempts.iter().filter_map(|&attempt| Some(Judged { attempt, finding: attempt.finding.as_ref()? })).collect()
}

/// `None` if no attempt has a finding. `listed` is the number of backends, if only some were tried.
pub fn conclude(attempts: &[&Attempt], listed: Option<u32>, analysis: &Analysis) -> Option<Conclusion> {
    let mut all = judged(attempts);
    let is_misleading = indirect_attempts_mislead(&all);
    all.retain(|one| !(is_misleading && one.is_indirect()));
    let worst = worst(&all)?;
    let flaky = all.iter().copied().find(|&one| keeps_needing_second_syns(one, &all)).filter(|_| worst.is_delivered());
    let chosen = flaky.unwrap_or(worst);

    let mut finding = chosen.finding.clone();
    finding.backend = finding.backend.take().or_else(|| backend_by_route(chosen, &all));
    let alike: Vec<_> = all
        .iter()
        .copied()
        .filter(|other| other.has_server_of(chosen) && other.finding.leg == chosen.finding.leg)
        .collect();
    let is_affected = |one: &&Judged| one.has_failed() || one.attempt.checks.repeated_syns > 0;
    let sometimes =
        Outcome::Sometimes { affected: alike.iter().filter(is_affected).count() as u32, of: alike.len() as u32 };
    if let Some(flow) = flaky.and_then(|flaky| analysis.flows.get(flaky.attempt.flow?)) {
        let case = ProbeCase::RepeatedSyns {
            from: flow.tuple.src.address,
            to: flow.destination().address,
            connections: alike.len(),
        };
        let (cause, diagnosis) = causes::of_probe(&case);
        finding.replace_cause(cause, diagnosis);
        finding.outcome = sometimes;
    } else if chosen.has_failed()
        && alike.iter().any(|other| other.is_delivered() && has_same_checks(other.attempt, chosen.attempt))
    {
        finding.verdict = Verdict::Degraded;
        finding.outcome = sometimes;
    }
    if is_misleading && finding.verdict == Verdict::Delivered {
        finding.notes.insert(0, Note::OnlyIndirectFails);
        finding.notes.truncate(2);
    } else if finding.verdict == Verdict::Unknown
        && proxy::is_redirected(chosen.attempt)
        && all.iter().any(|one| one.is_indirect())
    {
        finding.notes.push(Note::PassesWithoutProxy);
    }
    let mut tried = tried::of_target(attempts, chosen, &alike, analysis);
    tried.listed_backends = listed;
    tried.backends.retain(|backend| !is_misleading || backend.answered > 0);
    finding.backends.clear();
    finding.tried = Some(Arc::new(tried));
    Some(Conclusion { flow: chosen.attempt.flow, finding })
}

/// A packet that waits for a neighbour shows only the address that it was translated to. The attempt that went straight
/// to that address knows the rest.
fn backend_by_route(chosen: Judged, all: &[Judged]) -> Option<NamedAddress> {
    let translated = chosen.finding.hops.iter().find_map(|hop| match &hop.step {
        HopStep::Dnat { to, .. } => Some(to.address.ip),
        _ => None,
    })?;
    all.iter().filter_map(|one| one.finding.backend.clone()).find(|backend| backend.address.ip == translated)
}

fn worst<'a>(all: &[Judged<'a>]) -> Option<Judged<'a>> {
    let is_followed = |one: &Judged| all.iter().any(|leg| leg.attempt.proxied == Some(one.attempt.start.id));
    let has_response = all.iter().any(|one| one.is_delivered() && one.attempt.checks.web.is_some());
    let counts = |one: &Judged| match one.finding.verdict {
        // A response says more than a handshake with a proxy, and so does the proxy's own connection.
        Verdict::Unknown if one.attempt.checks.web.is_none() => {
            !(has_response || one.attempt.start.is_plain() && is_followed(one))
        }
        _ => true,
    };
    // Of a request that a proxy has failed, the reason lies on the way behind it.
    let is_consequence =
        |one: &Judged| one.has_failed() && proxy::is_redirected(one.attempt) && one.attempt.checks.web.is_some();
    let order = |one: &Judged| {
        let start = &one.attempt.start;
        let is_failed_leg = one.has_failed() && one.attempt.proxied.is_some();
        (
            severity(one.finding.verdict),
            is_consequence(one),
            Reverse(is_failed_leg),
            !start.is_plain(),
            one.is_indirect(),
            start.backend_of.is_some(),
            start.round,
        )
    };
    all.iter().copied().filter(counts).min_by_key(order)
}

/// Whether connections straight to the backends, or past the proxy, fail for a reason that the application does not
/// meet. That happens where a Service masquerades, or where a policy allows only the mesh's own port.
fn indirect_attempts_mislead(all: &[Judged]) -> bool {
    let (indirect, real): (Vec<Judged>, Vec<_>) = all.iter().partition(|one| one.is_indirect());
    let is_refuted = |works: &Judged| {
        let to_same: Vec<_> =
            indirect.iter().filter(|one| proxy::is_redirected(works.attempt) || one.has_server_of(*works)).collect();
        let fails_to_open =
            |one: &&Judged| one.attempt.opening.as_ref().is_some_and(|opening| opening.verdict.is_failure());
        !to_same.is_empty() && to_same.iter().all(fails_to_open)
    };
    real.iter().filter(|one| one.is_delivered()).any(is_refuted)
}

/// The first connections also wait for ARP, or for a tunnel's keys, so one round is not enough.
fn keeps_needing_second_syns(one: Judged, all: &[Judged]) -> bool {
    let repeated = |other: &&Judged| other.attempt.checks.repeated_syns > 0 && other.has_server_of(one);
    repeated(&&one)
        && all.iter().filter(repeated).map(|other| other.attempt.start.round).collect::<BTreeSet<_>>().len() > 1
}

/// Only the first round tests a size, and replicas are asked for different names.
fn has_same_checks(one: &Attempt, other: &Attempt) -> bool {
    one.checks.size.is_some() >= other.checks.size.is_some()
        && one.start.round != other.start.round
        && one.start.target == other.start.target
}
