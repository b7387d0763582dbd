//! Recordings made by released versions open whole.

use std::path::Path;

use podpath_analysis::{
    FlowSummary,
    playback::{Report, Timeline},
};
use podpath_recording::{Ending, Recording, StopReason};
use podpath_view as view;

fn parts_of(name: &str) -> Vec<Recording> {
    Recording::open(&Path::new(env!("CARGO_MANIFEST_DIR")).join("../recording/samples").join(name)).unwrap()
}

fn report_of(name: &str) -> Report {
    Report::read(&Timeline::new(parts_of(name)).unwrap(), None).unwrap()
}

#[test]
fn version_3_opens_whole() {
    for (name, reason) in [("v3-why.gz", StopReason::Answer), ("v3-live.gz", StopReason::Signal)] {
        let report = report_of(name);
        let about = &report.recordings[0];
        assert_eq!((about.ending, about.stop_reason, about.skipped_items), (Ending::Whole, Some(reason), 0));
        assert_eq!(report.findings[0].finding.cause.id, "empty-route-table");
    }
}

/// The sample is v3-why.gz with one more entry, of a kind that no podpath has.
#[test]
fn a_report_says_that_a_newer_podpath_wrote_the_file() {
    let report = report_of("v3-newer.gz");
    assert_eq!((report.recordings[0].skipped_items, report.findings.len()), (1, 1));
    for text in [view::text::report(&report, 200, false), view::markdown::report(&report)] {
        assert!(text.contains("a newer podpath wrote it, and this one skipped 1 item"), "{text}");
    }
}

#[test]
fn version_2_opens_whole() {
    for (name, source, dropped) in
        [("v2-flood.gz", "shop/web", 500), ("v2-host-network.gz", "kube-system/aws-node-x7", 0)]
    {
        let mut seen = Vec::new();
        let mut note = |flows: Vec<FlowSummary>| {
            seen.extend(flows.into_iter().map(|flow| (flow.source.to_string(), flow.dropped)))
        };
        let report = Report::read(&Timeline::new(parts_of(name)).unwrap(), Some(&mut note));
        assert_eq!((report.unwrap().recordings[0].ending, seen), (Ending::Whole, vec![(source.to_owned(), dropped)]));
    }
}

/// These files must never change. Their reports may, as the diagnosis improves.
#[test]
fn version_1_opens_whole() {
    let report = |names: &[&str]| {
        let timeline = Timeline::new(names.iter().flat_map(|name| parts_of(name)).collect()).unwrap();
        let report = Report::read(&timeline, None).unwrap();
        assert!(report.recordings.iter().all(|about| about.ending == Ending::Whole));
        report
    };
    let plain = |report: &Report| anstream::adapter::strip_str(&view::text::report(report, 110, true)).to_string();
    let joined = report(&["v1-n1.gz", "v1-n2.gz"]);
    insta::assert_snapshot!("v1_joined", plain(&joined));
    insta::assert_snapshot!("v1_markdown", view::markdown::report(&joined));
    insta::assert_snapshot!("v1_why", plain(&report(&["v1-why.gz"])));
    // Two nodes in one file, with names from the API.
    insta::assert_snapshot!("v1_plugin", plain(&report(&["v1-plugin.gz"])));
}
