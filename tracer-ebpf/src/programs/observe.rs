//! One path for every sighting of a packet: find its namespace, parse it, filter it, count it, report it.

use aya_ebpf::{
    EbpfContext,
    bindings::BPF_NOEXIST,
    helpers::generated::{bpf_ktime_get_ns, bpf_skb_load_bytes},
    programs::TcContext,
};
use aya_log_ebpf::debug;
use podpath_ebpf::{
    counter::Counter,
    event::{flag, hook, kind},
    parse::SNAP_LENGTH,
    settings::{Settings, device, role},
};

use crate::{
    NoContext, follow,
    kernel::{Device, Skb, read_into},
    maps::{COUNTERS, Program, Scratch, count_lost, device_bits, role_of, settings, submit, with_scratch},
    route,
};

const PACKET_BROADCAST: u8 = 1;
const PACKET_MULTICAST: u8 = 2;
const PACKET_OTHERHOST: u8 = 3;

static NEW_COUNTER: Counter = bytemuck::zeroed();

#[inline(always)]
pub fn now() -> u64 {
    // SAFETY: the helper takes no arguments.
    unsafe { bpf_ktime_get_ns() }
}

/// A tc program on one of the node's devices. Unlike a tracepoint, it can read headers that lie in page fragments.
#[inline(always)]
pub fn at_tc(ctx: &TcContext, program: Program, hook: u32) {
    let skb = Skb::from_context(ctx.as_ptr());
    let device = skb.device();
    let (netns, ifindex) = (device.namespace(), device.ifindex());
    let bits = device_bits(ifindex);
    // The device may have moved to another namespace, or the tracepoints may not have handed it over yet.
    if bits & device::HAS_TC == 0 || role_of(netns) != role::NODE || !skb.is_ip() {
        return;
    }
    with_scratch(program, |scratch, settings| {
        route::forget(skb, settings);
        scratch.begin(skb, hook, netns, ifindex);
        scratch.event.flags = flag::BY_TC;
        scratch.ip_header = skb.head() + skb.network_offset();
        let offset = scratch.ip_header.wrapping_sub(skb.data()) as u32;
        scratch.snap.length = ctx.len().saturating_sub(offset);
        let Some(bytes) = scratch.snap_buffer(scratch.snap.length.into()) else { return };
        // SAFETY: the helper writes no more than the slice holds.
        let loaded = unsafe { bpf_skb_load_bytes(ctx.as_ptr(), offset, bytes.as_mut_ptr().cast(), bytes.len() as u32) };
        if loaded == 0 && scratch.parse(settings) && scratch.count_and_report(settings) {
            route::expect(&scratch.event, bits & device::TUNNEL != 0, settings);
        }
    });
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
    with_scratch(program, |scratch, settings| {
        scratch.begin(skb, hook, netns, ifindex);
        // On receipt the network header is not set yet.
        let ip_header = if hook == hook::RECEIVE { skb.data() } else { skb.head() + skb.network_offset() };
        if !(scratch.copy(skb, ip_header) && scratch.parse(settings)) {
            return;
        }
        let reported =
            if role == role::NODE { scratch.count_and_report(settings) } else { scratch.report_in_passing(settings) };
        if reported {
            route::expect(&scratch.event, bits & device::TUNNEL != 0, settings);
        }
    });
}

#[inline(always)]
pub fn at_drop(skb: Skb, location: u64, reason: Option<u32>) {
    if !skb.is_ip() {
        return;
    }
    // Sockets clear or reuse the device field.
    let mut device = skb.device();
    let mut netns = device.namespace();
    let has_device = netns != 0;
    if !has_device {
        device = skb.routed_device();
        netns = match device.namespace() {
            0 => skb.socket_namespace(),
            routed => routed,
        };
    }
    if if netns == 0 { !follow::may_be_followed(skb) } else { role_of(netns) == 0 } {
        return;
    }
    with_scratch(Program::Drop, |scratch, settings| {
        route::forget(skb, settings);
        scratch.begin(skb, hook::DROP, netns, if has_device { device.ifindex() } else { 0 });
        scratch.event.location = location;
        scratch.event.detail = reason.unwrap_or(0);
        scratch.event.flags = flag::HAS_REASON * u32::from(reason.is_some()) + flag::NO_DEVICE * u32::from(!has_device);
        if scratch.copy(skb, skb.head() + skb.network_offset())
            && scratch.parse(settings)
            && (netns != 0 || follow::is_followed(&scratch.event))
        {
            scratch.count_and_report(settings);
        }
    });
    follow::stop(skb);
}

/// A kprobe at the entry of VXLAN's send or receive function.
#[inline(always)]
pub fn at_tunnel(skb: Skb, device: Device, program: Program, hook: u32) {
    let netns = device.namespace();
    if role_of(netns) == 0 {
        return;
    }
    with_scratch(program, |scratch, settings| {
        scratch.begin(skb, hook, netns, device.ifindex());
        scratch.sight_in_passing(skb, settings);
    });
}

/// A cheap test for hooks that count nothing. False is certain.
#[inline(always)]
pub fn may_report_in_passing(skb: Skb, settings: &Settings) -> bool {
    settings.follow_all != 0 || follow::may_be_followed(skb)
}

impl Scratch {
    #[inline(always)]
    pub fn begin(&mut self, skb: Skb, hook: u32, netns: u32, ifindex: u32) {
        let event = &mut self.event;
        (event.kind, event.hook, event.skb, event.netns, event.ifindex) = (kind::PACKET, hook, skb.0, netns, ifindex);
        (event.location, event.detail, event.flags, event.original.protocol) = (0, 0, 0, 0);
    }

    /// Parses the packet from its network header, and reports it if it is followed.
    #[inline(always)]
    pub fn sight_in_passing(&mut self, skb: Skb, settings: &Settings) -> bool {
        may_report_in_passing(skb, settings)
            && skb.is_ip()
            && self.copy(skb, skb.head() + skb.network_offset())
            && self.parse(settings)
            && self.report_in_passing(settings)
    }

    /// The part of the snap that `available` bytes would fill.
    #[inline(always)]
    fn snap_buffer(&mut self, available: u64) -> Option<&mut [u8]> {
        // Opaque, so that the bounds are checked on the very register that the helper gets.
        let length = core::hint::black_box(available.min(SNAP_LENGTH as u64));
        if length == 0 || length > SNAP_LENGTH as u64 {
            return None;
        }
        self.snap.captured = length as u32;
        self.snap.bytes.get_mut(..length as usize)
    }

    #[inline(always)]
    fn copy(&mut self, skb: Skb, ip_header: u64) -> bool {
        self.ip_header = ip_header;
        self.snap.length = skb.length().wrapping_add(skb.data().wrapping_sub(ip_header) as u32);
        let linear = (skb.head() + skb.tail_offset()).saturating_sub(ip_header);
        self.snap_buffer(linear).is_some_and(|bytes| read_into(bytes, ip_header))
    }

    #[inline(never)]
    fn parse(&mut self, settings: &Settings) -> bool {
        let headers = &mut self.event.headers;
        self.snap.parse(&settings.parse, headers) && (settings.follow_all != 0 || !headers.tuple.dst.is_loopback())
    }

    /// For hooks that count nothing: inside pods, in netfilter and in tunnels.
    #[inline(never)]
    fn report_in_passing(&mut self, settings: &Settings) -> bool {
        let followed = follow::is_followed(&self.event);
        if !(followed || settings.follow_all != 0) || !follow::admits(&mut self.event, settings, followed) {
            return false;
        }
        self.event.time = now();
        self.report(followed)
    }

    /// For the node's devices, and for drops.
    #[inline(never)]
    fn count_and_report(&mut self, settings: &Settings) -> bool {
        let followed = follow::is_followed(&self.event);
        if !follow::admits(&mut self.event, settings, followed) {
            return false;
        }
        let event = &mut self.event;
        self.key = event.counter_key();
        let Some(counter) = COUNTERS.get_ptr_mut(&self.key).or_else(|| {
            // If another CPU got there first, the lookup finds its entry.
            let _ = COUNTERS.insert(&self.key, &NEW_COUNTER, BPF_NOEXIST.into());
            COUNTERS.get_ptr_mut(&self.key)
        }) else {
            debug!(&NoContext, "no room for a counter at device {} of namespace {}", event.ifindex, event.netns);
            count_lost();
            return false;
        };
        // SAFETY: the map is preallocated. Two CPUs in one direction of one flow can lose a count, and nothing else.
        let counter = unsafe { &mut *counter };
        event.time = now();
        let notable = counter.count(&event.headers, event.time) || event.hook == hook::DROP;
        let allowed = (notable || followed) && counter.take_allowance(event.time);
        if !(allowed || followed || settings.follow_all != 0) {
            return false;
        }
        event.counter = *counter;
        event.flags |= flag::COUNTED;
        self.report(followed)
    }

    #[inline(never)]
    fn report(&mut self, followed: bool) -> bool {
        let event = &mut self.event;
        let skb = Skb(event.skb);
        // The type is that of the last receipt, which a forwarded packet shares with its way out.
        match skb.packet_type() {
            PACKET_BROADCAST | PACKET_MULTICAST => return false,
            PACKET_OTHERHOST => event.flags |= flag::OTHER_HOST,
            _ => {}
        }
        if followed {
            event.flags |= flag::FOLLOWED;
        } else {
            follow::start(event);
            debug!(
                &NoContext,
                "following from hook {} at device {} of namespace {}", event.hook, event.ifindex, event.netns
            );
        }
        skb.read_conntrack(event);
        skb.read_details(self.ip_header, event);
        submit(event);
        true
    }
}
