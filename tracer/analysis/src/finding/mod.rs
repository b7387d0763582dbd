//! What podpath has found, as data. podpath-view puts it into words, and nothing parses those words back.

mod advice;
mod author;
mod culprit;
mod datapath;
mod evidence;
mod hop;
mod inbound;
mod loss;
mod notes;
mod outcome;
mod parts;
mod policy;
mod rule;
mod symptom;
mod timing;
mod tried;
mod values;

use std::{sync::Arc, time::SystemTime};

use podpath_model::{MissingProbe, Protocol, StatePart, Time};
use serde::Serialize;

pub use self::{
    advice::*, author::*, culprit::*, datapath::*, evidence::*, hop::*, inbound::*, loss::*, notes::*, outcome::*,
    parts::*, policy::*, rule::*, symptom::*, timing::*, tried::*, values::*,
};
use crate::{
    Cause,
    flow::{BackendCounts, FlowId},
};

#[derive(Clone, Debug)]
pub struct Finding {
    pub verdict: Verdict,
    pub cause: &'static Cause,
    pub confidence: Confidence,
    pub culprit: Culprit,
    pub effect: Option<Effect>,
    pub notes: Vec<Note>,
    pub advice: Advice,
    /// What supports the cause. The hops are evidence too, and are not repeated here.
    pub evidence: Vec<Evidence>,
    /// Listed if the culprit is off the node.
    pub ruled_out: Vec<RuledOut>,
    /// What the NetworkPolicies say of the client's egress and the server's ingress.
    pub policy_checks: Vec<PolicyCheck>,
    pub outcome: Outcome,
    /// The name that `why` was resolving, if this finding is about one of its DNS queries.
    pub lookup: Option<String>,
    /// The DNS query of live traffic that this finding is about.
    pub query: Option<DnsQuery>,
    /// Set if the first request was answered.
    pub timing: Option<Box<Timing>>,
    pub loss_pattern: Option<Arc<LossPattern>>,
    /// Set if the packets are not those of the application's own connection.
    pub leg: Option<LegKind>,
    /// All else that `why` has tried.
    pub tried: Option<Arc<Tried>>,
    /// The name of the pod or node that sent the request, or else its address.
    pub source: String,
    /// What the source asked for.
    pub destination: Destination,
    /// Where NAT sent the request instead.
    pub backend: Option<NamedAddress>,
    /// How each backend of the Service has fared, if several were seen.
    pub backends: Vec<BackendCounts>,
    pub protocol: Protocol,
    /// The packet that failed, if one was seen.
    pub packet: Option<FailedPacket>,
    pub hops: Vec<Hop>,
    /// What changed on the packet's way shortly before it failed, the latest first.
    pub changes: Vec<RecentChange>,
    /// The node whose records show the culprit.
    pub node: String,
    /// When the packet was last seen, since tracing began on that node.
    pub time: Time,
    /// The same moment by that node's wall clock.
    pub wall_time: SystemTime,
    pub missing_probes: Vec<MissingProbe>,
    pub failed_reads: Vec<FailedRead>,
    pub lost_events: u64,
}

/// Equal for the findings that one fault causes, whichever connections it hits.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct FaultKey {
    cause: &'static Cause,
    culprit: Culprit,
    node: String,
}

/// Equal for connections between the same two ends that fail from the same fault.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct RepeatKey {
    fault: FaultKey,
    verdict: Verdict,
    protocol: Protocol,
    source: String,
    destination: Destination,
}

impl Finding {
    pub fn fault_key(&self) -> FaultKey {
        FaultKey { cause: self.cause, culprit: self.culprit.clone(), node: self.node.clone() }
    }

    /// What was seen still holds, so the evidence so far is kept.
    pub(crate) fn replace_cause(&mut self, cause: &'static Cause, diagnosis: Diagnosis) {
        let Diagnosis { verdict, confidence, culprit, effect, notes, advice, evidence } = diagnosis;
        self.cause = cause;
        self.verdict = verdict;
        self.confidence = confidence;
        self.culprit = culprit;
        self.effect = effect;
        self.notes = notes;
        self.advice = advice;
        self.evidence.extend(evidence);
    }

    pub fn repeat_key(&self) -> RepeatKey {
        RepeatKey {
            fault: self.fault_key(),
            verdict: self.verdict,
            protocol: self.protocol,
            source: self.source.clone(),
            destination: self.destination.clone(),
        }
    }
}

/// A finding of `why` or `doctor`, and the flow that it is about.
#[derive(Clone, Debug)]
pub struct Conclusion {
    pub flow: Option<FlowId>,
    pub finding: Finding,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum Verdict {
    Delivered,
    /// Traffic gets through, with loss or delay that an application would feel.
    Degraded,
    Dropped,
    Refused,
    Lost,
    NoPath,
    Unknown,
}

impl Verdict {
    pub fn is_failure(self) -> bool {
        !matches!(self, Self::Delivered | Self::Unknown)
    }
}

/// How sure podpath is that the culprit is to blame. The weakest comes first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Confidence {
    /// It fits what was seen, and so could something else.
    Suspected,
    /// It is in the node's state, and accounts for what was seen.
    Inferred,
    /// A probe saw it act on the packet.
    Proven,
}

/// Where a single fact comes from.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Basis {
    /// A probe saw it.
    Observed,
    /// It follows from the node's state.
    Inferred,
}

impl From<Basis> for Confidence {
    fn from(basis: Basis) -> Self {
        match basis {
            Basis::Observed => Self::Proven,
            Basis::Inferred => Self::Inferred,
        }
    }
}

/// A part of a namespace's state that podpath asked for and did not get. No cause reasons from its absence.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize)]
pub struct FailedRead {
    /// The pod or node.
    pub place: String,
    pub part: StatePart,
    pub error: String,
}

/// The part of a finding that a cause supplies.
#[derive(Clone, Debug)]
pub struct Diagnosis {
    pub verdict: Verdict,
    pub confidence: Confidence,
    pub culprit: Culprit,
    pub effect: Option<Effect>,
    pub notes: Vec<Note>,
    pub advice: Advice,
    pub evidence: Vec<Evidence>,
}

impl Diagnosis {
    pub fn new(verdict: Verdict, confidence: Confidence, culprit: Culprit) -> Self {
        Self {
            verdict,
            confidence,
            culprit,
            effect: None,
            notes: Vec::new(),
            advice: Advice::default(),
            evidence: Vec::new(),
        }
    }

    /// A diagnosis whose culprit was found in the node's state, which is then its first evidence.
    pub fn from_state(verdict: Verdict, culprit: Culprit) -> Self {
        Self::new(verdict, Confidence::Inferred, culprit).inferred(Fact::CulpritInState)
    }

    /// What was seen is no failure, and no success either.
    pub fn unknown(culprit: Culprit) -> Self {
        Self::new(Verdict::Unknown, Confidence::Suspected, culprit)
    }

    pub fn so(mut self, effect: Effect) -> Self {
        self.effect = Some(effect);
        self
    }

    /// Takes a note, or an `Option` of one.
    pub fn note(mut self, note: impl Into<Option<Note>>) -> Self {
        self.notes.extend(note.into());
        self
    }

    /// Takes a [`Command`], a [`NextCheck`] or a [`Task`].
    pub fn quick_fix(mut self, step: impl Into<QuickFix>) -> Self {
        self.advice.quick.push(step.into());
        self
    }

    pub fn permanent_fix(mut self, fix: PermanentFix) -> Self {
        self.advice.permanent = Some(fix);
        self
    }

    pub fn observed(mut self, fact: Fact) -> Self {
        self.evidence.push(Evidence { basis: Basis::Observed, fact });
        self
    }

    pub fn inferred(mut self, fact: Fact) -> Self {
        self.evidence.push(Evidence { basis: Basis::Inferred, fact });
        self
    }
}
