//! More pods, filter addresses or flows than the BPF maps hold.

use std::{
    collections::HashMap,
    net::{IpAddr, Ipv4Addr, UdpSocket},
    sync::Arc,
    time::Duration,
};

use anyhow::{Context, Result, ensure};
use ipnet::IpNet;
use podpath_ebpf::settings::{MAX_FILTER_ADDRESSES, MAX_PODS};
use podpath_model::{KernelProbe, Netns, NetnsId, Record, Selection};
use podpath_node::capture::{Capacity, Capture};

use crate::node::{Node, shell};

pub fn too_many_pods(node: Node) -> Result<()> {
    let mut capture = Capture::start(Capacity::FEW_CONNECTIONS)?;
    let mut note_with = |extra_pods: u32| {
        let mut state = node.watcher.state().clone();
        // No real namespace has so low an inode.
        for id in 1..=extra_pods {
            state.apply(&Record::Netns(Arc::new(Netns { id: NetnsId(id), ..Netns::default() })));
        }
        capture.configure(&state, &Selection::default(), None, true);
        let missing = capture.settle().missing;
        missing.into_iter().find(|missing| missing.probe == KernelProbe::Devices).map(|missing| missing.why)
    };
    let note = note_with(MAX_PODS + 2).context("the pods that are left out are not mentioned")?;
    assert_eq!(note, "in 3 pods, because podpath traces at most 4096 on a node");
    assert_eq!(note_with(MAX_PODS - 1), None, "with the real pod, the map is exactly full");
    Ok(())
}

pub fn too_many_addresses(node: Node) -> Result<()> {
    let pod = IpAddr::from([10, 0, 0, 2]);
    let mut capture = Capture::start(Capacity::FEW_CONNECTIONS)?;
    // The other addresses sort before the pod's, so the pod's is the one that a full map would refuse.
    let mut sees_a_packet = |others: std::ops::Range<u32>, selects_pod: bool| -> Result<bool> {
        let others = others.map(|number| IpAddr::from(Ipv4Addr::from_bits(1 << 24 | number)));
        let addresses = others.chain(selects_pod.then_some(pod)).map(IpNet::from).collect();
        let selection = Selection { addresses: Some(addresses), ..Selection::default() };
        capture.configure(node.watcher.state(), &selection, None, true);
        capture.settle();
        let socket = UdpSocket::bind("10.0.0.1:0")?;
        socket.send_to(b"hello", (pod, 9))?;
        let port = socket.local_addr()?.port();
        let mut is_seen = false;
        capture.read(|record, _| {
            is_seen |= matches!(record, Record::Packet(event) if event.packet.tuple.src.port == port)
        });
        Ok(is_seen)
    };
    const FULL: u32 = MAX_FILTER_ADDRESSES;
    ensure!(sees_a_packet(0..FULL, true)?, "an address past the limit is not traced");
    ensure!(!sees_a_packet(0..FULL, false)?, "the kernel does not filter by a list that fits");
    ensure!(sees_a_packet(FULL..2 * FULL - 1, true)?, "a full map took no new addresses in place of its old ones");
    Ok(())
}

pub fn too_many_flows(node: Node) -> Result<()> {
    const FLOWS: u16 = 12_000;
    let mut capture = Capture::start(Capacity::FEW_CONNECTIONS)?;
    capture.configure(node.watcher.state(), &Selection::default(), None, true);
    capture.settle();
    // Nothing answers for this address, since a reply would take counters too.
    shell("ip neighbour add 10.0.0.3 lladdr 02:00:00:00:00:03 dev veth0")?;
    let socket = UdpSocket::bind("10.0.0.1:0")?;
    let (mut totals, mut lost) = (HashMap::new(), 0);
    let mut read = |capture: &mut Capture| {
        capture.read(|record, _| match record {
            Record::FlowCounters(counters) => _ = totals.insert(counters.tuple.dst.port, counters.counts.packets),
            Record::Lost(events) => lost += events.count,
            _ => {}
        })
    };
    for port in 1024..1024 + FLOWS {
        (0..3).try_for_each(|_| socket.send_to(b"hello", ("10.0.0.3", port)).map(drop))?;
        if port % 100 == 0 {
            read(&mut capture);
        }
    }
    capture.read_counters_after(Duration::ZERO);
    (0..2).for_each(|_| read(&mut capture));
    assert_eq!((totals.values().filter(|&&packets| packets == 3).count(), lost), (FLOWS.into(), 0));
    Ok(())
}
