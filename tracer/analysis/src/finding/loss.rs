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
