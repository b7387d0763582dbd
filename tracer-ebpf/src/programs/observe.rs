//! What differs between the hooks: how each finds the packet's namespace and copies its first bytes for `report`.

use aya_ebpf::{EbpfContext, helpers::generated::bpf_skb_load_bytes, programs::TcContext};
use podpath_ebpf::{
    event::{flag, hook},
    settings::Settings,
};

use crate::{
    follow,
    kernel::{BtfPointer, Device, ETHERNET_HEADER, PacketBounds, Skb, as_scalar, is_ip, layout},
    maps::{is_traced, settings},
    report, route,
    scratch::Program,
    tc_handoff,
};

/// A tc program on one of the node's Ethernet devices. Unlike a tracepoint, it can read headers in page fragments.
#[inline(always)]
pub fn at_tc(ctx: &TcContext, program: Program, hook: u32) {
    let Some(settings) = settings() else { return };
    // SAFETY: the kernel passes a valid context.
    let (ifindex, ether_type) = unsafe { ((*ctx.skb.skb).ifindex, (*ctx.skb.skb).protocol as u16) };
    let skb = Skb(as_scalar(ctx.as_ptr() as u64));
    if !tc_handoff::is_for_tc(skb, hook, ifindex) || !is_ip(ether_type) {
        return;
    }
    route::forget(skb, settings);
    let reported = report::process(program, |scratch| {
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

/// A `net` tracepoint. It fires for every device of the machine, so it calls no helper until it knows that the device
/// is traced.
#[inline(always)]
pub fn at_device(buffer: BtfPointer, program: Program, hook: u32) {
    let Some(settings) = settings() else { return };
    let (skb, device) = (Skb(as_scalar(buffer.0)), buffer.deref(layout!(skb_dev)));
    route::forget(skb, settings);
    let netns: u32 = device.deref(layout!(device_net)).field(layout!(net_inode));
    let ifindex: u32 = device.field(layout!(device_ifindex));
    let is_wanted = if netns == settings.node {
        tc_handoff::is_for_tracepoint(skb, hook, ifindex)
    } else {
        may_report_uncounted(skb, settings) && is_traced(netns, settings)
    };
    if !is_wanted || !is_ip(buffer.field(layout!(skb_protocol))) {
        return;
    }
    let reported = report::process(program, |scratch| {
        scratch.begin(skb, hook, netns, ifindex).flags = if netns == settings.node { flag::COUNTED } else { 0 };
        let (head, data) = (as_scalar(buffer.field(layout!(skb_head))), as_scalar(buffer.field(layout!(skb_data))));
        scratch.capture(PacketBounds {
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
    // Once a packet is in a socket, its device field is cleared or holds something else.
    let device = skb.device();
    let (netns, ifindex) = match device.namespace() {
        0 => match skb.routed_device().namespace() {
            0 => (skb.socket_namespace(), 0),
            routed => (routed, 0),
        },
        netns => (netns, device.ifindex()),
    };
    let is_wanted = if netns == 0 { follow::may_be_followed(skb) } else { is_traced(netns, settings) };
    if !is_wanted {
        return;
    }
    report::process(Program::Drop, |scratch| {
        let event = scratch.begin(skb, hook::DROP, netns, ifindex);
        event.location = location;
        event.detail = reason.unwrap_or(0);
        event.flags = flag::COUNTED | if reason.is_some() { flag::HAS_REASON } else { 0 };
        scratch.capture(skb.bytes())
    });
    follow::stop(skb);
}

/// A kprobe at the entry of VXLAN's send or receive function.
#[inline(always)]
pub fn at_tunnel(skb: Skb, device: Device, program: Program, hook: u32) {
    let Some(settings) = settings().filter(|settings| may_report_uncounted(skb, settings)) else { return };
    let netns = device.namespace();
    if is_traced(netns, settings) && skb.is_ip() {
        report::process(program, |scratch| {
            scratch.begin(skb, hook, netns, device.ifindex());
            scratch.capture(skb.bytes())
        });
    }
}

/// A cheap first test for the hooks that count nothing: those in pods, netfilter and tunnels. It has no false negatives.
#[inline(always)]
pub fn may_report_uncounted(skb: Skb, settings: &Settings) -> bool {
    settings.follow_all != 0 || follow::may_be_followed(skb)
}
