//! Sentences about a share of TCP's data that gets lost.

use podpath_analysis::{Loss, LossPattern, LossSign, PathFeature, flow::Direction};

use super::joined;

pub fn percent(per_mille: u64) -> String {
    format!("{}.{}%", per_mille / 10, per_mille % 10)
}

pub fn headline(loss: &Loss) -> String {
    let data = if loss.direction == Direction::Request { "requests" } else { "replies" };
    match loss.sign {
        LossSign::NeverArrived => format!("{} loss in {data}", percent(loss.per_mille.into())),
        LossSign::Retransmitted => format!("{} of {data} retransmitted", percent(loss.per_mille.into())),
        LossSign::CameLate => format!("{} of {data} came late", percent(loss.per_mille.into())),
    }
}

/// `nodes` go from the client's to the server's.
pub fn measured(loss: &Loss, nodes: &[String]) -> String {
    let (share, count, nodes) = (percent(loss.per_mille.into()), loss.retransmissions, joined(nodes, " and "));
    match loss.sign {
        LossSign::NeverArrived => {
            format!("{share} of the data got lost between {nodes}, which took {count} retransmissions.")
        }
        LossSign::Retransmitted => format!(
            "{share} of the data was sent again, in {count} retransmissions, and {nodes} dropped none of it. \
             The loss may also be on the way back, or the other host may only acknowledge late."
        ),
        LossSign::CameLate => format!(
            "{share} of the data reached {nodes} only after later data, in {count} packets. \
             It was lost before that node and sent again, or else overtaken."
        ),
    }
}

pub fn pattern(LossPattern { lossy_pairs, clean_pairs, shared }: &LossPattern) -> String {
    let feature = |feature: &PathFeature| match feature {
        PathFeature::Node(node) => format!("goes to the node {node}"),
        PathFeature::Zone(zone) => format!("goes to the zone {zone}"),
        PathFeature::Uplink(device) => format!("leaves by {device}"),
        PathFeature::Tunnel => "goes through the tunnel".to_owned(),
        PathFeature::LargePackets => "has large packets".to_owned(),
    };
    format!(
        "Only traffic that {} loses packets: {lossy_pairs} of the {} busy pairs of client and server.",
        joined(shared.iter().map(feature), " and "),
        lossy_pairs + clean_pairs
    )
}
