use std::{io::Cursor, path::Path, sync::LazyLock, time::Duration};

use proptest::{collection::vec, prelude::*};

use super::*;
use crate::{
    diagnose::FlowSummary,
    playback::{Report, Timeline},
    testing::*,
    trace::*,
    view,
};

fn parts_of(name: &str) -> Vec<Recording> {
    Recording::open(&Path::new(env!("CARGO_MANIFEST_DIR")).join("samples").join(name)).unwrap()
}

fn sample(name: &str) -> Recording {
    parts_of(name).remove(0)
}

fn file_of(records: impl IntoIterator<Item = Record>) -> Vec<u8> {
    [preamble(&[Header::default()]), Chunker::encode(0, records), end_mark()].concat()
}

/// Records have no equality of their own.
fn read(file: Vec<u8>) -> Result<(Vec<String>, Ending), ReadError> {
    let mut reader = Reader::new(Cursor::new(file), 0)?;
    Ok((reader.by_ref().map(|record| format!("{record:?}")).collect(), reader.ending.unwrap()))
}

static FILE: LazyLock<Vec<u8>> = LazyLock::new(|| {
    let mut stage = Stage::new("cart");
    for port in 1..6 {
        stage.send(
            syn(tuple(Protocol::Tcp, "10.0.1.21:4000", &format!("10.0.2.7:{port}"))),
            false,
            Some(dropped(Some("NETFILTER_DROP"), None)),
        );
        stage.wait(300);
    }
    file_of(stage.tape.unwrap())
});

fn sightings() -> impl Strategy<Value = Record> {
    let ends = (any::<bool>(), 0..3u8, 0..3u16).prop_map(|(is_ipv6, host, port)| Endpoint {
        address: if is_ipv6 { [host; 16].into() } else { [host; 4].into() },
        port,
    });
    (vec(ends, 6), any::<[u32; 6]>(), any::<[bool; 6]>(), any::<u64>(), 0..4usize).prop_map(
        |(ends, numbers, flags, time, point)| {
            let tuple = |at: usize| Tuple { protocol: Protocol::Tcp, src: ends[at], dst: ends[at + 1] };
            let hook = Point::Netfilter { hook: NetfilterHook::ip(2), call: HookCall(time) };
            let tunnel =
                flags[0].then_some(Tunnel { src: ends[4], dst: ends[5], vni: numbers[5], is_quoted: flags[1] });
            let packet = Packet {
                ip_id: numbers[2],
                digest: flags[2].then_some(numbers[3]),
                tunnel,
                ..segment(tuple(0), numbers[0], numbers[1], 7)
            };
            let sighting = Sighting {
                time: Time(time),
                buffer: BufferId(numbers[4].into()),
                followed: flags[3],
                sender: flags[1].then(|| ObjectName::new("shop", (numbers[5] % 3).to_string()).into()),
                conntrack: flags[4].then_some(Conntrack { original: tuple(1), reply: tuple(2), is_reply: flags[5] }),
                ..sighting(
                    NODE,
                    numbers[0] % 3,
                    [RECEIVE, TRANSMIT, hook, dropped(Some("X"), None)][point].clone(),
                    packet,
                )
            };
            Record::Sighting(sighting.into())
        },
    )
}

proptest! {
    #![proptest_config(seeded())]

    #[test]
    fn any_events_read_back(records in vec(prop_oneof![4 => sightings(), 1 => any::<u64>().prop_map(|time| Record::Tick(Time(time)))], 0..20)) {
        let written: Vec<_> = records.iter().map(|record| format!("{record:?}")).collect();
        prop_assert_eq!(read(file_of(records)).unwrap(), (written, Ending::Whole));
    }

    #[test]
    fn a_cut_file_gives_its_start_and_says_that_it_is_cut(length in 0..FILE.len() - 12) {
        match read(FILE[..length].to_vec()) {
            Ok((records, ending)) => prop_assert!(ending == Ending::Cut && read(FILE.clone()).unwrap().0.starts_with(&records)),
            Err(error) => prop_assert!(matches!(error, ReadError::Cut | ReadError::Empty), "{error}"),
        }
    }

    #[test]
    fn damage_never_changes_a_record(at in 0..FILE.len(), flipped in 1..=255u8) {
        let (mut file, (all, _)) = (FILE.clone(), read(FILE.clone()).unwrap());
        file[at] ^= flipped;
        if let Ok((records, ending)) = read(file) {
            prop_assert!(all.starts_with(&records) && (ending != Ending::Whole || records == all));
        }
    }
}

#[test]
fn rules_are_written_once_and_a_ring_keeps_them_when_it_drops_their_block() {
    let chain = Chain { name: "A-CHAIN".to_owned(), ..Chain::default() };
    let table = FirewallTable {
        backend: Backend::Nftables,
        family: TableFamily::Ip,
        name: "t".to_owned(),
        chains: vec![chain],
        sets: Vec::new(),
    };
    let inspection =
        Inspection { netns: NODE, ruleset: Ruleset { tables: vec![table] }.into(), ..Inspection::default() };
    let (mut chunker, mut ring, mut file) =
        (Chunker::default(), Ring::new(Duration::from_secs(2), u64::MAX), preamble(&[Header::default()]));
    node_records("cart").iter().for_each(|record| assert!(chunker.push(record).is_none()));
    for second in 1..=10 {
        let now = Time::default() + Duration::from_secs(second);
        chunker.push(&Record::Inspection(inspection.clone().into()));
        ring.push(now, chunker.push(&Record::Tick(now)).unwrap());
    }
    ring.write(0, &mut file).unwrap();
    let (records, _) = read(file).unwrap();
    let count = |text| records.iter().filter(|record| record.contains(text)).count();
    assert_eq!((count("A-CHAIN"), count("Tick"), count("cart")), (4, 4, 1));
}

#[test]
fn each_node_of_one_file_reads_back_alone() {
    let (folder, names) = (tempfile::tempdir().unwrap(), ["v1-n1.gz", "v1-n2.gz"]);
    let (path, room) = (folder.path().join("both"), Room { bytes: u64::MAX, window: None });
    let mut recorder =
        Recorder::new(&names.map(|name| sample(name).header), Some(Output::new(&path, false).unwrap()), room).unwrap();
    let mut readers = names.map(|name| sample(name).read().unwrap());
    while readers.iter().any(|reader| reader.ending.is_none()) {
        (0..2).for_each(|part| readers[part].by_ref().take(7).for_each(|record| recorder.push(part, &record)));
    }
    recorder.finish().unwrap();
    let texts =
        |recording: &Recording| recording.read().unwrap().map(|record| format!("{record:?}")).collect::<Vec<_>>();
    assert!(Recording::open(&path).unwrap().iter().map(texts).eq(names.map(|name| texts(&sample(name)))));
}

#[test]
fn version_2_opens_whole() {
    for (name, source, dropped) in
        [("v2-flood.gz", "shop/web", 500), ("v2-host-network.gz", "kube-system/aws-node-x7", 0)]
    {
        let mut seen = Vec::new();
        let mut note = |flows: Vec<FlowSummary>| seen.extend(flows.into_iter().map(|flow| (flow.source, flow.dropped)));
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
