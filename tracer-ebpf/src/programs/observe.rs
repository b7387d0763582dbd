//! The hooks' front ends. Each finds the packet's namespace, copies its first bytes, and hands over to `report`.

use aya_ebpf::{EbpfContext, helpers::generated::bpf_skb_load_bytes, programs::TcContext};
use podpath_ebpf::{
    event::{PacketEvent, flag, hook, kind},
    parse::SNAP_LENGTH,
    settings::Settings,
};

use crate::{
    follow, handover,
    kernel::{Bytes, Device, ETHERNET_HEADER, Skb, Typed, is_ip, layout, number, read_into},
    maps::{Program, Scratch, is_traced, settings, with_scratch},
    route,
};

/// A tc program on one of the node's Ethernet devices. Unlike a tracepoint, it can read headers in page fragments.
#[inline(always)]
pub fn at_tc(ctx: &TcContext, program: Program, hook: u32) {
    let Some(settings) = settings() else { return };
    // SAFETY: the kernel passes a valid context.
    let (ifindex, ether_type) = unsafe { ((*ctx.skb.skb).ifindex, (*ctx.skb.skb).protocol as u16) };
    let skb = Skb(number(ctx.as_ptr() as u64));
    if !handover::is_for_tc(skb, hook, ifindex) || !is_ip(ether_type) {
        return;
    }
    route::forget(skb, settings);
    let reported = with_scratch(program, |scratch| {
        scratch.begin(skb, hook, settings.node, ifindex).flags = flag::BY_TC | flag::COUNTED;
        scratch.snap.length = ctx.len().saturating_sub(ETHERNET_HEADER);
        scratch.snap_buffer(scratch.snap.length.into()).is_some_and(|bytes| {
            // SAFETY: the helper writes no more than the slice holds.
            unsafe {
                bpf_skb_load_bytes(ctx.as_ptr(), ETHERNET_HEADER, bytes.as_mut_ptr().cast(), bytes.len() as u32) == 0
            }
        })
    });
    if reported {
        route::expect(skb, hook, settings.node, ifindex, settings);
    }
}

/// A `net` tracepoint. It fires for every device of the machine, so it calls nothing until it is at one that counts.
#[inline(always)]
pub fn at_device(buffer: Typed, program: Program, hook: u32) {
    let Some(settings) = settings() else { return };
    let (skb, device) = (Skb(number(buffer.0)), buffer.follow(layout!(skb_dev)));
    route::forget(skb, settings);
    let netns: u32 = device.follow(layout!(device_net)).field(layout!(net_inode));
    let ifindex: u32 = device.field(layout!(device_ifindex));
    let is_wanted = if netns == settings.node {
        handover::is_for_tracepoint(skb, hook, ifindex)
    } else {
        may_report_in_passing(skb, settings) && is_traced(netns, settings)
    };
    if !is_wanted || !is_ip(buffer.field(layout!(skb_protocol))) {
        return;
    }
    let reported = with_scratch(program, |scratch| {
        scratch.begin(skb, hook, netns, ifindex).flags = if netns == settings.node { flag::COUNTED } else { 0 };
        let (head, data) = (number(buffer.field(layout!(skb_head))), number(buffer.field(layout!(skb_data))));
        scratch.copy(Bytes {
            // On receipt the network header is not set yet.
            ip_header: match hook {
                hook::RECEIVE => data,
                _ => head + u64::from(buffer.field::<u16>(layout!(skb_network_header))),
            },
            linear_end: head + u64::from(buffer.field::<u32>(layout!(skb_tail))),
            end: data + u64::from(buffer.field::<u32>(layout!(skb_len))),
        })
    });
    if reported {
        route::expect(skb, hook, netns, ifindex, settings);
    }
}

#[inline(always)]
pub fn at_drop(skb: Skb, location: u64, reason: Option<u32>) {
    let Some(settings) = settings().filter(|_| skb.is_ip()) else { return };
    route::forget(skb, settings);
    // Sockets clear or reuse the device field.
    let device = skb.device();
    let (netns, ifindex) = match device.namespace() {
        0 => match skb.routed_device().namespace() {
            0 => (skb.socket_namespace(), 0),
            routed => (routed, 0),
        },
        netns => (netns, device.ifindex()),
    };
    if if netns == 0 { !follow::may_be_followed(skb) } else { !is_traced(netns, settings) } {
        return;
    }
    with_scratch(Program::Drop, |scratch| {
        let event = scratch.begin(skb, hook::DROP, netns, ifindex);
        event.location = location;
        event.detail = reason.unwrap_or(0);
        event.flags = flag::COUNTED | if reason.is_some() { flag::HAS_REASON } else { 0 };
        scratch.copy(skb.bytes())
    });
    follow::stop(skb);
}

/// A kprobe at the entry of VXLAN's send or receive function.
#[inline(always)]
pub fn at_tunnel(skb: Skb, device: Device, program: Program, hook: u32) {
    let Some(settings) = settings().filter(|settings| may_report_in_passing(skb, settings)) else { return };
    let netns = device.namespace();
    if is_traced(netns, settings) && skb.is_ip() {
        with_scratch(program, |scratch| {
            scratch.begin(skb, hook, netns, device.ifindex());
            scratch.copy(skb.bytes())
        });
    }
}

/// A cheap test for hooks that count nothing: inside pods, in netfilter and in tunnels. False is certain.
#[inline(always)]
pub fn may_report_in_passing(skb: Skb, settings: &Settings) -> bool {
    settings.follow_all != 0 || follow::may_be_followed(skb)
}

impl Scratch {
    #[inline(always)]
    pub fn begin(&mut self, skb: Skb, hook: u32, netns: u32, ifindex: u32) -> &mut PacketEvent {
        let event = &mut self.event;
        (event.kind, event.hook, event.skb, event.netns, event.ifindex) = (kind::PACKET, hook, skb.0, netns, ifindex);
        (event.location, event.detail, event.flags, event.original.protocol) = (0, 0, 0, 0);
        event
    }

    /// The part of the snap that `available` bytes would fill.
    #[inline(always)]
    fn snap_buffer(&mut self, available: u64) -> Option<&mut [u8]> {
        // Opaque, so that the bounds are checked on the very register that the helper gets.
        let length = core::hint::black_box(available.min(SNAP_LENGTH as u64));
        if length == 0 || length > SNAP_LENGTH as u64 {
            return None;
        }
        self.snap.captured = length as u16;
        self.snap.bytes.get_mut(..length as usize)
    }

    #[inline(always)]
    pub fn copy(&mut self, Bytes { ip_header, linear_end, end }: Bytes) -> bool {
        self.snap.length = end.wrapping_sub(ip_header) as u32;
        self.snap_buffer(linear_end.saturating_sub(ip_header)).is_some_and(|bytes| read_into(bytes, ip_header))
    }
}
