//! The cases follow what Kubernetes' conformance tests ask of a CNI: which of a grid of pods can reach which.

use podpath_model::{testing::ip, *};
use proptest::{collection::vec, option, prelude::*, sample::select};

use super::*;
use crate::{Mismatch, Opening};

/// Each pod's name and address. Its label `app` is its name, and all are on n1.
const PODS: [(&str, &str); 6] = [
    ("shop/db", "10.1.0.1"),
    ("shop/web", "10.1.0.2"),
    ("shop/job", "10.1.0.3"),
    ("blog/web", "10.2.0.2"),
    ("blog/job", "10.2.0.3"),
    ("test/web", "10.3.0.2"),
];
const OTHERS: [(&str, &str); 3] = [("n1", "192.168.0.1"), ("n2", "192.168.0.2"), ("outside", "203.0.113.9")];
const EVERYONE: &str = "shop/web shop/job blog/web blog/job test/web n1 n2 outside";

fn name(text: &str) -> ObjectName {
    let (namespace, name) = text.split_once('/').unwrap_or(("", text));
    ObjectName::new(namespace, name)
}

fn labels(pairs: &[(&str, &str)]) -> Labels {
    pairs.iter().map(|&(key, value)| (key.to_owned(), value.to_owned())).collect()
}

fn put(state: &mut NodeState, name: ObjectName, object: Object) {
    state.api_cache.apply(&ApiChange::Put(name, object.into()), Time(0));
}

/// The pods and policies of `listed` are known, or those of all namespaces. Only in that case are namespaces known.
fn cluster_within(listed: Option<&str>, policies: &[ApiPolicy]) -> NodeState {
    let mut state = NodeState::default();
    for (text, address) in PODS.into_iter().filter(|(text, _)| text.starts_with(listed.unwrap_or_default())) {
        let name = name(text);
        let identity = labels(&[("app", &name.name)]);
        let mut all = identity.clone();
        all.extend(labels(if *name.name == *"job" { &[("batch", "yes")] } else { &[] }));
        let number = if *name.name == *"db" { 5432 } else { 8080 };
        let pod = ApiPod {
            node: Some("n1".to_owned()),
            addresses: vec![ip(address)],
            labels: all,
            identity,
            ports: vec![ContainerPort { name: "main".to_owned(), protocol: Protocol::Tcp, number }],
            ..ApiPod::default()
        };
        put(&mut state, name, Object::Pod(pod));
    }
    for (text, address) in &OTHERS[..2] {
        put(&mut state, name(text), Object::Node(ApiNode { addresses: vec![ip(address)], is_linux: true, zone: None }));
    }
    let agent = ApiPod {
        addresses: vec![ip("192.168.0.2")],
        is_on_host_network: true,
        labels: labels(&[("app", "web")]),
        ..ApiPod::default()
    };
    put(&mut state, name("shop/agent"), Object::Pod(agent));
    for (namespace, stage) in [("shop", "live"), ("blog", "live"), ("test", "trial")] {
        if listed.is_none() {
            put(&mut state, name(namespace), Object::Namespace(labels(&[("stage", stage)])));
        }
    }
    for (number, policy) in policies.iter().enumerate() {
        put(&mut state, name(&format!("shop/p{number}")), Object::NetworkPolicy(policy.clone()));
    }
    for kind in [Kind::Pod, Kind::NetworkPolicy] {
        state.api_cache.apply(&ApiChange::Listed(kind, listed.map(str::to_owned)), Time(0));
    }
    state
}

fn cluster(policies: &[ApiPolicy]) -> NodeState {
    cluster_within(None, policies)
}

/// "app=web,job", "app!=db", "batch" or "!batch", with a space between requirements.
fn selector(text: &str) -> Selector {
    let requirement = |text: &str| {
        let (key, values) = text.split_once('=').map_or((text, None), |(key, values)| (key, Some(values)));
        Requirement {
            key: key.trim_matches('!').to_owned(),
            values: values.map(|values| values.split(',').map(str::to_owned).collect()),
            negated: key.contains('!'),
        }
    };
    Selector(text.split_whitespace().map(requirement).collect())
}

fn pods(text: &str) -> PolicyPeer {
    PolicyPeer::Pods { namespaces: None, pods: selector(text) }
}

fn pods_in(namespaces: &str, text: &str) -> PolicyPeer {
    PolicyPeer::Pods { namespaces: Some(selector(namespaces)), pods: selector(text) }
}

fn block(cidr: &str, except: &[&str]) -> PolicyPeer {
    let except = except.iter().map(|range| range.parse().unwrap()).collect();
    PolicyPeer::IpBlock { cidr: cidr.parse().unwrap(), except }
}

fn tcp(first: u16, last: u16) -> PolicyPort {
    PolicyPort { protocol: Some(Protocol::Tcp), numbers: PortNumbers::Range(first..=last) }
}

fn named(text: &str) -> PolicyPort {
    PolicyPort { protocol: Some(Protocol::Tcp), numbers: PortNumbers::Named(text.to_owned()) }
}

fn rule(peers: &[PolicyPeer], ports: &[PolicyPort]) -> PolicyRule {
    PolicyRule { peers: peers.to_vec(), ports: ports.to_vec() }
}

fn ingress(pods: &str, rules: &[PolicyRule]) -> ApiPolicy {
    let rules = Some(PolicyRules { ingress: rules.to_vec(), egress: Vec::new() });
    ApiPolicy { pods: selector(pods), limits_ingress: true, limits_egress: false, rules }
}

fn egress(pods: &str, rules: &[PolicyRule]) -> ApiPolicy {
    let rules = Some(PolicyRules { ingress: Vec::new(), egress: rules.to_vec() });
    ApiPolicy { pods: selector(pods), limits_ingress: false, limits_egress: true, rules }
}

fn ends() -> impl Iterator<Item = &'static str> {
    PODS.into_iter().chain(OTHERS).map(|(name, _)| name)
}

fn connection(client: &str, server: &str, protocol: Protocol, port: u16) -> Connection {
    let address = |end| ip(PODS.iter().chain(&OTHERS).find(|(name, _)| *name == end).unwrap().1);
    Connection { protocol, client: address(client), server: Endpoint { address: address(server), port } }
}

fn denials(state: &NodeState, connection: Connection) -> Vec<PolicyCheck> {
    let checks = [TrafficSide::Egress, TrafficSide::Ingress].map(|side| check(state, connection, side));
    checks.into_iter().flatten().filter(|check| !check.is_allowed()).collect()
}

/// Who can reach shop/db on this TCP port.
fn clients(policies: &[ApiPolicy], port: u16) -> String {
    let state = cluster(policies);
    let passes = |client: &&str| denials(&state, connection(client, "shop/db", Protocol::Tcp, port)).is_empty();
    ends().skip(1).filter(passes).collect::<Vec<_>>().join(" ")
}

/// Whom shop/db can reach on this TCP port.
fn servers(policies: &[ApiPolicy], port: u16) -> String {
    let state = cluster(policies);
    let passes = |server: &&str| denials(&state, connection("shop/db", server, Protocol::Tcp, port)).is_empty();
    ends().skip(1).filter(passes).collect::<Vec<_>>().join(" ")
}

fn verdict_for(state: &NodeState, client: &str, port: u16) -> PolicyVerdict {
    check(state, connection(client, "shop/db", Protocol::Tcp, port), TrafficSide::Ingress).unwrap().verdict
}

#[test]
fn a_policy_isolates_only_the_pods_and_the_side_that_it_selects() {
    assert_eq!(clients(&[], 80), EVERYONE);
    assert_eq!(clients(&[ingress("app=web", &[])], 80), EVERYONE);
    assert_eq!(clients(&[egress("app=db", &[])], 80), EVERYONE);
    assert_eq!(servers(&[ingress("app=db", &[])], 80), EVERYONE);
    assert_eq!(clients(&[ingress("", &[])], 80), "n1");
    assert_eq!(servers(&[egress("", &[])], 80), "");
    // The rules of a side that `policyTypes` lacks do nothing.
    let unlisted = ApiPolicy { limits_ingress: false, ..ingress("", &[rule(&[], &[])]) };
    assert_eq!(clients(&[ingress("", &[]), unlisted], 80), "n1");
}

#[test]
fn peers_match_as_kubernetes_defines() {
    let cases = [
        (vec![], EVERYONE),
        (vec![pods("")], "shop/web shop/job n1"),
        // shop/agent on n2 has this label too, and is on the host network.
        (vec![pods("app=web")], "shop/web n1"),
        (vec![pods_in("", "")], "shop/web shop/job blog/web blog/job test/web n1"),
        (vec![pods_in("stage=trial", "")], "test/web n1"),
        (vec![pods_in("stage=live", "app=web")], "shop/web blog/web n1"),
        (vec![pods_in("stage=trial", ""), pods("app=job")], "shop/job test/web n1"),
        (vec![pods_in("kubernetes.io/metadata.name!=shop", "app=web,job")], "blog/web blog/job test/web n1"),
        (vec![pods_in("", "batch")], "shop/job blog/job n1"),
        (vec![pods_in("stage=live", "!batch")], "shop/web blog/web n1"),
        // NotIn holds for a pod that lacks the key.
        (vec![pods("batch!=yes")], "shop/web n1"),
        (vec![block("10.2.0.0/16", &[])], "blog/web blog/job n1"),
        (vec![block("0.0.0.0/0", &["10.0.0.0/8", "192.168.0.0/24"])], "n1 outside"),
        (vec![block("10.0.0.0/8", &["10.2.0.0/15"]), block("10.2.0.3/32", &[])], "shop/web shop/job blog/job n1"),
        (vec![block("::/0", &[])], "n1"),
    ];
    for (peers, expected) in cases {
        let rules = [rule(&peers, &[])];
        assert_eq!(clients(&[ingress("app=db", &rules)], 80), expected, "{peers:?}");
        // Only on the way in is the pod's own node exempt.
        let others = |text: &str| text.replace("n1", "").split_whitespace().collect::<Vec<_>>().join(" ");
        assert_eq!(others(&servers(&[egress("app=db", &rules)], 80)), others(expected), "{peers:?}");
    }
}

#[test]
fn ports_match_by_protocol_range_and_name() {
    let all_of = |protocol| PolicyPort { protocol, numbers: PortNumbers::All };
    let cases = [
        (tcp(5432, 5432), [false, true, false]),
        (tcp(5431, 5432), [true, true, false]),
        (tcp(5432, 6000), [false, true, true]),
        (named("main"), [false, true, false]),
        (named("other"), [false; 3]),
        (all_of(Some(Protocol::Tcp)), [true; 3]),
        (all_of(Some(Protocol::Udp)), [false; 3]),
        (PolicyPort { protocol: None, ..tcp(5432, 5432) }, [false; 3]),
        (PolicyPort { protocol: Some(Protocol::Udp), ..named("main") }, [false; 3]),
    ];
    for (port, expected) in cases {
        let policies = [ingress("", &[rule(&[], std::slice::from_ref(&port))])];
        assert_eq!([5431, 5432, 5433].map(|number| clients(&policies, number) == EVERYONE), expected, "{port:?}");
    }
    // For egress too, a name is the destination's.
    let by_name = [egress("app=db", &[rule(&[], &[named("main")])])];
    assert_eq!(servers(&by_name, 8080), "shop/web shop/job blog/web blog/job test/web");
    assert_eq!(servers(&by_name, 5432), "");
}

#[test]
fn rules_add_up_but_never_mix_and_both_sides_must_allow() {
    let rules = [rule(&[pods("app=web")], &[tcp(80, 80)]), rule(&[pods("app=job")], &[tcp(81, 81)])];
    assert_eq!([80, 81].map(|port| clients(&[ingress("", &rules)], port)), ["shop/web n1", "shop/job n1"]);
    let open = ingress("app=db", &[rule(&[], &[])]);
    assert_eq!(clients(&[ingress("", &[]), open.clone()], 80), EVERYONE);
    assert_eq!(clients(&[open, egress("app=web", &[])], 80), EVERYONE.replace("shop/web ", ""));
}

#[test]
fn what_kubernetes_leaves_undefined_gets_no_verdict() {
    let state = cluster(&[ingress("", &[]), egress("", &[])]);
    assert!(denials(&state, connection("shop/web", "shop/db", Protocol::Icmp, 0)).is_empty());
    assert!(denials(&state, connection("shop/db", "shop/db", Protocol::Tcp, 80)).is_empty());
    assert!(denials(&state, connection("n2", "outside", Protocol::Tcp, 80)).is_empty());
    let without_rules = cluster(&[ApiPolicy { rules: None, ..ingress("", &[]) }]);
    assert!(denials(&without_rules, connection("shop/web", "shop/db", Protocol::Tcp, 80)).is_empty());
}

#[test]
fn what_was_not_listed_denies_nothing() {
    let verdict =
        |peer, client| verdict_for(&cluster_within(Some("shop"), &[ingress("", &[rule(&[peer], &[])])]), client, 80);
    let unknown = |unlisted| PolicyVerdict::Unknown { policy: "p0".to_owned(), unlisted };
    assert_eq!(verdict(pods_in("stage=live", ""), "shop/web"), unknown(Kind::Namespace));
    assert_eq!(verdict(pods_in("", ""), "blog/web"), unknown(Kind::Pod));
    assert!(matches!(
        verdict(pods_in("kubernetes.io/metadata.name=shop", ""), "shop/web"),
        PolicyVerdict::Allowed { .. }
    ));
    for (peer, client) in
        [(pods(""), "blog/web"), (pods_in("", ""), "n2"), (pods_in("stage=live", "batch"), "shop/web")]
    {
        assert!(matches!(verdict(peer, client), PolicyVerdict::Denied { .. }), "{client}");
    }
}

#[test]
fn the_nearest_miss_is_the_rule_that_was_meant() {
    let nearest = |rules: &[PolicyRule], client| {
        let policies: Vec<_> = rules.iter().map(|rule| ingress("", std::slice::from_ref(rule))).collect();
        let PolicyVerdict::Denied { nearest, .. } = verdict_for(&cluster(&policies), client, 6379) else { panic!() };
        nearest.map(|miss| (miss.policy, miss.mismatch))
    };
    let rules = [
        rule(&[pods_in("stage=none", "")], &[]),
        rule(&[], &[tcp(9090, 9090)]),
        rule(&[pods("app=other")], &[tcp(6379, 6379)]),
        rule(&[pods("app=web")], &[tcp(22, 22)]),
        rule(&[pods("app=web")], &[tcp(6380, 6380)]),
    ];
    let policy_of = |count: usize| nearest(&rules[..count], "shop/web").unwrap().0;
    assert_eq!([1, 2, 3, 4, 5].map(policy_of), ["p0", "p1", "p2", "p3", "p4"]);
    assert_eq!(nearest(&rules, "shop/web").unwrap().1, Mismatch::Ports(vec![(tcp(6380, 6380), None)]));
    assert_eq!(nearest(&rules[4..], "shop/job"), None);

    let mismatch = |rule, client| nearest(&[rule], client).unwrap().1;
    assert_eq!(mismatch(rule(&[], &[named("main")]), "shop/web"), Mismatch::Ports(vec![(named("main"), Some(5432))]));
    assert_eq!(mismatch(rule(&[pods("app=web")], &[]), "blog/web"), Mismatch::Namespace(pods("app=web")));
    let excepted = Mismatch::Excepted("10.2.0.0/16".parse().unwrap());
    assert_eq!(mismatch(rule(&[block("10.0.0.0/8", &["10.2.0.0/16"])], &[]), "blog/web"), excepted);
}

#[test]
fn an_opening_cuts_off_no_pod_that_shares_the_identity() {
    let mut state = cluster(&[ingress("role=primary", &[])]);
    let mut primary = state.api_cache.pod(&name("shop/db")).unwrap().clone();
    let replica = primary.labels.clone();
    primary.labels.extend(labels(&[("role", "primary")]));
    put(&mut state, name("shop/db"), Object::Pod(primary.clone()));
    let PolicyVerdict::Denied { opening: Opening::Policy(name, policy), .. } = verdict_for(&state, "shop/web", 80)
    else {
        panic!()
    };
    assert_eq!(name.to_string(), "shop/db-from-web-tcp-80");
    assert!(policy.pods.matches(&primary.labels) && !policy.pods.matches(&replica));
}

#[test]
fn a_pod_without_labels_gets_no_policy_for_its_whole_namespace() {
    let mut state = cluster(&[ingress("", &[])]);
    put(&mut state, name("shop/web"), Object::Pod(ApiPod { addresses: vec![ip(PODS[1].1)], ..ApiPod::default() }));
    let expected = PolicyVerdict::Denied { nearest: None, opening: Opening::NeedsLabel(name("shop/web")) };
    assert_eq!(verdict_for(&state, "shop/web", 80), expected);
}

fn policies() -> impl Strategy<Value = ApiPolicy> {
    let texts = || select(&["", "app=db", "app=web,job", "app!=web", "batch", "!batch app!=db"][..]);
    let peer = prop_oneof![
        (option::of(select(&["", "stage=live"][..])), texts()).prop_map(|(namespaces, text)| PolicyPeer::Pods {
            namespaces: namespaces.map(selector),
            pods: selector(text)
        }),
        select(vec![block("10.0.0.0/8", &["10.1.0.2/32"]), block("192.168.0.0/16", &[])]),
    ];
    let rule = (vec(peer, 0..3), vec(select(vec![tcp(80, 80), tcp(81, 90), named("main")]), 0..2));
    let rules = vec(rule.prop_map(|(peers, ports)| PolicyRule { peers, ports }), 0..2);
    (texts(), rules, any::<bool>())
        .prop_map(|(text, rules, is_ingress)| if is_ingress { ingress(text, &rules) } else { egress(text, &rules) })
}

/// Every connection among the ends that gets through.
fn passing(state: &NodeState) -> Vec<(&'static str, &'static str, Protocol, u16)> {
    let mut found = Vec::new();
    for (client, server) in ends().flat_map(|client| ends().map(move |server| (client, server))) {
        for (protocol, port) in [(Protocol::Tcp, 80), (Protocol::Tcp, 81), (Protocol::Udp, 80)] {
            if denials(state, connection(client, server, protocol, port)).is_empty() {
                found.push((client, server, protocol, port));
            }
        }
    }
    found
}

proptest! {
    #![proptest_config(podpath_model::seeded!())]

    #[test]
    fn the_openings_allow_that_connection_and_change_no_other(
        policies in vec(policies(), 1..4),
        client in select(ends().collect::<Vec<_>>()),
        server in select(vec!["shop/db", "shop/web", "blog/web", "outside"]),
    ) {
        let mut state = cluster(&policies);
        let mut expected = passing(&state);
        for denial in denials(&state, connection(client, server, Protocol::Tcp, 80)) {
            let PolicyVerdict::Denied { opening: Opening::Policy(name, policy), .. } = denial.verdict else { panic!() };
            put(&mut state, name, Object::NetworkPolicy(*policy));
        }
        let asked = (client, server, Protocol::Tcp, 80);
        let mut after = passing(&state);
        prop_assert!(after.contains(&asked));
        after.retain(|found| *found != asked);
        expected.retain(|found| *found != asked);
        prop_assert_eq!(after, expected);
    }
}
