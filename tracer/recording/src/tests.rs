use std::{io::Cursor, path::Path, sync::LazyLock, time::Duration};

use podpath_model::{testing::*, *};
use proptest::{collection::vec, prelude::*};

use super::*;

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
    let second = |number: u64| {
        let packet = syn(tuple(Protocol::Tcp, "10.0.1.21:4000", &format!("10.0.2.7:{number}")));
        let at = |point| Record::Packet(event(NODE, POD_VETH, point, packet).into());
        [at(RECEIVE), at(dropped(Some("NETFILTER_DROP"), None)), Record::Tick(Time(number * 1_000_000_000))]
    };
    file_of(node_records("cart").into_iter().chain((1..6).flat_map(second)))
});

fn events() -> impl Strategy<Value = Record> {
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
            let event = PacketEvent {
                time: Time(time),
                buffer: BufferId(numbers[4].into()),
                followed: flags[3],
                sender: flags[1].then(|| ObjectName::new("shop", (numbers[5] % 3).to_string()).into()),
                conntrack: flags[4].then_some(Conntrack { original: tuple(1), reply: tuple(2), is_reply: flags[5] }),
                ..event(
                    NODE,
                    numbers[0] % 3,
                    [RECEIVE, TRANSMIT, hook, dropped(Some("X"), None)][point].clone(),
                    packet,
                )
            };
            Record::Packet(event.into())
        },
    )
}

proptest! {
    #![proptest_config(podpath_model::seeded!())]

    #[test]
    fn any_events_read_back(records in vec(prop_oneof![4 => events(), 1 => any::<u64>().prop_map(|time| Record::Tick(Time(time)))], 0..20)) {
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
        backend: FirewallBackend::Nftables,
        family: TableFamily::Ip,
        name: "t".to_owned(),
        chains: vec![chain.into()],
        sets: Vec::new(),
    };
    let snapshot = NetnsSnapshot {
        netns: NODE,
        ruleset: Reading::Value(Ruleset { tables: vec![table] }.into()),
        ..NetnsSnapshot::default()
    };
    let (mut chunker, mut ring, mut file) =
        (Chunker::default(), Ring::new(Duration::from_secs(2), u64::MAX), preamble(&[Header::default()]));
    node_records("cart").iter().for_each(|record| assert!(chunker.push(record).is_none()));
    for second in 1..=10 {
        let now = Time::default() + Duration::from_secs(second);
        chunker.push(&Record::Snapshot(snapshot.clone().into()));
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
    let (path, room) = (folder.path().join("both"), Limits { bytes: u64::MAX, window: None });
    let mut recorder =
        Recorder::new(&names.map(|name| sample(name).header), Some(Output::new(&path, false).unwrap()), room).unwrap();
    let mut readers = names.map(|name| sample(name).read().unwrap());
    while readers.iter().any(|reader| reader.ending.is_none()) {
        (0..2).for_each(|part| readers[part].by_ref().take(7).for_each(|record| recorder.push(part, &record)));
    }
    recorder.finish().unwrap();
    let texts =
        |recording: &Recording| recording.read().unwrap().map(|record| format!("{record:?}")).collect::<Vec<_>>();
    let pruned = |name| {
        let (mut pruner, mut kept) = (Pruner::default(), Vec::new());
        sample(name).read().unwrap().for_each(|record| pruner.push(&record, |record| kept.push(format!("{record:?}"))));
        kept
    };
    assert!(Recording::open(&path).unwrap().iter().map(texts).eq(names.map(pruned)));
}
