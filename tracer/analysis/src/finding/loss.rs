//! The share of TCP's data that gets lost.

use serde::Serialize;

use crate::flow::Direction;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
pub struct Loss {
    pub direction: Direction,
    pub per_mille: u32,
    /// How many the rate rests on.
    pub retransmissions: u64,
    pub sign: LossSign,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum LossSign {
    /// It left the sender's node, and the receiver's did not get it.
    NeverArrived,
    /// The sender sent it again. Its acknowledgement may have been lost instead.
    Retransmitted,
    /// It reached the receiver's node after later data. It may only have been overtaken.
    CameLate,
}

/// What sets a node's lossy pairs of client and server apart from those that lose nothing.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct LossPattern {
    pub lossy_pairs: usize,
    pub clean_pairs: usize,
    /// Every lossy pair has each of these, and no clean one.
    pub shared: Vec<PathFeature>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[serde(tag = "kind", content = "value", rename_all = "kebab-case")]
pub enum PathFeature {
    /// Its name, or else its address.
    Node(String),
    Zone(String),
    Uplink(String),
    Tunnel,
    LargePackets,
}
