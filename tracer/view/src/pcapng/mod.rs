//! Every event as a packet for Wireshark, with an interface for each device and the hop and verdict as comments.

mod frame;
mod streams;

use std::{collections::VecDeque, hash::BuildHasher, io::Write, sync::Arc, time::SystemTime};

use anyhow::Result;
use foldhash::{HashMap, quality::FixedState};
use pcap_file::{
    DataLink,
    pcapng::{
        PcapNgWriter,
        blocks::{
            enhanced_packet::{EnhancedPacketBlock, EnhancedPacketOption},
            interface_description::{InterfaceDescriptionBlock, InterfaceDescriptionOption, InterfaceTsResolution},
            opt_common::CommonOption,
        },
    },
};
use podpath_analysis::{
    Cluster, FlowRef, flow, netns_name,
    playback::{Report, Timeline},
};
use podpath_model::{HookCall, HookResult, NodeState, PacketEvent, Point, Record, SETTLE, Time};

use self::streams::Streams;
use crate::{clean, words};

/// An option has a 16-bit length.
const MAX_COMMENT_CHARACTERS: usize = 4000;

pub fn write(timeline: &Timeline, report: &Report, out: impl Write) -> Result<()> {
    let (mut playback, mut cluster) = timeline.play()?;
    // The first node's clock stands for all, so that a packet's events stay in order.
    let first = cluster.members[0].offset.clone();
    let zero = timeline.recordings[0].header.clock.wall(Time::default()).duration_since(SystemTime::UNIX_EPOCH)?;
    let zero = zero.saturating_sub(first.common(Time::default()).since(Time::default()));
    let (mut writer, mut interfaces) = (PcapNgWriter::new(out)?, HashMap::default());
    let (mut events, mut verdicts) = (VecDeque::new(), HashMap::default());
    let (mut streams, mut has_more) = (Streams::default(), true);
    while has_more {
        has_more = playback.step(&mut cluster, Time(u64::MAX), |node, record, _| match record {
            Record::Packet(event) => events.push_back((node, event.clone())),
            Record::HookVerdict(verdict) => _ = verdicts.insert(verdict.call, verdict.result),
            _ => {}
        });
        cluster.take_news();
        // A filter is about flows, and an event is part of one only a moment later.
        let has_settled = |(node, event): &(usize, Arc<PacketEvent>)| {
            !has_more || cluster.members[*node].analysis.state.now.since(event.time) > 2 * SETTLE
        };
        while let Some((node, event)) = events.pop_front_if(|event| timeline.filter.is_empty() || has_settled(event)) {
            let flow = cluster.members[node].analysis.flows.find(event.packet.tuple);
            if !timeline.filter.is_empty() && !flow.is_some_and(|(id, _)| cluster.admits(FlowRef { node, id })) {
                continue;
            }
            let state = &cluster.members[node].analysis.state;
            let name = interface_name(state, &event);
            if !interfaces.contains_key(&name) {
                let options = vec![
                    InterfaceDescriptionOption::IfName(shorten(&name).into()),
                    InterfaceDescriptionOption::IfTsResol(InterfaceTsResolution::NANO),
                ];
                writer.write_pcapng_block(InterfaceDescriptionBlock {
                    linktype: DataLink::ETHERNET,
                    snaplen: 0,
                    options,
                })?;
                interfaces.insert(name.clone(), interfaces.len() as u32);
            }
            let hop = format!("{name}: {}", describe(&event, &mut verdicts));
            let mut rebuilt = frame::rebuild(&event.packet, event.frame);
            let point = FixedState::default().hash_one((&name, std::mem::discriminant(&event.point)));
            let is_encrypted = event.packet.tunnel.is_some_and(|outer| outer.encapsulation.is_encrypted());
            let is_cut = !is_encrypted && !streams.can_show(&event, point);
            if is_cut {
                rebuilt.cut_after_tcp_ports();
            }
            let segment = streams::describe(&event).filter(|_| is_cut);
            let comments = [Some(hop), segment, finding_at(report, &cluster, node, &event)].into_iter().flatten();
            writer.write_pcapng_block(EnhancedPacketBlock {
                interface_id: interfaces[&name],
                timestamp: zero + cluster.members[node].offset.common(event.time).since(Time::default()),
                original_len: rebuilt.length,
                data: rebuilt.bytes.into(),
                options: comments
                    .map(|text| EnhancedPacketOption::Common(CommonOption::Comment(shorten(&text).into())))
                    .collect(),
            })?;
        }
    }
    Ok(writer.into_inner().flush()?)
}

fn shorten(text: &str) -> String {
    clean(text).chars().take(MAX_COMMENT_CHARACTERS).collect()
}

fn interface_name(state: &NodeState, event: &PacketEvent) -> String {
    let netns = event.netns.unwrap_or(state.node.id);
    let device = event.device.map_or("socket".to_owned(), |device| state.device_name(netns, device));
    format!("{} {device}", netns_name(state, netns))
}

fn describe(event: &PacketEvent, verdicts: &mut HashMap<HookCall, HookResult>) -> String {
    match &event.point {
        Point::Receive(_) => "in".to_owned(),
        Point::Transmit(_) => "out".to_owned(),
        Point::Encapsulate => "VXLAN encapsulates it".to_owned(),
        Point::Decapsulate => "VXLAN decapsulates it".to_owned(),
        Point::Netfilter { hook, call } => {
            format!("netfilter {hook}, {}", words::hook_verdict(verdicts.remove(call)))
        }
        Point::Drop(site) => {
            let what = if flow::is_harmless(event) { "freed" } else { "dropped" };
            let place = site.function.as_ref().map(|function| format!(" in {function}")).unwrap_or_default();
            format!("{what}{place}, {}", flow::DropDetails::of(site).reason.as_deref().unwrap_or("no reason given"))
        }
    }
}

/// The finding whose packet ends with this event.
fn finding_at(report: &Report, cluster: &Cluster, node: usize, event: &PacketEvent) -> Option<String> {
    let finding = &report.findings[*report.last_events.get(&event.time)?].finding;
    (finding.node == cluster.members[node].analysis.state.name)
        .then(|| format!("{} [{}] {}", words::verdict(finding.verdict), finding.cause.id, words::summary(finding)))
}
