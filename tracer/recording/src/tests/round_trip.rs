//! What is written reads back, and a file that is cut or damaged gives only what it really holds.

use std::{fs, sync::LazyLock};

use podpath_model::testing::*;
use proptest::{collection::vec, prelude::*};

use super::*;

static FILE: LazyLock<Vec<u8>> = LazyLock::new(|| {
    let second = |number: u64| {
        let packet = syn(tuple(Protocol::Tcp, "10.0.1.21:4000", &format!("10.0.2.7:{number}")));
        let at = |point| Record::Packet(event(NODE, POD_VETH, point, packet).into());
        [at(RECEIVE), at(dropped(Some("NETFILTER_DROP"), None)), tick(number)]
    };
    file_of(node_records("cart").into_iter().chain((1..6).flat_map(second)))
});

/// Real records of every kind. Any order of them must read back, whatever state each one replaces.
static REAL_RECORDS: LazyLock<Vec<Record>> = LazyLock::new(|| {
    let names = ["v1-n1.gz", "v1-plugin.gz", "v1-why.gz", "v2-flood.gz", "v2-host-network.gz"];
    let mut counts = foldhash::HashMap::default();
    let mut records: Vec<_> = names.into_iter().flat_map(|name| sample(name).read().unwrap()).collect();
    records.retain(|record| {
        let count = counts.entry(std::mem::discriminant(record)).or_insert(0);
        *count += 1;
        *count <= 12
    });
    records.extend([Record::NetnsGone(NODE), Record::Lost(LostEvents { time: Time(5), count: 7, between: None })]);
    records
});

fn packet_events() -> impl Strategy<Value = Record> {
    let ends = (any::<bool>(), 0..3u8, 0..3u16).prop_map(|(is_ipv6, host, port)| Endpoint {
        address: if is_ipv6 { [host; 16].into() } else { [host; 4].into() },
        port,
    });
    (vec(ends, 6), any::<[u32; 6]>(), any::<[bool; 6]>(), any::<u64>(), 0..4usize).prop_map(
        |(ends, numbers, flags, time, point)| {
            let tuple = |at: usize| Tuple { protocol: Protocol::Tcp, src: ends[at], dst: ends[at + 1] };
            let hook = Point::Netfilter { hook: NetfilterHook::ip(2), call: HookCall(time) };
            let point = [RECEIVE, TRANSMIT, hook, dropped(Some("X"), None)][point].clone();
            let packet = Packet {
                ip_id: numbers[2],
                digest: flags[2].then_some(numbers[3]),
                tunnel: flags[0].then_some(Tunnel {
                    vni: Some(numbers[5]),
                    is_quoted: flags[1],
                    option_bytes: numbers[5] as u8,
                    ..Tunnel::new(Encapsulation::Geneve, ends[4], ends[5])
                }),
                ..segment(tuple(0), numbers[0], numbers[1], 7)
            };
            let event = PacketEvent {
                time: Time(time),
                buffer: BufferId(numbers[4].into()),
                followed: flags[3],
                sender: flags[1].then(|| ObjectName::new("shop", (numbers[5] % 3).to_string()).into()),
                conntrack: flags[4].then_some(Conntrack { original: tuple(1), reply: tuple(2), is_reply: flags[5] }),
                ..event(NODE, numbers[0] % 3, point, packet)
            };
            Record::Packet(event.into())
        },
    )
}

fn records() -> impl Strategy<Value = Record> {
    prop_oneof![
        4 => packet_events(),
        1 => any::<u64>().prop_map(|time| Record::Tick(Time(time))),
        3 => any::<prop::sample::Index>().prop_map(|index| index.get(&REAL_RECORDS).clone()),
    ]
}

proptest! {
    #![proptest_config(podpath_model::seeded!())]

    #[test]
    fn any_records_read_back(records in vec(records(), 0..16)) {
        let (read, reader) = read(file_of(records.clone())).unwrap();
        prop_assert_eq!((texts(&read), reader.ending, reader.skipped()), (texts(&records), Some(Ending::Whole), 0));
    }

    #[test]
    fn a_cut_file_gives_its_start_and_says_that_it_is_cut(length in 0..FILE.len() - 12) {
        match read(FILE[..length].to_vec()) {
            Ok((records, reader)) => {
                prop_assert_eq!(reader.ending, Some(Ending::Cut));
                prop_assert!(texts(&read(FILE.clone()).unwrap().0).starts_with(&texts(&records)));
            }
            Err(error) => prop_assert!(matches!(error, ReadError::Cut | ReadError::Empty), "{error}"),
        }
    }

    #[test]
    fn damage_never_changes_a_record(at in 0..FILE.len(), flipped in 1..=255u8) {
        let all = texts(&read(FILE.clone()).unwrap().0);
        let mut file = FILE.clone();
        file[at] ^= flipped;
        if let Ok((records, reader)) = read(file) {
            prop_assert!(all.starts_with(&texts(&records)));
            prop_assert!(reader.ending != Some(Ending::Whole) || records.len() == all.len());
        }
    }

    #[test]
    fn damage_behind_a_right_checksum_ends_the_reading_without_a_panic(
        records in vec(records(), 1..6),
        damage in vec(any::<(prop::sample::Index, u8)>(), 1..4),
    ) {
        let mut encoder = wire::Encoder::default();
        records.iter().for_each(|record| encoder.push(record));
        let mut block = [vec![0], encoder.take_block()].concat();
        damage.into_iter().for_each(|(at, byte)| *at.get_mut(&mut block) = byte);
        let (_, reader) = read([preamble(&[Header::default()]), container::seal(&block), end_mark(None)].concat()).unwrap();
        prop_assert_ne!(reader.ending, Some(Ending::Cut));
    }
}

#[test]
fn every_sample_reads_the_same_after_it_is_written_again() {
    for entry in fs::read_dir(Path::new(env!("CARGO_MANIFEST_DIR")).join("samples")).unwrap() {
        for recording in Recording::open(&entry.unwrap().path()).unwrap() {
            let mut original = recording.read().unwrap();
            let records: Vec<_> = original.by_ref().collect();
            assert_eq!(original.ending, Some(Ending::Whole));
            let header = preamble(std::slice::from_ref(&recording.header));
            let (again, reader) = read([header, Chunker::encode(0, records.clone())].concat()).unwrap();
            assert_eq!(texts(&again), texts(&records));
            assert_eq!(format!("{:?}", reader.headers[0]), format!("{:?}", recording.header));
        }
    }
}

#[test]
fn an_empty_snapshot_of_format_2_is_a_failed_read() {
    let snapshot = |sysctls: &str| {
        let json = format!(
            r#"{{"Inspection":{{"netns":1,"time":2,"sysctls":{{{sysctls}}},"listeners":[],"listen_overflows":0,
            "neighbour_tables":[null,null],"ruleset":{{"tables":[]}},"tc_programs":[],"queues":[],"virtual_services":[]}}}}"#
        );
        match read(limits::format_2_file(&[json])).unwrap().0.remove(0) {
            Record::Snapshot(snapshot) => snapshot,
            other => panic!("{other:?}"),
        }
    };
    assert!(snapshot("").ruleset.error().is_some() && snapshot("").listeners.error().is_some());
    assert_eq!(snapshot(r#""ipv4/ip_forward":1"#).listeners, Reading::Value(Vec::new()));
}
