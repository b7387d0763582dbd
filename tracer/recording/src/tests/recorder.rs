//! The recorder's files. What a ring keeps for failing flows is tested with the analysis.

use podpath_model::testing::*;

use super::*;

fn recorder_at(path: &Path, headers: &[Header], limits: Limits) -> Recorder {
    Recorder::new(headers, Some(Output::new(path, false).unwrap()), limits).unwrap()
}

fn read_path(path: &Path) -> (Vec<Record>, Reader) {
    read(std::fs::read(path).unwrap()).unwrap()
}

/// Each second one rule is replaced.
fn rules_at(second: u32) -> Record {
    let rules = (second..second + 50).map(service_rule).collect();
    snapshot_of(vec![table_of("nat", vec![Chain { rules, ..Chain::default() }], Vec::new())])
}

fn record_rules(recorder: &mut Recorder, seconds: u32) {
    node_records("cart").iter().for_each(|record| recorder.push(0, record));
    for second in 1..=seconds {
        recorder.push(0, &rules_at(second));
        recorder.push(0, &tick(second.into()));
        recorder.trim(|_, _, _| None);
        recorder.write().unwrap();
    }
}

#[test]
fn a_ring_gives_whole_states_after_it_has_dropped_what_they_are_changes_from() {
    for (bytes, window) in [(u64::MAX, 3), (5000, 1000)] {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("ring");
        let limits = Limits { window: Some(Duration::from_secs(window)), ..Limits::of(bytes) };
        let mut recorder = recorder_at(&path, &[Header::default()], limits);
        record_rules(&mut recorder, 100);
        recorder.finish(StopReason::Signal).unwrap();
        let (records, reader) = read_path(&path);
        assert_eq!((reader.ending, reader.stop_reason()), (Some(Ending::Whole), Some(StopReason::Signal)));
        assert!(recorder.output().unwrap().written <= bytes);
        let snapshots = texts(records.iter().filter(|record| matches!(record, Record::Snapshot(_))));
        assert!((4..50).contains(&snapshots.len()), "{}", snapshots.len());
        let latest: Vec<_> = (101 - snapshots.len() as u32..=100).map(rules_at).collect();
        assert_eq!(snapshots, texts(&latest));
        assert!(texts(&records).iter().any(|record| record.contains("cart")));
    }
}

#[test]
fn a_full_file_is_whole_and_says_that_it_reached_its_limit() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("full");
    let mut recorder = recorder_at(&path, &[Header::default()], Limits::of(4000));
    record_rules(&mut recorder, 100);
    recorder.finish(StopReason::TimeUp).unwrap();
    let (_, reader) = read_path(&path);
    assert_eq!((reader.ending, reader.stop_reason()), (Some(Ending::Whole), Some(StopReason::SizeLimit)));
    assert!((3500..=4000).contains(&std::fs::metadata(path).unwrap().len()));
}

#[test]
fn each_node_of_one_file_reads_back_alone() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("both");
    let samples = ["v1-n1.gz", "v1-n2.gz"].map(sample);
    let headers = samples.each_ref().map(|sample| sample.header.clone());
    let mut recorder = recorder_at(&path, &headers, Limits::of(u64::MAX));
    let mut readers = samples.each_ref().map(|sample| sample.read().unwrap());
    while readers.iter().any(|reader| reader.ending.is_none()) {
        (0..2).for_each(|node| readers[node].by_ref().take(7).for_each(|record| recorder.push(node, &record)));
    }
    recorder.finish(StopReason::Answer).unwrap();
    let parts = Recording::open(&path).unwrap();
    assert_eq!(parts.len(), 2);
    for (part, sample) in parts.iter().zip(&samples) {
        let mut pruner = Pruner::default();
        let mut expected = Vec::new();
        sample.read().unwrap().for_each(|record| pruner.push(&record, |kept| expected.push(kept.clone())));
        let mut reader = part.read().unwrap();
        assert_eq!(texts(&Vec::from_iter(&mut reader)), texts(&expected));
        assert_eq!(reader.stop_reason(), Some(StopReason::Answer));
    }
}
