//! Crafted files, and the memory limit.

use std::{io::Write, sync::Arc};

use flate2::{Compression, write::GzEncoder};
use serde_json::json;

use super::*;

const LIMIT: usize = 2 << 20;

fn gzip(bytes: &[u8]) -> Vec<u8> {
    let mut gzip = GzEncoder::new(Vec::new(), Compression::best());
    gzip.write_all(bytes).unwrap();
    gzip.finish().unwrap()
}

/// Each record of JSON gets a block, with a tick after it.
pub fn format_2_file(records: &[String]) -> Vec<u8> {
    let block = |json: &String| container::seal(&postcard::to_allocvec(&(0u8, json, 2u8, 0i64)).unwrap());
    [gzip(b"podpath recording 2\n{}\n"), records.iter().flat_map(block).collect(), end_mark(None)].concat()
}

fn open(file: &[u8], budget: &Arc<Budget>) -> Result<Recording, ReadError> {
    let mut temporary = tempfile::NamedTempFile::new().unwrap();
    temporary.write_all(file).unwrap();
    Ok(Recording::open_within(temporary.path(), budget)?.remove(0))
}

fn read_all(file: &[u8]) -> Result<usize, ReadError> {
    let mut reader = open(file, &Budget::new(LIMIT).into())?.read()?;
    let count = reader.by_ref().count();
    reader.check()?;
    assert_eq!(reader.ending, Some(Ending::Whole));
    Ok(count)
}

#[track_caller]
fn assert_over_limit(file: &[u8]) {
    let result = read_all(file);
    assert!(matches!(result, Err(ReadError::Refused(Refusal::Memory(_)))), "{result:?}");
}

/// About 100 bytes of memory for each rule, and next to none in a file.
fn snapshot_with_empty_rules(netns: u32, rules: usize) -> Record {
    let chain = Chain { rules: vec![FirewallRule::default(); rules], ..Chain::default() };
    let ruleset = Reading::Value(Ruleset { tables: vec![table_of("t", vec![chain], Vec::new())] }.into());
    Record::Snapshot(NetnsSnapshot { netns: NetnsId(netns), ruleset, ..NetnsSnapshot::default() }.into())
}

#[test]
fn many_tiny_values_are_refused_in_every_format() {
    let devices = |count| Coverage { tc_devices: vec!["a".to_owned(); count], ..Coverage::default() };
    let as_json = |count| json!({"Coverage": {"missing": [], "tc_devices": devices(count).tc_devices}}).to_string();
    assert_over_limit(&format_2_file(&[as_json(60_000)]));
    assert_over_limit(&file_of([Record::Coverage(devices(60_000)), tick(1)]));
    assert_eq!(read_all(&format_2_file(&[as_json(10_000)])).unwrap(), 2);
    assert_eq!(read_all(&file_of([Record::Coverage(devices(10_000)), tick(1)])).unwrap(), 2);
}

#[test]
fn state_adds_up_across_records_unless_it_is_replaced_or_gone() {
    let with_ticks = |records: Vec<Record>| file_of([tick(1)].into_iter().chain(records));
    assert_over_limit(&with_ticks((0..40).map(|netns| snapshot_with_empty_rules(netns, 2000)).collect()));
    let replaced = (0..40).map(|round| snapshot_with_empty_rules(1, 2000 + round)).collect();
    assert_eq!(read_all(&with_ticks(replaced)).unwrap(), 41);
    let gone = (0..40).flat_map(|netns| [snapshot_with_empty_rules(netns, 2000), Record::NetnsGone(NetnsId(netns))]);
    assert_eq!(read_all(&with_ticks(gone.collect())).unwrap(), 81);
}

#[test]
fn api_objects_add_up() {
    let pod = Arc::new(Object::Pod(ApiPod { waiting: Some("x".repeat(60_000)), ..ApiPod::default() }));
    let put =
        |number: u32| Record::Api([ApiChange::Put(ObjectName::new("shop", number.to_string()), pod.clone())].into());
    assert_over_limit(&file_of([tick(1)].into_iter().chain((0..60).map(put))));
    assert_eq!(read_all(&file_of([tick(1)].into_iter().chain((0..60).map(|_| put(0))))).unwrap(), 61);
}

#[test]
fn events_without_a_tick_add_up() {
    let packet = testing::syn(testing::tuple(Protocol::Tcp, "10.0.0.1:1", "10.0.0.2:2"));
    let event = Record::Packet(testing::event(testing::NODE, 2, testing::RECEIVE, packet).into());
    let second = |number| [vec![event.clone(); 1000], vec![tick(number)]].concat();
    assert_over_limit(&file_of((0..10).flat_map(|_| second(0))));
    assert_eq!(read_all(&file_of((1..=10).flat_map(second))).unwrap(), 10_010);
}

#[test]
fn files_share_the_limit_while_they_are_read() {
    let file = file_of([tick(1), snapshot_with_empty_rules(1, 10_000)]);
    let budget = Arc::new(Budget::new(LIMIT));
    let recordings = [open(&file, &budget).unwrap(), open(&file, &budget).unwrap()];
    let read_to_end = |recording: &Recording| {
        let mut reader = recording.read().unwrap();
        reader.by_ref().for_each(drop);
        reader
    };
    let first = read_to_end(&recordings[0]);
    assert!(first.check().is_ok() && read_to_end(&recordings[1]).check().is_err());
    drop(first);
    assert!(read_to_end(&recordings[1]).check().is_ok());
}

#[test]
fn a_huge_block_is_refused_before_it_is_unpacked() {
    let head = [(200u32 << 20).to_le_bytes(), [0; 4]].concat();
    assert_over_limit(&[preamble(&[Header::default()]), gzip(&[head, vec![0; 100]].concat())].concat());
}

#[test]
fn layers_of_gzip_cannot_unpack_without_end() {
    let other_nodes_block = container::seal(&vec![1; 1 << 20]);
    let file = gzip(&[preamble(&[Header::default()]), other_nodes_block.repeat(100)].concat());
    assert!(matches!(read_all(&file), Err(ReadError::Refused(Refusal::Unpacking))));
}
