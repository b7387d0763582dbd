//! What a cause consists of.

use std::{
    fmt,
    hash::{Hash, Hasher},
};

use podpath_model::Pod;
use serde::{Serialize, Serializer};

use crate::{
    Diagnosis,
    case::{Case, CheckCase, FlowCase, NodeCase, ProbeCase, SymptomCase},
    expected::{NodePair, PodLeg, RemoteLeg},
};

/// A kind of fault, with a test for each situation that it can show in. A test returns the culprit and the advice.
pub struct Cause {
    /// It is stable. docs/causes.md lists them all.
    pub id: &'static str,
    pub class: Class,
    /// The kprobes might lead to a better answer, so they are worth attaching.
    pub(crate) wants_deep_probes: bool,
    /// It sends packets to a wrong address, so whatever they meet on the way there is innocent.
    pub(crate) misdirects: bool,
    pub(super) on_failure: Option<fn(&Case) -> Option<Diagnosis>>,
    pub(super) on_flow: Option<fn(&FlowCase) -> Option<Diagnosis>>,
    pub(super) on_symptom: Option<fn(&SymptomCase) -> Option<Diagnosis>>,
    pub(super) on_probe: Option<fn(&ProbeCase) -> Option<Diagnosis>>,
    pub(super) on_check: Option<fn(&CheckCase) -> Option<Diagnosis>>,
    /// The conditions of the expected path, which come before every other test.
    pub(super) on_pod_leg: Option<fn(&PodLeg) -> Option<Diagnosis>>,
    pub(super) on_remote_leg: Option<fn(&RemoteLeg) -> Option<Diagnosis>>,
    pub(super) on_node_pair: Option<fn(&NodePair) -> Option<Diagnosis>>,
    pub(super) on_node: Option<fn(NodeCase) -> Vec<Diagnosis>>,
    pub(super) on_pod: Option<fn(NodeCase, &Pod) -> Vec<Diagnosis>>,
}

/// In the order that a report lists them.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Class {
    /// It names something to change.
    Root,
    /// It says what happened, and not why.
    Unexplained,
    /// It explains this failure, and often follows from another fault, as a Service does from its pods'.
    Consequence,
}

impl Cause {
    pub(super) const fn new(id: &'static str, class: Class) -> Self {
        Self {
            id,
            class,
            wants_deep_probes: false,
            misdirects: false,
            on_failure: None,
            on_flow: None,
            on_symptom: None,
            on_probe: None,
            on_check: None,
            on_pod_leg: None,
            on_remote_leg: None,
            on_node_pair: None,
            on_node: None,
            on_pod: None,
        }
    }
}

impl PartialEq for Cause {
    fn eq(&self, other: &Self) -> bool {
        self.id == other.id
    }
}

impl Eq for Cause {}

impl Hash for Cause {
    fn hash<H: Hasher>(&self, hasher: &mut H) {
        self.id.hash(hasher);
    }
}

impl fmt::Debug for Cause {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(self.id)
    }
}

impl Serialize for Cause {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_str(self.id)
    }
}
