//! Classic tc filters and qdiscs.

use std::io;

use bytes::Buf;
use nix::libc;
use podpath_model::{IfIndex, Queue};

use super::{Routing, error::cannot_read, netlink::Attributes};

/// The size of `struct tcmsg`, which has five words: the family, device, handle, parent and info.
const HEADER_LENGTH: usize = 20;
/// The parents of a clsact qdisc's filters.
const PARENT_INGRESS: u32 = 0xffff_fff2;
const PARENT_EGRESS: u32 = 0xffff_fff3;

struct TcMessage<'a> {
    device: IfIndex,
    handle: u32,
    kind: String,
    attributes: Attributes<'a>,
}

impl<'a> TcMessage<'a> {
    fn parse(payload: &'a [u8]) -> Option<Self> {
        let (mut header, attributes) = payload.split_at_checked(HEADER_LENGTH)?;
        let _family = header.get_u32_ne();
        let device = IfIndex(header.get_u32_ne());
        let handle = header.get_u32_ne();
        let attributes = Attributes(attributes);
        Some(Self { device, handle, kind: attributes.text(libc::TCA_KIND)?, attributes })
    }
}

impl Routing {
    /// A device's classic tc filters: each BPF program's name, or else the filter's kind.
    pub fn tc_filters(&self, device: IfIndex, on_ingress: bool) -> io::Result<Vec<String>> {
        let parent = if on_ingress { PARENT_INGRESS } else { PARENT_EGRESS };
        let request = [0, device.0, 0, parent, 0].map(u32::to_ne_bytes).concat();
        let mut names =
            self.0.dump(libc::RTM_GETTFILTER, &request, filter_name).map_err(cannot_read("the tc filters"))?;
        names.dedup();
        Ok(names)
    }

    /// The qdiscs that can hold packets, or have dropped some.
    pub fn queues(&self) -> io::Result<Vec<Queue>> {
        self.0.dump(libc::RTM_GETQDISC, &[0; HEADER_LENGTH], queue).map_err(cannot_read("the qdiscs"))
    }
}

fn filter_name(payload: &[u8]) -> Option<String> {
    const TCA_BPF_NAME: u16 = 7;
    // The dump announces each priority with a message that has no handle, before that priority's filters.
    let TcMessage { kind, attributes, .. } = TcMessage::parse(payload).filter(|message| message.handle != 0)?;
    let program = attributes.nested(libc::TCA_OPTIONS).text(TCA_BPF_NAME).filter(|_| kind == "bpf");
    Some(program.unwrap_or_else(|| format!("a {kind} filter")))
}

fn queue(payload: &[u8]) -> Option<Queue> {
    const TCA_STATS_QUEUE: u16 = 3;
    /// The offset of `drops` in `struct gnet_stats_queue`.
    const DROPS: usize = 8;
    let TcMessage { device, kind, attributes, .. } = TcMessage::parse(payload)?;
    let drops = attributes.nested(libc::TCA_STATS2).bytes(TCA_STATS_QUEUE)?.get(DROPS..)?.try_get_u32_ne().ok()?;
    // These two queue nothing. They only count what their filters drop.
    if kind == "clsact" || kind == "ingress" || kind == "noqueue" && drops == 0 {
        return None;
    }
    let description = with_main_setting(&kind, attributes.nested(libc::TCA_OPTIONS)).unwrap_or(kind);
    Some(Queue { device, description, drops })
}

/// The qdisc's kind and the setting that makes it drop or delay, as `tc` prints them.
fn with_main_setting(kind: &str, mut options: Attributes) -> Option<String> {
    const TCA_TBF_PARMS: u16 = 1;
    /// The offset of `rate.rate`, which is in bytes a second, in `struct tc_tbf_qopt`.
    const RATE: usize = 8;
    match kind {
        "pfifo" | "bfifo" | "pfifo_head_drop" => Some(format!("{kind} limit {}", options.0.try_get_u32_ne().ok()?)),
        "tbf" => {
            let bytes_per_second = options.bytes(TCA_TBF_PARMS)?.get(RATE..)?.try_get_u32_ne().ok()?;
            Some(format!("tbf rate {}Kbit", bytes_per_second / 125))
        }
        // `struct tc_netem_qopt` starts with the delay, in ticks of 64 ns.
        "netem" => {
            let milliseconds = (u64::from(options.0.try_get_u32_ne().ok()?) * 64 + 500_000) / 1_000_000;
            (milliseconds > 0).then(|| format!("netem delay {milliseconds}ms"))
        }
        _ => None,
    }
}
