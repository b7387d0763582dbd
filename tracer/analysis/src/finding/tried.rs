//! What `why` has tried, beside the one connection that its finding is about.

use std::time::Duration;

use podpath_model::{DnsAnswer, Endpoint, ObjectName, SizeCheck, WebCheck};
use serde::Serialize;

use super::{Device, Hop, Mesh, NamedAddress, PacketKind, Verdict};
use crate::{Cause, flow::Direction};

#[derive(Clone, Debug, Default)]
pub struct Tried {
    /// The worst first.
    pub backends: Vec<TriedBackend>,
    /// How many the target has, if only some were tried.
    pub listed_backends: Option<u32>,
    /// The answers that resolving the target's name got, in order.
    pub names: Vec<DnsAnswer>,
    /// From the first packet to its answer.
    pub connect_time: Option<Duration>,
    pub size: Option<SizeCheck>,
    pub web: Option<WebCheck>,
    /// Empty unless the client's pod has a proxy.
    pub legs: Vec<Leg>,
    /// Empty unless the test was repeated.
    pub hop_stats: Vec<HopStats>,
    /// A packet of the same connection that left the node by another way than the finding's.
    pub other_path: Option<(PacketKind, Vec<Hop>)>,
    pub sent: Sent,
}

#[derive(Clone, Debug)]
pub struct TriedBackend {
    pub address: Endpoint,
    pub pod: Option<ObjectName>,
    pub node: Option<String>,
    pub zone: Option<String>,
    /// Of its worst attempt. `None` if the test ended before any had a result.
    pub result: Option<(Verdict, &'static Cause)>,
    /// An HTTP status, or the code of a DNS answer.
    pub answer: Option<String>,
    /// The median of its connect times.
    pub time: Option<Duration>,
    pub answered: u64,
    pub failed: u64,
}

/// A connection that stands in for a part of the application's.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum LegKind {
    /// From the application to the proxy in its pod.
    ToProxy,
    /// The one that the proxy makes in turn.
    ProxysOwn,
    /// podpath's, as the user or with the mark that the pod's rules leave alone.
    PastProxy,
    /// A DNS server's own query for a name outside the cluster.
    Upstream,
}

#[derive(Clone, Debug)]
pub struct Leg {
    pub kind: LegKind,
    pub mesh: Option<Mesh>,
    pub to: NamedAddress,
    pub was_answered: bool,
    pub verdict: Verdict,
}

/// How the first packets of repeated connections, and their answers, have fared at one device.
#[derive(Clone, Debug)]
pub struct HopStats {
    pub direction: Direction,
    pub place: String,
    pub device: Device,
    pub is_out: bool,
    /// Of the packets that were sent, the share that did not get this far.
    pub loss: f64,
    /// Since the packet was sent: the best, the median and the worst.
    pub times: Option<[Duration; 3]>,
}

#[derive(Clone, Copy, Debug, Default, Serialize)]
pub struct Sent {
    pub connections: u32,
    /// The most that one server got.
    pub most_to_one: u32,
    /// How many of the connections carried a GET.
    pub requests: u32,
    /// How many carried packets that test a size, of which the application gets nothing.
    pub size_tests: u32,
    pub dns_queries: u32,
    pub udp_packets: u32,
    pub pings: u32,
}
