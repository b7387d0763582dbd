//! Sentences about a share of TCP's data that gets lost.

use podpath_analysis::{Loss, LossSign, flow::Direction};

use super::joined;

fn percent(loss: &Loss) -> String {
    format!("{}.{}%", loss.per_mille / 10, loss.per_mille % 10)
}

pub fn headline(loss: &Loss) -> String {
    let data = if loss.direction == Direction::Request { "requests" } else { "replies" };
    match loss.sign {
        LossSign::NeverArrived => format!("{} loss in {data}", percent(loss)),
        LossSign::Retransmitted => format!("{} of {data} retransmitted", percent(loss)),
        LossSign::CameLate => format!("{} of {data} came late", percent(loss)),
    }
}

/// `nodes` go from the client's to the server's.
pub fn measured(loss: &Loss, nodes: &[String]) -> String {
    let (share, count, nodes) = (percent(loss), loss.retransmissions, joined(nodes, " and "));
    match loss.sign {
        LossSign::NeverArrived => {
            format!("{share} of the data got lost between {nodes}, which took {count} retransmissions.")
        }
        LossSign::Retransmitted => format!(
            "{share} of the data was sent again, in {count} retransmissions, and {nodes} dropped none of it. \
             The loss may also be on the way back, or on the other host."
        ),
        LossSign::CameLate => format!(
            "{share} of the data reached {nodes} only after later data, in {count} packets. \
             It was lost before that node and sent again, or else overtaken."
        ),
    }
}
