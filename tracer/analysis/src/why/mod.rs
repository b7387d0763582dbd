//! Makes the answer of `why` or `doctor` from the steps that it took, so that a recording gives the same answer.
//!
//! `attempt` judges how each connection opened, and `checks` what was then tried over it. `target` picks the worst of
//! the attempts at one target, and `tried` lists the rest.

mod attempt;
mod checks;
mod hop_stats;
mod lookup;
mod proxy;
mod survey;
mod target;
mod tried;

use std::collections::BTreeMap;

use podpath_model::{AttemptId, Endpoint, Judgement, NetnsId, NodeState, ProbeStep, Protocol, Survey, Time};

pub(crate) use self::target::severity;
use self::{attempt::Attempt, lookup::NameLookup};
use crate::{
    Analysis, Conclusion, Destination, Outcome, Verdict,
    analysis::Update,
    case::ProbeCase,
    causes, doctor, expected,
    explain::{self, Ends},
    flow::FlowId,
    ranking,
};

/// Far more than the highest `--count` makes.
const MAX_ATTEMPTS: usize = 20_000;

#[derive(Default)]
pub struct ProbeRun {
    /// In the order that they were made. Those for a target's name move to `lookup`.
    attempts: Vec<Attempt>,
    lookup: Option<NameLookup>,
    /// How many backends each target has, of those that were not tried whole.
    sampled: BTreeMap<Endpoint, u32>,
    /// What the user called a Service that only DNS knows.
    service: Option<String>,
    pub conclusions: Vec<Conclusion>,
    /// The steps are those of `doctor`.
    pub is_examination: bool,
    /// Only all the nodes together can explain these.
    pub(crate) inbound: Vec<podpath_model::InboundAttempt>,
}

impl ProbeRun {
    pub(super) fn take(&mut self, step: ProbeStep, analysis: &mut Analysis) {
        self.attempts.truncate(MAX_ATTEMPTS);
        match step {
            ProbeStep::NoAddress { source, destination, protocol, has_namespace, reason } => {
                let ends = Ends { source, destination: Destination::AsTyped(destination), protocol };
                self.conclusions = vec![without_address(&analysis.state, ends, has_namespace, reason.as_deref())];
            }
            ProbeStep::Attempt(start) => {
                self.hurry(analysis, |attempt| attempt.start.id == start.id);
                self.attempts.push(Attempt::new(start, &analysis.state));
            }
            ProbeStep::Outcome(outcome, id) => {
                if let Some(attempt) = self.attempt_mut(id) {
                    attempt.outcome = outcome;
                }
            }
            ProbeStep::Checked(id, check) => {
                if let Some(attempt) = self.attempt_mut(id) {
                    attempt.note(check, analysis.state.now);
                }
            }
            ProbeStep::Sampled { target, listed } => _ = self.sampled.insert(target, listed),
            ProbeStep::Lookup { name, server, result } => {
                self.hurry(analysis, |attempt| attempt.start.is_plain());
                let queries = self.attempts.extract_if(.., |attempt| attempt.start.is_plain()).collect();
                self.lookup = Some(NameLookup { name, server, result, queries });
            }
            ProbeStep::Service { label, .. } => self.service = Some(label),
            ProbeStep::Checkup { pod } => {
                let checks = self.answers(analysis);
                self.conclusions = ranking::with_faults(&pod, checks, doctor::faults_of_state(&analysis.state));
            }
            ProbeStep::Inbound(attempt) => self.inbound.push(std::sync::Arc::unwrap_or_clone(attempt)),
            ProbeStep::Examination => {
                self.is_examination = true;
                let faults = doctor::examine(&analysis.state).into_iter();
                self.conclusions = faults.map(|finding| Conclusion { flow: None, finding }).collect();
            }
            ProbeStep::Done => {
                let answers = self.answers(analysis);
                self.conclusions.extend(answers);
                let found = |Conclusion { flow, finding }| Update::Found(flow, Into::into(finding));
                analysis.updates.extend(self.conclusions.iter().cloned().map(found));
            }
        }
    }

    fn attempt_mut(&mut self, id: AttemptId) -> Option<&mut Attempt> {
        self.attempts.iter_mut().rfind(|attempt| attempt.start.id == id && attempt.proxied.is_none())
    }

    pub(super) fn review(&mut self, analysis: &mut Analysis) {
        proxy::follow(&mut self.attempts, analysis);
        review(self.attempts.iter_mut(), analysis);
    }

    /// `why` has moved on from these attempts, so nothing more is waited for. The podpath that made a recording may
    /// have waited for less than this one would.
    fn hurry(&mut self, analysis: &mut Analysis, is_over: impl Fn(&Attempt) -> bool) {
        if self.attempts.iter().any(|attempt| attempt.finding.is_none() && is_over(attempt)) {
            analysis.snapshots.are_over = true;
            analysis.explain_due();
            review(self.attempts.iter_mut().filter(|attempt| is_over(attempt)), analysis);
            analysis.snapshots.are_over = false;
        }
    }

    /// One for each target. The attempts are used up.
    fn answers(&mut self, analysis: &mut Analysis) -> Vec<Conclusion> {
        self.hurry(analysis, |_| true);
        let attempts = std::mem::take(&mut self.attempts);
        let mut targets: Vec<Vec<&Attempt>> = Vec::new();
        let key = |attempt: &Attempt| (attempt.start.protocol, attempt.start.asked());
        for attempt in &attempts {
            match targets.iter_mut().find(|known| key(known[0]) == key(attempt)) {
                Some(known) => known.push(attempt),
                None => targets.push(vec![attempt]),
            }
        }
        // DNS is asked at the same time as the API server, and is listed first.
        targets.sort_by_key(|attempts| attempts[0].start.protocol != Protocol::Udp);
        let conclude = |attempts: &[&Attempt]| {
            target::conclude(attempts, self.sampled.get(&attempts[0].start.asked()).copied(), analysis)
        };
        match self.lookup.take() {
            Some(lookup) => Vec::from_iter(lookup.conclude(&targets, conclude, self.service.take(), analysis)),
            None => targets.iter().filter_map(|attempts| conclude(attempts)).collect(),
        }
    }
}

fn review<'a>(attempts: impl Iterator<Item = &'a mut Attempt>, analysis: &mut Analysis) {
    let open: Vec<_> = attempts.filter(|attempt| attempt.finding.is_none()).collect();
    let earliest = open.iter().filter(|attempt| attempt.opening.is_none()).map(|attempt| attempt.start.started).min();
    let recent = earliest.map_or(Vec::new(), |since| flows_since(analysis, since));
    open.into_iter().for_each(|attempt| attempt.review(analysis, &recent));
}

/// The oldest first.
fn flows_since(analysis: &Analysis, time: Time) -> Vec<FlowId> {
    let mut flows: Vec<_> = analysis.flows.iter().filter(|flow| flow.last_seen >= time).map(|flow| flow.id).collect();
    flows.sort_unstable();
    flows
}

fn without_address(state: &NodeState, ends: Ends, has_namespace: bool, event: Option<&str>) -> Conclusion {
    let case = ProbeCase::NoAddress { state, pod: &ends.source, has_namespace, event };
    let pod = state.pods.iter().find(|pod| pod.label() == ends.source);
    let mut fault = pod.and_then(|pod| expected::first_fault(state, &expected::End::of_pod(pod)));
    fault.iter_mut().for_each(|(_, diagnosis)| diagnosis.verdict = Verdict::NoPath);
    let diagnosed = explain::prefer_expected(fault, causes::of_probe(&case));
    Conclusion { flow: None, finding: explain::without_packet(state, ends, Outcome::NothingSent, diagnosed) }
}

/// What `why` asks while it runs. Each answer is `None` while it is too early to say.
impl Analysis {
    pub fn survey(&mut self, netns: NetnsId, protocol: Protocol, target: Endpoint) -> Option<Survey> {
        let has_rules = [netns, self.state.node.id].map(|netns| self.snapshots.has_any(&self.state, netns));
        (!has_rules.contains(&false)).then(|| survey::survey(&self.state, netns, protocol, target))
    }

    pub fn judge(&self, id: AttemptId) -> Option<Judgement> {
        let attempts = &self.probe_run.as_ref()?.attempts;
        if attempts.iter().any(|leg| leg.proxied == Some(id) && leg.finding.is_none()) {
            return None;
        }
        checks::judge(attempts.iter().rfind(|attempt| attempt.start.id == id && attempt.proxied.is_none())?, self)
    }
}
