//! What differs between the hooks: how each finds the packet's namespace and copies its first bytes for `report`.

use aya_ebpf::{bindings::__sk_buff, helpers::generated::bpf_skb_load_bytes};
use podpath_ebpf::{
    event::{flag, hook},
    settings::Settings,
};

use crate::{
    follow, handoff,
    kernel::{BtfPointer, Device, ETHERNET_HEADER, LOOPBACK_IFINDEX, PacketBounds, Skb, as_scalar, is_ip, layout},
    maps::{frees_spare_copies, is_traced, settings},
    report, route,
    routine::{self, Copied, InPlace},
    scratch::Program,
    tier::{self, Duty},
};

/// A tc program or a packet socket's filter, on a device of the node. Unlike a tracepoint, it can read headers in page
/// fragments.
#[inline(always)]
pub fn at_device_hook(context: *mut __sk_buff, program: Program, hook: u32) {
    let Some(settings) = settings() else { return };
    // SAFETY: the kernel passes a valid context.
    let fields = unsafe { &*context };
    let (skb, ifindex) = (Skb(as_scalar(context as u64)), fields.ifindex);
    if !handoff::is_for_device_hook(skb, hook, ifindex) {
        return;
    }
    route::forget(skb, settings);
    let duty = match hook {
        hook::RECEIVE => Duty::ALWAYS_COUNT,
        _ => tier::on_transmit(ifindex, fields.ingress_ifindex, settings),
    };
    if !has_work(duty, skb, settings) || !is_ip(fields.protocol as u16) {
        return;
    }
    // A datagram socket gets the packet without its link-layer header.
    let (start, observer) = match program {
        Program::Socket => (0, flag::BY_SOCKET),
        _ => (ETHERNET_HEADER, flag::BY_TC),
    };
    // SAFETY: the helper writes no more than the slice holds.
    let load = |bytes: &mut [u8]| unsafe {
        bpf_skb_load_bytes(context.cast(), start, bytes.as_mut_ptr().cast(), bytes.len() as u32) == 0
    };
    let place = [settings.node, ifindex, hook];
    let is_handled = match program {
        Program::Socket => routine::handles(skb, || Copied::new(fields.len.into(), load), place, duty, settings),
        _ => {
            let packet = || InPlace { ip_header: fields.data as usize + start as usize, end: fields.data_end as usize };
            routine::handles(skb, packet, place, duty, settings)
        }
    };
    if is_handled {
        return;
    }
    let reported = report::process(program, |scratch| {
        scratch.begin_at_device(skb, hook, (settings.node, ifindex), duty).flags |= observer;
        scratch.snap.length = fields.len.saturating_sub(start);
        scratch.snap_buffer(scratch.snap.length.into()).is_some_and(load)
    });
    if reported {
        route::expect(skb, hook, settings.node, ifindex, settings);
    }
}

/// A `net` tracepoint. It fires for every device of the machine, so it calls no helper until it knows that the device
/// is traced.
#[inline(always)]
pub fn at_tracepoint(buffer: BtfPointer, program: Program, hook: u32) {
    let Some(settings) = settings() else { return };
    let (skb, device) = (Skb(as_scalar(buffer.0)), buffer.deref(layout!(skb_dev)));
    route::forget(skb, settings);
    let netns: u32 = device.deref(layout!(device_net)).field(layout!(net_inode));
    let ifindex: u32 = device.field(layout!(device_ifindex));
    let duty = if netns != settings.node {
        let is_entry = hook == hook::TRANSMIT && ifindex != LOOPBACK_IFINDEX && tier::is_counted_in_pod(netns, ifindex);
        if is_entry { Duty::ALWAYS_COUNT } else { Duty::Follow }
    } else if !handoff::is_for_tracepoint(skb, hook, ifindex) {
        return;
    } else if hook == hook::RECEIVE {
        tier::on_receive(ifindex)
    } else {
        tier::on_transmit(ifindex, buffer.field(layout!(skb_iif)), settings)
    };
    let is_ours = || matches!(duty, Duty::Count { .. }) || is_traced(netns, settings);
    if !has_work(duty, skb, settings) || !is_ip(buffer.field(layout!(skb_protocol))) || !is_ours() {
        return;
    }
    let (head, data) = (as_scalar(buffer.field(layout!(skb_head))), as_scalar(buffer.field(layout!(skb_data))));
    // On receipt the network header is not set yet.
    let ip_header = match hook {
        hook::RECEIVE => data,
        _ => head + u64::from(buffer.field::<u16>(layout!(skb_network_header))),
    };
    let linear_end = head + u64::from(buffer.field::<u32>(layout!(skb_tail)));
    let packet = #[inline(always)]
    || Copied::at(ip_header, linear_end.saturating_sub(ip_header));
    if routine::handles(skb, packet, [netns, ifindex, hook], duty, settings) {
        return;
    }
    let reported = report::process(program, |scratch| {
        scratch.begin_at_device(skb, hook, (netns, ifindex), duty);
        let end = data + u64::from(buffer.field::<u32>(layout!(skb_len)));
        scratch.capture(PacketBounds { ip_header, linear_end, end })
    });
    if reported {
        route::expect(skb, hook, netns, ifindex, settings);
    }
}

#[inline(always)]
fn has_work(duty: Duty, skb: Skb, settings: &Settings) -> bool {
    matches!(duty, Duty::Count { .. }) || may_report_uncounted(skb, settings)
}

#[inline(always)]
pub fn at_drop(skb: Skb, location: u64, reason: Option<u32>) {
    let Some(settings) = settings() else { return };
    route::forget(skb, settings);
    if frees_spare_copies(location, reason.unwrap_or(0)) {
        return follow::stop(skb);
    }
    if !skb.is_ip() {
        return;
    }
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

/// A cheap first test for the hooks that count nothing. It has no false negatives.
#[inline(always)]
pub fn may_report_uncounted(skb: Skb, settings: &Settings) -> bool {
    settings.follow_all != 0 || follow::may_be_followed(skb)
}
