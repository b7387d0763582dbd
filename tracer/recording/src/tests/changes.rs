//! State is written as changes.

use std::sync::Arc;

use podpath_model::testing::*;
use proptest::{collection::vec, prelude::*};

use super::*;

/// Few enough values that successive states share many items, in any order and with repeats.
fn numbers() -> impl Strategy<Value = Vec<u32>> {
    vec(0..6u32, 0..7)
}

fn tables() -> impl Strategy<Value = FirewallTable> {
    let rule = (0..4u32, prop::option::of(0..3u64))
        .prop_map(|(number, handle)| FirewallRule { handle, ..service_rule(number) });
    let chain = ("[a-c]", vec(rule, 0..6)).prop_map(|(name, rules)| Chain { name, rules, ..Chain::default() });
    let set = ("[a-b]", numbers()).prop_map(|(name, keys)| {
        let element = |key: u32| SetElement { key: key.to_be_bytes().to_vec(), ..SetElement::default() };
        NamedSet { name, elements: keys.into_iter().map(element).collect(), ..NamedSet::default() }
    });
    ("[a-b]", vec(chain, 0..4), vec(set, 0..3)).prop_map(|(name, chains, sets)| table_of(&name, chains, sets))
}

fn netns_with_routes(numbers: impl IntoIterator<Item = u32>) -> Record {
    let routes =
        numbers.into_iter().map(|number| route(254, &format!("10.{}.{}.0/24", number / 256, number % 256), 2, None));
    Record::Netns(Netns { id: NODE, routes: routes.collect(), ..Netns::default() }.into())
}

fn states() -> impl Strategy<Value = Record> {
    let pod = |number| Pod { devices: vec![IfIndex(number)], ..Pod::default() };
    let failed =
        NetnsSnapshot { netns: NODE, ruleset: Reading::Failed { error: "no".to_owned() }, ..Default::default() };
    prop_oneof![
        8 => vec(tables(), 0..3).prop_map(snapshot_of),
        2 => numbers().prop_map(netns_with_routes),
        2 => numbers().prop_map(|numbers| Record::Services(numbers.into_iter().map(service_of).collect())),
        2 => numbers().prop_map(move |numbers| Record::Pods(numbers.into_iter().map(pod).collect())),
        1 => Just(Record::Snapshot(failed.into())),
        1 => Just(Record::NetnsGone(NODE)),
    ]
}

proptest! {
    #![proptest_config(podpath_model::seeded!())]

    #[test]
    fn any_series_of_states_reads_back(records in vec(states(), 0..10)) {
        prop_assert_eq!(texts(&read(file_of(records.clone())).unwrap().0), texts(&records));
    }
}

/// The rules, a set, the routes and the Services of a node with these Services. Handles start at `first_handle`.
fn node_with(services: &[u32], first_handle: u64) -> Vec<Record> {
    let own_chain = |&number: &u32| Chain {
        name: format!("SVC-{number:05}"),
        rules: vec![service_rule(number)],
        ..Chain::default()
    };
    let dispatch = services
        .iter()
        .zip(first_handle..)
        .map(|(&number, handle)| FirewallRule { handle: Some(handle), ..service_rule(number) });
    let mut chains = vec![Chain { name: "KUBE-SERVICES".to_owned(), rules: dispatch.collect(), ..Chain::default() }];
    chains.extend(services.iter().map(own_chain));
    let element = |number: &u32| SetElement { key: number.to_be_bytes().to_vec(), ..SetElement::default() };
    let set =
        NamedSet { name: "ips".to_owned(), elements: services.iter().map(element).collect(), ..NamedSet::default() };
    vec![
        snapshot_of(vec![table_of("nat", chains, vec![set])]),
        netns_with_routes(services.iter().copied()),
        Record::Services(services.iter().copied().map(service_of).collect()),
    ]
}

#[test]
fn one_changed_service_among_thousands_takes_a_few_hundred_bytes_even_if_its_chain_is_renumbered() {
    let mut services = Vec::from_iter(0..3000);
    let before = node_with(&services, 1);
    services[1500] = 9999;
    let both = [before.clone(), node_with(&services, 50_000)].concat();
    let growth = file_of(both.clone()).len() - file_of(before).len();
    assert!(growth < 400, "{growth}");
    assert_eq!(texts(&read(file_of(both.clone())).unwrap().0), texts(&both));
}

#[test]
fn the_reader_shares_what_did_not_change() {
    let snapshots = [&[1, 2], &[1, 3], &[1, 3]].map(|services| node_with(services, 1).remove(0));
    let ruleset_of = |record: &Record| match record {
        Record::Snapshot(snapshot) => snapshot.ruleset.value().unwrap().clone(),
        other => panic!("{other:?}"),
    };
    let rulesets: Vec<_> = read(file_of(snapshots)).unwrap().0.iter().map(ruleset_of).collect();
    assert!(Arc::ptr_eq(&rulesets[0].tables[0].chains[1], &rulesets[1].tables[0].chains[1]));
    assert!(Arc::ptr_eq(&rulesets[1], &rulesets[2]));
}
