//! Classic tc filters and qdiscs.

use nix::libc;
use podpath_model::{IfIndex, Queue};

use super::{Routing, netlink::Attributes};

/// `struct tcmsg`: the family, device, handle, parent and info.
const HEADER_LENGTH: usize = 20;

fn word(bytes: &[u8], index: usize) -> Option<u32> {
    Some(u32::from_ne_bytes(*bytes.get(index * 4..)?.first_chunk()?))
}

impl Routing {
    /// A device's classic tc filters: each program's name, or else the filter's kind.
    pub fn tc_filters(&self, device: IfIndex, on_ingress: bool) -> Vec<String> {
        const TCA_BPF_NAME: u16 = 7;
        let parent: u32 = if on_ingress { 0xffff_fff2 } else { 0xffff_fff3 };
        let request = [0, device.0, 0, parent, 0].map(u32::to_ne_bytes).concat();
        let name = |payload: &[u8]| {
            // Each priority is first announced with no handle.
            let attributes = Attributes(payload.get(HEADER_LENGTH..).filter(|_| word(payload, 2) != Some(0))?);
            let kind = attributes.text(libc::TCA_KIND)?;
            let program = attributes.nested(libc::TCA_OPTIONS).text(TCA_BPF_NAME).filter(|_| kind == "bpf");
            Some(program.unwrap_or_else(|| format!("a {kind} filter")))
        };
        let mut names = self.0.dump(libc::RTM_GETTFILTER, &request, name).unwrap_or_default();
        names.dedup();
        names
    }

    /// Those that have dropped packets.
    pub fn queues(&self) -> Vec<Queue> {
        self.0.dump(libc::RTM_GETQDISC, &[0; HEADER_LENGTH], queue).unwrap_or_default()
    }
}

fn queue(payload: &[u8]) -> Option<Queue> {
    const TCA_STATS_QUEUE: u16 = 3;
    const TCA_TBF_PARMS: u16 = 1;
    let attributes = Attributes(payload.get(HEADER_LENGTH..)?);
    let drops = word(attributes.nested(libc::TCA_STATS2).bytes(TCA_STATS_QUEUE)?, 2).filter(|&drops| drops > 0)?;
    let (kind, options) = (attributes.text(libc::TCA_KIND)?, attributes.nested(libc::TCA_OPTIONS));
    let description = match &*kind {
        // These only count their filters' drops.
        "clsact" | "ingress" => return None,
        "pfifo" | "bfifo" | "pfifo_head_drop" => format!("{kind} limit {}", word(options.0, 0)?),
        "tbf" => format!("tbf rate {}Kbit", word(options.bytes(TCA_TBF_PARMS)?, 2)? / 125),
        _ => kind,
    };
    Some(Queue { device: IfIndex(word(payload, 1)?), description, drops })
}
