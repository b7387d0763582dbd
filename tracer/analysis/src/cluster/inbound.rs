//! Finds a connection from beyond the nodes among their flows, or says that it never came.

use std::sync::Arc;

use podpath_model::{InboundAttempt, InboundClient, KernelProbe, NodeState, Protocol, SocketOutcome, WebhookCheck};

use super::{Cluster, FlowRef};
use crate::{
    Address, Confidence, Culprit, Destination, Finding, InboundNote, InboundTask, NamedAddress, Note, Outcome, Task,
    Verdict,
    case::ProbeCase,
    causes,
    explain::{self, Ends},
    flow::Flow,
};

/// A connection to what the client dialled. NAT can hide whose it is.
struct Candidate {
    finding: Arc<Finding>,
    is_surely_own: bool,
}

impl Cluster {
    /// The worst of the attempts, which all had one target.
    pub(super) fn conclude_inbound(&self, attempts: &[InboundAttempt]) -> Option<Finding> {
        let findings: Vec<_> = attempts.iter().map(|attempt| self.explain_inbound(attempt)).collect();
        let (failed, tried) = (findings.iter().filter(|finding| finding.verdict.is_failure()).count(), findings.len());
        let mut worst = findings.into_iter().min_by_key(|finding| crate::why::severity(finding.verdict))?;
        if failed > 0 && tried > 1 {
            worst.notes.truncate(1);
            worst.notes.push(Note::Inbound(InboundNote::BackendsFail { failed, tried }));
        }
        Some(worst)
    }

    /// For the end of a live trace whose filter has matched no packet on any node.
    pub fn nothing_matched(&self) -> Option<Finding> {
        let analysis = &self.members.first()?.analysis;
        if analysis.filter.is_empty() || !self.census().is_empty() || self.has_gaps() {
            return None;
        }
        let (filter, nodes) = (&analysis.filter, &self.node_names());
        let protocol = filter.protocols.first().copied().unwrap_or(Protocol::Tcp);
        let ends = Ends { source: "any".to_owned(), destination: Destination::AsTyped(filter.to_string()), protocol };
        let diagnosed = causes::of_probe(&ProbeCase::NothingMatched { filter, nodes });
        Some(explain::without_packet(&analysis.state, ends, Outcome::NothingArrived, diagnosed))
    }

    fn node_names(&self) -> Vec<String> {
        self.members.iter().map(|member| member.analysis.state.name.clone()).collect()
    }

    /// Whether a packet can have come to a node unseen.
    fn has_gaps(&self) -> bool {
        let mut states = self.members.iter().map(|member| &member.analysis.state);
        states.any(|state| state.any_blind_spot(&[KernelProbe::Devices]).is_some())
    }

    fn explain_inbound(&self, attempt: &InboundAttempt) -> Finding {
        let state = &self.members[0].analysis.state;
        let is_answered = attempt.outcome == SocketOutcome::Answered;
        let candidates = self.candidates(attempt);
        // Of connections that may be another's, only one that fared alike is taken. A load balancer may answer first.
        let fared_alike = |one: &&Candidate| one.finding.verdict.is_failure() != is_answered;
        let chosen = candidates.iter().find(|one| one.is_surely_own).or_else(|| candidates.iter().find(fared_alike));
        let chosen = chosen.or(candidates.first().filter(|_| is_answered && attempt.client == InboundClient::Here));

        let mut finding = match chosen {
            Some(one) if one.is_surely_own || !one.finding.verdict.is_failure() => Finding::clone(&one.finding),
            Some(one) => Finding { confidence: Confidence::Suspected, ..Finding::clone(&one.finding) },
            None if is_answered && attempt.client == InboundClient::ApiServer => explain::without_packet(
                state,
                ends(attempt),
                Outcome::Answered { after: None },
                (causes::NONE, causes::delivered()),
            ),
            None => {
                let (nodes, others) = (&self.node_names(), candidates.len());
                let case = ProbeCase::NotArrived { attempt, nodes, others, has_gaps: self.has_gaps() };
                explain::without_packet(state, ends(attempt), Outcome::NothingArrived, causes::of_probe(&case))
            }
        };
        let Ends { source, destination, .. } = ends(attempt);
        (finding.source, finding.destination) = (source, destination);
        if attempt.dialled != attempt.asked && finding.backend.is_none() {
            let name = chosen.and_then(|one| name_of(&one.finding.destination));
            finding.backend = Some(NamedAddress { address: Address::of(attempt.dialled, Protocol::Tcp), name });
        }
        if finding.culprit == Culprit::None {
            add_clients_view(attempt, &mut finding);
        }
        finding
    }

    fn candidates(&self, attempt: &InboundAttempt) -> Vec<Candidate> {
        let mut flows: Vec<(FlowRef, bool)> = Vec::new();
        for (flow_ref, flow) in self.listed_flows() {
            let state = &self.members[flow_ref.node].analysis.state;
            let is_surely_own = is_from_client(attempt, state, flow);
            if is_to_target(attempt, state, flow) && (is_surely_own || is_from_beyond(state, flow)) {
                flows.push((flow_ref, is_surely_own));
            }
        }
        // The table's order differs from run to run, and a recording must give the same answer.
        flows.sort_unstable();
        let describe = |(flow_ref, is_surely_own)| Some(Candidate { finding: self.describe(flow_ref)?, is_surely_own });
        let mut candidates: Vec<_> = flows.into_iter().filter_map(describe).collect();
        // The API server has other connections to a webhook too, which may be older than the fault.
        let has_failed = attempt.outcome != SocketOutcome::Answered;
        candidates.sort_by_key(|one| one.finding.verdict.is_failure() != has_failed);
        candidates
    }
}

fn ends(attempt: &InboundAttempt) -> Ends {
    let asked = NamedAddress { address: Address::of(attempt.asked, Protocol::Tcp), name: attempt.name.clone() };
    Ends { source: attempt.client.to_string(), destination: Destination::Address(asked), protocol: Protocol::Tcp }
}

fn name_of(destination: &Destination) -> Option<podpath_model::ObjectName> {
    if let Destination::Address(named) = destination { named.name.clone() } else { None }
}

fn is_to_target(attempt: &InboundAttempt, state: &NodeState, flow: &Flow) -> bool {
    let to = flow.tuple.dst;
    let is_node_port = attempt.node_port == Some(to.port) && state.node.owns(to.address);
    flow.tuple.protocol == Protocol::Tcp && (to == attempt.dialled || is_node_port || attempt.backends.contains(&to))
}

/// NAT mostly keeps the port. An API server on a node sends from whichever of the node's addresses fits the route.
fn is_from_client(attempt: &InboundAttempt, state: &NodeState, flow: &Flow) -> bool {
    let from = flow.tuple.src;
    match attempt.local_port {
        Some(port) => from.port == port,
        None if state.node.owns(from.address) => attempt.from.iter().any(|&address| state.node.owns(address)),
        None => attempt.from.contains(&from.address),
    }
}

/// Neither a pod's own connection nor a kubelet's probe. A managed API server may dial through Konnectivity's pods.
fn is_from_beyond(state: &NodeState, flow: &Flow) -> bool {
    match &flow.parties.source {
        Some(pod) => pod.name.starts_with("konnectivity"),
        None => !state.hosts(flow.tuple.src.address),
    }
}

/// For a connection in which the nodes saw nothing fail.
fn add_clients_view(attempt: &InboundAttempt, finding: &mut Finding) {
    let note = |note| vec![Note::Inbound(note)];
    if attempt.outcome != SocketOutcome::Answered {
        finding.verdict = Verdict::Unknown;
        finding.notes = note(InboundNote::ClientHasNoAnswer(attempt.client));
        finding.advice.quick.push(Task::Inbound(InboundTask::CheckServerAndWayBack).into());
        return;
    }
    finding.notes = match attempt.client {
        InboundClient::ApiServer => note(InboundNote::RequestSent(attempt.status)),
        InboundClient::Here => note(InboundNote::HandshakeOnly),
    };
    match (&attempt.webhook, &attempt.name) {
        (Some(WebhookCheck { configuration, flaw: None }), _) => {
            finding.notes.extend(note(InboundNote::CertificateFits(configuration.clone())))
        }
        (Some(check), Some(service)) => {
            let (cause, diagnosis) = causes::of_probe(&ProbeCase::Webhook { service, check });
            finding.replace_cause(cause, diagnosis.note(Note::Inbound(InboundNote::RequestSent(attempt.status))));
            finding.outcome = Outcome::NotTrusted;
        }
        _ => {}
    }
}
