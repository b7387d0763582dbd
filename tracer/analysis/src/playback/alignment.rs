//! Lines recordings up by the packets that they share. Clocks are used only where no packet is shared, and are trusted
//! only if their kernels say that they are synchronised.

use std::{hash::BuildHasher, ops::Range, time::Duration};

use foldhash::{HashMap, quality::FixedState};
use podpath_model::{Clock, Content, Header, NodeState, PacketEvent, Point, Record, Time};
use podpath_recording::{ReadError, Recording};

use crate::{ClockOffset, ClockSync};

const MAX_SAMPLES: usize = 100_000;
/// A finding does not wait long enough for a node whose clock can be further off.
const MAX_CLOCK_ERROR: Duration = Duration::from_secs(2);
/// A bond or a VLAN shows one packet at two devices, within this time.
const SAME_PACKET_WINDOW: Duration = Duration::from_millis(10);

/// The packets that a node sent or received at its uplinks.
struct UplinkPackets {
    /// By the packet's hash and by whether it was sent. `None` if several packets had that hash.
    times: HashMap<(u64, bool), Option<Time>>,
    /// When there are too many packets, those with higher hashes are left out. Other nodes then keep the same ones.
    highest_hash: u64,
    /// When the node was recording.
    span: Option<Range<Time>>,
}

impl UplinkPackets {
    fn new() -> Self {
        Self { times: HashMap::default(), highest_hash: u64::MAX, span: None }
    }

    fn read(recording: &Recording) -> Result<Self, ReadError> {
        let mut state = NodeState::default();
        let mut packets = Self::new();
        let mut reader = recording.read()?;
        for record in &mut reader {
            match record {
                Record::Packet(event) if state.is_at_uplink(&event) => packets.add(&event),
                Record::Tick(time) => packets.span.get_or_insert(time..time).end = time,
                _ => state.apply(&record),
            }
        }
        reader.check()?;
        Ok(packets)
    }

    fn add(&mut self, PacketEvent { packet, point, time, .. }: &PacketEvent) {
        let hasher = FixedState::default();
        let hash = match packet.content {
            // A SYN's sequence number identifies it, even behind a load balancer's NAT.
            Content::Tcp(segment) if segment.syn => hasher.hash_one((segment, packet.ip_id)),
            Content::Tcp(segment) => hasher.hash_one((packet.tuple, segment.seq, segment.ack, packet.ip_id)),
            Content::EchoRequest { seq } | Content::EchoReply { seq } => {
                hasher.hash_one((packet.tuple, seq, packet.ip_id))
            }
            Content::Udp => hasher.hash_one((packet.tuple, packet.ip_id)),
            Content::IcmpError(_) | Content::Opaque | Content::Fragment { .. } => return,
        };
        if hash <= self.highest_hash && matches!(point, Point::Transmit(_) | Point::Receive(_)) {
            let was_sent = matches!(point, Point::Transmit(_));
            let known = self.times.entry((hash, was_sent)).or_insert(Some(*time));
            *known = known.filter(|&earlier| time.since(earlier) < SAME_PACKET_WINDOW);
        }
        if self.times.len() > MAX_SAMPLES {
            self.highest_hash /= 2;
            self.times.retain(|&(hash, _), _| hash <= self.highest_hash);
        }
    }

    /// How many nanoseconds this node's clock is ahead of the other's: the median over the packets between them.
    fn lead_over(&self, other: &Self) -> Option<i128> {
        let lead = |(&(hash, was_sent), own_time): (&(u64, bool), &Option<Time>)| {
            let other_time = other.times.get(&(hash, !was_sent))?;
            Some(i128::from((*own_time)?.0) - i128::from((*other_time)?.0))
        };
        let mut leads: Vec<_> = self.times.iter().filter_map(lead).collect();
        let middle = leads.len().checked_sub(1)? / 2;
        Some(*leads.select_nth_unstable(middle).1)
    }
}

/// How far one node's clock is ahead of another's, and how that is known.
#[derive(Clone, Copy)]
struct Lead {
    nanoseconds: i128,
    /// `None` if it is only what the two wall clocks say.
    sync: Option<ClockSync>,
}

fn lead_by_clocks(own: &Clock, other: &Clock) -> Lead {
    if own.boot.is_some() && own.boot == other.boot {
        let nanoseconds = i128::from(other.uptime_nanoseconds) - i128::from(own.uptime_nanoseconds);
        return Lead { nanoseconds, sync: Some(ClockSync::SameKernel) };
    }
    let errors = own.max_error_milliseconds.zip(other.max_error_milliseconds);
    let error = errors.map(|(own, other)| Duration::from_millis(u64::from(own) + u64::from(other)));
    Lead {
        nanoseconds: i128::from(other.unix_nanoseconds) - i128::from(own.unix_nanoseconds),
        sync: error.filter(|&error| error <= MAX_CLOCK_ERROR).map(ClockSync::Synchronised),
    }
}

pub fn line_up(recordings: &[Recording]) -> Result<Vec<ClockOffset>, ReadError> {
    // The nodes of one file have kept each other's failing flows. A node that was recorded alone has not.
    let is_one_file = recordings.iter().all(|recording| recording.shares_file_with(&recordings[0]));
    let mut nodes = Vec::new();
    for recording in recordings {
        let mut packets = UplinkPackets::read(recording)?;
        if let Some(thinned) = recording.header.thinned
            && let Some(span) = &mut packets.span
        {
            span.start = span.start.max(if is_one_file { thinned.failures_from } else { thinned.all_flows_from });
        }
        nodes.push((&recording.header.clock, packets));
    }
    Ok(offsets(nodes))
}

/// For nodes that are still recording, from their first tick on.
pub fn line_up_live(nodes: &[(Header, Time)]) -> Vec<ClockOffset> {
    let unread = |start: Time| UplinkPackets { span: Some(start..Time(u64::MAX)), ..UplinkPackets::new() };
    offsets(nodes.iter().map(|(header, start)| (&header.clock, unread(*start))).collect())
}

/// Prim's algorithm: each node is placed by its surest lead from a node that has been placed.
fn offsets(nodes: Vec<(&Clock, UplinkPackets)>) -> Vec<ClockOffset> {
    let lead = |own: usize, other: usize| match nodes[own].1.lead_over(&nodes[other].1) {
        Some(nanoseconds) => Lead { nanoseconds, sync: Some(ClockSync::Packets) },
        None => lead_by_clocks(nodes[own].0, nodes[other].0),
    };
    let count = nodes.len();
    let mut shifts = vec![0; count];
    let mut syncs = vec![vec![Some(ClockSync::Packets); count]; count];
    let mut placed = vec![0];
    // Each node that is still to be placed, with the placed node that it is best known from, and that node's lead.
    let mut waiting: Vec<_> = (1..count).map(|node| (node, 0, lead(0, node))).collect();
    while let Some(surest) = (0..waiting.len()).min_by_key(|&index| uncertainty(waiting[index].2.sync)) {
        let (node, known, Lead { nanoseconds, sync }) = waiting.remove(surest);
        shifts[node] = shifts[known] + nanoseconds;
        // Two clocks are related only as surely as by the weakest step between them.
        for &other in &placed {
            let weakest = std::cmp::max_by_key(sync, syncs[known][other], |&sync| uncertainty(sync));
            syncs[node][other] = weakest;
            syncs[other][node] = weakest;
        }
        placed.push(node);
        for (other, best_known, best) in &mut waiting {
            let candidate = lead(node, *other);
            if uncertainty(candidate.sync) < uncertainty(best.sync) {
                *best_known = node;
                *best = candidate;
            }
        }
    }
    let earliest = shifts.iter().min().copied().unwrap_or(0);
    let offset = |((shift, ties), (_, packets)): ((i128, _), (_, UplinkPackets))| ClockOffset {
        shift: (shift - earliest).try_into().unwrap_or(i64::MAX),
        span: packets.span.unwrap_or_default(),
        ties,
    };
    shifts.into_iter().zip(syncs).zip(nodes).map(offset).collect()
}

/// Sorts the surest first.
fn uncertainty(sync: Option<ClockSync>) -> (bool, Option<Duration>, bool) {
    (sync.is_none(), sync.map(ClockSync::margin), sync != Some(ClockSync::Packets))
}

#[cfg(test)]
mod tests {
    use std::io::Write;

    use podpath_model::{Packet, Protocol, Thinned, testing::*};
    use podpath_recording::{Chunker, preamble};

    use super::*;

    const SECOND: i64 = 1_000_000_000;

    fn clock(started_second: u64, max_error_milliseconds: Option<u32>) -> Clock {
        Clock { unix_nanoseconds: started_second * SECOND as u64, max_error_milliseconds, ..Clock::default() }
    }

    /// Each is a point, a number that identifies the packet, and the second at which the node saw it.
    fn packets(seen: &[(Point, u32, u64)]) -> UplinkPackets {
        let mut packets = UplinkPackets::new();
        for (point, ip_id, second) in seen {
            let packet = Packet { ip_id: *ip_id, ..syn(tuple(Protocol::Tcp, "10.0.1.21:4000", "10.0.2.7:80")) };
            let time = Time(second * SECOND as u64);
            packets.add(&PacketEvent { time, ..event(NODE, UPLINK, point.clone(), packet) });
        }
        packets
    }

    fn shifts(offsets: &[ClockOffset]) -> Vec<i64> {
        offsets.iter().map(|offset| offset.shift / SECOND).collect()
    }

    #[test]
    fn shared_packets_win_over_clocks_and_one_late_packet_does_not_count() {
        let sender = packets(&[(TRANSMIT, 1, 10), (TRANSMIT, 2, 11), (TRANSMIT, 3, 12)]);
        let receiver = packets(&[(RECEIVE, 1, 3), (RECEIVE, 2, 4), (RECEIVE, 3, 40)]);
        let offsets = offsets(vec![(&clock(0, Some(1)), sender), (&clock(500, Some(1)), receiver)]);
        assert_eq!(shifts(&offsets), [0, 7]);
        assert_eq!(offsets[0].ties[1], Some(ClockSync::Packets));
    }

    #[test]
    fn a_thinned_part_counts_as_recorded_only_for_failures_of_the_same_file() {
        let thinned = Some(Thinned { all_flows_from: Time(50), failures_from: Time(20) });
        let open = |nodes: usize| {
            let mut file = tempfile::NamedTempFile::new().unwrap();
            file.write_all(&preamble(&vec![Header { thinned, ..Header::default() }; nodes])).unwrap();
            for node in 0..nodes {
                file.write_all(&Chunker::encode(node, [Record::Tick(Time(1)), Record::Tick(Time(90))])).unwrap();
            }
            Recording::open(file.path()).unwrap()
        };
        assert_eq!(line_up(&open(2)).unwrap()[1].span, Time(20)..Time(90));
        let apart: Vec<_> = open(1).into_iter().chain(open(1)).collect();
        assert_eq!(line_up(&apart).unwrap()[1].span, Time(50)..Time(90));
    }

    #[test]
    fn a_packet_that_looks_like_an_earlier_one_is_not_used() {
        let sender = packets(&[(TRANSMIT, 1, 10), (TRANSMIT, 1, 11)]);
        assert_eq!(sender.lead_over(&packets(&[(RECEIVE, 1, 3)])), None);
    }

    #[test]
    fn without_packets_clocks_are_trusted_only_as_far_as_their_kernels_say() {
        let sync_of = |first: Clock, second: Clock| {
            let offsets = offsets(vec![(&first, packets(&[])), (&second, packets(&[]))]);
            (shifts(&offsets), offsets[0].ties[1])
        };
        let synchronised = Some(ClockSync::Synchronised(Duration::from_millis(30)));
        assert_eq!(sync_of(clock(105, Some(10)), clock(100, Some(20))), (vec![5, 0], synchronised));
        assert_eq!(sync_of(clock(105, Some(10)), clock(100, Some(2000))), (vec![5, 0], None));
        assert_eq!(sync_of(clock(105, Some(10)), clock(100, None)), (vec![5, 0], None));
        let booted =
            |uptime: u64| Clock { uptime_nanoseconds: uptime * SECOND as u64, boot: Some(9), ..clock(0, None) };
        assert_eq!(sync_of(booted(50), booted(53)), (vec![0, 3], Some(ClockSync::SameKernel)));
    }

    #[test]
    fn a_node_is_placed_through_a_third_and_is_as_sure_as_the_weakest_step() {
        let offsets = offsets(vec![
            (&clock(0, None), packets(&[(TRANSMIT, 1, 10)])),
            (&clock(900, Some(5)), packets(&[(RECEIVE, 2, 1)])),
            (&clock(0, None), packets(&[(RECEIVE, 1, 8), (TRANSMIT, 2, 9)])),
            (&clock(904, Some(5)), packets(&[])),
        ]);
        assert_eq!(shifts(&offsets), [0, 10, 2, 14]);
        let (by_packets, by_clocks) =
            (Some(ClockSync::Packets), Some(ClockSync::Synchronised(Duration::from_millis(10))));
        assert_eq!(offsets[0].ties, [by_packets, by_packets, by_packets, by_clocks]);
    }
}
