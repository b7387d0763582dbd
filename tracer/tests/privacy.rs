//! What keeps a recording private must not change its findings. These tests run on the lab's recordings, with no kernel.

use std::{
    fs,
    path::{Path, PathBuf},
    sync::Arc,
};

use podpath_analysis::{Analysis, Cluster, Finding};
use podpath_model::{Header, Record};
use podpath_recording::{Pruner, Recording, redact::Redactor};

/// The first node of each fixture.
fn fixtures() -> impl Iterator<Item = (PathBuf, Header, Vec<Record>)> {
    let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("../tests/fixtures");
    let paths = fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path().join("1.gz"));
    let paths: Vec<_> = paths.filter(|path| path.is_file()).collect();
    assert!(paths.len() > 100, "the fixtures are missing");
    paths.into_iter().map(|path| {
        let recording = Recording::open(&path).unwrap().remove(0);
        let records = recording.read().unwrap().collect();
        (path, recording.header, records)
    })
}

fn findings(header: &Header, records: impl IntoIterator<Item = Record>) -> Vec<Arc<Finding>> {
    let mut analysis = Analysis::new(header);
    analysis.announce_healthy_flows();
    let mut cluster = Cluster::from(analysis);
    records.into_iter().for_each(|record| cluster.apply(0, &record));
    cluster.finish();
    cluster.take_news()
}

#[test]
fn pruning_changes_no_finding() {
    for (path, header, records) in fixtures() {
        let mut pruner = Pruner::default();
        let mut pruned = Vec::new();
        for record in &records {
            pruner.push(record, |kept| pruned.push(kept.clone()));
        }
        let [before, after] = [records, pruned].map(|records| format!("{:?}", findings(&header, records)));
        assert_eq!(before, after, "{}", path.display());
    }
}

#[test]
fn redacting_changes_no_cause() {
    for (path, header, records) in fixtures() {
        let mut redactor = Redactor::default();
        records.iter().for_each(|record| redactor.learn(record));
        let before = findings(&header, records.clone());
        let header = redactor.header(header);
        let after = findings(&header, records.into_iter().map(|record| redactor.record(record)));
        let [before, after] = [before, after].map(|findings| {
            findings.iter().map(|finding| format!("{:?} {:?}", finding.verdict, finding.cause)).collect::<Vec<_>>()
        });
        assert_eq!(before, after, "{}", path.display());
    }
}
