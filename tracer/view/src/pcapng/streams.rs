//! Keeps Wireshark from finding TCP faults that did not happen.
//!
//! It takes each frame for a packet on one wire, and expects them all. A recording has some packets several times and
//! most not at all. Wireshark leaves a frame alone if the capture ends after its ports, so such frames are cut there.

use foldhash::HashMap;
use podpath_model::{Packet, PacketEvent, Tuple};

/// Forgetting a stream only makes its later frames short.
const MAX_STREAMS: usize = 200_000;

/// What Wireshark has seen of one direction.
#[derive(Clone, Copy)]
struct Stream {
    first_seq: u32,
    next_seq: u32,
    /// A recording has no window, so a second bare ACK of the same bytes would count as a duplicate.
    ack: Option<u32>,
    /// The node that showed it first, and the one point there whose repeats are shown.
    point: u64,
}

#[derive(Default)]
pub struct Streams(HashMap<Tuple, Stream>);

impl Streams {
    /// Whether the frame may have its whole TCP header. `point` is the same for the events of one hook at one device.
    pub fn can_show(&mut self, event: &PacketEvent, point: u64) -> bool {
        let packet: &Packet = &event.packet;
        let Some((segment, end)) = packet.segment().zip(packet.seq_end()) else { return true };
        let (own, other) = (self.0.get(&packet.tuple).copied(), self.0.get(&packet.tuple.reversed()).copied());
        let is_at_most = |one: u32, other: u32| other.wrapping_sub(one) as i32 >= 0;
        let acks_what_was_shown = segment.ack.zip(other).is_none_or(|(ack, other)| is_at_most(ack, other.next_seq));
        let own = own.filter(|own| !segment.syn || own.first_seq == segment.seq);
        let fits = match own {
            None => segment.syn,
            Some(own) if own.point != point => false,
            Some(own) if event.repeat => is_at_most(end, own.next_seq),
            Some(own) => segment.seq == own.next_seq && (end != segment.seq || segment.rst || segment.ack != own.ack),
        };
        if !(fits && acks_what_was_shown) {
            return false;
        }
        if self.0.len() >= MAX_STREAMS {
            self.0.clear();
        }
        if own.is_none() && segment.opens() {
            self.0.remove(&packet.tuple.reversed());
        }
        let known = own.unwrap_or(Stream { first_seq: segment.seq, next_seq: end, ack: None, point });
        let next_seq = if event.repeat { known.next_seq } else { end };
        self.0.insert(packet.tuple, Stream { next_seq, ack: segment.ack, ..known });
        true
    }
}

/// What a frame that is cut short no longer shows.
pub fn describe(event: &PacketEvent) -> Option<String> {
    let segment = event.packet.segment()?;
    let flags = [(segment.syn, "SYN "), (segment.fin, "FIN "), (segment.rst, "RST ")];
    let flags: String = flags.into_iter().filter_map(|(is_set, name)| is_set.then_some(name)).collect();
    let ack = segment.ack.map(|ack| format!(" ack={ack}")).unwrap_or_default();
    let repeat = if event.repeat { ", a retransmission" } else { "" };
    Some(format!("{flags}seq={}{ack} len={}{repeat}", segment.seq, event.packet.payload))
}
