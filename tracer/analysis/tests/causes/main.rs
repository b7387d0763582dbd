//! Each cause has a hit and a near miss, without a kernel. The hit is a recording of the lab, and the near miss is the
//! same recording with one piece of evidence changed.

mod datapaths;
mod edits;

use std::{fs, path::Path, sync::Arc};

use podpath_analysis::{
    Analysis, Author, CAUSES, Cluster, Confidence, Culprit, Finding, PermanentFix, Verdict,
    flow::DropKind,
    testing::{address, fixture_recordings, fixture_report, fixtures, ip, route},
};
use podpath_model::*;
use serde_json::Value;

use crate::edits::*;

/// A cause, an edit, and the cause that must be found in its place. An empty one stands for any other.
fn near_misses() -> Vec<(&'static str, Edit, &'static str)> {
    let any_vni = |link: &mut Link| {
        if let LinkKind::Vxlan { vni, .. } = &mut link.kind {
            *vni = None;
        }
    };
    let listen_on_all = |snapshot: &mut NetnsSnapshot| {
        snapshot.listeners.value_mut().into_iter().flatten().for_each(|listener| listener.endpoint.address = ip("::"));
    };
    let one_queued = |snapshot: &mut NetnsSnapshot| {
        snapshot.listeners.value_mut().into_iter().flatten().for_each(|listener| listener.queued = 1);
    };
    let is_dns = |event: &PacketEvent| event.packet.tuple.protocol == Protocol::Udp;
    let rejoin_bridge = |netns: &mut Netns| {
        let bridge = netns.links.iter().find_map(|link| link.master);
        netns.links.iter_mut().filter(|link| link.peer.is_some()).for_each(|veth| veth.master = bridge);
    };
    let restore_peer_route = |netns: &mut Netns| {
        let tunnel = netns.links.iter().find(|link| link.kind.encapsulation().is_some());
        netns.routes.extend(tunnel.map(|tunnel| route(254, "10.244.2.0/24", tunnel.index.0, Some("10.244.2.0"))));
    };
    let unpinned = || netns(|netns| netns.neighbours.iter_mut().for_each(|entry| entry.permanent = false));
    let is_icmp_error = |event: &PacketEvent| matches!(event.packet.content, Content::IcmpError(_));
    vec![
        ("mtu-black-hole", events(|event| event.packet.length = event.packet.length.min(500)), ""),
        ("slow-queue", without(|record| matches!(record, Record::QueueWait(_))), ""),
        ("zero-window", counts(|counts| counts.zero_window_since = None), ""),
        ("slow-application", counts(|counts| counts.first_data = None), ""),
        ("idle-timeout", events(|event| event.repeat = true), "no-reply"),
        ("dns-query-lost", without_packets(|event| event.packet.tuple.src.port == 53), "no-reply"),
        ("sidecar-redirect", netns(|netns| netns.addresses.clear()), ""),
        ("link-down", links(|link| link.up = true), ""),
        ("branch-eni-unrouted", links(|link| link.name = link.name.replace("vlan.eth", "storage")), ""),
        ("off-bridge", netns(rejoin_bridge), ""),
        ("missing-address", netns(|netns| netns.addresses.push(address(1, "10.244.1.1/32"))), ""),
        // A kernel without policy routing lists no rules.
        ("missing-routing-rule", netns(|netns| netns.rules.clear()), ""),
        ("missing-neighbour", sysctls("proxy_arp", 1), ""),
        ("proxy-arp-off", sysctls("proxy_arp", 1), ""),
        ("misrouted", netns(|netns| netns.routes.retain(|route| route.dst.addr() != ip("10.96.0.20"))), ""),
        ("stale-neighbour-entry", unpinned(), "wrong-mac"),
        ("duplicate-address", netns(|netns| netns.addresses.retain(|held| held.address.prefix_len() != 32)), ""),
        ("duplicate-mac", links(|link| link.mac = None), ""),
        ("arp-ignored", sysctls("arp_ignore", 1), "neighbour-does-not-answer"),
        ("missing-firewall-rule", comments_removed(), "firewall-rule"),
        ("no-such-pod", pods(|pod| pod.addresses.clear()), ""),
        ("foreign-snat", chains_renamed_to("POSTROUTING", "KUBE-POSTROUTING"), "no-reply"),
        ("foreign-dnat", rules_unreadable(), ""),
        ("missing-peer-route", netns(restore_peer_route), ""),
        // An older recording has no FDB.
        ("missing-fdb-entry", netns(|netns| netns.fdb = None), ""),
        ("missing-snat", without(|record| matches!(record, Record::Services(_))), "local-source-address"),
        ("node-address-on-wrong-eni", pods(|pod| pod.eni = None), "no-reply"),
        ("stale-gateway-mac", unpinned(), "missing-neighbour"),
        ("wrong-mac", drop_reason("NOMEM"), "kernel-drop"),
        ("tunnel-mismatch", links(any_vni), "kernel-drop"),
        ("tunnel-checksum", drop_reason("NOMEM"), "kernel-drop"),
        ("conntrack-full", sysctls("nf_conntrack_max", 1 << 20), "kernel-drop"),
        ("selector-matches-nothing", api_not_listed(), "service-without-endpoints"),
        ("endpoints-not-ready", api_not_listed(), "service-without-endpoints"),
        ("stale-service-rules", api_not_listed(), "service-without-endpoints"),
        ("target-port-not-found", slice_ports(Some("http")), "stale-service-rules"),
        // An older recording does not have the ports.
        ("target-port-not-found", slice_ports(None), "stale-service-rules"),
        ("service-has-no-such-port", without(|record| matches!(record, Record::Services(_))), ""),
        ("unallocated-cluster-ip", chains_renamed("cluster-ips-"), "firewall-rule"),
        ("load-balancer-source-ranges", chains_renamed("firewall-check"), ""),
        ("service-without-local-endpoints", comments_removed(), "firewall-rule"),
        ("service-without-endpoints", comments_removed(), "firewall-rule"),
        (
            "ipvs-entry-expired",
            snapshots(|snapshot| snapshot.virtual_services = Reading::Value(Vec::new())),
            "nothing-listens",
        ),
        ("network-policy", chains_renamed("cali-tw-"), "firewall-rule"),
        ("bridge-netfilter-off", sysctls("bridge-nf-call", 1), "conntrack-invalid"),
        ("conntrack-invalid", events(|event| event.connection_state = connection_state::ESTABLISHED), "kernel-drop"),
        (
            "firewall-policy",
            chains(|chain| chain.base.iter_mut().for_each(|base| base.policy_drops = false)),
            "kernel-drop",
        ),
        ("nfqueue-drop", rules_unreadable(), "kernel-drop"),
        ("notrack-rule", events(|event| event.connection_state = connection_state::NEW), ""),
        ("local-dns-cache-down", links(|link| link.name = link.name.replace("nodelocal", "other")), ""),
        ("firewall-rule", rules_unreadable(), "kernel-drop"),
        ("conntrack-insert-failed", rules_unreadable(), "kernel-drop"),
        ("hairpin-off", links(|link| link.hairpin = true), "kernel-drop"),
        ("stale-conntrack-entry", rules_unreadable(), "kernel-drop"),
        ("accept-queue-full", snapshots(|snapshot| snapshot.listen_overflows = Reading::Value(0)), "no-answer"),
        ("accept-queue-full", snapshots(one_queued), "no-answer"),
        ("udp-buffer-full", drop_reason("PROTO_MEM"), "kernel-drop"),
        ("ipsec-policy", drop_reason("NOMEM"), "kernel-drop"),
        ("local-source-address", drop_reason("IP_INVALID_SOURCE"), "kernel-drop"),
        ("ttl-expired", events(|event| event.packet.ttl += 9), ""),
        (
            "routing-loop",
            without_packets(|event| event.packet.segment().is_some() && event.packet.ttl > 2),
            "ttl-expired",
        ),
        ("nothing-listens", snapshots(|snapshot| snapshot.listeners = failed()), "kernel-drop"),
        ("wrong-listen-address", snapshots(listen_on_all), "kernel-drop"),
        ("tc-program-drop", snapshots(|snapshot| snapshot.tc_programs = Reading::Value(Vec::new())), "kernel-drop"),
        ("queue-drop", snapshots(|snapshot| snapshot.queues = Reading::Value(Vec::new())), "kernel-drop"),
        ("neighbour-does-not-answer", drop_reason("NOMEM"), "kernel-drop"),
        ("neighbour-table-full", snapshots(|snapshot| snapshot.neighbour_tables = failed()), "kernel-drop"),
        ("forwarding-off", sysctls("forward", 1), "kernel-drop"),
        (
            "route-rejects",
            netns(|netns| netns.routes.retain(|route| !matches!(route.kind, RouteKind::Reject(_)))),
            "kernel-drop",
        ),
        ("node-has-no-route", default_routes_added(), "kernel-drop"),
        ("reverse-path-filter", sysctls("rp_filter", 0), "kernel-drop"),
        ("service-not-translated", without(|record| matches!(record, Record::Services(_))), "nothing-listens"),
        ("empty-route-table", pods_on_primary_eni(), "no-reply"),
        ("missing-source-rule", pods_on_primary_eni(), "no-reply"),
        ("wrong-eni", pods_on_primary_eni(), "no-reply"),
        // Without any local route, the table was not read.
        ("missing-pod-route", netns(|netns| netns.routes.retain(|route| route.kind != RouteKind::Local)), ""),
        ("mtu-too-small", links(|link| link.mtu = 9001), "kernel-drop"),
        ("tunnel-rejected", without_packets(is_icmp_error), ""),
        ("dns-no-such-name", lookup_result(Lookup::Error("REFUSED".into())), "dns-server-error"),
        ("dns-server-error", lookup_result(Lookup::NoSuchName(Vec::new())), "dns-no-such-name"),
        ("dns-upstream-fails", lookup_result(Lookup::Undelivered), "dns-server-silent"),
        ("dns-search-captures", lookup_result(Lookup::NoSuchName(Vec::new())), "dns-no-such-name"),
        ("dns-server-silent", events_lost(), "incomplete-trace"),
        ("application-error", answered_with(499), "none"),
        ("application-closes", answered_with(200), "none"),
        ("wrong-protocol", answered_with(400), "none"),
        ("tls-certificate", answered_with(200), "none"),
        ("tls-declined", web(|web| web.failure = Some((WebStage::Tls, WebFailure::Closed))), "application-closes"),
        (
            "application-hangs",
            web(|web| web.failure = Some((WebStage::Response, WebFailure::Silence { was_acknowledged: false }))),
            "",
        ),
        ("reset-on-the-way", events(|event| event.packet.ttl = 64), "application-closes"),
        (
            "reply-lost",
            without_packets(|event| {
                event.packet.payload == 0 && event.time > Time(1_000_000_000) && event.packet.tuple.src.port == 80
            }),
            "application-hangs",
        ),
        (
            "syn-retransmitted",
            without(|record| matches!(record, Record::Probe(ProbeStep::Checked(AttemptId(2..), _)))),
            "none",
        ),
        (
            "nothing-arrived",
            inbound(|attempt| (attempt.client, attempt.outcome) = (InboundClient::ApiServer, SocketOutcome::Answered)),
            "none",
        ),
        (
            "webhook-certificate",
            inbound(|attempt| attempt.webhook.iter_mut().for_each(|check| check.flaw = None)),
            "none",
        ),
        ("no-address-in-family", ipv6_address_added(), "no-route"),
        ("no-route", default_routes_added(), "connect-failed"),
        ("source-ports-used-up", with_source_port(), "connect-failed"),
        ("own-network-stack", pods(|pod| pod.assigned.clear()), "pod-has-no-address"),
        ("pod-gone", without_deletions(), ""),
        ("connect-failed", netns(|netns| netns.routes.clear()), "no-route"),
        ("peer-no-reply", without_packets(is_dns), "tunnel-no-reply"),
        ("tunnel-no-reply", events_lost(), "incomplete-trace"),
        ("unknown-device", links(|link| link.is_dummy = link.kind == LinkKind::Other), "routed-to-dummy"),
        ("routed-to-dummy", links(|link| link.is_dummy = false), "unknown-device"),
        ("wireguard-no-peer", netns(|netns| netns.wireguard_peers = failed()), "kernel-drop"),
        ("ipsec-no-state", snapshots(|snapshot| snapshot.ipsec = failed()), "ipsec-policy"),
        // An older recording has only the outgoing policies.
        (
            "missing-ipsec-policy",
            snapshots(|snapshot| {
                snapshot.ipsec.value_mut().into_iter().for_each(|ipsec| ipsec.forward_policies = None)
            }),
            "ipsec-policy",
        ),
        ("stale-pod-subnet", links(|link| link.name = link.name.replace("cni0", "other0")), ""),
        ("no-reply", events_lost(), "incomplete-trace"),
        ("no-answer", events_lost(), "incomplete-trace"),
        ("udp-silence", events_lost(), "incomplete-trace"),
        ("not-observed", events_lost(), "incomplete-trace"),
        ("kernel-drop", drop_reason("QUEUE_PURGE"), ""),
        ("connection-reset", without_packets(|event| event.packet.segment().is_some_and(|segment| segment.rst)), ""),
        ("icmp-error", without_packets(is_icmp_error), ""),
    ]
}

/// Their near miss is the sending node's recording alone.
const PROVEN_BY_TWO_NODES: [&str; 4] =
    ["tunnel-blocked", "foreign-source-address", "lost-between-nodes", "not-decrypted"];

/// These have tests of their own, below or in src/analysis/tests.rs.
const TESTED_APART: [&str; 8] = [
    "packet-loss",
    "stale-fdb-entry",
    "state-unreadable",
    "pod-has-no-address",
    "ena-allowance-exceeded",
    "incomplete-trace",
    "none",
    "no-reply-yet",
];

/// What the first node of a fixture finds by itself, after an edit.
fn replay(folder: &Path, edit: &Edit) -> Vec<Arc<Finding>> {
    let recording = fixture_recordings(folder).remove(0);
    let mut cluster = Cluster::from(Analysis::new(&recording.header));
    recording.read().unwrap().flat_map(edit).for_each(|record| cluster.apply(0, &record));
    cluster.finish();
    cluster.take_news()
}

fn causes(findings: &[Arc<Finding>]) -> Vec<&'static str> {
    findings.iter().map(|finding| finding.cause.id).collect()
}

fn expected_findings(folder: &Path) -> Vec<Value> {
    let expected: Value = serde_json::from_slice(&fs::read(folder.join("findings.json")).unwrap()).unwrap();
    expected["findings"].as_array().unwrap().clone()
}

/// The first fixture of that many nodes in which traffic shows the cause, or else `doctor` does.
fn fixture_of(cause: &str, nodes: usize, by_doctor: bool) -> std::path::PathBuf {
    fixtures_of(cause, nodes, by_doctor).next().expect(cause)
}

fn fixtures_of(cause: &str, nodes: usize, by_doctor: bool) -> impl Iterator<Item = std::path::PathBuf> {
    let shows_it = move |finding: &Value| finding["cause"] == cause && (finding["destination"] == "any") == by_doctor;
    let is_of_doctor = |folder: &Path| folder.file_name().unwrap().to_string_lossy().contains(".doctor");
    let has_nodes =
        move |folder: &Path| fixture_recordings(folder).len() == nodes && (by_doctor || !is_of_doctor(folder));
    fixtures().into_iter().filter(move |folder| expected_findings(folder).iter().any(shows_it) && has_nodes(folder))
}

#[test]
fn each_recording_gives_its_causes() {
    let mut wrong = Vec::new();
    for folder in fixtures() {
        let report = fixture_report(&folder);
        let found: Vec<_> = report.findings.iter().map(|reported| reported.finding.cause.id).collect();
        let expected: Vec<_> = expected_findings(&folder).iter().map(|finding| finding["cause"].clone()).collect();
        if expected != found {
            wrong.push(format!("{} gives {found:?}, not {}", folder.display(), Value::from(expected)));
        }
    }
    assert!(wrong.is_empty(), "{}", wrong.join("\n"));
}

#[test]
fn no_cause_is_named_once_its_evidence_is_gone() {
    let mut wrong = Vec::new();
    for (cause, edit, instead) in near_misses() {
        // A cause can show in several ways, and an edit takes away the evidence for one of them.
        let mut misses = Vec::new();
        let is_gone_in_one = fixtures_of(cause, 1, false).any(|folder| {
            assert!(causes(&replay(&folder, &nothing())).contains(&cause), "{cause}");
            let found = causes(&replay(&folder, &edit));
            misses.push(format!("{found:?} in {}", folder.display()));
            !found.contains(&cause) && (instead.is_empty() || found.contains(&instead))
        });
        if !is_gone_in_one {
            wrong.push(format!("{cause} became {}", misses.join(", and ")));
        }
    }
    assert!(wrong.is_empty(), "{}", wrong.join("\n"));
}

#[test]
fn one_node_cannot_prove_that_the_network_lost_a_packet() {
    for cause in PROVEN_BY_TWO_NODES {
        let alone = replay(&fixture_of(cause, 2, false), &nothing());
        assert!(!alone.is_empty(), "{cause}");
        assert!(alone.iter().all(|finding| finding.confidence == Confidence::Suspected && finding.cause.id != cause));
    }
}

#[test]
fn one_node_cannot_tell_a_stale_fdb_entry_from_a_node_that_is_down() {
    assert_eq!(causes(&replay(&fixture_of("stale-fdb-entry", 2, false), &nothing())), ["neighbour-does-not-answer"]);
}

#[test]
fn every_cause_has_a_near_miss() {
    let mut tested: Vec<_> = near_misses().iter().map(|(cause, ..)| *cause).collect();
    tested.extend(PROVEN_BY_TWO_NODES.into_iter().chain(TESTED_APART));
    let untested: Vec<_> = CAUSES.iter().filter(|cause| !tested.contains(&cause.id)).collect();
    assert!(untested.is_empty(), "{untested:?}");
}

#[test]
fn a_pod_with_an_address_is_not_said_to_lack_one() {
    let folder = fixture_of("pod-has-no-address", 1, true);
    let found = replay(&folder, &pods(|pod| pod.addresses.push(ip("169.254.7.7"))));
    assert!(!causes(&found).contains(&"pod-has-no-address"));
}

#[test]
fn aws_permissions_are_advised_only_where_its_cni_was_seen() {
    let folder = fixture_of("pod-has-no-address", 1, true);
    let (no_enis, no_chains) = (pods(|pod| pod.eni = None), chains_renamed("AWS-"));
    let other_cni: Edit = Box::new(move |record| no_enis(record).into_iter().flat_map(&no_chains).collect());
    let fixes = [nothing(), other_cni].map(|edit| replay(&folder, &edit)[0].advice.permanent.is_some());
    assert_eq!(fixes, [true, false]);
}

#[test]
fn an_invalid_packet_in_a_policy_chain_is_not_blamed_on_the_policy() {
    let folder = fixtures().into_iter().find(|folder| folder.ends_with("invalid-reply.live")).unwrap();
    let drops_invalid = chains_renamed_to("KUBE-FORWARD", "cali-tw-eni0");
    let found = causes(&replay(&folder, &drops_invalid));
    assert!(found.contains(&"conntrack-invalid") && !found.contains(&"network-policy"), "{found:?}");
}

#[test]
fn no_command_opens_the_way_to_the_metadata_service() {
    let folder = fixtures().into_iter().find(|folder| folder.ends_with("rule-commands.case-03.why")).unwrap();
    let to_metadata = events(|event| {
        if matches!(event.point, Point::Drop(_)) {
            let entry = event.conntrack.as_mut().unwrap();
            entry.reply.src.address = ip("169.254.169.254");
            event.packet.tuple.dst = entry.reply.src;
        }
    });
    let found = [nothing(), to_metadata].map(|edit| replay(&folder, &edit).remove(0));
    let advice = found.map(|finding| (finding.cause.id, finding.advice.commands().count()));
    assert_eq!(advice, [("firewall-rule", 2), ("firewall-rule", 0)]);
}

#[test]
fn doctor_says_that_it_could_not_read_the_sysctls_and_concludes_nothing_from_them() {
    let folder = fixture_of("bridge-netfilter-off", 1, true);
    let found = replay(&folder, &snapshots(|snapshot| snapshot.sysctls = failed()));
    assert_eq!((causes(&found), found[0].verdict), (vec!["state-unreadable"], Verdict::Unknown));
    // Nothing that `doctor` checks needs the listeners.
    let found = replay(&folder, &snapshots(|snapshot| snapshot.listeners = failed()));
    assert_eq!(causes(&found), ["bridge-netfilter-off"]);
}

#[test]
fn a_failed_read_is_shown_with_the_finding_that_needed_it() {
    let found = replay(&fixture_of("firewall-rule", 1, false), &rules_unreadable());
    let parts: Vec<_> = found[0].failed_reads.iter().map(|read| read.part).collect();
    assert_eq!(parts, [StatePart::FirewallRules]);
}

#[test]
fn a_handshake_that_was_not_seen_proves_nothing_in_a_pod_that_redirects() {
    let folder = fixture_of("sidecar-redirect", 1, false);
    let has_redirect = |rule: &FirewallRule| matches!(rule.actions[..], [Action::Redirect { .. }]);
    // The analysis waits for packets that do not come, so the recording has to last longer.
    let outlasted = |edit: Edit| -> Edit {
        Box::new(move |record| match record {
            Record::Packet(_) => Vec::new(),
            Record::Probe(ProbeStep::Done) => [60, 120]
                .map(|seconds| Record::Tick(Time(seconds * 1_000_000_000)))
                .into_iter()
                .chain([record])
                .collect(),
            _ => edit(record),
        })
    };
    let found = replay(&folder, &outlasted(nothing()));
    assert!(matches!((found[0].verdict, &found[0].culprit), (Verdict::Unknown, Culprit::Proxy { address: None, .. })));
    let found = replay(&folder, &outlasted(chains(move |chain| chain.rules.retain(|rule| !has_redirect(rule)))));
    assert_eq!(causes(&found), ["none"]);
}

#[test]
fn the_permanent_fix_is_about_the_daemon_that_runs() {
    let networkd = |keeps_foreign_rules| NetworkDaemon::Networkd { keeps_foreign_rules };
    let running = |keeps_foreign_rules| Author::Networkd { was_seen: false, keeps_foreign_rules };
    let udevd = NetworkDaemon::Udevd { keeps_veth_macs: false };
    let cases = [
        ("eni-missing-rule.why", networkd(false), running(false)),
        ("eni-missing-rule.why", networkd(true), Author::UnknownOfRouting),
        ("eni-missing-rule.why", udevd, Author::UnknownOfRouting),
        ("eni-empty-table.why", networkd(true), running(true)),
        ("eni-empty-table.why", NetworkDaemon::NetworkManager, Author::NetworkManager { was_seen: false }),
        ("eni-stale-mac.why", udevd, Author::Udevd),
        ("eni-stale-mac.why", networkd(false), Author::UnknownOfMac),
    ];
    for (name, daemon, author) in cases {
        let folder = fixtures().into_iter().find(|folder| folder.ends_with(name)).unwrap();
        let found = replay(&folder, &snapshots(move |snapshot| snapshot.daemons = vec![daemon]));
        assert_eq!(found[0].advice.permanent, Some(PermanentFix::Restrain(author)), "{name}");
    }
}

#[test]
fn that_nothing_arrived_is_only_suspected_where_a_packet_may_have_been_missed_or_translated() {
    let confidence = |cause, edit| {
        let found = replay(&fixture_of(cause, 1, false), &edit).remove(0);
        (found.cause.id, found.confidence)
    };
    assert_eq!(confidence("nothing-arrived", nothing()), ("nothing-arrived", Confidence::Inferred));
    assert_eq!(confidence("nothing-arrived", events_lost()), ("nothing-arrived", Confidence::Suspected));
    // The connection that was answered is now somebody else's.
    let unanswered = inbound(|attempt| {
        (attempt.client, attempt.local_port, attempt.outcome) = (InboundClient::Here, Some(1), SocketOutcome::Waiting);
    });
    assert_eq!(confidence("webhook-certificate", unanswered), ("nothing-arrived", Confidence::Suspected));
}

#[test]
fn a_waiting_packet_is_put_down_to_its_neighbour_only_while_that_is_known_to_be_silent() {
    let is_waiting = |folder: &std::path::PathBuf| {
        replay(folder, &nothing()).iter().any(|finding| finding.confidence == Confidence::Suspected)
    };
    let folder = fixtures_of("neighbour-does-not-answer", 1, false).find(is_waiting).unwrap();
    assert_eq!(causes(&replay(&folder, &snapshots(|snapshot| snapshot.silent_neighbours.clear()))), ["not-observed"]);
    // A healthy neighbour is INCOMPLETE for a moment too, and a snapshot can catch that.
    let has_answered = netns(|netns| {
        let entry = |link: &Link| Neighbour {
            device: link.index,
            address: ip("192.0.2.1"),
            mac: Mac([2; 6]),
            permanent: false,
        };
        netns.neighbours.extend(netns.links.iter().map(entry));
    });
    assert_eq!(causes(&replay(&folder, &has_answered)), ["not-observed"]);
}

#[test]
fn a_purge_is_a_drop_only_where_a_neighbour_has_failed() {
    let kind = |function: &str| {
        let (reason, function) = (Some("QUEUE_PURGE".into()), Some(function.into()));
        DropKind::of(&DropSite { reason, function, ..DropSite::default() })
    };
    assert_eq!(["neigh_invalidate", "neigh_destroy"].map(kind), [DropKind::NeighbourUnresolved, DropKind::SpareCopy]);
}
