//! Lines recordings up by the packets that they share. Clocks count only where no packet does, and are believed only
//! if their kernels vouch for them.

use std::{hash::BuildHasher, time::Duration};

use foldhash::{HashMap, quality::FixedState};
use podpath_model::{Clock, Content, Header, NodeState, PacketEvent, Point, Record, Time};
use podpath_recording::{ReadError, Recording};

use crate::{ClockOffset, ClockSync};

const MAX_SAMPLES: usize = 100_000;
/// A finding does not wait long enough for a node that can be further off.
const MAX_CLOCK_ERROR: Duration = Duration::from_secs(2);

/// Packets that a node sent or received at its uplinks. If there are many, every node keeps the same share of hashes.
struct Crossings {
    /// By hash and by whether it was sent. `None` if there were several alike.
    times: HashMap<(u64, bool), Option<Time>>,
    highest_hash: u64,
    span: Option<std::ops::Range<Time>>,
}

impl Crossings {
    fn read(recording: &Recording) -> Result<Self, ReadError> {
        let (mut state, mut crossings) =
            (NodeState::default(), Self { times: HashMap::default(), highest_hash: u64::MAX, span: None });
        for record in recording.read()? {
            match record {
                Record::Packet(event) if state.is_at_uplink(&event) => crossings.note(&event),
                Record::Tick(time) => crossings.span.get_or_insert(time..time).end = time,
                _ => state.apply(&record),
            }
        }
        Ok(crossings)
    }

    fn note(&mut self, PacketEvent { packet, point, time, .. }: &PacketEvent) {
        let hasher = FixedState::default();
        let hash = match packet.content {
            // Its number alone tells it apart, even behind a load balancer's NAT.
            Content::Tcp(segment) if segment.syn => hasher.hash_one((segment, packet.ip_id)),
            Content::Tcp(segment) => hasher.hash_one((packet.tuple, segment.seq, segment.ack, packet.ip_id)),
            Content::EchoRequest { seq } | Content::EchoReply { seq } => {
                hasher.hash_one((packet.tuple, seq, packet.ip_id))
            }
            Content::Udp => hasher.hash_one((packet.tuple, packet.ip_id)),
            Content::IcmpError(_) => return,
        };
        if hash <= self.highest_hash && matches!(point, Point::Transmit(_) | Point::Receive(_)) {
            // A bond or a VLAN shows one packet at two devices.
            let is_again = |earlier: &Time| time.since(*earlier) < Duration::from_millis(10);
            let known = self.times.entry((hash, matches!(point, Point::Transmit(_)))).or_insert(Some(*time));
            *known = known.filter(is_again);
        }
        if self.times.len() > MAX_SAMPLES {
            self.highest_hash /= 2;
            self.times.retain(|&(hash, _), _| hash <= self.highest_hash);
        }
    }

    /// Nanoseconds from the other's clock to this one's.
    fn lead_over(&self, other: &Self) -> Option<i128> {
        let lead = |(&(hash, sent), time): (&(u64, bool), &Option<Time>)| {
            Some(i128::from((*time)?.0) - i128::from((*other.times.get(&(hash, !sent))?)?.0))
        };
        let mut leads: Vec<_> = self.times.iter().filter_map(lead).collect();
        let middle = leads.len().checked_sub(1)? / 2;
        Some(*leads.select_nth_unstable(middle).1)
    }
}

/// What the clocks say of the same, and why that can be believed.
fn lead_by_clocks(own: &Clock, other: &Clock) -> (i128, Option<ClockSync>) {
    if own.boot.is_some() && own.boot == other.boot {
        return (
            i128::from(other.uptime_nanoseconds) - i128::from(own.uptime_nanoseconds),
            Some(ClockSync::SameKernel),
        );
    }
    let error = own
        .max_error_milliseconds
        .zip(other.max_error_milliseconds)
        .map(|(a, b)| Duration::from_millis(u64::from(a) + u64::from(b)));
    (
        i128::from(other.unix_nanoseconds) - i128::from(own.unix_nanoseconds),
        error.filter(|&error| error <= MAX_CLOCK_ERROR).map(ClockSync::Synchronised),
    )
}

pub fn line_up(recordings: &[Recording]) -> Result<Vec<ClockOffset>, ReadError> {
    let crossings = recordings.iter().map(Crossings::read).collect::<Result<Vec<_>, _>>()?;
    Ok(place(&recordings.iter().map(|recording| &recording.header.clock).collect::<Vec<_>>(), crossings))
}

/// For nodes that are still recording, from their first tick on.
pub fn line_up_live(nodes: &[(Header, Time)]) -> Vec<ClockOffset> {
    let unread = |(_, start): &(_, Time)| Crossings {
        times: HashMap::default(),
        highest_hash: 0,
        span: Some(*start..Time(u64::MAX)),
    };
    place(&nodes.iter().map(|(header, _)| &header.clock).collect::<Vec<_>>(), nodes.iter().map(unread).collect())
}

fn place(clocks: &[&Clock], crossings: Vec<Crossings>) -> Vec<ClockOffset> {
    let count = clocks.len();
    let best_tie = |own: usize, other: usize| match crossings[own].lead_over(&crossings[other]) {
        Some(lead) => (lead, Some(ClockSync::Packets)),
        None => lead_by_clocks(clocks[own], clocks[other]),
    };
    let pairs: Vec<Vec<_>> = (0..count).map(|own| (0..count).map(|other| best_tie(own, other)).collect()).collect();
    // Each is placed by its surest tie to one that has been, and is then no surer about the rest than that one is.
    let (mut shifts, mut ties) = (vec![None; count], vec![vec![Some(ClockSync::Packets); count]; count]);
    shifts[0] = Some(0);
    loop {
        let placed: Vec<_> = (0..count).filter(|&node| shifts[node].is_some()).collect();
        let candidates = placed
            .iter()
            .flat_map(|&known| (0..count).map(move |new| (known, new)))
            .filter(|&(_, new)| shifts[new].is_none());
        let Some((known, new)) = candidates.min_by_key(|&(known, new)| doubt(pairs[known][new].1)) else { break };
        let (lead, tie) = pairs[known][new];
        shifts[new] = shifts[known].map(|shift| shift + lead);
        for other in placed {
            let weaker = std::cmp::max_by_key(tie, ties[known][other], |&tie| doubt(tie));
            (ties[new][other], ties[other][new]) = (weaker, weaker);
        }
    }
    let earliest = shifts.iter().flatten().min().copied().unwrap_or(0);
    let offset = |((shift, ties), crossings): ((Option<i128>, _), Crossings)| ClockOffset {
        shift: (shift.unwrap_or(0) - earliest).try_into().unwrap_or(i64::MAX),
        span: crossings.span.unwrap_or_default(),
        ties,
    };
    shifts.into_iter().zip(ties).zip(crossings).map(offset).collect()
}

fn doubt(tie: Option<ClockSync>) -> (bool, Option<Duration>, bool) {
    (tie.is_none(), tie.map(ClockSync::margin), tie != Some(ClockSync::Packets))
}
