use std::{collections::HashMap, sync::Arc};

use podpath_model::{
    ApiChange, ApiPolicy, Object, ObjectName, PolicyRules, Record, Selector,
    connectivity::{Outcome, Probe},
};
use proptest::prelude::*;

use super::{simulation::Simulation, *};
use crate::AddressFamily;

fn ends<'a>(check: &'a Check, test: &Test) -> [&'a Host; 2] {
    [&check.hosts[test.from], &check.hosts[test.to]]
}

fn crosses(check: &Check, test: &Test) -> bool {
    let [from, to] = ends(check, test);
    from.node != to.node
}

fn only_pattern(nodes: u16, fails: impl Fn(&Check, &Test) -> bool) -> Pattern {
    let check = Simulation::new(nodes, 4, true).run(|check, test| fails(check, test).then_some(Outcome::Silent));
    let patterns = check.patterns();
    assert_eq!(patterns.len(), 1, "{patterns:?}");
    patterns[0].clone()
}

#[test]
fn each_kind_of_place_is_found_in_small_and_in_sampled_clusters() {
    for nodes in [6, 100] {
        let across = only_pattern(nodes, crosses);
        assert_eq!((across.place, across.is_across_nodes, across.kind), (Place::Everywhere, true, None));
        let overlay = only_pattern(nodes, |check, test| {
            crosses(check, test) && ends(check, test).iter().any(|host| host.role != Role::Node)
        });
        assert_eq!((overlay.place, overlay.is_across_nodes), (Place::Pods(Side::Either), true));
        let enis = only_pattern(nodes, |check, test| {
            crosses(check, test) && ends(check, test).iter().any(|host| host.is_on_secondary_eni())
        });
        assert_eq!((enis.place, enis.is_across_nodes), (Place::SecondaryEnis(Side::Either), true));
        let node = only_pattern(nodes, |check, test| crosses(check, test) && ends(check, test)[1].node == Some(4));
        assert_eq!(node.place, Place::Node(4, Side::Server));
        let zones = only_pattern(nodes, |check, test| {
            let [from, to] = ends(check, test).map(|host| host.node.map(|node| node % 3));
            to.is_some() && from != to
        });
        assert_eq!(zones.place, Place::AcrossZones);
        let family = only_pattern(nodes, |_, test| test.source.is_ipv6());
        assert_eq!((family.place, family.family), (Place::Everywhere, Some(AddressFamily::Ipv6)));
        let api = only_pattern(nodes, |_, test| test.kind == TestKind::ApiServer);
        assert_eq!((api.place, api.kind), (Place::Everywhere, Some(TestKind::ApiServer)));
    }
}

#[test]
fn tests_that_send_nothing_large_do_not_speak_against_a_size_pattern() {
    let check = Simulation::new(4, 2, false).run(|check, test| {
        let is_sized = matches!(test.probe, Probe::Listener(_) | Probe::Node(_));
        (is_sized && crosses(check, test)).then_some(Outcome::LargeRequestLost)
    });
    let found: Vec<_> = check.patterns().iter().map(|found| (found.symptom, found.place, found.kind)).collect();
    assert_eq!(found, [(Symptom::Size, Place::Everywhere, None)]);
}

#[test]
fn many_nodes_that_fail_alike_cost_one_trace() {
    let simulation = Simulation::new(200, 4, false);
    let is_broken = |host: &&Host| host.is_on_secondary_eni() && host.node.is_some_and(|node| node % 5 == 2);
    let check = simulation.run(|check, test| {
        (crosses(check, test) && ends(check, test).iter().any(is_broken)).then_some(Outcome::Silent)
    });
    assert_eq!(check.patterns().len(), 40);
    assert_eq!(check.examples(&simulation.api).len(), 1);
}

#[test]
fn a_policys_denial_is_no_failure_and_what_it_allows_still_is() {
    let mut simulation = Simulation::new(3, 2, false);
    let rules = Some(PolicyRules { ingress: Vec::new(), egress: Vec::new() });
    let policy = ApiPolicy { pods: Selector::default(), limits_ingress: true, limits_egress: false, rules };
    let put = ApiChange::Put(ObjectName::new("shop", "deny"), Arc::new(Object::NetworkPolicy(policy)));
    simulation.api.apply(&Record::Api([put].into()));
    let is_to_pod = |check: &Check, test: &Test| {
        ends(check, test)[1].role != Role::Node
            && test.kind != TestKind::ApiServer
            && test.server().unwrap().ip() != test.source
    };
    let check = simulation.run(|check, test| is_to_pod(check, test).then_some(Outcome::Silent));
    let failed: Vec<_> = check.tests.iter().filter(|test| test.has_failed()).collect();
    assert_eq!(failed.len(), 6);
    assert!(failed.iter().all(|test| test.kind == TestKind::SameNode && check.hosts[test.from].role == Role::Node));
}

#[test]
fn a_pod_that_went_away_fails_nothing() {
    let simulation = Simulation::new(3, 2, false);
    let gone = |host: &&Host| host.label == "shop/p2-1";
    let mut check = simulation.run(|check, test| ends(check, test).iter().any(gone).then_some(Outcome::Silent));
    let mut now = simulation.nodes[2].1.clone();
    check.excuse_departed(&HashMap::from([(2, now.clone())]), &simulation.api, &simulation.api);
    assert_eq!(check.patterns().len(), 1);
    now.pods.pop();
    check.excuse_departed(&HashMap::from([(2, now)]), &simulation.api, &simulation.api);
    assert!(check.patterns().is_empty());
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 24, ..podpath_model::seeded!() })]

    #[test]
    fn each_node_and_eni_dials_and_is_dialled_across_nodes(nodes in 2..150_u16, pods in 1..5_u8) {
        let check = Simulation::new(nodes, pods, false).run(|_, _| None);
        for (index, host) in check.hosts.iter().enumerate().filter(|(_, host)| matches!(host.role, Role::Node | Role::Delegate)) {
            let across = || check.tests.iter().filter(|test| crosses(&check, test) && test.kind <= TestKind::OtherNode);
            prop_assert!(across().any(|test| test.from == index) && across().any(|test| test.to == index), "{}", host.label);
        }
        prop_assert!(nodes < 30 || check.tests.len() < 60 * usize::from(nodes));
    }

    #[test]
    fn each_failure_is_in_just_one_pattern(nodes in 1..12_u16, modulus in 2..40_usize) {
        let outcomes = [Outcome::Silent, Outcome::Lossy, Outcome::LargeReplyLost];
        let check = Simulation::new(nodes, 3, true).run(|_, test| outcomes.get((test.from * 7 + test.to) % modulus).cloned());
        let mut taken: Vec<_> = check.patterns().into_iter().flat_map(|pattern| pattern.tests).collect();
        taken.sort_unstable();
        prop_assert_eq!(taken, Vec::from_iter((0..check.tests.len()).filter(|&test| check.tests[test].has_failed())));
    }
}
