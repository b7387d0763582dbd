//! Every event as a packet for Wireshark, with an interface for each device and the hop and verdict as comments.

mod frame;

use std::{io::Write, time::SystemTime};

use anyhow::Result;
use foldhash::HashMap;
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
    Cluster, flow, netns_name,
    playback::{Report, Timeline},
};
use podpath_model::{HookCall, HookResult, NodeState, PacketEvent, Point, Record, Time};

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
    let (mut events, mut verdicts) = (Vec::new(), HashMap::default());
    let mut has_more = true;
    while has_more {
        has_more = playback.step(&mut cluster, Time(u64::MAX), |node, record, _| match record {
            Record::Packet(event) => events.push((node, event.clone())),
            Record::HookVerdict(verdict) => _ = verdicts.insert(verdict.call, verdict.result),
            _ => {}
        });
        cluster.take_news();
        for (node, event) in events.drain(..) {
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
            let hop = format!("{name}: {}", describe(&event, &verdicts));
            let comments = [Some(hop), finding_at(report, &cluster, node, &event)].into_iter().flatten();
            let rebuilt = frame::rebuild(&event.packet, event.frame);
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
        verdicts.clear();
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

fn describe(event: &PacketEvent, verdicts: &HashMap<HookCall, HookResult>) -> String {
    match &event.point {
        Point::Receive(_) => "in".to_owned(),
        Point::Transmit(_) => "out".to_owned(),
        Point::Encapsulate => "VXLAN encapsulates it".to_owned(),
        Point::Decapsulate => "VXLAN decapsulates it".to_owned(),
        Point::Netfilter { hook, call } => {
            format!("netfilter {hook}, {}", words::hook_verdict(verdicts.get(call).copied()))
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
