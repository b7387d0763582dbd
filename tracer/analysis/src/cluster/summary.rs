//! A connection in a report's list of flows.

use podpath_model::{Endpoint, Protocol};
use serde::Serialize;
use smallvec::SmallVec;

use super::{Cluster, FlowRef};
use crate::{
    Address, Cause, Destination, Finding, Host,
    finding::as_text,
    flow::{Flow, Health},
};

#[derive(Debug, Serialize)]
pub struct FlowSummary {
    pub source: Host,
    pub destination: Destination,
    pub protocol: Protocol,
    #[serde(serialize_with = "as_text")]
    pub src: Endpoint,
    #[serde(serialize_with = "as_text")]
    pub dst: Endpoint,
    pub backend: Option<Host>,
    pub state: Health,
    pub cause: Option<&'static Cause>,
    /// More than one for a sum.
    pub connections: u64,
    pub packets: u64,
    pub bytes: u64,
    pub retransmissions: u32,
    pub dropped: u64,
    pub handshake_microseconds: Option<u64>,
    pub first_byte_microseconds: Option<u64>,
    pub nodes: SmallVec<[String; 1]>,
}

impl Cluster {
    /// The flows that have not expired, oldest first.
    pub fn summaries(&self) -> impl Iterator<Item = FlowSummary> {
        let mut flows: Vec<_> = self.listed_flows().collect();
        flows.sort_unstable_by_key(|(flow_ref, _)| *flow_ref);
        flows
            .into_iter()
            .map(|(flow_ref, flow)| self.summarise(flow_ref, flow, self.failure_of(flow_ref).map(|finding| &**finding)))
    }

    /// A flow that looks healthy on its first node has failed if it has on the next node.
    pub fn health(&self, flow_ref: FlowRef, flow: &Flow) -> Health {
        let onward =
            self.links.of(flow_ref).downstream.and_then(|next| self.flow(next)).filter(|next| next.has_had_trouble());
        onward.map_or(flow.health(), |next| next.health().min(flow.health()))
    }

    /// The pod that the request goes to in the end, or else the address that NAT gave it.
    pub fn backend(&self, flow_ref: FlowRef, flow: &Flow) -> Option<Host> {
        let last = self.links.of(flow_ref).downstream.and_then(|next| self.flow(next)).unwrap_or(flow);
        let name = last.parties.backend.as_ref().filter(|_| flow.backend.is_some() || flow.parties.backend.is_none());
        name.cloned()
            .map(Host::Pod)
            .or_else(|| Some(Host::Unnamed(Address::of(last.backend.or(flow.backend)?, flow.tuple.protocol))))
    }

    pub(super) fn summarise(&self, flow_ref: FlowRef, flow: &Flow, finding: Option<&Finding>) -> FlowSummary {
        let state_of = |flow_ref: FlowRef| &self.members[flow_ref.node].analysis.state;
        let chain = self.links.chain(flow_ref, self.members.len());
        FlowSummary {
            source: flow.source(state_of(flow_ref)),
            destination: flow.asked_for(),
            protocol: flow.tuple.protocol,
            src: flow.tuple.src,
            dst: flow.tuple.dst,
            backend: self.backend(flow_ref, flow),
            state: self.health(flow_ref, flow),
            cause: finding.map(|finding| finding.cause),
            connections: flow.connections(),
            packets: flow.packets(),
            bytes: flow.bytes(),
            retransmissions: flow.retransmissions(),
            dropped: chain
                .iter()
                .filter(|&&other| other != flow_ref)
                .filter_map(|&other| self.flow(other))
                .fold(flow.dropped.packets, |sum, other| sum.saturating_add(other.dropped.packets)),
            handshake_microseconds: flow.handshake.map(|time| time.as_micros() as u64),
            first_byte_microseconds: flow.first_byte().map(|time| time.as_micros() as u64),
            nodes: chain.into_iter().map(|flow_ref| state_of(flow_ref).name.clone()).collect(),
        }
    }
}
