use std::time::Duration;

use podpath_model::{testing::*, *};
use proptest::{collection::vec, prelude::*, sample::select};

use super::*;

fn rules_with(text: &str) -> Ruleset {
    let owned = || text.to_owned();
    let device = [text.as_bytes(), &[0]].concat();
    let rule = FirewallRule {
        handle: None,
        conditions: vec![
            Condition::Unknown(owned()),
            Condition::equals(Field::InName, &device, None, false),
            Condition::equals(Field::OutName, text.as_bytes(), None, false),
            Condition::equals(Field::Other(owned()), text.as_bytes(), None, false),
            Condition::equals(Field::Transport { offset: 8, length: text.len() }, text.as_bytes(), None, false),
            Condition::InSet { fields: vec![Field::Other(owned())], set: owned(), negated: false },
        ],
        actions: vec![
            Action::Jump(owned()),
            Action::Goto(owned()),
            Action::Final(owned()),
            Action::VerdictMap { fields: vec![Field::Other(owned())], set: owned() },
        ],
        comment: Some(owned()),
    };
    let element = SetElement {
        key: text.into(),
        verdict: Some(Action::Goto(owned())),
        comment: Some(owned()),
        ..SetElement::default()
    };
    let chain = Chain { name: owned(), rules: vec![rule], ..Chain::default() };
    let set = NamedSet { name: owned(), elements: vec![element], ..NamedSet::default() };
    let table = FirewallTable {
        backend: FirewallBackend::Nftables,
        family: TableFamily::Ip,
        name: owned(),
        chains: vec![chain.into()],
        sets: vec![set.into()],
    };
    Ruleset { tables: vec![table] }
}

fn snapshots_with(text: &str) -> [NetnsSnapshot; 2] {
    fn failed<T>(text: &str) -> Reading<T> {
        Reading::Failed { error: format!("{text} (os error 13)") }
    }
    let device = IfIndex(UPLINK);
    let read = NetnsSnapshot {
        sysctls: Reading::Value([(format!("ipv4/conf/{}/rp_filter", text.replace('/', "-")), 1)].into()),
        ruleset: Reading::Value(rules_with(text).into()),
        tc_programs: Reading::Value(vec![TcProgram { device, on_ingress: true, name: text.to_owned() }]),
        queues: Reading::Value(vec![Queue { device, description: format!("{text} limit 5"), drops: 1 }]),
        ..NetnsSnapshot::default()
    };
    let unread = NetnsSnapshot {
        ipsec: failed(text),
        netns: NODE,
        time: Time::default(),
        sysctls: failed(text),
        listeners: failed(text),
        listen_overflows: failed(text),
        neighbour_tables: failed(text),
        ruleset: failed(text),
        tc_programs: failed(text),
        queues: failed(text),
        virtual_services: failed(text),
        daemons: Vec::new(),
        silent_neighbours: Vec::new(),
    };
    [read, unread]
}

fn api_changes_with(text: &str, service: &Service) -> Vec<ApiChange> {
    let owned = || text.to_owned();
    let name = || service.name.clone();
    let selector = Selector(vec![Requirement { key: owned(), values: Some(vec![owned()]), negated: false }]);
    let labels = || Labels::from([(owned(), owned())]);
    let ports = vec![ContainerPort { name: owned(), protocol: Protocol::Tcp, number: 80 }];
    let rule = PolicyRule {
        peers: vec![
            PolicyPeer::Pods { namespaces: Some(selector.clone()), pods: selector.clone() },
            PolicyPeer::IpBlock { cidr: ip(POD_ADDRESS).into(), except: vec![ip(POD_ADDRESS).into()] },
        ],
        ports: vec![PolicyPort { protocol: None, numbers: PortNumbers::Named(owned()) }],
    };
    let rules = Some(PolicyRules { ingress: vec![rule.clone()], egress: vec![rule] });
    let endpoint = ApiEndpoint { address: ip(POD_ADDRESS), is_ready: true, node: Some(owned()), zone: Some(owned()) };
    let objects = [
        Object::Pod(ApiPod {
            node: Some(owned()),
            waiting: Some(owned()),
            labels: labels(),
            identity: labels(),
            ports,
            ..ApiPod::default()
        }),
        Object::Service(ApiService {
            entries: vec![service.clone()],
            selector: Some(selector.clone()),
            named_target_ports: labels(),
            is_external_local: true,
            balancer_name: Some(owned()),
            source_ranges: vec![ip(POD_ADDRESS).into()],
        }),
        Object::EndpointSlice(ApiSlice {
            port_numbers: vec![80],
            service: owned(),
            endpoints: vec![endpoint],
            port_names: Some(vec![owned()]),
        }),
        Object::NetworkPolicy(ApiPolicy { pods: selector, limits_ingress: true, limits_egress: true, rules }),
        Object::Namespace(labels()),
    ];
    let others = [
        ApiChange::Gone(Kind::Pod, name()),
        ApiChange::Listed(Kind::Pod, Some(owned())),
        ApiChange::EndpointsChanged(name(), None),
    ];
    objects.into_iter().map(|object| ApiChange::Put(name(), object.into())).chain(others).collect()
}

fn probe_steps_with(text: &str) -> Vec<ProbeStep> {
    let owned = || text.to_owned();
    let protocol = Protocol::Tcp;
    let server = Endpoint { address: ip("10.96.0.10"), port: 53 };
    let lookup = |result| ProbeStep::Lookup { name: owned(), server, result };
    let error = || SocketError { was_refused: false, message: owned() };
    let target = || format!("{text}:80");
    let id = AttemptId(1);
    vec![
        ProbeStep::NoAddress {
            source: owned(),
            destination: target(),
            protocol,
            has_namespace: true,
            reason: Some(owned()),
        },
        ProbeStep::Attempt(AttemptStart {
            source: owned(),
            netns: POD,
            protocol,
            local_port: 1,
            target: server,
            started: Time::default(),
            timeout: Some(Duration::ZERO),
            id,
            round: 1,
            backend_of: Some(server),
            exemption: Some(Exemption::User(1337)),
        }),
        ProbeStep::Outcome(SocketOutcome::NotSent(error()), id),
        ProbeStep::Outcome(SocketOutcome::Failed(error()), id),
        ProbeStep::Sampled { target: server, listed: 200 },
        ProbeStep::Checked(
            id,
            Check::Web(WebCheck {
                certificate: Some(Certificate { names: vec![owned()], expires: Some(1) }),
                ..WebCheck::default()
            }),
        ),
        ProbeStep::Checked(
            id,
            Check::Dns(DnsAnswer {
                name: owned(),
                is_ipv6: false,
                code: owned(),
                address: Some(server.address),
                time: Duration::ZERO,
                fault: Some(DnsFault::Upstream),
            }),
        ),
        lookup(Lookup::UpstreamFails(Some(owned()))),
        lookup(Lookup::Captured { whole_name: owned(), address: server.address, ndots: 5 }),
        lookup(Lookup::Resolved { whole_name: owned(), address: server.address }),
        lookup(Lookup::NoSuchName(vec![owned()])),
        lookup(Lookup::Error(owned())),
        ProbeStep::Service { label: target(), protocol, port: 80 },
        ProbeStep::Checkup { pod: owned() },
        ProbeStep::Inbound(Arc::new(InboundAttempt {
            client: InboundClient::ApiServer,
            from: vec![server.address],
            local_port: Some(1),
            asked: server,
            name: Some(ObjectName { namespace: text.into(), name: text.into() }),
            dialled: server,
            node_port: Some(30080),
            backends: vec![server],
            outcome: SocketOutcome::Failed(error()),
            status: Some(404),
            webhook: Some(WebhookCheck { configuration: owned(), flaw: Some(CertificateFlaw::Expired) }),
        })),
    ]
}

/// One of each kind of record that holds text from outside podpath, with this text in every such field.
fn records_with(text: &str) -> Vec<Record> {
    let owned = || text.to_owned();
    let name = ObjectName::new(text, text);
    let entry = ServiceEntry::NodePort;
    let service = Service { name: name.clone(), port_name: Some(owned()), entry, protocol: Protocol::Tcp, port: 80 };
    let rule = Rule { ingress: Some(owned()), ..rule(1, "0.0.0.0/0", 254) };
    let netns = Netns { links: vec![veth(UPLINK, text, 0)], rules: vec![rule.clone()], ..Netns::default() };
    let missing = vec![MissingProbe { probe: KernelProbe::Drops, why: owned() }];
    let syn = syn(tuple(Protocol::Tcp, "10.0.1.21:1", "10.0.1.22:80"));
    let drop = PacketEvent { sender: Some(name.clone().into()), ..event(NODE, 1, dropped(None, Some(text)), syn) };
    let rise = EnaAllowanceRise { time: Time::default(), device: IfIndex(UPLINK), counter: owned(), packets: 1 };
    let mut records = vec![
        Record::Node { name: owned(), netns: NODE },
        Record::Coverage(Coverage { missing, tc_devices: vec![owned()], ..Coverage::default() }),
        Record::Netns(netns.into()),
        Record::ChangedBy { entry: RoutingEntry::Rule(rule.clone()), process: format!("{text} (pid 7)") },
        Record::ChangedBy { entry: RoutingEntry::Rule(rule), process: owned() },
        Record::EnaAllowanceRise(rise),
        Record::Pods([Pod { name: Some(name), ..Pod::default() }].into()),
        Record::Api(api_changes_with(text, &service).into()),
        Record::Services([service].into()),
        Record::Packet(drop.into()),
    ];
    records.extend(snapshots_with(text).map(|snapshot| Record::Snapshot(snapshot.into())));
    records.extend(probe_steps_with(text).into_iter().map(Record::Probe));
    records
}

fn header_with(text: &str) -> Header {
    let pattern = || NamePattern::from(&ObjectName::new(text, text));
    let versions = Versions {
        podpath: format!("0.1.0-{text}"),
        kernel: format!("6.1.0-{text}"),
        architecture: text.to_owned(),
        os_image: Some(format!("Ubuntu 24.04 {text}")),
        systemd: Some(format!("255-{text}")),
        cni: Some(format!("x{text}, bridge v1.5.1-{text}")),
    };
    let filter = Filter {
        pods: vec![PodSelector::Name(pattern()), PodSelector::HostNetwork(pattern(), Vec::new())],
        namespaces: vec![text.to_owned()],
        services: vec![pattern()],
        ..Filter::default()
    };
    Header { node: text.to_owned(), versions, filter, ..Header::default() }
}

fn redacted(header: Header, records: Vec<Record>) -> String {
    let mut redactor = Redactor::default();
    records.iter().for_each(|record| redactor.learn(record));
    let header = redactor.header(header);
    let records: Vec<_> = records.into_iter().map(|record| redactor.record(record)).collect();
    format!("{header:?} {records:?}")
}

/// Words that no pseudonym can spell, and numbers that no address can hold.
fn secrets() -> impl Strategy<Value = String> {
    prop_oneof!["[a-z]{2,6}q[xj][a-z]{0,4}", "[A-Z]{2}Q[XJ][0-9]{1,3}", "[1-9][0-9]{3,9}", "[а-я]{3,8}", "q[@$!%]{2}j"]
}

proptest! {
    #![proptest_config(podpath_model::seeded!())]

    #[test]
    fn a_secret_in_any_text_is_gone(pieces in vec(
        (select(&["", "DENY_", "pin:", "port ", "eth", "cali", "kube-", "KUBE-SVC-", "v"][..]), secrets(), "[ _./:,(=-]"),
        1..4,
    )) {
        let text: String = pieces.iter().map(|(start, secret, separator)| format!("{start}{secret}{separator}")).collect();
        for text in [&text[..], &text[..text.len() - 1]] {
            let output = redacted(header_with(text), records_with(text));
            for (_, secret, _) in &pieces {
                let bytes = format!("{:?}", secret.as_bytes());
                prop_assert!(!output.contains(secret), "{secret} is in {output}");
                prop_assert!(!output.contains(bytes.trim_matches(['[', ']'])), "the bytes of {secret} are in {output}");
            }
        }
    }

    #[test]
    fn an_address_is_gone_however_it_is_spelled(octets in [200..220u8, 100..255, 100..255, 100..255], separator in "[._ :/-]") {
        let spelled = octets.map(|octet| octet.to_string()).join(&separator);
        let text = format!("DENY_{spelled}");
        let output = redacted(header_with(&text), records_with(&text));
        prop_assert!(!output.contains(&spelled), "{output}");
    }
}

#[test]
fn what_the_analysis_recognises_stays() {
    let mut redactor = Redactor::default();
    let identifiers = "\
        filter nat kube-proxy FORWARD DOCKER-USER KUBE-SERVICES KUBE-EXTERNAL-SERVICES KUBE-POD-FW- KUBE-NWPLCY- \
        cali-tw- cali-fw- filter-cali-from-wl-dispatch CILIUM_FORWARD cil_from_container AWS-SNAT-CHAIN ufw-user-input \
        ISTIO_OUTPUT ISTIO_INBOUND ISTIO_IN_REDIRECT ISTIO_PRERT istio-proxy-nat PROXY_INIT_OUTPUT PROXY_INIT_REDIRECT \
        MASQUERADE TPROXY statistic bw_in_allowance_exceeded linklocal_allowance_exceeded nf_hook_slow __udp4_lib_rcv \
        __dev_forward_skb2 ip6_finish_output2 br_nf_pre_routing_finish sch_handle_ingress vxlan_xmit_one";
    for name in identifiers.split_whitespace() {
        assert_eq!(redactor.identifier(name), name);
    }
    let comments = [
        "kube-system/kube-dns:dns has no endpoints",
        "has no local endpoints",
        "run through nw policy default-deny",
        "Policy default/knp.default.default-deny ingress",
        "End of tier default. Drop if no policies passed packet",
    ];
    for comment in comments {
        assert_eq!(redactor.text(comment), comment);
    }
    let messages = [
        "Connection refused",
        "No route to host",
        "Cannot assign requested address",
        "Operation not permitted (os error 1)",
        "SERVFAIL",
        "CrashLoopBackOff",
        "FailedCreatePodSandBox: failed to setup network for sandbox: add cmd: failed to assign an IP address",
        "kernel.kptr_restrict hides the kernel's symbols",
    ];
    for message in messages {
        assert_eq!(redactor.message(message), message);
    }
    for process in ["systemd-network (pid 412)", "pid 412, now gone"] {
        assert_eq!(redactor.process(process), process);
    }
    assert_eq!(redactor.qdisc("tbf rate 800Kbit"), "tbf rate 800Kbit");
    assert_eq!(redactor.target("kube-system/kube-dns:53"), "kube-system/kube-dns:53");
}

#[test]
fn a_word_of_the_firewalls_is_not_kept_in_a_workloads_name() {
    let mut redactor = Redactor::default();
    let name = redactor.name(&ObjectName::new("security", "user-queue")).to_string();
    assert!(["security", "user", "queue"].iter().all(|word| !name.contains(word)), "{name}");
    assert_eq!(redactor.identifier("service-security/user-queue/tcp/"), format!("service-{name}/tcp/"));
}
