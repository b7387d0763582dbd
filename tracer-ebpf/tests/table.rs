//! The counters' table keeps what is in use, and forgets what has been idle longest.

use std::{
    cell::{RefCell, UnsafeCell},
    collections::HashMap,
};

use podpath_ebpf::{
    headers::{Address, Tuple},
    key::EndpointHashes,
    table::{Bucket, Entry, Table, WAYS},
};

const PLACES: u32 = 1 << 16;
const SECOND: u64 = 1_000_000_000;
const LASTING: u64 = 1000;

struct InMemory {
    buckets: Vec<UnsafeCell<Bucket>>,
    entries: Vec<UnsafeCell<Entry>>,
    /// The packets of each key that was handed over.
    evicted: RefCell<HashMap<u64, u64>>,
}

// SAFETY: the vectors never move their elements.
unsafe impl Table for InMemory {
    fn bucket_mask(&self) -> u32 {
        self.buckets.len() as u32 - 1
    }

    fn bucket(&self, index: u32) -> Option<*mut Bucket> {
        self.buckets.get(index as usize).map(UnsafeCell::get)
    }

    fn entry(&self, place: u32) -> Option<*mut Entry> {
        self.entries.get(place as usize).map(UnsafeCell::get)
    }

    fn evict_unread(&self, entry: &Entry) {
        self.evicted.borrow_mut().insert(entry.key, entry.counter.packets);
    }
}

impl InMemory {
    fn new(places: u32) -> Self {
        fn zeroed<T: bytemuck::Zeroable>(count: u32) -> Vec<UnsafeCell<T>> {
            (0..count).map(|_| T::zeroed().into()).collect()
        }
        Self { buckets: zeroed(places / WAYS), entries: zeroed(places), evicted: RefCell::default() }
    }

    fn count(&mut self, key: u64, now: u64) {
        let place = self.find_or_insert(key, now).expect("no other CPU is in the way");
        self.entries[place as usize].get_mut().counter.packets += 1;
    }

    fn packets(&self, key: u64) -> Option<u64> {
        // SAFETY: the table has just given the pointer.
        self.find(key).map(|counter| unsafe { (*counter).packets })
    }
}

/// Real keys come from tuples that differ in a few bits.
fn key(number: u64) -> u64 {
    let [src, dst] = [[10, 0, 1, (number >> 14) as u8], [172, 20, 0, 1]].map(Address::v4);
    let tuple = Tuple { src, dst, src_port: 32_768 + (number & 0x3fff) as u16, dst_port: 443, protocol: 6 };
    EndpointHashes::of(&tuple, 0x1234_5678_9abc_def1).counter([4_026_531_840, 7, 1, 0])
}

#[test]
fn a_table_that_is_three_quarters_full_has_lost_nothing() {
    let (mut table, numbers) = (InMemory::new(PLACES), 0..u64::from(PLACES) * 3 / 4);
    for number in numbers.clone().chain(numbers.clone()) {
        table.count(key(number), SECOND);
    }
    assert_eq!(numbers.filter(|&number| table.packets(key(number)) != Some(2)).count(), 0);
}

/// Each second brings so many new keys, and a packet of each of 1,000 lasting ones.
fn churn(each_second: u64, mut after_a_second: impl FnMut(&InMemory, u64)) -> InMemory {
    let mut table = InMemory::new(PLACES);
    for number in 0..6 * each_second {
        let now = number * SECOND / each_second;
        if number % each_second < LASTING {
            table.count(key(number % each_second), now);
        }
        table.count(key(LASTING + number), now);
        if let Some(due) = number.checked_sub(each_second) {
            after_a_second(&table, key(LASTING + due));
        }
    }
    table
}

#[test]
fn new_connections_displace_only_what_has_been_read() {
    let table = churn(20_000, |table, key| assert_eq!(table.packets(key), Some(1)));
    assert!((0..LASTING).all(|number| table.packets(key(number)) == Some(6)));
    assert_eq!(table.packets(key(LASTING)), None, "the oldest have made room");
    assert!(table.evicted.borrow().len() < 10, "next to nothing is worth handing over");
}

#[test]
fn in_a_flood_each_counter_can_be_read_or_is_handed_over() {
    let table = churn(80_000, |table, key| {
        assert_eq!(table.packets(key).or(table.evicted.borrow().get(&key).copied()), Some(1));
    });
    assert!(table.evicted.borrow().len() > 100_000);
}

#[test]
fn a_key_never_gets_the_counts_of_another_with_the_same_tag() {
    let (mut table, [one, other]) = (InMemory::new(WAYS), [7 << 32 | 1, 7 << 32 | 2]);
    table.count(one, SECOND);
    table.count(one, SECOND);
    assert_eq!(table.packets(other), None);
    table.count(other, SECOND);
    assert_eq!((table.packets(one), table.packets(other)), (None, Some(1)));
}
