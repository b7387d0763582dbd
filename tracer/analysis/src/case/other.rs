//! The cases that are no failed flow.

use std::net::IpAddr;

use podpath_model::{
    AttemptStart, DnsAnswer, Endpoint, Filter, InboundAttempt, Link, Lookup, NetnsSnapshot, NodeState, ObjectName, Pod,
    SizeCheck, SocketOutcome, WebCheck, WebFailure, WebStage, WebhookCheck,
};

use crate::{
    ApplicationProblem, Confidence, Culprit, Diagnosis, NamedAddress, Note, Verdict,
    datapaths::{cilium, cni},
    flow::{Flow, Landmarks, SymptomKind},
};

/// A flow that has not failed.
pub struct FlowCase<'a> {
    pub state: &'a NodeState,
    pub flow: &'a Flow,
    /// `why` made the connection, and its socket got the answer.
    pub is_probe: bool,
}

impl FlowCase<'_> {
    pub fn is_answered(&self) -> bool {
        self.is_probe || self.flow.request.last_packet.is_some() && self.flow.reply.last_packet.is_some()
    }
}

/// A flow that has lost no packet, and has gone wrong all the same.
pub struct SymptomCase<'a> {
    pub state: &'a NodeState,
    pub flow: &'a Flow,
    pub symptom: &'a SymptomKind,
}

impl SymptomCase<'_> {
    /// Only on the server's own node is it sure that nothing on the way has done it.
    pub fn blame_server(&self, verdict: Verdict, problem: ApplicationProblem) -> Diagnosis {
        let confidence = if self.is_server_here() { Confidence::Inferred } else { Confidence::Suspected };
        let culprit = Culprit::Application { server: self.flow.server(), stage: WebStage::Response, problem };
        Diagnosis::new(verdict, confidence, culprit)
    }

    pub fn is_server_here(&self) -> bool {
        self.state.hosts(self.flow.destination().address)
    }
}

/// A node, for `doctor`.
#[derive(Clone, Copy)]
pub struct NodeCase<'a> {
    pub state: &'a NodeState,
    pub snapshot: &'a NetnsSnapshot,
}

impl<'a> NodeCase<'a> {
    /// `None` until the node's snapshot has come.
    pub fn of(state: &'a NodeState) -> Option<Self> {
        Some(Self { state, snapshot: state.snapshot(state.node.id)? })
    }

    /// The pod's host veth, unless a tc program there may carry its traffic past the node's routing.
    pub fn routed_veth(self, pod: &Pod) -> Option<&'a Link> {
        let veth = self.state.node.link(*pod.devices.first()?)?;
        cni::is_left_to_routing(self.state, pod, veth).then_some(veth)
    }

    /// Whether the node's own rules and routes have any of its pods' traffic.
    pub fn routes_for_pods(self) -> bool {
        self.routed_addresses().next().is_some() || cilium::leaves_outside_to_node(self.state)
    }

    /// The pod's host veth, if Cilium's programs carry its packets.
    pub fn cilium_veth(self, pod: &Pod) -> Option<&'a Link> {
        let veth = self.state.node.link(*pod.devices.first()?)?;
        (cilium::is_own_veth(&self.state.node, veth) && self.routed_veth(pod).is_none()).then_some(veth)
    }

    /// Each address of each such pod, with that veth.
    pub fn cilium_addresses(self) -> impl Iterator<Item = (IpAddr, &'a Link)> {
        let carried = self.state.pods.iter().filter_map(move |pod| Some((pod, self.cilium_veth(pod)?)));
        carried.flat_map(|(pod, veth)| pod.addresses.iter().map(move |&address| (address, veth)))
    }

    /// Each address of each pod that the node routes for, with the device that the pod's packets enter the node by.
    pub fn routed_addresses(self) -> impl Iterator<Item = (IpAddr, &'a Link)> {
        let routed = self.state.pods.iter().filter_map(move |pod| Some((pod, self.routed_veth(pod)?)));
        let all = routed.flat_map(move |(pod, veth)| {
            let entry = veth.master.and_then(|master| self.state.node.link(master)).unwrap_or(veth);
            pod.addresses.iter().map(move |&address| (address, entry))
        });
        // A switch without an address, such as Open vSwitch's datapath, carries the packets past the node's routing.
        all.filter(move |(_, entry)| {
            let node = &self.state.node;
            entry.peer.is_some() || node.reachable_addresses().any(|own| node.holder_of(own) == Some(entry.index))
        })
    }
}

/// An attempt of `why` that has no flow to explain it.
pub enum ProbeCase<'a> {
    /// `event` is the latest warning among the pod's Kubernetes events.
    NoAddress {
        state: &'a NodeState,
        pod: &'a str,
        has_namespace: bool,
        event: Option<&'a str>,
    },
    /// None of these nodes saw the connection. They saw that many `others` to its target, and may have missed packets.
    NotArrived {
        attempt: &'a InboundAttempt,
        nodes: &'a [String],
        others: usize,
        has_gaps: bool,
    },
    NothingMatched {
        filter: &'a Filter,
        nodes: &'a [String],
    },
    /// The API server has reached the Service of a webhook.
    Webhook {
        service: &'a ObjectName,
        check: &'a WebhookCheck,
    },
    /// The pod or its veth went away before an answer came.
    PodGone,
    /// Only the socket tells what happened.
    Untraced {
        state: &'a NodeState,
        attempt: &'a AttemptStart,
        outcome: &'a SocketOutcome,
    },
    /// The name did not resolve. `replica` is the backend that got the last query, if the server has backends.
    Lookup {
        name: &'a str,
        server: Endpoint,
        replica: Option<&'a NamedAddress>,
        result: &'a Lookup,
    },
    /// Handshakes between these two keep needing another SYN.
    RepeatedSyns {
        from: IpAddr,
        to: IpAddr,
        connections: usize,
    },
}

/// A connection of `why` that has opened, with what was then tried over it.
pub struct CheckCase<'a> {
    pub state: &'a NodeState,
    /// `None` if its packets were not seen.
    pub flow: Option<&'a Flow>,
    /// The address that was asked for, and the backend if that is another.
    pub asked: Endpoint,
    pub server: NamedAddress,
    pub checks: &'a Checks,
    /// The proxy that has answered the handshake.
    pub proxy: Option<&'a Culprit>,
}

#[derive(Clone, Default)]
pub struct Checks {
    pub repeated_syns: u32,
    pub size: Option<SizeCheck>,
    pub web: Option<WebCheck>,
    pub dns: Option<DnsAnswer>,
}

impl CheckCase<'_> {
    pub fn web_failure(&self) -> Option<(WebStage, &WebFailure)> {
        self.checks.web.as_ref()?.failure.as_ref().map(|(stage, failure)| (*stage, failure))
    }

    pub fn landmarks(&self) -> Option<&Landmarks> {
        self.flow?.landmarks.as_deref()
    }

    /// How many bytes the server has sent beyond those that the client has acknowledged.
    pub fn missing_bytes(&self) -> Option<u32> {
        let ahead = self.landmarks()?.server_seq?.wrapping_sub(self.flow?.request.counts.ack?);
        // A FIN counts as one.
        (ahead as i32 > 1).then_some(ahead)
    }

    pub fn blame_server(&self, verdict: Verdict, stage: WebStage, problem: ApplicationProblem) -> Diagnosis {
        let culprit = Culprit::Application { server: self.server.clone(), stage, problem };
        // Behind a proxy, the proxy may have done it.
        let confidence = if self.proxy.is_some() { Confidence::Suspected } else { Confidence::Inferred };
        let note = if self.proxy.is_some() { Note::ThroughProxy } else { Note::NetworkIsFine };
        Diagnosis::new(verdict, confidence, culprit).note(note)
    }
}
