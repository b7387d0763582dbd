//! The board as rows, in order. It is made anew for every frame, from numbers alone.

use std::{num::NonZeroU32, time::Duration};

use foldhash::HashSet;
use podpath_analysis::FlowRef;

use super::{
    board::{Entry, FlowRows, Order},
    groups::{Initials, initials},
};

/// A group's flows, or just one.
#[derive(Clone, Copy, Default)]
pub struct Totals {
    /// The entry that stands for all: the oldest of those that are worst off, if possible with its path.
    pub lead: u32,
    /// Its state, whether it lacks its path, and its age, as one number that is lowest for the lead.
    rank: u64,
    class: u8,
    pub flows: u32,
    pub failing: u32,
    pub packets: u64,
    pub bytes: u64,
    pub retransmissions: u32,
    /// The longest.
    handshake_microseconds: u32,
}

const AGE_BITS: u32 = 40;

impl Totals {
    fn of(index: usize, FlowRef { id, node }: FlowRef, entry: &Entry) -> Self {
        let &Entry { state, has_paths, packets, bytes, retransmissions, handshake_microseconds, .. } = entry;
        Self {
            lead: index as u32,
            rank: (state as u64) << (AGE_BITS + 1)
                | u64::from(!has_paths) << AGE_BITS
                | ((id.number() << 7 | node as u64) % (1 << AGE_BITS)),
            class: state.class() as u8,
            flows: 1,
            failing: state.is_failing().into(),
            packets,
            bytes,
            retransmissions,
            handshake_microseconds: handshake_microseconds.map_or(0, NonZeroU32::get),
        }
    }

    fn add(&mut self, other: Self) {
        if other.rank < self.rank || self.flows == 0 {
            (self.lead, self.rank, self.class) = (other.lead, other.rank, other.class);
        }
        self.flows += other.flows;
        self.failing += other.failing;
        self.packets = self.packets.saturating_add(other.packets);
        self.bytes = self.bytes.saturating_add(other.bytes);
        self.retransmissions = self.retransmissions.saturating_add(other.retransmissions);
        self.handshake_microseconds = self.handshake_microseconds.max(other.handshake_microseconds);
    }

    pub fn place(&self, board: &FlowRows) -> FlowRef {
        *board.entries.get_index(self.lead as usize).expect("rows are made from the same board").0
    }

    pub fn handshake(&self) -> Option<Duration> {
        (self.handshake_microseconds > 0).then(|| Duration::from_micros(self.handshake_microseconds.into()))
    }

    /// The class of its state, what is sorted by, and the newest first.
    fn key(&self, order: Order, name: impl FnOnce() -> Initials) -> Key {
        let (class, youth) = (u128::from(self.class) << 120, u128::from(!self.rank % (1 << AGE_BITS)));
        let value = match order {
            Order::Newest => 0,
            Order::Packets => self.packets,
            Order::Bytes => self.bytes,
            Order::Retransmissions => self.retransmissions.into(),
            Order::Handshake => self.handshake_microseconds.into(),
            Order::Source | Order::Destination => {
                let name = name();
                let from = |start: usize| u128::from_be_bytes(std::array::from_fn(|index| name[start + index]));
                return (class | from(0) >> 8, from(10) << AGE_BITS | youth);
            }
        };
        (class | u128::from(!value) << AGE_BITS | youth, 0)
    }
}

type Key = (u128, u128);

#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Row {
    pub group: u32,
    /// An entry of a group that is open.
    pub member: Option<u32>,
}

#[derive(Default)]
pub struct Listing {
    pub rows: Vec<Row>,
    totals: Vec<Totals>,
    /// Each entry's group, or `u32::MAX`.
    pub groups_of_entries: Vec<u32>,
    /// Every group's number, in the order of the frame before, which is quick to sort again.
    sorted: Vec<(Key, u32)>,
    /// Of the flows that the search admits.
    pub flows: usize,
    pub failing: usize,
}

impl Listing {
    pub fn rebuild(&mut self, board: &FlowRows, open: &HashSet<u64>) {
        let (slots, order) = (&board.groups.slots, board.order);
        self.totals.clear();
        self.totals.resize(slots.len(), Totals::default());
        let mut is_open = vec![false; slots.len()];
        open.iter().filter_map(|&key| board.groups.number(key)).for_each(|group| is_open[group as usize] = true);
        let mut members = Vec::new();
        (self.flows, self.failing) = (0, 0);
        self.groups_of_entries.clear();
        for (index, (&place, entry)) in board.entries.iter().enumerate() {
            self.groups_of_entries.push(entry.group.unwrap_or(u32::MAX));
            let Some(group) = entry.group else { continue };
            let own = Totals::of(index, place, entry);
            (self.flows, self.failing) = (self.flows + 1, self.failing + own.failing as usize);
            self.totals[group as usize].add(own);
            if is_open[group as usize] {
                members.push((
                    group,
                    own.key(order, || initials(order.name(&entry.details.labels).as_bytes())),
                    index as u32,
                ));
            }
        }
        members.sort_unstable();

        let keys: Vec<_> =
            self.totals.iter().zip(slots).map(|(totals, group)| totals.key(order, || group.initials)).collect();
        self.sorted.retain(|&(_, group)| (group as usize) < slots.len());
        let mut moved: Vec<_> = (self.sorted.len()..slots.len()).map(|group| (keys[group], group as u32)).collect();
        let has_moved = self.sorted.extract_if(.., |(key, group)| *key != keys[*group as usize]);
        moved.extend(has_moved.map(|(_, group)| (keys[group as usize], group)));
        moved.sort_unstable();
        self.sorted.append(&mut moved);
        // It merges the two runs.
        self.sorted.sort();

        self.rows.clear();
        for &(_, group) in &self.sorted {
            let flows = slots[group as usize].flows;
            self.rows.extend((flows > 0).then_some(Row { group, member: None }));
            if flows > 1 && is_open[group as usize] {
                let own = members[members.partition_point(|member| member.0 < group)..]
                    .iter()
                    .take_while(|member| member.0 == group);
                self.rows.extend(own.map(|&(.., index)| Row { group, member: Some(index) }));
            }
        }
    }

    pub fn totals(&self, board: &FlowRows, row: Row) -> Totals {
        let member = row.member.and_then(|index| Some((index, board.entries.get_index(index as usize)?)));
        member.map_or(self.totals[row.group as usize], |(index, (&place, entry))| {
            Totals::of(index as usize, place, entry)
        })
    }
}
