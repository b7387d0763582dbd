//! Makes `why`'s answer from the steps that it took, so that a recording gives the same.

use podpath_model::{Lookup, NodeState, ProbeStep};

use super::{
    Analysis, Conclusion, Verdict,
    attempt::Attempt,
    case::bare_finding,
    causes::{dns, no_path},
    doctor, ranking,
};

/// A name with many search domains and servers takes a few dozen.
const MAX_CONCLUSIONS: usize = 1000;

#[derive(Default)]
pub struct ProbeRun {
    trial: Option<Attempt>,
    /// How the name of the next attempt's target was resolved.
    resolution: Option<String>,
    pub conclusions: Vec<Conclusion>,
}

impl ProbeRun {
    /// Whether an attempt has yet to be concluded.
    pub fn is_waiting(&self) -> bool {
        self.trial.is_some()
    }

    pub(super) fn take(&mut self, step: ProbeStep, state: &NodeState) {
        self.conclusions.truncate(MAX_CONCLUSIONS);
        match step {
            ProbeStep::NoAddress { source, destination, protocol, has_namespace, reason } => {
                let explanation = reason.map_or_else(
                    || no_path::without_address(&source, has_namespace),
                    |reason| no_path::stuck(&source, &reason),
                );
                let finding = bare_finding(
                    state,
                    (source, destination),
                    protocol,
                    "nothing could be sent".to_owned(),
                    explanation,
                );
                self.conclusions.push(Conclusion { flow: None, finding });
            }
            ProbeStep::Attempt(attempt) => self.trial = Some(Attempt::new(attempt)),
            ProbeStep::Outcome(outcome) => self.trial.iter_mut().for_each(|trial| trial.outcome = outcome.clone()),
            ProbeStep::Lookup { server, result: Lookup::Resolved { whole_name, address }, .. } => {
                self.conclusions.clear();
                self.resolution = Some(format!("DNS server {server} resolved {whole_name} to {address}"));
            }
            ProbeStep::Lookup { name, server, result } => {
                // Of a query that reached no server, the first one's failure is the answer.
                let delivered = self.conclusions.iter().rposition(|query| query.finding.verdict == Verdict::Delivered);
                let decisive =
                    if let Lookup::Undelivered = result { delivered.map(|index| index + 1) } else { delivered };
                let query = self.conclusions.drain(..).nth(decisive.unwrap_or(0));
                self.conclusions.extend(query.map(|mut query| {
                    query.finding.headline = format!("looking up {name}: {}", query.finding.headline);
                    dns::refused(&mut query.finding, &name, server, &result);
                    query
                }));
            }
            ProbeStep::Service { label, protocol, port } => {
                if let Some(Conclusion { finding, .. }) = self.conclusions.last_mut()
                    && finding.destination.ends_with(&format!(":{port}"))
                    && finding.protocol == protocol
                {
                    let address = std::mem::replace(&mut finding.destination, label);
                    finding.backend.get_or_insert(address);
                }
            }
            ProbeStep::Checkup { pod } => {
                self.conclusions =
                    ranking::with_faults(&pod, std::mem::take(&mut self.conclusions), doctor::examine(state));
            }
            ProbeStep::Examination => {
                self.conclusions =
                    doctor::examine(state).into_iter().map(|finding| Conclusion { flow: None, finding }).collect()
            }
            ProbeStep::Done => {}
        }
    }

    pub(super) fn review(&mut self, analysis: &mut Analysis) {
        if let Some(mut conclusion) = self.trial.as_mut().and_then(|trial| trial.conclude(analysis)) {
            self.resolution.take().into_iter().for_each(|text| conclusion.finding.note_observed(text));
            self.trial = None;
            self.conclusions.push(conclusion);
        }
    }
}
