//! From packets to verdicts, without a kernel.

use podpath_model::*;

use crate::{CAUSES, Culprit, PacketKind, Verdict, flow::Health, testing::*};

fn flow() -> Tuple {
    tuple(Protocol::Tcp, "10.0.1.21:40000", "10.0.2.7:80")
}

fn news(stage: &mut Stage) -> Vec<(Verdict, &'static str)> {
    stage.cluster.take_news().iter().map(|finding| (finding.verdict, finding.cause.id)).collect()
}

fn health(stage: &Stage) -> Vec<Health> {
    stage.analysis().flows.iter().map(|flow| flow.health()).collect()
}

fn established() -> Stage {
    let mut stage = Stage::new("cart");
    for packet in [syn(flow()), syn_ack(flow()), segment(flow(), 1001, 5001, 0)] {
        stage.send(packet, false, None);
    }
    stage.wait(100);
    stage
}

#[test]
fn silence_is_a_loss_after_three_seconds_until_an_answer_comes() {
    let mut stage = Stage::new("cart");
    stage.send(syn(flow()), false, None);
    stage.wait(2900);
    assert_eq!((news(&mut stage), health(&stage)), (vec![], vec![Health::Waiting]));
    stage.wait(400);
    assert_eq!(news(&mut stage), [(Verdict::Lost, "no-reply")]);
    stage.send(syn_ack(flow()), false, None);
    stage.wait(100);
    assert_eq!((news(&mut stage), health(&stage)), (vec![], vec![Health::Recovered]));
}

#[test]
fn lost_events_turn_silence_into_unknown() {
    let mut stage = Stage::new("cart");
    stage.send(syn(flow()), false, None);
    stage.lose_events();
    stage.wait(4000);
    assert_eq!(news(&mut stage), [(Verdict::Unknown, "incomplete-trace")]);
}

#[test]
fn an_allowance_is_named_only_if_it_rose_meanwhile_and_can_have_hit_the_packet() {
    let cases = [
        ("conntrack_allowance_exceeded", 1000, "ena-allowance-exceeded"),
        ("pps_allowance_exceeded", 1000, "no-reply"),
        ("pps_allowance_exceeded", 0, "no-reply"),
        ("linklocal_allowance_exceeded", 1000, "no-reply"),
    ];
    for (counter, milliseconds, cause) in cases {
        let mut stage = Stage::new("cart");
        stage.send(syn(flow()), false, None);
        stage.wait(milliseconds);
        let excess = EnaAllowanceRise {
            time: stage.analysis().state.now,
            device: IfIndex(UPLINK),
            counter: counter.into(),
            packets: 9,
        };
        stage.apply(Record::EnaAllowanceRise(excess));
        stage.wait(4000);
        let [finding] = &stage.cluster.take_news()[..] else { panic!("not one finding") };
        let names_it = matches!(&finding.culprit, Culprit::EnaAllowance { counter: named, .. } if named == counter);
        assert_eq!((finding.cause.id, names_it), (cause, cause != "no-reply"), "{counter}");
        let has_note = finding.notes.iter().any(|note| matches!(note, crate::Note::AllowanceRose { .. }));
        assert_eq!(has_note, counter.starts_with("pps") && milliseconds > 0, "{counter}");
    }
}

#[test]
fn a_dns_query_to_a_pod_does_not_count_as_link_local() {
    for (is_pod, cause) in [(false, "ena-allowance-exceeded"), (true, "no-reply")] {
        let mut stage = Stage::new("cart");
        if is_pod {
            let pod = Object::Pod(ApiPod { addresses: vec![ip("10.0.0.2")], ..ApiPod::default() });
            stage.apply(Record::Api([ApiChange::Put(ObjectName::new("kube-system", "coredns"), pod.into())].into()));
        }
        stage.send(packet(tuple(Protocol::Udp, "10.0.1.21:40000", "10.0.0.2:53"), Content::Udp, 40), false, None);
        stage.wait(1000);
        let (time, counter) = (stage.analysis().state.now, "linklocal_allowance_exceeded".into());
        stage.apply(Record::EnaAllowanceRise(EnaAllowanceRise { time, device: IfIndex(UPLINK), counter, packets: 9 }));
        stage.wait(4000);
        assert_eq!(news(&mut stage), [(Verdict::Lost, cause)]);
    }
}

#[test]
fn a_handshake_whose_replies_bypass_the_node_is_not_lost() {
    let mut stage = Stage::new("cart");
    stage.send(syn(flow()), false, None);
    stage.send(segment(flow(), 1001, 5001, 0), false, None);
    stage.wait(6000);
    assert_eq!(news(&mut stage), []);
}

#[test]
fn one_byte_that_is_sent_again_is_a_stall_unless_the_peer_answers() {
    for (is_answered, expected) in [(false, 1), (true, 0)] {
        let mut stage = established();
        for _ in 0..4 {
            stage.send(segment(flow(), 1001, 5001, 1), true, None);
            if is_answered {
                stage.send(segment(flow().reversed(), 5001, 1001, 0), false, None);
            }
            stage.wait(400);
        }
        stage.wait(4000);
        assert_eq!(news(&mut stage).len(), expected);
    }
}

#[test]
fn a_connection_stalls_only_when_data_is_repeated_and_never_acknowledged() {
    for (repeats, acknowledged, expected) in [(1, false, 0), (4, true, 0), (4, false, 1)] {
        let mut stage = established();
        for _ in 0..repeats {
            stage.send(segment(flow(), 1001, 5001, 100), true, None);
            stage.wait(400);
        }
        if acknowledged {
            stage.send(segment(flow().reversed(), 5001, 1101, 0), false, None);
        }
        stage.wait(6000);
        assert_eq!(news(&mut stage), vec![(Verdict::Lost, "no-reply"); expected], "{repeats} repeats");
    }
}

#[test]
fn a_free_without_a_reason_counts_only_if_the_data_is_sent_again() {
    let mut stage = established();
    stage.send(segment(flow(), 1001, 5001, 100), false, Some(dropped(None, Some("ip_forward"))));
    stage.wait(500);
    assert_eq!(news(&mut stage), []);
    stage.send(segment(flow(), 1001, 5001, 100), true, None);
    stage.wait(100);
    assert_eq!((news(&mut stage), health(&stage)), (vec![(Verdict::Dropped, "kernel-drop")], vec![Health::Recovered]));
}

#[test]
fn a_dropped_reply_is_the_cause_and_the_repeated_request_is_not() {
    let mut stage = Stage::new("cart");
    for attempt in 0..4 {
        stage.send(syn(flow()), attempt > 0, None);
        stage.send(syn_ack(flow()), attempt > 0, Some(dropped(Some("IP_RPFILTER"), None)));
        stage.wait(2000);
    }
    let [finding] = &stage.cluster.take_news()[..] else { panic!("not one finding") };
    assert_eq!((finding.verdict, finding.packet.unwrap().kind), (Verdict::Dropped, PacketKind::SynAck));
}

#[test]
fn a_failing_flow_outlasts_a_crash_back_off_and_a_healthy_one_does_not() {
    let mut stage = established();
    stage.send(
        syn(tuple(Protocol::Tcp, "10.0.1.21:40001", "10.0.2.7:81")),
        false,
        Some(dropped(Some("NETFILTER_DROP"), None)),
    );
    stage.wait(5 * 60_000);
    assert_eq!(health(&stage), [Health::Failing]);
    stage.wait(2 * 60_000);
    assert!(health(&stage).is_empty() && stage.analysis().findings.is_empty());
}

#[test]
fn a_port_scan_does_not_push_out_an_older_failure() {
    let mut stage = Stage::new("cart");
    let drop = || Some(dropped(Some("NETFILTER_DROP"), None));
    stage.send(syn(flow()), false, drop());
    for port in 1..=10_500 {
        stage.send(syn(tuple(Protocol::Tcp, "10.0.2.66:40000", &format!("10.0.1.21:{port}"))), false, drop());
    }
    stage.wait(3000);
    assert_eq!(stage.analysis().flows.iter().count(), 9_000);
    assert!(stage.analysis().flows.iter().any(|kept| kept.tuple == flow()));
}

#[test]
fn the_docs_list_every_cause() {
    let docs = include_str!("../../../../docs/causes.md");
    let mut defined: Vec<_> = CAUSES.iter().map(|cause| cause.id).collect();
    let mut listed: Vec<_> = docs.lines().filter_map(|line| line.strip_prefix("| `")?.split('`').next()).collect();
    defined.sort_unstable();
    listed.sort_unstable();
    assert_eq!(defined, listed);
}

#[test]
fn a_flow_is_delivered_only_once_it_is_answered() {
    let mut stage = Stage::new("cart");
    let cause = |stage: &Stage| stage.analysis().describe(stage.analysis().flows.iter().next().unwrap()).cause.id;
    stage.send(syn(flow()), false, None);
    stage.wait(100);
    assert_eq!(cause(&stage), "no-reply-yet");
    stage.send(syn_ack(flow()), false, None);
    stage.wait(100);
    assert_eq!(cause(&stage), "none");
}

#[test]
fn findings_group_by_their_culprit_whatever_the_source_port() {
    let mut stage = Stage::new("cart");
    for (port, server) in [(40000, "10.0.2.7:80"), (40001, "10.0.2.7:80"), (40002, "10.0.2.8:80")] {
        stage.send(syn(tuple(Protocol::Tcp, &format!("10.0.1.21:{port}"), server)), false, None);
    }
    stage.wait(4000);
    let keys: Vec<_> = stage.cluster.take_news().iter().map(|finding| finding.fault_key()).collect();
    assert!(keys[0] == keys[1] && keys[1] != keys[2]);
}

#[test]
fn a_packet_that_a_load_balancer_sends_back_explains_the_silence() {
    let sent = tuple(Protocol::Tcp, "10.0.1.21:40000", "192.0.2.9:443");
    for (source_port, expected) in [(40000, "local-source-address"), (40001, "no-reply")] {
        let mut stage = Stage::new("cart");
        stage.send(syn(sent), false, None);
        let returned = tuple(Protocol::Tcp, &format!("10.0.1.21:{source_port}"), "10.0.1.21:8080");
        stage.send(syn(returned), false, Some(dropped(Some("IP_LOCAL_SOURCE"), None)));
        stage.wait(4000);
        let news = stage.cluster.take_news();
        assert_eq!(news.iter().map(|finding| finding.cause.id).collect::<Vec<_>>(), ["local-source-address", expected]);
    }
}

#[test]
fn a_drop_before_why_has_connected_is_not_its_answer() {
    let found = [false, true].map(|follow_all| {
        let mut stage = Stage::new("cart");
        stage.cluster.apply(0, &Record::Selection(Selection { follow_all, ..Selection::default() }));
        let esp = packet(tuple(Protocol::Esp, "10.0.2.10:0", "10.0.1.10:0"), Content::Opaque, 100);
        stage.send(esp, false, Some(dropped(Some("NETFILTER_DROP"), None)));
        stage.wait(500);
        news(&mut stage).len()
    });
    assert_eq!(found, [1, 0]);
}

#[test]
fn an_idle_timeout_is_known_after_the_flow_has_expired() {
    for (idle_seconds, cause) in [(360, "idle-timeout"), (1, "no-reply")] {
        let mut stage = established();
        stage.wait(idle_seconds * 1000);
        assert_eq!(health(&stage).is_empty(), cause == "idle-timeout");
        for try_number in 0..5 {
            stage.send(segment(flow(), 1001, 5001, 100), try_number > 0, None);
            stage.wait(1000);
        }
        assert_eq!(news(&mut stage), [(Verdict::Lost, cause)]);
    }
}

/// One copy of a SYN to a Service, which picks that backend for it.
fn send_to_backend(stage: &mut Stage, backend: &str, is_dropped: bool) {
    let original = tuple(Protocol::Tcp, "10.0.1.21:40000", "10.96.0.1:80");
    let translated = tuple(Protocol::Tcp, "10.0.1.21:40000", backend);
    let time = stage.analysis().state.now;
    let (device, end) = if is_dropped { (POD_VETH, dropped(Some("NETFILTER_DROP"), None)) } else { (UPLINK, TRANSMIT) };
    let last = PacketEvent {
        ingress: IfIndex::new(POD_VETH),
        followed: true,
        conntrack: Some(Conntrack { original, reply: translated.reversed(), is_reply: false }),
        ..event(NODE, device, end, syn(translated))
    };
    for event in [event(NODE, POD_VETH, RECEIVE, syn(original)), last] {
        stage.apply(Record::Packet(PacketEvent { time, buffer: BufferId(time.0), ..event }.into()));
    }
    stage.wait(300);
}

#[test]
fn each_backend_that_a_repeated_syn_is_sent_to_has_its_own_flow() {
    let (dead, live) = ("10.0.2.7:80", "10.0.2.8:80");
    for (picks, expected) in [
        (&[dead, dead][..], &[(dead, true)][..]),
        (&[dead, live], &[(dead, true), (live, false)]),
        (&[live, dead, dead, live], &[(dead, true), (live, false)]),
    ] {
        let mut stage = Stage::new("cart");
        picks.iter().for_each(|&backend| send_to_backend(&mut stage, backend, backend == dead));
        let fate = |flow: &crate::flow::Flow| (flow.destination().to_string(), flow.failure.is_some());
        let mut fates: Vec<_> = stage.analysis().flows.iter().map(fate).collect();
        fates.sort();
        assert!(
            fates.iter().map(|(backend, failed)| (&**backend, *failed)).eq(expected.to_vec()),
            "{picks:?}: {fates:?}"
        );
    }
}

#[test]
fn programs_are_suspected_only_if_they_had_the_packet_after_podpath_saw_it_leave() {
    let cases = [("shaper", false, true), ("shaper", true, false), ("cil_to_netdev", false, false)];
    for (name, on_ingress, is_suspected) in cases {
        let mut stage = Stage::new("cart");
        let sent = event(NODE, UPLINK, Point::Transmit(Observer::Tc), syn(flow()));
        stage.apply(Record::Packet(PacketEvent { time: stage.analysis().state.now, ..sent }.into()));
        stage.wait(100);
        let programs = vec![TcProgram { device: IfIndex(UPLINK), on_ingress, name: name.to_owned() }];
        let (time, tc_programs) = (stage.analysis().state.now, Reading::Value(programs));
        stage.apply(Record::Snapshot(NetnsSnapshot { netns: NODE, time, tc_programs, ..Default::default() }.into()));
        stage.wait(4000);
        let [finding] = &stage.cluster.take_news()[..] else { panic!("not one finding") };
        let names_them = finding
            .advice
            .quick
            .iter()
            .any(|step| matches!(step, crate::QuickFix::Do(crate::Task::CheckEgressPrograms { .. })));
        assert_eq!((finding.cause.id, names_them), ("no-reply", is_suspected), "{name}");
    }
}
