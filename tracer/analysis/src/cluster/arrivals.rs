//! The sizes of the packets that a node has received from each of the others.

use foldhash::HashMap;
use podpath_model::{Packet, PacketEvent, Point, Time};

use super::Member;

/// Keyed by the sending node, and by whether the packets were encapsulated. A list keeps each packet that is larger than
/// all later ones, so its times rise and its sizes fall.
#[derive(Default)]
pub struct Arrivals(HashMap<(usize, bool), Vec<(Time, u32)>>);

pub fn note(members: &mut [Member], node: usize, event: &PacketEvent) {
    let packet = &event.packet;
    if !matches!(event.point, Point::Receive(_)) || !members[node].analysis.state.is_at_uplink(event) {
        return;
    }
    let (source, _) = packet.wire_ends();
    let is_pod_traffic = |member: &Member| match packet.tunnel {
        Some(_) => member.analysis.state.node.holder_of(source).is_some(),
        None => member.analysis.state.pod_at(source).is_some(),
    };
    // The nodes' own traffic, such as the kubelet's, says little about a pod's.
    if let Some(sender) = members.iter().position(is_pod_traffic) {
        let sizes = members[node].arrivals.0.entry((sender, packet.tunnel.is_some())).or_default();
        let size = packet.wire_length().min(u16::MAX.into());
        sizes.truncate(sizes.partition_point(|&(_, earlier)| earlier > size));
        sizes.push((event.time, size));
    }
}

impl Arrivals {
    /// The largest packet from `sender` since `time`, among those that were encapsulated if `packet` is.
    pub fn largest_since(&self, time: Time, sender: usize, packet: &Packet) -> Option<u32> {
        self.0
            .get(&(sender, packet.tunnel.is_some()))?
            .iter()
            .find(|(arrived, _)| *arrived >= time)
            .map(|&(_, size)| size)
    }
}
