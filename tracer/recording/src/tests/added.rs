//! The state that format 3 has gained since its first sample was written.

use podpath_model::testing::*;

use super::*;
use crate::redact::Redactor;

/// Every address and MAC in them is in an added field.
fn records() -> Vec<Record> {
    let local = Some(ip("203.0.113.1"));
    let link = Link { has_carrier: false, parent: IfIndex::new(3), local, is_dummy: true, ..veth(2, "eth0", 0) };
    let netns = Netns {
        links: vec![link],
        routes: vec![Route { protocol: 12, is_onlink: true, ..route(254, "0.0.0.0/0", 2, None) }],
        fdb: Some(vec![FdbEntry { device: IfIndex(2), mac: Mac([222; 6]), remote: ip("203.0.113.2") }]),
        wireguard_peers: Reading::Value(vec![WireGuardPeer {
            device: IfIndex(2),
            listen_port: 1,
            mark: 2,
            endpoint: Some(Endpoint { address: ip("203.0.113.5"), port: 3 }),
            allowed: vec!["203.0.113.8/30".parse().unwrap()],
        }]),
        ..Netns::default()
    };
    let assigned = AssignedAddress {
        address: "203.0.113.3/24".parse().unwrap(),
        gateway: Some(ip("203.0.113.4")),
        eni: Some(Eni { device_number: 1, table: TableId(2) }),
    };
    let snat = FirewallRule { actions: vec![Action::Snat { address: local }], ..FirewallRule::default() };
    let daemons = vec![
        NetworkDaemon::Networkd { keeps_foreign_rules: true },
        NetworkDaemon::NetworkManager,
        NetworkDaemon::Udevd { keeps_veth_macs: true },
    ];
    let silent_neighbours = vec![(IfIndex(2), ip("203.0.113.9"))];
    let state = IpsecState { src: ip("203.0.113.6"), dst: ip("203.0.113.7"), reqid: 1 };
    let policy = IpsecPolicy {
        src: "203.0.113.16/30".parse().unwrap(),
        dst: "203.0.113.20/30".parse().unwrap(),
        protocol: 6,
        src_port: 1,
        dst_port: 2,
        mark: (3, 4),
        is_for_interface: true,
        priority: 5,
        template: Some(state),
        blocks: true,
    };
    let ipsec =
        Reading::Value(Ipsec { policies: vec![policy], states: vec![state], forward_policies: Some(vec![policy]) });
    let data = TcpData { sent: 9, repeated: 8, skipped: 6 };
    let counts = Counts { packets: 7, bytes: 400, closed: true, data, ..Counts::default() };
    let sum = ConnectionSum {
        time: Time(1),
        tuple: tuple(Protocol::Tcp, "203.0.113.30:0", "203.0.113.31:80"),
        backend: Some(Endpoint { address: ip("203.0.113.32"), port: 8080 }),
        connections: 2,
        request: counts,
        reply: counts,
    };
    let between = Some(vec![(ip("203.0.113.33"), ip("203.0.113.34"))]);
    vec![
        Record::Summed(sum.into()),
        Record::Lost(LostEvents { time: Time(2), count: 3, between }),
        Record::Snapshot(NetnsSnapshot { ipsec, ..NetnsSnapshot::default() }.into()),
        Record::Snapshot(NetnsSnapshot { netns: NODE, daemons, silent_neighbours, ..NetnsSnapshot::default() }.into()),
        Record::Netns(netns.into()),
        Record::Pods([Pod { assigned: vec![assigned], ..Pod::default() }].into()),
        snapshot_of(vec![table_of("nat", vec![Chain { rules: vec![snat], ..Chain::default() }], Vec::new())]),
    ]
}

#[test]
fn it_reads_back() {
    assert_eq!(texts(&read(file_of(records())).unwrap().0), texts(&records()));
}

#[test]
fn it_is_redacted() {
    let mut redactor = Redactor::default();
    let redacted: Vec<_> = records().into_iter().map(|record| redactor.record(record)).collect();
    let text = texts(&redacted).concat();
    assert!(!text.contains("203.0.113.") && !text.contains("222, 222"), "{text}");
}

#[test]
fn format_1_has_source_nat_but_no_fdb() {
    let mut state = NodeState::default();
    sample("v1-why.gz").read().unwrap().for_each(|record| state.apply(&record));
    assert_eq!(state.node.fdb, None);
    assert!(state.node.links.iter().all(|link| link.has_carrier));
    let tables = &state.snapshot(state.node.id).unwrap().ruleset.value().unwrap().tables;
    let mut rules = tables.iter().flat_map(|table| &table.chains).flat_map(|chain| &chain.rules);
    assert!(rules.any(|rule| rule.actions == [Action::Snat { address: None }]));
}
