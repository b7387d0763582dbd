//! An unpacked recording goes through everything that reads one, alone and joined with a sample.

#![no_main]

use std::{io::Write, path::Path};

use podpath_analysis::playback::{Report, Timeline};
use podpath_recording::{Recording, redact::Redactor};
use podpath_view as view;

/// Otherwise no mutation would get past a block's checksum.
fn fix_checksums(file: &mut [u8]) -> Option<()> {
    let mut rest = file.splitn_mut(3, |&byte| byte == b'\n').nth(2)?;
    loop {
        let (length, sum) = rest.split_off_mut(..8)?.split_at_mut(4);
        let claimed = u32::from_le_bytes((*length).try_into().ok()?) as usize;
        let block = rest.split_off_mut(..claimed.min(rest.len()))?;
        length.copy_from_slice(&(block.len() as u32).to_le_bytes());
        sum.copy_from_slice(&crc32fast::hash(block).to_le_bytes());
    }
}

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let (mut bytes, mut file) = (bytes.to_vec(), tempfile::NamedTempFile::new().unwrap());
    fix_checksums(&mut bytes);
    file.write_all(&bytes).unwrap();
    let Some(recording) = Recording::open(file.path()).ok().and_then(|mut parts| parts.pop()) else { return };
    let mut redactor = Redactor::default();
    recording.read().unwrap().for_each(|record| drop(redactor.record(record)));
    let far = Path::new(concat!(env!("CARGO_MANIFEST_DIR"), "/../../tracer/recording/samples/v1-n2.gz"));
    let far = (recording.header.node == "n1").then(|| Recording::open(far).unwrap().remove(0));
    // Either can refuse a file that is past the memory limit.
    let Ok(timeline) = Timeline::new([recording].into_iter().chain(far).collect()) else { return };
    let mut write_flows = |flows: Vec<_>| drop(view::json::flow_lines(&flows));
    let Ok(report) = Report::read(&timeline, Some(&mut write_flows)) else { return };
    view::text::report(&report, 80, true);
    view::markdown::report(&report);
    let _ = view::pcapng::write(&timeline, &report, std::io::sink());
});
