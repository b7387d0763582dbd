use std::collections::BTreeSet;

use podpath_model::{testing::*, *};
use proptest::{collection::vec, prelude::*};

use super::*;

/// The state that the live analysis has, beside the state that a reader of the file has.
#[derive(Default)]
struct Both {
    pruner: Pruner,
    live: NodeState,
    read: NodeState,
    file: String,
}

impl Both {
    fn new() -> Self {
        let mut both = Self::default();
        node_records("cart").into_iter().for_each(|record| both.push(record));
        both
    }

    fn push(&mut self, record: Record) {
        self.live.apply(&record);
        self.pruner.push(&record, |written| {
            self.read.apply(written);
            self.file += &format!("{written:?}\n");
        });
    }

    fn api(&mut self, changes: impl IntoIterator<Item = ApiChange>) {
        self.push(Record::Api(changes.into_iter().collect()));
    }

    fn packet(&mut self, packet: Packet) {
        self.push(Record::Packet(event(NODE, POD_VETH, RECEIVE, packet).into()));
    }

    fn connect(&mut self, to: &str) {
        self.packet(syn(tuple(Protocol::Tcp, "10.0.1.21:40000", to)));
    }

    fn wait(&mut self, seconds: u64) {
        self.push(Record::Tick(self.live.now + Duration::from_secs(seconds)));
    }

    fn names(&self, kind: Kind) -> Vec<&str> {
        self.read.api_cache.all(kind, None).map(|(name, _)| &*name.name).collect()
    }
}

fn name(text: &str) -> ObjectName {
    let (namespace, name) = text.split_once('/').unwrap_or(("", text));
    ObjectName::new(namespace, name)
}

fn put(text: &str, object: Object) -> ApiChange {
    ApiChange::Put(name(text), object.into())
}

fn app(value: &str) -> Selector {
    Selector(vec![Requirement { key: "app".into(), values: Some(vec![value.into()]), negated: false }])
}

fn pod(text: &str, address: Option<&str>, app: &str) -> ApiChange {
    let labels = [("app".into(), app.into()), ("owner".into(), "secret".into())].into();
    put(text, Object::Pod(ApiPod { addresses: Vec::from_iter(address.map(ip)), labels, ..ApiPod::default() }))
}

fn node(text: &str, address: &str) -> ApiChange {
    put(text, Object::Node(ApiNode { addresses: vec![ip(address)], is_linux: true, zone: None }))
}

fn entry(text: &str, cluster_ip: &str) -> Service {
    let entry = ServiceEntry::ClusterIp(ip(cluster_ip));
    Service { name: name(text), port_name: None, entry, protocol: Protocol::Tcp, port: 80 }
}

fn service(text: &str, cluster_ip: &str, selector: Selector) -> ApiChange {
    put(
        text,
        Object::Service(ApiService {
            entries: vec![entry(text, cluster_ip)],
            selector: Some(selector),
            ..ApiService::default()
        }),
    )
}

fn slice(text: &str, service: &str, address: &str) -> ApiChange {
    let endpoints = vec![ApiEndpoint { address: ip(address), is_ready: true, node: None, zone: None }];
    put(
        text,
        Object::EndpointSlice(ApiSlice {
            service: service.into(),
            endpoints,
            port_names: None,
            port_numbers: Vec::new(),
        }),
    )
}

fn policy(text: &str, pods: Selector) -> ApiChange {
    put(text, Object::NetworkPolicy(ApiPolicy { pods, limits_ingress: true, ..ApiPolicy::default() }))
}

/// Everything that traffic from shop/cart to shop/orders does not involve has "secret" in it.
fn cluster() -> Vec<ApiChange> {
    vec![
        node("own", "10.0.1.10"),
        node("peer", "10.0.2.10"),
        node("secret", "10.0.3.10"),
        pod("shop/cart", Some("10.0.1.21"), "cart"),
        pod("shop/orders-1", Some("10.0.2.7"), "orders"),
        pod("shop/orders-pending", None, "orders"),
        pod("shop/secret", Some("10.0.2.8"), "secret"),
        pod("secret/orders", Some("10.0.2.9"), "orders"),
        service("shop/orders", "10.96.0.7", app("orders")),
        service("shop/secret", "10.96.0.8", app("secret")),
        slice("shop/orders-a", "orders", "10.0.2.7"),
        slice("shop/secret-a", "secret", "10.0.2.8"),
        policy("shop/of-cart", app("cart")),
        policy("shop/secret", app("secret")),
        policy("secret/all", Selector::default()),
        ApiChange::Listed(Kind::EndpointSlice, None),
        ApiChange::Settled,
    ]
}

fn assert_has_only_what_orders_involves(both: &Both) {
    assert_eq!(both.names(Kind::Node), ["own"]);
    assert_eq!(both.names(Kind::Pod), ["cart", "orders-1", "orders-pending"]);
    assert_eq!(both.names(Kind::Service), ["orders"]);
    assert_eq!(both.names(Kind::EndpointSlice), ["orders-a"]);
    assert_eq!(both.names(Kind::NetworkPolicy), ["of-cart"]);
    assert!(!both.file.contains("secret"), "{}", both.file);
}

#[test]
fn a_flows_objects_are_written_before_its_first_event_and_no_others() {
    let mut both = Both::new();
    both.api(cluster());
    assert_eq!((&*both.read.name, both.names(Kind::Pod).len()), ("own", 0));
    both.connect("10.96.0.7:80");
    assert_has_only_what_orders_involves(&both);
    assert!(both.file.lines().last().unwrap().starts_with("Packet"));
}

#[test]
fn a_policy_brings_only_the_labels_that_its_rules_ask_of_the_traffics_ends() {
    let labels = |key: &str, value: &str| Labels::from([(key.into(), value.into()), ("owner".into(), "secret".into())]);
    let peer = ApiPod {
        addresses: vec![ip("10.0.2.30")],
        labels: labels("app", "front"),
        identity: Labels::from([("name".into(), "front-end".into())]),
        ports: vec![ContainerPort { name: "pages".into(), protocol: Protocol::Tcp, number: 80 }],
        ..ApiPod::default()
    };
    let mut both = Both::new();
    both.api([
        pod("shop/cart", Some("10.0.1.21"), "cart"),
        put("blog/front", Object::Pod(peer.clone())),
        put("blog", Object::Namespace(labels("app", "blog"))),
        put("secret", Object::Namespace(labels("app", "blog"))),
    ]);
    both.connect("10.0.2.30:80");
    assert!(!["front-end", "pages", "Namespace"].iter().any(|text| both.file.contains(text)), "{}", both.file);

    let rule = PolicyRule {
        peers: vec![PolicyPeer::Pods { namespaces: Some(app("blog")), pods: app("front") }],
        ports: vec![],
    };
    let rules = Some(PolicyRules { ingress: Vec::new(), egress: vec![rule] });
    both.api([put(
        "shop/out",
        Object::NetworkPolicy(ApiPolicy { limits_egress: true, rules, ..ApiPolicy::default() }),
    )]);
    let only_app = |value: &str| Labels::from([("app".into(), value.into())]);
    assert_eq!(both.read.api_cache.pod(&name("blog/front")), Some(&ApiPod { labels: only_app("front"), ..peer }));
    assert_eq!(both.read.api_cache.get(Kind::Namespace, &name("blog")), Some(&Object::Namespace(only_app("blog"))));
    assert!(!both.file.contains("secret"), "{}", both.file);
}

#[test]
fn an_api_that_answers_late_still_names_the_first_flows() {
    let mut both = Both::new();
    both.api([ApiChange::Asked]);
    both.connect("10.96.0.7:80");
    (0..5).for_each(|_| both.wait(10));
    both.api(cluster());
    assert_has_only_what_orders_involves(&both);
}

#[test]
fn a_tunnels_peer_and_the_sender_of_an_icmp_error_are_named() {
    let request = tuple(Protocol::Tcp, "10.0.1.21:40000", "192.0.2.1:80");
    let outer = tuple(Protocol::Udp, "10.0.1.10:1", "10.0.2.10:8472");
    let tunnel = Some(Tunnel::new(Encapsulation::Vxlan, outer.src, outer.dst));
    let error = Content::IcmpError(IcmpError { reporter: ip("10.0.2.10"), kind: 3, code: 1, info: 0 });
    for packet in [Packet { tunnel, ..syn(request) }, packet(request.reversed(), error, 0)] {
        let mut both = Both::new();
        both.api(cluster());
        both.packet(packet);
        assert_eq!(both.names(Kind::Node), ["own", "peer"]);
    }
}

#[test]
fn idle_objects_are_withdrawn_and_come_back_with_traffic() {
    let mut both = Both::new();
    both.api(cluster());
    both.connect("10.96.0.7:80");
    (0..36).for_each(|_| both.wait(10));
    assert_has_only_what_orders_involves(&both);
    (0..12).for_each(|_| both.wait(10));
    let start_of_a_ring = format!("{:?}", both.read.api_cache.changes());
    assert!(!start_of_a_ring.contains("shop") && start_of_a_ring.contains("own"), "{start_of_a_ring}");
    both.connect("10.96.0.7:80");
    assert_has_only_what_orders_involves(&both);
}

#[test]
fn a_flow_that_is_only_counted_keeps_its_objects() {
    let mut both = Both::new();
    both.api(cluster());
    both.connect("10.96.0.7:80");
    let tuple = tuple(Protocol::Tcp, "10.0.1.21:40000", "10.96.0.7:80");
    for _ in 0..100 {
        both.push(Record::FlowCounters(FlowCounters { time: both.live.now, tuple, counts: Counts::default() }));
        both.wait(10);
    }
    assert!(!both.file.contains("Gone"));
}

#[test]
fn other_services_in_the_rules_lose_their_names_and_the_range_is_still_known() {
    let mut both = Both::new();
    let addresses = ["10.96.0.1", "10.96.0.5", "10.96.0.9", "10.97.0.9"];
    let others = addresses.map(|address| entry("secret/secret", address));
    let used = [entry("shop/orders", "10.96.0.7"), entry("shop/mail", "10.96.0.6")];
    both.push(Record::Services(others.into_iter().chain(used).collect()));
    both.connect("10.96.0.7:80");
    both.connect("10.96.0.6:81");
    both.wait(1);
    assert_eq!(both.read.cluster_ips, ["10.96.0.1", "10.96.0.6", "10.96.0.7", "10.96.0.9", "10.97.0.9"].map(ip).into());
    assert!(both.file.contains("orders") && !both.file.contains("secret"), "{}", both.file);
    assert!(both.file.contains("mail"), "traffic to a wrong port involves the Service");
}

#[test]
fn a_masqueraded_clients_port_is_not_taken_for_a_node_port() {
    let mut both = Both::new();
    let node_port = |text, port| Service { entry: ServiceEntry::NodePort, port, ..entry(text, "10.96.0.7") };
    both.push(Record::Services([node_port("shop/orders", 30080), node_port("secret/secret", 30081)].into()));
    let outgoing = tuple(Protocol::Tcp, "10.0.1.10:30081", "192.0.2.1:443");
    both.packet(syn(outgoing));
    both.packet(syn_ack(outgoing));
    both.packet(syn(tuple(Protocol::Tcp, "192.0.2.1:2000", "10.0.1.10:30080")));
    both.wait(1);
    assert_eq!(*both.read.services, [node_port("shop/orders", 30080)]);
}

#[derive(Clone, Debug)]
enum Step {
    Api(Vec<ApiChange>),
    Connect(String),
    Wait(u64),
}

fn changes() -> impl Strategy<Value = ApiChange> {
    let requirement = ("[ab]", proptest::option::of(vec("[xy]", 1..3)), any::<bool>());
    let requirement = requirement.prop_map(|(key, values, negated)| Requirement { key, values, negated });
    let selector = vec(requirement, 0..3).prop_map(Selector);
    let labels = proptest::collection::btree_map("[ab]", "[xyz]", 0..3);
    let kinds = proptest::sample::select(&[Kind::Pod, Kind::Service, Kind::EndpointSlice, Kind::NetworkPolicy][..]);
    prop_oneof![
        3 => ("shop/[1-4]", proptest::option::of("10\\.0\\.2\\.[1-3]"), labels).prop_map(|(text, address, labels)| {
            let addresses = Vec::from_iter(address.as_deref().map(ip));
            put(&text, Object::Pod(ApiPod { addresses, labels, ..ApiPod::default() }))
        }),
        1 => (1..3, selector.clone())
            .prop_map(|(number, selector)| service(&format!("shop/{number}"), &format!("10.96.0.{number}"), selector)),
        1 => ("[12]", "10\\.0\\.2\\.[1-3]").prop_map(|(of, address)| slice(&format!("shop/{of}"), &of, &address)),
        1 => ("shop/[1-3]", selector).prop_map(|(text, selector)| policy(&text, selector)),
        1 => (kinds, "shop/[1-4]").prop_map(|(kind, text)| ApiChange::Gone(kind, name(&text))),
    ]
}

/// All that the analysis asks the API about a flow to this destination.
fn answers(state: &NodeState, destination: &str) -> String {
    let api = &state.api_cache;
    let destination = tuple(Protocol::Tcp, destination, destination).dst;
    if let Some(pod) = api.holder(Kind::Pod, destination.address) {
        let labels = &api.pod(pod).unwrap().labels;
        let selects = |policy: &Object| matches!(policy, Object::NetworkPolicy(policy) if policy.pods.matches(labels));
        let policies: Vec<_> = api.all(Kind::NetworkPolicy, None).filter(|(_, policy)| selects(policy)).collect();
        return format!("{pod} {policies:?}");
    }
    let Some(Service { name, .. }) = state.service_at(Protocol::Tcp, destination) else { return String::new() };
    let Some(Object::Service(ApiService { selector: Some(selector), .. })) = api.get(Kind::Service, name) else {
        panic!("{name} is missing")
    };
    let pods: Vec<_> = api.pods(None).filter(|(_, pod)| selector.matches(&pod.labels)).map(|(pod, _)| pod).collect();
    let changed = api.endpoints_changed(name).filter(|&time| state.now.since(time) < Duration::from_secs(60));
    format!("{name} {selector} {pods:?} {:?} {changed:?}", api.endpoints(name))
}

proptest! {
    #![proptest_config(podpath_model::seeded!())]

    #[test]
    fn a_reader_knows_as_much_about_each_flow_as_the_live_analysis(steps in vec(prop_oneof![
        4 => vec(changes(), 1..5).prop_map(Step::Api),
        2 => "10\\.(0\\.2\\.[1-3]|96\\.0\\.[12]):80".prop_map(Step::Connect),
        1 => prop_oneof![Just(1), Just(30), Just(300)].prop_map(Step::Wait),
    ], 1..60)) {
        let mut both = Both::new();
        both.api([ApiChange::Listed(Kind::EndpointSlice, None)]);
        let mut recent = BTreeSet::new();
        for step in steps {
            match step {
                Step::Api(changes) => both.api(changes),
                Step::Connect(destination) => {
                    both.connect(&destination);
                    recent.insert(destination);
                }
                Step::Wait(seconds) => {
                    both.wait(seconds);
                    recent.retain(|_| seconds == 1);
                }
            }
            for destination in &recent {
                prop_assert_eq!(answers(&both.read, destination), answers(&both.live, destination));
            }
        }
    }
}
