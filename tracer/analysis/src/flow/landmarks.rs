//! The packets of a connection that `why` reasons from. Other flows do without them, to save memory.

use std::sync::Arc;

use podpath_model::{Content, Demand, Handshake, Packet};

use super::{Direction, End, Path};

/// More than a search for the path's MTU sends.
const MAX_SIZE_PROBES: usize = 64;

#[derive(Clone, Debug, Default)]
pub struct Landmarks {
    /// The first packet in each direction.
    pub request: Option<Arc<Path>>,
    pub reply: Option<Arc<Path>>,
    /// The first reset from the server's side.
    pub reset: Option<Arc<Path>>,
    /// The highest sequence number that a packet of the server's has started at.
    pub server_seq: Option<u32>,
    /// The latest of each size, from the client and as echoed by the server's node.
    pub size_probes: Vec<Arc<Path>>,
    pub echoes: Vec<Arc<Path>>,
    /// The MTU that an ICMP error has asked the server to keep to.
    pub server_mtu: Option<u32>,
}

/// `why` tests a size with a segment that ends where the connection's data begins. No TCP sends such a segment, apart
/// from a keep-alive of one byte.
pub fn is_size_probe(packet: &Packet, syn_seq: Option<u32>) -> bool {
    packet.payload > 1 && syn_seq.is_some_and(|seq| packet.seq_end() == Some(seq.wrapping_add(1)))
}

impl Landmarks {
    pub(super) fn note(&mut self, direction: Direction, path: &Arc<Path>) {
        let packet = &path.first().packet;
        let keep_first = |known: &mut Option<Arc<Path>>| {
            if known.as_ref().is_none_or(|known| known.journey == path.journey) {
                *known = Some(path.clone());
            }
        };
        match (direction, packet.content) {
            (_, Content::IcmpError(_)) => {}
            (Direction::Request, _) => keep_first(&mut self.request),
            (Direction::Reply, Content::Tcp(segment)) if segment.rst => keep_first(&mut self.reset),
            (Direction::Reply, content) => {
                keep_first(&mut self.reply);
                if let Content::Tcp(segment) = content
                    && self.server_seq.is_none_or(|known| segment.seq.wrapping_sub(known) as i32 > 0)
                {
                    self.server_seq = Some(segment.seq);
                }
            }
        }
    }

    /// Returns whether it has newly arrived.
    pub(super) fn note_size_probe(&mut self, direction: Direction, path: &Arc<Path>) -> bool {
        let known = if direction == Direction::Request { &mut self.size_probes } else { &mut self.echoes };
        let is_alike = |other: &Arc<Path>| other.first().packet.length == path.first().packet.length;
        let earlier = known.iter().find(|other| is_alike(other));
        // A free that was not tied to its packet says less than the packet's own path.
        if path.steps.len() == 1 && earlier.is_some() {
            return false;
        }
        let had_arrived = earlier.is_some_and(|earlier| earlier.journey == path.journey && earlier.end == End::Arrived);
        known.retain(|other| !is_alike(other));
        known.truncate(MAX_SIZE_PROBES - 1);
        known.push(path.clone());
        path.end == End::Arrived && !had_arrived
    }

    /// An echo ends where the server's data begins, which is what the probe acknowledges.
    pub fn is_echo(&self, packet: &Packet) -> bool {
        let acknowledged = self.size_probes.first().and_then(|probe| probe.first().packet.segment()?.ack);
        is_size_probe(packet, acknowledged.map(|ack| ack.wrapping_sub(1)))
    }

    pub fn size_probe(&self, length: u32) -> Option<&Arc<Path>> {
        self.size_probes.iter().find(|path| path.first().packet.length == length)
    }

    /// How to send the probe back from the namespace that it has arrived in.
    pub fn echo_of(&self, probe: &Path) -> Option<Demand> {
        let packet = &probe.last().packet;
        let too_much = self.server_mtu.map_or(0, |mtu| packet.length.saturating_sub(mtu));
        let handshake = Handshake {
            tuple: packet.tuple.reversed(),
            seq: packet.segment()?.ack?,
            ack: packet.seq_end()?,
            flow_label: 0,
        };
        Some(Demand::Echo { netns: probe.last_netns()?, handshake, payload: packet.payload.checked_sub(too_much)? })
    }
}
