//! What podpath says about one flow. Its JSON form is a stable interface (docs/output.md).

use std::fmt;

use podpath_model::{MissingProbe, Protocol, Time};
use serde::{Serialize, Serializer};

use super::Hop;
use crate::flow::{FlowId, Score};

#[derive(Clone, Debug, Serialize)]
pub struct Finding {
    pub verdict: Verdict,
    pub cause: Cause,
    pub source: String,
    /// What was asked for.
    pub destination: String,
    /// Where NAT sent it instead.
    pub backend: Option<String>,
    /// How each backend of the Service has fared, if several were seen.
    pub backends: Vec<Score>,
    pub protocol: Protocol,
    pub node: String,
    /// When its packet was last seen, by that node's clock.
    #[serde(skip)]
    pub time: Time,
    /// The outcome in a few words.
    pub headline: String,
    pub summary: String,
    pub fix: Fix,
    pub evidence: Vec<Evidence>,
    pub hops: Vec<Hop>,
    /// What changed on its way shortly before it failed.
    pub changes: Vec<String>,
    pub missing_probes: Vec<MissingProbe>,
    pub lost_events: u64,
}

/// A finding, and the flow that it is about.
#[derive(Clone, Debug)]
pub struct Conclusion {
    pub flow: Option<FlowId>,
    pub finding: Finding,
}

impl Finding {
    pub(super) fn adopt(&mut self, Explanation { verdict, cause, summary, fix, evidence }: Explanation) {
        (self.verdict, self.cause, self.summary, self.fix) = (verdict, cause, summary, fix);
        self.evidence.extend(evidence);
    }

    /// Equal for connections that fail alike.
    pub fn likeness(&self) -> String {
        format!("{} {} {} {} {}", self.verdict, self.protocol, self.source, self.destination, self.summary)
    }

    /// Adds evidence from before its first hop.
    pub fn note_observed(&mut self, text: String) {
        self.evidence.insert(0, Evidence { basis: Basis::Observed, text });
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum Verdict {
    Delivered,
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

impl fmt::Display for Verdict {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.pad(match self {
            Self::Delivered => "DELIVERED",
            Self::Dropped => "DROPPED",
            Self::Refused => "REFUSED",
            Self::Lost => "LOST",
            Self::NoPath => "NO PATH",
            Self::Unknown => "UNKNOWN",
        })
    }
}

/// A stable id. docs/causes.md lists them all, and a test keeps it complete.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize)]
pub struct Cause(pub &'static str);

impl Cause {
    /// Whether podpath only knows where it happened, and deeper probes might say why.
    pub fn is_general(self) -> bool {
        super::causes::GENERAL.contains(&self)
    }

    /// Whether it only says what happened, and blames nothing.
    pub fn is_unnamed(self) -> bool {
        super::causes::UNNAMED.contains(&self)
    }
}

/// Advice. podpath prints it and never runs it.
#[derive(Clone, Debug, Default)]
pub struct Fix {
    /// A command, or a sentence, on each line.
    pub now: Vec<String>,
    pub for_good: Option<String>,
}

impl Serialize for Fix {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let now = (!self.now.is_empty()).then(|| format!("Now: {}", self.now.join("\n")));
        let for_good = self.for_good.as_ref().map(|text| format!("For good: {text}"));
        serializer.serialize_str(&now.into_iter().chain(for_good).collect::<Vec<_>>().join("\n"))
    }
}

#[derive(Clone, Debug, Serialize)]
pub struct Evidence {
    pub basis: Basis,
    pub text: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Basis {
    /// A probe saw it.
    Observed,
    /// It follows from the node's state.
    Inferred,
}

/// The part of a finding that a cause supplies.
#[derive(Clone, Debug)]
pub struct Explanation {
    pub verdict: Verdict,
    pub cause: Cause,
    pub summary: String,
    pub fix: Fix,
    pub evidence: Vec<Evidence>,
}

impl Explanation {
    pub fn new(verdict: Verdict, cause: Cause, summary: String) -> Self {
        Self { verdict, cause, summary, fix: Fix::default(), evidence: Vec::new() }
    }

    pub fn now(mut self, line: impl Into<String>) -> Self {
        self.fix.now.push(line.into());
        self
    }

    pub fn for_good(mut self, text: impl Into<String>) -> Self {
        self.fix.for_good = Some(text.into());
        self
    }

    pub fn observed(mut self, text: String) -> Self {
        self.evidence.push(Evidence { basis: Basis::Observed, text });
        self
    }

    pub fn inferred(mut self, text: String) -> Self {
        self.evidence.push(Evidence { basis: Basis::Inferred, text });
        self
    }
}
