//! Files from a newer and an older podpath. Their entries are written here as JSON, and turned into CBOR.

use podpath_model::testing::*;
use serde_json::{Value, json};

use super::*;
use crate::wire::Out;

/// The text "same" stands for `undefined`, and an address for its bytes.
fn write_cbor(value: &Value, out: &mut Out) {
    match value {
        Value::Null => out.null(),
        Value::Bool(flag) => out.put(flag),
        Value::Number(number) => out.put(number.as_i64().unwrap()),
        Value::String(text) if text == "same" => out.undefined(),
        Value::String(text) => match text.parse::<std::net::Ipv4Addr>() {
            Ok(address) => out.bytes(&address.octets()),
            Err(_) => out.put(text.as_str()),
        },
        Value::Array(items) => {
            out.array(items.len());
            items.iter().for_each(|item| write_cbor(item, out));
        }
        Value::Object(_) => unreachable!("the format has no maps"),
    }
}

fn block_of(entries: &[Value]) -> Vec<u8> {
    let mut out = Out::default();
    out.put(0);
    entries.iter().for_each(|entry| write_cbor(entry, &mut out));
    out.0
}

fn read_entries(entries: &[Value]) -> (Vec<Record>, Reader) {
    read([preamble(&[Header::default()]), container::seal(&block_of(entries)), end_mark(None)].concat()).unwrap()
}

fn assert_reads_as(entries: &[Value], expected: &[Record], skipped: u64) {
    let (records, reader) = read_entries(entries);
    assert_eq!(texts(&records), texts(expected));
    assert_eq!((reader.ending, reader.skipped()), (Some(Ending::Whole), skipped));
}

#[test]
fn unknown_entries_and_fields_are_skipped_and_counted() {
    let entries =
        [json!([900, "new", [1, [2]]]), json!([11, "n1", 100, "new"]), json!([20, [[], ["eth0"], 0, [1, 2]]])];
    let coverage = Coverage { tc_devices: vec!["eth0".to_owned()], ..Coverage::default() };
    assert_reads_as(&entries, &[Record::Node { name: "n1".to_owned(), netns: NODE }, Record::Coverage(coverage)], 3);
}

#[test]
fn fields_that_an_older_writer_lacked_get_neutral_values() {
    let snapshot = NetnsSnapshot { netns: NODE, time: Time(7), ..NetnsSnapshot::default() };
    assert_reads_as(&[json!([14, 100, [100, 7]])], &[Record::Snapshot(snapshot.into())], 0);
}

#[test]
fn an_event_of_an_unknown_protocol_is_skipped_and_later_ones_keep_their_times_and_tuples() {
    let define_tuple = |protocol| json!([8, [protocol, ["10.0.0.1", 1], ["10.0.0.2", 2]]]);
    let counters = |step, distance| json!([2, step, distance, [0, 0, 0, null, false]]);
    let entries = [define_tuple(1), define_tuple(77), counters(10, 0), counters(5, 1)];
    let tuple = tuple(Protocol::Udp, "10.0.0.1:1", "10.0.0.2:2");
    assert_reads_as(
        &entries,
        &[Record::FlowCounters(FlowCounters { time: Time(15), tuple, counts: Counts::default() })],
        2,
    );
}

#[test]
fn changes_still_apply_to_a_list_from_which_an_item_was_skipped() {
    let insert = |number: u32, protocol: u32| {
        json!([1, [["shop", format!("service-{number}")], null, [0, format!("172.20.0.{number}")], protocol, 80]])
    };
    let entries = [
        json!([16, [insert(1, 0), insert(2, 77), insert(3, 0), insert(4, 0)]]),
        json!([16, [[0, 1, 2], [0, 0, 1]]]),
        json!([16, [[0, 1, 1]]]),
    ];
    let services = |numbers: &[u32]| Record::Services(numbers.iter().copied().map(service_of).collect());
    assert_reads_as(&entries, &[services(&[1, 3, 4]), services(&[3, 1]), services(&[3])], 1);
}

#[test]
fn an_unknown_table_is_skipped_and_an_unknown_condition_stays_in_its_rule() {
    let snapshot = |tables: Value| json!([14, 100, [100, 0, 0, 0, 0, 0, [2, [tables]]]]);
    let chain = json!([1, ["INPUT", null, [[[1, [null, [[77, "new"]], [1], null]]], []]]]);
    let entries = [
        snapshot(json!([[1, [1, 77, "bridge", [chain], []]], [1, [1, 0, "filter", [], []]]])),
        snapshot(json!([
            [2, 0, ["same", "same", "same", [], "same"]],
            [2, 1, ["same", "same", "same", [chain], "same"]]
        ])),
    ];
    let conditions = vec![Condition::Unknown("unknown match".to_owned())];
    let rules = vec![FirewallRule { conditions, actions: vec![Action::Drop], ..FirewallRule::default() }];
    let filter = |chains| snapshot_of(vec![table_of("filter", chains, Vec::new())]);
    assert_reads_as(
        &entries,
        &[filter(Vec::new()), filter(vec![Chain { name: "INPUT".to_owned(), rules, ..Chain::default() }])],
        3,
    );
}

#[test]
fn a_list_cannot_be_doubled_by_copying_it_twice() {
    let (records, reader) = read_entries(&[json!([15, [[1, []]]]), json!([15, [[0, 0, 1], [0, 0, 1]]])]);
    assert_eq!((records.len(), reader.ending), (1, Some(Ending::Damaged)));
}

#[test]
fn a_header_can_gain_fields_and_kinds_of_filter() {
    let filter = json!({
        "pods": [{"Labels": {"app": "cart"}}, {"Addresses": ["10.0.0.1"]}], "namespaces": [], "services": [], "hosts": [],
        "ports": [80], "protocols": ["sctp", "tcp"], "new": 1,
    });
    let header = json!({"node": "n1", "zone": "a", "versions": {"kubelet": "1.40"}, "filter": filter});
    let (_, reader) = read(format!("podpath recording 3\n{header}\n").into_bytes()).unwrap();
    assert_eq!(reader.headers[0].filter.to_string(), "--pod 10.0.0.1 --port 80 --proto tcp");
    assert_eq!(reader.skipped(), 5);
}

#[test]
fn a_record_whose_added_field_is_cut_off_is_not_given_out() {
    let mut block = block_of(&[json!([0, 5]), json!([11, "n1", 100, "new"])]);
    block.pop();
    let (records, reader) = read([preamble(&[Header::default()]), container::seal(&block)].concat()).unwrap();
    assert_eq!((texts(&records), reader.ending), (texts(&[Record::Tick(Time(5))]), Some(Ending::Damaged)));
}
