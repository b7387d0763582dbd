//! Route decisions: each rule that matched and each table tried.
//!
//! The kernel's lookups carry no packet. A reported packet that is about to be routed is therefore noted per CPU, and
//! a lookup is attributed to it only if their device and addresses agree. A socket looks its route up before any packet exists; those
//! lookups are reported for the thread that `why` connects from.

use aya_ebpf::{
    bindings::bpf_pidns_info, helpers::generated::bpf_get_ns_current_pid_tgid, macros::map, maps::PerCpuArray,
};
use bytemuck::Zeroable;
use podpath_ebpf::{
    event::{RouteEvent, hook, kind},
    headers::{Address, protocol},
    settings::Settings,
};

use crate::{
    kernel::{AF_INET, AF_INET6, Device, LOOPBACK_IFINDEX, Skb, layout, namespace, read},
    maps::{is_traced, is_tunnel, settings, submit},
};

/// Bounds the reports for a packet whose end was not seen.
const MAX_STEPS: u32 = 64;

#[map]
static PENDING_ROUTE: PerCpuArray<PendingRoute> = PerCpuArray::with_max_entries(1, 0);

/// The reported packet that this CPU is about to route.
#[repr(C)]
struct PendingRoute {
    skb: u64,
    netns: u32,
    steps_left: u32,
    /// The packet is entering a tunnel, so the next lookup is for the outer packet.
    is_encapsulating: bool,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Family {
    V4,
    V6,
}

impl Family {
    #[inline(always)]
    fn read_address(self, address: u64) -> Address {
        match self {
            Self::V4 => Address::v4(read::<u32>(address).to_ne_bytes()),
            Self::V6 => Address::v6(bytemuck::cast(read::<[u64; 2]>(address))),
        }
    }
}

#[inline(always)]
fn pending() -> Option<&'static mut PendingRoute> {
    // SAFETY: the entry belongs to this CPU.
    PENDING_ROUTE.get_ptr_mut(0).map(|pending| unsafe { &mut *pending })
}

/// Notes a reported packet, if a route lookup comes next for it.
#[inline(always)]
pub fn expect(skb: Skb, hook: u32, netns: u32, ifindex: u32, settings: &Settings) {
    let is_encapsulating = hook == hook::TRANSMIT;
    if settings.observe_routes != 0
        && (!is_encapsulating || netns == settings.node && is_tunnel(ifindex))
        && let Some(pending) = pending()
    {
        *pending = PendingRoute { skb: skb.0, netns, steps_left: MAX_STEPS, is_encapsulating };
    }
}

/// Called at every hook: the noted packet has been routed by now, or its skb has been reused.
#[inline(always)]
pub fn forget(skb: Skb, settings: &Settings) {
    if settings.observe_routes != 0
        && let Some(pending) = pending()
        && pending.skb == skb.0
    {
        pending.steps_left = 0;
    }
}

#[inline(always)]
pub fn rule(family: Family, rule: u64, flow: u64) {
    report(family, flow, |event| {
        event.kind = kind::RULE;
        event.priority = read(rule + layout!(rule_priority));
        event.table = read(rule + layout!(rule_table));
        namespace(read(rule + layout!(rule_net)))
    });
}

#[inline(always)]
pub fn table4(table: u32, flow: u64, next_hop: u64, error: i32) {
    report(Family::V4, flow, |event| {
        (event.kind, event.table, event.error) = (kind::LOOKUP, table, error);
        if error == 0 { read_next_hop(next_hop, event).namespace() } else { 0 }
    });
}

#[inline(always)]
pub fn table6(net: u64, result: u64, table: u64, flow: u64) {
    const EAGAIN: i32 = 11;
    const EACCES: i32 = 13;
    const EINVAL: i32 = 22;
    const EHOSTUNREACH: i32 = 113;
    const RTN_BLACKHOLE: u8 = 6;
    const RTN_UNREACHABLE: u8 = 7;
    const RTN_PROHIBIT: u8 = 8;
    const RTN_THROW: u8 = 9;

    report(Family::V6, flow, |event| {
        let missed = read::<u64>(result + layout!(result6_route)) == read::<u64>(net + layout!(net_null_route6));
        event.kind = kind::LOOKUP;
        event.table = read(table + layout!(table6_id));
        // The errors that IPv4's tracepoint gives for the same route types.
        event.error = match if missed { RTN_THROW } else { read(result + layout!(result6_type)) } {
            RTN_THROW => -EAGAIN,
            RTN_BLACKHOLE => -EINVAL,
            RTN_UNREACHABLE => -EHOSTUNREACH,
            RTN_PROHIBIT => -EACCES,
            _ => 0,
        };
        if event.error == 0 {
            // `fib6_nh` begins with its `fib_nh_common`.
            read_next_hop(read(result + layout!(result6_next_hop)), event);
        }
        namespace(net)
    });
}

#[inline(always)]
fn read_next_hop(next_hop: u64, event: &mut RouteEvent) -> Device {
    let gateway = next_hop + layout!(next_hop_gateway);
    match read::<u8>(next_hop + layout!(next_hop_family)).into() {
        AF_INET => event.gateway = Family::V4.read_address(gateway),
        AF_INET6 => event.gateway = Family::V6.read_address(gateway),
        _ => {}
    }
    let device = Device(read(next_hop + layout!(next_hop_device)));
    event.device = device.ifindex();
    device
}

/// `describe` fills in the step and returns its namespace, or 0 if the probe's arguments do not lead to it.
#[inline(always)]
fn report(family: Family, flow: u64, describe: impl FnOnce(&mut RouteEvent) -> u32) {
    let (Some(settings), Some(pending)) = (settings(), pending()) else { return };
    if pending.steps_left == 0 && settings.probing_thread == 0 {
        return;
    }
    let mut event = RouteEvent::zeroed();
    let (src, dst) = match family {
        Family::V4 => (layout!(flow4_src), layout!(flow4_dst)),
        Family::V6 => (layout!(flow6_src), layout!(flow6_dst)),
    };
    event.src = family.read_address(flow + src);
    event.dst = family.read_address(flow + dst);
    event.ingress = read(flow + layout!(flow_iif));
    // A lookup without an input device routes no packet. It asks, for instance, whether an address is local.
    if event.ingress == 0 {
        return;
    }
    let is_output = event.ingress == LOOPBACK_IFINDEX;
    let for_packet = pending.steps_left > 0
        && if pending.is_encapsulating {
            let protocol = u32::from(read::<u8>(flow + layout!(flow_protocol)));
            is_output && matches!(protocol, protocol::UDP | protocol::IPIP | protocol::IPV6)
        } else {
            !is_output && is_being_routed(Skb(pending.skb), family, &event)
        };
    if !(for_packet || is_output && on_probing_thread(settings)) {
        return;
    }
    event.netns = describe(&mut event);
    if for_packet {
        // A failed lookup does not show its namespace. A packet that waits for ARP has moved on to another device.
        let is_elsewhere = match event.netns {
            0 => !pending.is_encapsulating && Skb(pending.skb).device().ifindex() != event.ingress,
            netns => netns != pending.netns,
        };
        if is_elsewhere {
            return;
        }
        (event.skb, event.netns) = (pending.skb, pending.netns);
        pending.steps_left -= 1;
    } else if event.netns != 0 && !is_traced(event.netns, settings) {
        return;
    }
    event.mark = read(flow + layout!(flow_mark));
    submit(&event);
}

/// A packet that needs no lookup stays noted after it is freed, and its data may by now be another packet's. The
/// device tells them apart.
#[inline(always)]
fn is_being_routed(skb: Skb, family: Family, event: &RouteEvent) -> bool {
    let header = skb.network_header();
    let (src, dst) = if family == Family::V4 { (12, 16) } else { (8, 24) };
    skb.device().ifindex() == event.ingress
        && family.read_address(header + src) == event.src
        && family.read_address(header + dst) == event.dst
}

#[inline(always)]
fn on_probing_thread(settings: &Settings) -> bool {
    let mut ids = bpf_pidns_info { pid: 0, tgid: 0 };
    let [device, inode] = settings.pid_namespace;
    // SAFETY: the helper writes no more than the size it is given.
    let status = unsafe { bpf_get_ns_current_pid_tgid(device, inode, &raw mut ids, size_of_val(&ids) as u32) };
    status == 0 && settings.probing_thread != 0 && ids.pid == settings.probing_thread
}
