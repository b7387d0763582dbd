//! How much TCP data each client and server have exchanged lately, and how much of it went wrong.

use std::{net::IpAddr, time::Duration};

use foldhash::{HashMap, HashMapExt};
use podpath_model::{Counts, Endpoint, IfIndex, Protocol, TcpData, Time};

use super::{Direction, End, FailureKind, Flow, FlowId, history::Side};
use crate::prefetch::prefetch;

/// The tallies cover one to two of these.
const PERIOD: Duration = Duration::from_secs(30);
const SPELL: Duration = Duration::from_millis(500);
const MAX_PAIRS: usize = 20_000;

/// A client's address, and the server after any DNAT.
pub type Pair = (IpAddr, Endpoint);

#[derive(Clone, Copy, Debug, Default)]
pub struct Tally {
    pub data: TcpData,
    pub packets: u64,
    pub retransmissions: u64,
    /// In how many half seconds they came.
    pub spells: u64,
}

impl Tally {
    /// An older recording has only the number of retransmissions, which are then taken to be of average size.
    fn of(counts: &Counts) -> Self {
        let retransmissions = u64::from(counts.retransmissions);
        let repeated = retransmissions.saturating_mul(counts.bytes / counts.packets.max(1));
        let data =
            if counts.data.sent > 0 { counts.data } else { TcpData { sent: counts.bytes, repeated, skipped: 0 } };
        Self { data, packets: counts.packets, retransmissions, spells: 0 }
    }

    fn combine(self, other: Self, operation: impl Fn(u64, u64) -> u64 + Copy) -> Self {
        Self {
            data: self.data.combine(other.data, operation),
            packets: operation(self.packets, other.packets),
            retransmissions: operation(self.retransmissions, other.retransmissions),
            spells: operation(self.spells, other.spells),
        }
    }
}

/// How the packets of one direction leave the node.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Way {
    pub uplink: IfIndex,
    /// The far end of their tunnel.
    pub tunnel_peer: Option<IpAddr>,
}

/// What one side of a flow has sent since it was last noted, and how it left.
type Addition = (Tally, Option<Way>);

#[derive(Default)]
struct Running {
    tally: Tally,
    last_spell: Option<Time>,
    way: Option<Way>,
}

impl Way {
    fn of(side: &Side) -> Option<Self> {
        let sent = side.path.as_ref().filter(|path| path.end == End::Left)?.last();
        Some(Self { uplink: sent.device?, tunnel_peer: sent.packet.tunnel.map(|outer| outer.dst.address) })
    }
}

#[derive(Default)]
pub struct Traffic {
    /// This period's and the last one's, each with the request's tally and the reply's.
    periods: [HashMap<Pair, [Running; 2]>; 2],
    period_start: Time,
    uncommitted: Vec<(Pair, FlowId, [Addition; 2])>,
    /// The pairs that have had a retransmission since they were last taken, each with the flow of the latest.
    troubled: HashMap<Pair, FlowId>,
}

impl Flow {
    pub fn pair(&self) -> Pair {
        (self.tuple.src.address, self.destination())
    }
}

impl Traffic {
    /// Adds what the flow has sent since the last call.
    pub(super) fn note(&mut self, flow: &mut Flow, now: Time) {
        if flow.tuple.protocol != Protocol::Tcp {
            return;
        }
        if now.since(self.period_start) >= PERIOD {
            let pairs = self.periods[0].len();
            self.periods = [HashMap::with_capacity(pairs), std::mem::take(&mut self.periods[0])];
            self.period_start = now;
        }
        // A handshake alone says nothing about loss, and is added with the packets after it.
        let is_handshake = |side: &Side| side.counts.packets <= 1 && side.counts.data.sent == 0;
        if flow.first_seq.is_some() && is_handshake(&flow.request) && is_handshake(&flow.reply) {
            return;
        }
        let totals = [&flow.request.counts, &flow.reply.counts].map(Tally::of);
        let noted = std::mem::replace(&mut flow.tallied, totals);
        // Those have findings of their own.
        let has_failed =
            flow.failure.as_ref().is_some_and(|failure| !failure.is_over || failure.kind == FailureKind::Dropped);
        if !has_failed && flow.symptom().is_none() && flow.reply.last_packet.is_some() {
            let added = |side: usize| totals[side].combine(noted[side], u64::saturating_sub);
            let sides = [(added(0), Way::of(&flow.request)), (added(1), Way::of(&flow.reply))];
            self.uncommitted.push((flow.pair(), flow.id, sides));
        }
    }

    /// Adds what has been noted. In a pass of its own, the CPU can wait for several of these cold entries at once.
    pub(super) fn commit(&mut self, now: Time) {
        let current = &mut self.periods[0];
        self.uncommitted.iter().filter_map(|(pair, ..)| current.get(pair)).for_each(prefetch);
        for (pair, id, sides) in self.uncommitted.drain(..) {
            if current.len() >= MAX_PAIRS && !current.contains_key(&pair) {
                continue;
            }
            for (running, (added, way)) in current.entry(pair).or_default().iter_mut().zip(sides) {
                running.way = running.way.or(way);
                running.tally = running.tally.combine(added, u64::saturating_add);
                if added.retransmissions == 0 {
                    continue;
                }
                if running.last_spell.is_none_or(|start| now.since(start) >= SPELL) {
                    running.last_spell = Some(now);
                    running.tally.spells += 1;
                }
                if self.troubled.len() < MAX_PAIRS {
                    self.troubled.insert(pair, id);
                }
            }
        }
    }

    pub fn tally(&self, pair: Pair, direction: Direction) -> Tally {
        let tallies = self.periods.iter().filter_map(|period| period.get(&pair));
        tallies
            .fold(Tally::default(), |sum, tallies| sum.combine(tallies[direction as usize].tally, u64::saturating_add))
    }

    /// Each direction of each pair whose packets have left the node in this period or the last.
    pub fn leaving(&self) -> impl Iterator<Item = (Pair, Direction, Way)> {
        let [current, last] = &self.periods;
        let pairs = current.iter().chain(last.iter().filter(|(pair, _)| !current.contains_key(pair)));
        pairs.flat_map(|(&pair, running)| {
            let directions = [Direction::Request, Direction::Reply].into_iter();
            directions.filter_map(move |direction| Some((pair, direction, running[direction as usize].way?)))
        })
    }

    /// One flow of each pair that has had a retransmission since the last call, oldest first.
    pub fn take_troubled(&mut self) -> Vec<FlowId> {
        let mut flows: Vec<_> = self.troubled.drain().map(|(_, id)| id).collect();
        flows.sort_unstable();
        flows
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_full_table_goes_on_tallying_the_pairs_that_it_has() {
        let address = IpAddr::from([10, 0, 0, 1]);
        let pair = |port: usize| (address, Endpoint { address, port: port as u16 });
        let one_packet = |port| (pair(port), FlowId(1), [(Tally { packets: 1, ..Tally::default() }, None); 2]);
        let uncommitted = (0..=MAX_PAIRS).chain([0]).map(one_packet).collect();
        let mut traffic = Traffic { uncommitted, ..Traffic::default() };
        traffic.commit(Time::default());
        assert_eq!([0, MAX_PAIRS].map(|port| traffic.tally(pair(port), Direction::Request).packets), [2, 0]);
    }
}
