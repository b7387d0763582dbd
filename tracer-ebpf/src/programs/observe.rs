//! The hooks' front ends. Each finds the packet's namespace, copies its first bytes, and hands over to `report`.

use aya_ebpf::{EbpfContext, helpers::generated::bpf_skb_load_bytes, programs::TcContext};
use podpath_ebpf::{
    event::{PacketEvent, flag, hook, kind},
    parse::SNAP_LENGTH,
    settings::{Settings, device, role},
};

use crate::{
    follow,
    kernel::{Device, Skb, read_into},
    maps::{Program, Scratch, device_bits, role_of, settings, with_scratch},
    route,
};

/// A tc program on one of the node's devices. Unlike a tracepoint, it can read headers that lie in page fragments.
#[inline(always)]
pub fn at_tc(ctx: &TcContext, program: Program, hook: u32) {
    let Some(settings) = settings() else { return };
    let skb = Skb::from_context(ctx.as_ptr());
    let device = skb.device();
    let (netns, ifindex) = (device.namespace(), device.ifindex());
    let bits = device_bits(ifindex);
    // The device may have moved to another namespace, or the tracepoints may not have handed it over yet.
    if bits & device::HAS_TC == 0 || role_of(netns) != role::NODE || !skb.is_ip() {
        return;
    }
    route::forget(skb, settings);
    let reported = with_scratch(program, |scratch| {
        scratch.begin(skb, hook, netns, ifindex).flags = flag::BY_TC | flag::COUNTED;
        scratch.ip_header = skb.network_header();
        let offset = scratch.ip_header.wrapping_sub(skb.data()) as u32;
        scratch.snap.length = ctx.len().saturating_sub(offset);
        scratch.snap_buffer(scratch.snap.length.into()).is_some_and(|bytes| {
            // SAFETY: the helper writes no more than the slice holds.
            unsafe { bpf_skb_load_bytes(ctx.as_ptr(), offset, bytes.as_mut_ptr().cast(), bytes.len() as u32) == 0 }
        })
    });
    if reported {
        route::expect(skb, hook, netns, bits, settings);
    }
}

/// A `net` tracepoint. It fires for every device of the machine.
#[inline(always)]
pub fn at_device(skb: Skb, program: Program, hook: u32) {
    let Some(settings) = settings() else { return };
    route::forget(skb, settings);
    let device = skb.device();
    let netns = device.namespace();
    let role = role_of(netns);
    if role == 0 || (role == role::POD && !may_report_in_passing(skb, settings)) {
        return;
    }
    let ifindex = device.ifindex();
    let bits = if role == role::NODE { device_bits(ifindex) } else { 0 };
    if bits & device::HAS_TC != 0 || !skb.is_ip() {
        return;
    }
    let reported = with_scratch(program, |scratch| {
        scratch.begin(skb, hook, netns, ifindex).flags = if role == role::NODE { flag::COUNTED } else { 0 };
        // On receipt the network header is not set yet.
        scratch.copy(skb, if hook == hook::RECEIVE { skb.data() } else { skb.network_header() })
    });
    if reported {
        route::expect(skb, hook, netns, bits, settings);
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
    if if netns == 0 { !follow::may_be_followed(skb) } else { role_of(netns) == 0 } {
        return;
    }
    with_scratch(Program::Drop, |scratch| {
        let event = scratch.begin(skb, hook::DROP, netns, ifindex);
        event.location = location;
        event.detail = reason.unwrap_or(0);
        event.flags = flag::COUNTED | if reason.is_some() { flag::HAS_REASON } else { 0 };
        scratch.copy(skb, skb.network_header())
    });
    follow::stop(skb);
}

/// A kprobe at the entry of VXLAN's send or receive function.
#[inline(always)]
pub fn at_tunnel(skb: Skb, device: Device, program: Program, hook: u32) {
    let netns = device.namespace();
    if settings().is_some_and(|settings| may_report_in_passing(skb, settings)) && role_of(netns) != 0 && skb.is_ip() {
        with_scratch(program, |scratch| {
            scratch.begin(skb, hook, netns, device.ifindex());
            scratch.copy(skb, skb.network_header())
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
    pub fn copy(&mut self, skb: Skb, ip_header: u64) -> bool {
        self.ip_header = ip_header;
        self.snap.length = skb.length().wrapping_add(skb.data().wrapping_sub(ip_header) as u32);
        let linear = skb.tail().saturating_sub(ip_header);
        self.snap_buffer(linear).is_some_and(|bytes| read_into(bytes, ip_header))
    }
}
