//! The board as rows, in order. It is made anew for every frame, from numbers alone.

use std::time::Duration;

use foldhash::HashSet;

use super::board::{Board, Entry, Labels, State};
use crate::diagnose::FlowRef;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Order {
    #[default]
    Newest,
    Packets,
    Bytes,
    Retransmissions,
    Handshake,
    Source,
    Destination,
}

/// A group's flows, or just one.
#[derive(Clone, Copy)]
pub struct Totals {
    /// The entry that stands for all: the oldest of those that are worst off.
    pub lead: u32,
    rank: (State, FlowRef),
    pub flows: u32,
    pub failing: u32,
    pub packets: u64,
    pub bytes: u64,
    pub retransmissions: u32,
    /// The longest.
    pub handshake: Option<Duration>,
}

impl Totals {
    fn of(index: usize, place: FlowRef, entry: &Entry) -> Self {
        let &Entry { state, packets, bytes, retransmissions, handshake, .. } = entry;
        Self {
            lead: index as u32,
            rank: (state, place),
            flows: 1,
            failing: state.is_failing().into(),
            packets,
            bytes,
            retransmissions,
            handshake,
        }
    }

    fn add(&mut self, other: Self) {
        if other.rank < self.rank {
            (self.lead, self.rank) = (other.lead, other.rank);
        }
        self.flows += other.flows;
        self.failing += other.failing;
        self.packets = self.packets.saturating_add(other.packets);
        self.bytes = self.bytes.saturating_add(other.bytes);
        self.retransmissions = self.retransmissions.saturating_add(other.retransmissions);
        self.handshake = self.handshake.max(other.handshake);
    }

    pub fn place(&self) -> FlowRef {
        self.rank.1
    }

    /// The lowest comes first.
    fn key(&self, board: &Board, order: Order) -> Key {
        let name = |name: fn(&Labels) -> &str| name(&board.entries[self.lead as usize].labels);
        let value = match order {
            Order::Newest => return Key::new(self, &[]),
            Order::Packets => !self.packets,
            Order::Bytes => !self.bytes,
            Order::Retransmissions => !u64::from(self.retransmissions),
            Order::Handshake => !(self.handshake.unwrap_or_default().as_nanos() as u64),
            Order::Source => return Key::new(self, name(|labels| &labels.source).as_bytes()),
            Order::Destination => return Key::new(self, name(|labels| &labels.destination).as_bytes()),
        };
        Key::new(self, &value.to_be_bytes())
    }
}

/// The class of the state, the first 26 bytes of what is sorted by, and the flow's age.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Key([u64; 4]);

impl Key {
    fn new(totals: &Totals, value: &[u8]) -> Self {
        let (mut bytes, (state, FlowRef { id, node })) = ([0; 32], totals.rank);
        bytes[24..].copy_from_slice(&(!(id.number() << 7 | node as u64)).to_be_bytes());
        bytes[1..27].fill(0);
        bytes[1..27].iter_mut().zip(value).for_each(|(slot, byte)| *slot = *byte);
        bytes[0] = state.class() as u8;
        Self(std::array::from_fn(|word| u64::from_be_bytes(std::array::from_fn(|byte| bytes[word * 8 + byte]))))
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Row {
    pub group: u32,
    /// An entry of a group that is open.
    pub member: Option<u32>,
}

#[derive(Default)]
pub struct Listing {
    pub rows: Vec<Row>,
    totals: Vec<Option<Totals>>,
    /// Of the flows that the search admits.
    pub flows: usize,
    pub failing: usize,
}

impl Listing {
    pub fn rebuild(&mut self, board: &Board, order: Order, open: &HashSet<u64>) {
        self.totals.clear();
        self.totals.resize(board.groups.len(), None);
        let mut is_open = vec![false; board.groups.len()];
        open.iter().filter_map(|key| board.groups.get_index_of(key)).for_each(|group| is_open[group] = true);
        let mut members = Vec::new();
        (self.flows, self.failing) = (0, 0);
        for (index, (&place, entry)) in board.entries.iter().enumerate() {
            let Some(group) = entry.group else { continue };
            let own = Totals::of(index, place, entry);
            (self.flows, self.failing) = (self.flows + 1, self.failing + own.failing as usize);
            match &mut self.totals[group as usize] {
                Some(totals) => totals.add(own),
                first => *first = Some(own),
            }
            members.extend(is_open[group as usize].then(|| (group, index as u32, own.key(board, order))));
        }
        members.sort_unstable_by_key(|&(group, _, key)| (group, key));
        let groups = self.totals.iter().enumerate();
        let mut groups: Vec<_> =
            groups.filter_map(|(group, totals)| Some((totals.as_ref()?.key(board, order), group as u32))).collect();
        groups.sort_unstable_by_key(|&(key, _)| key);
        self.rows.clear();
        for (_, group) in groups {
            self.rows.push(Row { group, member: None });
            if is_open[group as usize] && self.totals[group as usize].is_some_and(|totals| totals.flows > 1) {
                let own = members[members.partition_point(|member| member.0 < group)..]
                    .iter()
                    .take_while(|member| member.0 == group);
                self.rows.extend(own.map(|&(_, index, _)| Row { group, member: Some(index) }));
            }
        }
    }

    pub fn totals(&self, board: &Board, row: Row) -> Totals {
        let of_member = |index: u32| {
            board.entries.get_index(index as usize).map(|(&place, entry)| Totals::of(index as usize, place, entry))
        };
        row.member.map_or(self.totals[row.group as usize], of_member).expect("rows are made from the same board")
    }
}
