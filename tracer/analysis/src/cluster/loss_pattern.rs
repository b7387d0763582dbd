//! Finds what a node's lossy traffic has in common, that its clean traffic has not.

use std::net::IpAddr;

use podpath_model::{Kind, NodeState};

use super::Cluster;
use crate::{
    LossPattern, PathFeature,
    causes::packet_loss,
    flow::{Direction, Tally, Way},
};

/// With this many packets, loss at the least rate that is reported would have shown.
const ENOUGH_PACKETS: u64 = 500;
/// A pair that retransmits less than one packet in this many is clean.
const CLEAN_ONE_IN: u64 = 500;
const LARGE_BYTES: u64 = 1000;

/// The name of the node that has this address, or a pod with it.
pub fn node_of(cluster: &Cluster, address: IpAddr) -> Option<String> {
    let states = || cluster.members.iter().map(|member| &member.analysis.state);
    let api = &states().next()?.api_cache;
    let traced = states().find(|state| state.hosts(address)).map(|state| state.name.clone());
    let by_pod = || api.pod(api.holder(Kind::Pod, address)?)?.node.clone();
    traced.or_else(by_pod).or_else(|| Some(api.holder(Kind::Node, address)?.name.to_string()))
}

impl Cluster {
    /// Of the packets that this node sends. `None` unless there is clean traffic to compare with.
    pub(super) fn loss_pattern(&self, node: usize) -> Option<LossPattern> {
        let (state, traffic) = (&self.members[node].analysis.state, &self.members[node].analysis.flows.traffic);
        let (mut lossy, mut clean, zones) = (Vec::new(), Vec::new(), state.api_cache.zones());
        for (pair, direction, way) in traffic.leaving() {
            let tally = traffic.tally(pair, direction);
            let receiver = if direction == Direction::Request { pair.1.address } else { pair.0 };
            let features =
                |packet_bytes| self.features(state, (receiver, zones.get(&receiver).copied()), way, packet_bytes);
            if packet_loss::measure(direction, Some(tally), None).is_some() {
                lossy.push(features(tally.data.repeated / tally.retransmissions.max(1)));
            } else if is_clean(tally) {
                clean.push(features(tally.data.sent / tally.packets));
            }
        }
        let mut shared = lossy.first().filter(|_| !clean.is_empty())?.clone();
        shared.retain(|feature| {
            lossy.iter().all(|features| features.contains(feature))
                && !clean.iter().any(|features| features.contains(feature))
        });
        (!shared.is_empty()).then_some(LossPattern { lossy_pairs: lossy.len(), clean_pairs: clean.len(), shared })
    }

    fn features(
        &self,
        state: &NodeState,
        (receiver, zone): (IpAddr, Option<&str>),
        way: Way,
        packet_bytes: u64,
    ) -> Vec<PathFeature> {
        let by_tunnel = || way.tunnel_peer.map(|peer| node_of(self, peer).unwrap_or_else(|| peer.to_string()));
        let features = [
            node_of(self, receiver).or_else(by_tunnel).map(PathFeature::Node),
            zone.map(|zone| PathFeature::Zone(zone.to_owned())),
            Some(PathFeature::Uplink(state.device_name(state.node.id, way.uplink))),
            way.tunnel_peer.map(|_| PathFeature::Tunnel),
            (packet_bytes >= LARGE_BYTES).then_some(PathFeature::LargePackets),
        ];
        features.into_iter().flatten().collect()
    }
}

/// Bare acknowledgements are never sent again, so they show nothing.
fn is_clean(tally: Tally) -> bool {
    tally.packets >= ENOUGH_PACKETS
        && tally.data.sent >= tally.packets
        && tally.retransmissions * CLEAN_ONE_IN < tally.packets
}
