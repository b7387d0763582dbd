//! TCP gets through between two hosts, but only by sending more of its data again than chance would explain.

use std::net::IpAddr;

use super::{Cause, Class};
use crate::{
    Confidence, Culprit, Diagnosis, Loss, LossSign, Note, Task, Verdict,
    flow::{Direction, Tally},
};

pub static CAUSE: Cause = Cause::new("packet-loss", Class::Unexplained);

/// With this many, the rate is known to within about a third.
const MIN_RETRANSMISSIONS: u64 = 15;
/// Healthy TCP retransmits a little, after a late ACK or to find the path's capacity.
const MIN_PER_MILLE: u32 = 7;
/// One hiccup can make a sender repeat a whole window.
const MIN_SPELLS: u64 = 5;

/// Takes one direction's tally on the sender's node and on the receiver's, as far as they are traced.
pub fn measure(direction: Direction, at_sender: Option<Tally>, at_receiver: Option<Tally>) -> Option<Loss> {
    let tally = at_sender.or(at_receiver).filter(|tally| tally.spells >= MIN_SPELLS)?;
    let (lost, sign) = match (at_sender, at_receiver) {
        // What was sent again and filled no hole had arrived the first time.
        (Some(sent), Some(got)) => {
            let needless = got.data.repeated.saturating_sub(got.data.skipped);
            (sent.data.repeated.saturating_sub(needless), LossSign::NeverArrived)
        }
        (Some(sent), None) => (sent.data.repeated, LossSign::Retransmitted),
        (None, _) => (tally.data.skipped.min(tally.data.repeated), LossSign::CameLate),
    };
    let sent = if at_sender.is_some() { tally.data.sent } else { tally.data.sent.saturating_add(lost) };
    let per_mille = (1000.0 * lost as f64 / sent.max(1) as f64).round() as u32;
    let retransmissions =
        (tally.retransmissions as f64 * lost as f64 / tally.data.repeated.max(1) as f64).round() as u64;
    // Keep-alives and SYNs have a byte at most.
    let carries_data = lost > retransmissions.saturating_mul(2);
    (retransmissions >= MIN_RETRANSMISSIONS && per_mille >= MIN_PER_MILLE && carries_data).then_some(Loss {
        direction,
        per_mille,
        retransmissions,
        sign,
    })
}

/// `nodes` are those that were traced, and dropped none of it.
pub fn diagnose(loss: Loss, (from, to): (IpAddr, IpAddr), nodes: Vec<String>) -> Diagnosis {
    let is_placed = loss.sign == LossSign::NeverArrived;
    let confidence = if is_placed { Confidence::Inferred } else { Confidence::Suspected };
    let diagnosis = Diagnosis::new(Verdict::Degraded, confidence, Culprit::LossyPath { from, to })
        .note(Note::LossMeasured { loss, nodes })
        .quick_fix(Task::LookForSporadicLoss);
    match loss.sign {
        LossSign::NeverArrived => diagnosis,
        LossSign::Retransmitted => diagnosis.quick_fix(Task::TraceThere(to)),
        LossSign::CameLate => diagnosis.quick_fix(Task::TraceThere(from)),
    }
}

#[cfg(test)]
mod tests {
    use podpath_model::TcpData;

    use super::*;

    /// Of 1,000 segments of 100 bytes.
    fn tally(repeated: u64, skipped: u64) -> Option<Tally> {
        let data = TcpData { sent: 100_000, repeated: repeated * 100, skipped: skipped * 100 };
        Some(Tally { data, packets: 1000, retransmissions: repeated, spells: 10 })
    }

    fn rate(at_sender: Option<Tally>, at_receiver: Option<Tally>) -> Option<u32> {
        measure(Direction::Request, at_sender, at_receiver).map(|loss| loss.per_mille)
    }

    #[test]
    fn two_nodes_tell_lost_data_from_lost_acknowledgements() {
        assert_eq!(rate(tally(40, 0), tally(0, 0)), Some(40), "single segments were lost");
        assert_eq!(rate(tally(40, 0), tally(40, 40)), Some(40), "later segments showed the holes");
        assert_eq!(rate(tally(40, 0), tally(40, 0)), None, "all had arrived the first time");
    }

    #[test]
    fn a_few_retransmissions_keep_alives_and_duplicates_are_no_loss() {
        assert_eq!([rate(tally(20, 0), None), rate(tally(6, 0), None)], [Some(20), None]);
        assert_eq!([rate(None, tally(20, 20)), rate(None, tally(20, 0))], [Some(20), None]);
        let keep_alives = Tally {
            data: TcpData { sent: 50, repeated: 50, skipped: 0 },
            packets: 50,
            retransmissions: 50,
            spells: 50,
        };
        assert_eq!(rate(tally(40, 0).map(|burst| Tally { spells: 2, ..burst }), None), None);
        assert_eq!(rate(Some(keep_alives), None), None);
    }
}
