//! What `check` asks of a node, and what the node answers. The plugin uploads its own build, so no other version of
//! podpath ever reads these.

use std::{
    net::{IpAddr, SocketAddr},
    time::Duration,
};

use serde::{Deserialize, Serialize};

/// Nothing serves "discard" any more, so a SYN to it gets a reset from the kernel, and no application sees it.
pub const CLOSED_PORT: u16 = 9;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Order {
    Describe,
    /// Opens a listener on each of these addresses, in the network namespace that has it.
    Listen(Vec<IpAddr>),
    Dial(Vec<Dial>),
}

/// Each list is in the order of the one that was asked about.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Reply {
    Described(Inventory),
    /// `None` where the pod has gone.
    Listening(Vec<Option<Listening>>),
    Dialled(Vec<Outcome>),
}

/// What a node has to test from, and what it knows to test against without the API.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Inventory {
    /// The node's own, those on the device of its default route first.
    pub addresses: Vec<IpAddr>,
    pub pods: Vec<LocalPod>,
    /// The causes that `doctor` finds there.
    pub faults: Vec<String>,
    pub dns: ServiceAddresses,
    pub api_server: ServiceAddresses,
    /// A few backends of Services that are on other nodes.
    pub other_pods: Vec<IpAddr>,
    /// A few of the nodes that its routes and tunnels lead to.
    pub other_nodes: Vec<IpAddr>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct ServiceAddresses {
    pub cluster_ips: Vec<SocketAddr>,
    pub backends: Vec<SocketAddr>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct LocalPod {
    pub label: String,
    /// At most one of each family.
    pub addresses: Vec<IpAddr>,
    /// The ENI's device number. The primary one has 0.
    pub eni: Option<u32>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Listening {
    pub port: u16,
    /// The first in the pod's `resolv.conf`, if that is set up for the cluster's DNS.
    pub dns_server: Option<IpAddr>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Dial {
    /// It stands for the network namespace that has it.
    pub from: IpAddr,
    pub probe: Probe,
    /// The tests of all nodes are spread over time, so that no server gets them in one burst.
    pub after: Duration,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Probe {
    /// A connection to a listener of podpath's own, with a full-size segment each way.
    Listener(SocketAddr),
    /// The same, or else a ping, since a node's firewall may well close a port that it does not know.
    Node(SocketAddr),
    /// A pod without such a listener gets a SYN to [`CLOSED_PORT`], and then a full-size ping.
    UnattendedPod(IpAddr),
    /// A node without one passes with a ping, or else with such a SYN.
    UnattendedNode(IpAddr),
    Handshake(SocketAddr),
    /// A handshake with the address that the pod's own DNS settings give for the name.
    Named {
        name: String,
        port: u16,
    },
    /// Each query comes from a new port, so that a Service can pick another replica.
    Dns {
        server: IpAddr,
        queries: u8,
    },
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Outcome {
    Passed {
        at_full_size: bool,
    },
    /// Some tries of it passed, and some did not.
    Lossy,
    Silent,
    /// With the socket's error, or the DNS server's code.
    Failed(String),
    LargeRequestLost,
    LargeReplyLost,
    /// It says nothing about the network, for this reason.
    NotMade(String),
}

impl Outcome {
    pub fn is_failure(&self) -> bool {
        !matches!(self, Self::Passed { .. } | Self::NotMade(_))
    }
}
