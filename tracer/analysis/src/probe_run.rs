//! Makes the answer of `why` or `doctor` from the steps that it took, so that a recording gives the same answer.

use podpath_model::{Endpoint, Lookup, NodeState, ProbeStep, Protocol};

use crate::{
    Analysis, Basis, Conclusion, Destination, Evidence, Fact, Finding, Outcome, Verdict,
    attempt::Attempt,
    case::ProbeCase,
    causes, doctor, expected,
    explain::{self, Ends},
    ranking,
};

/// A name with many search domains and servers takes a few dozen.
const MAX_CONCLUSIONS: usize = 1000;

#[derive(Default)]
pub struct ProbeRun {
    attempt: Option<Attempt>,
    /// How the name of the next attempt's target was resolved.
    resolution: Option<Fact>,
    pub conclusions: Vec<Conclusion>,
    /// The steps are those of `doctor`.
    pub is_examination: bool,
}

impl ProbeRun {
    /// Whether an attempt has yet to be concluded.
    pub fn is_waiting(&self) -> bool {
        self.attempt.is_some()
    }

    pub(super) fn take(&mut self, step: ProbeStep, state: &NodeState) {
        self.conclusions.truncate(MAX_CONCLUSIONS);
        match step {
            ProbeStep::NoAddress { source, destination, protocol, has_namespace, reason } => {
                let case = ProbeCase::NoAddress { state, pod: &source, has_namespace, event: reason.as_deref() };
                let pod = state.pods.iter().find(|pod| pod.label() == source);
                let mut fault = pod.and_then(|pod| expected::first_fault(state, &expected::End::of_pod(pod)));
                fault.iter_mut().for_each(|(_, diagnosis)| diagnosis.verdict = Verdict::NoPath);
                let diagnosed = explain::prefer_expected(fault, causes::of_probe(&case));
                let ends = Ends { source, destination: Destination::AsTyped(destination), protocol };
                let finding = explain::without_packet(state, ends, Outcome::NothingSent, diagnosed);
                self.conclusions.push(Conclusion { flow: None, finding });
            }
            ProbeStep::Attempt(start) => self.attempt = Some(Attempt::new(start, state)),
            ProbeStep::Outcome(outcome) => {
                if let Some(attempt) = &mut self.attempt {
                    attempt.outcome = outcome;
                }
            }
            ProbeStep::Lookup { server, result: Lookup::Resolved { whole_name, address }, .. } => {
                self.conclusions.clear();
                self.resolution = Some(Fact::Resolved { server, name: whole_name, address });
            }
            ProbeStep::Lookup { name, server, result } => self.fail_lookup(state, name, server, &result),
            ProbeStep::Service { label, protocol, port } => self.name_service(label, protocol, port),
            ProbeStep::Checkup { pod } => {
                let checks = std::mem::take(&mut self.conclusions);
                self.conclusions = ranking::with_faults(&pod, checks, doctor::faults_of_state(state));
            }
            ProbeStep::Examination => {
                self.is_examination = true;
                let faults = doctor::examine(state).into_iter();
                self.conclusions = faults.map(|finding| Conclusion { flow: None, finding }).collect();
            }
            ProbeStep::Done => {}
        }
    }

    /// Keeps the one query that tells why the name did not resolve.
    fn fail_lookup(&mut self, state: &NodeState, name: String, server: Endpoint, result: &Lookup) {
        let last_answered = self.conclusions.iter().rposition(|query| query.finding.verdict == Verdict::Delivered);
        let is_undelivered = matches!(result, Lookup::Undelivered);
        // Of a query that reached no server, the failure at the first server is the answer.
        let decisive = last_answered.map_or(0, |index| index + usize::from(is_undelivered));
        let Some(mut query) = self.conclusions.drain(..).nth(decisive) else { return };
        if !is_undelivered {
            let Finding { source, destination, protocol, backend, hops, .. } = query.finding;
            let replica = backend.as_ref().map_or(server.address, |backend| backend.address.ip);
            let diagnosed = causes::of_probe(&ProbeCase::Lookup { name: &name, server, replica, result });
            let ends = Ends { source, destination, protocol };
            query.finding =
                Finding { backend, hops, ..explain::without_packet(state, ends, Outcome::NameNotResolved, diagnosed) };
        }
        query.finding.lookup = Some(name);
        self.conclusions.push(query);
    }

    /// The last attempt went to an address that DNS gave for a Service, unless the lookup itself failed.
    fn name_service(&mut self, service: String, protocol: Protocol, port: u16) {
        let Some(Conclusion { finding, .. }) = self.conclusions.last_mut() else { return };
        if let Destination::Address(resolved) = &finding.destination
            && (finding.protocol, resolved.address.port) == (protocol, Some(port))
            && finding.lookup.is_none()
        {
            finding.backend.get_or_insert_with(|| resolved.clone());
            finding.destination = Destination::AsTyped(service);
        }
    }

    pub(super) fn review(&mut self, analysis: &mut Analysis) {
        let Some(mut conclusion) = self.attempt.as_mut().and_then(|attempt| attempt.conclude(analysis)) else { return };
        if let Some(fact) = self.resolution.take() {
            conclusion.finding.evidence.insert(0, Evidence { basis: Basis::Observed, fact });
        }
        self.attempt = None;
        self.conclusions.push(conclusion);
    }
}
