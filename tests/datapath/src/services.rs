//! Services that have one backend, and a few that have none.

use core::ops::RangeInclusive;

use aya_ebpf::{
    helpers::generated::bpf_redirect,
    macros::{cgroup_sock_addr, map},
    maps::{HashMap, LruHashMap},
    programs::{SockAddrContext, TcContext},
};

use crate::{
    Reason, drop_for,
    packet::{self, Packet, TCP},
};

const fn cluster_ip(host: u8) -> u32 {
    u32::from_be_bytes([10, 96, 0, host])
}

/// What the socket load balancer knows.
const SERVICE: (u32, u16) = (cluster_ip(20), 80);
const BACKEND: (u32, u16) = (u32::from_be_bytes([10, 244, 2, 7]), 8080);
const WITHOUT_BACKENDS: RangeInclusive<u32> = cluster_ip(22)..=cluster_ip(29);
/// Cilium rejects a packet for such a Service or drops it, by a setting. Here the address decides.
const SILENT: u32 = cluster_ip(23);

/// The address of each Service's backend, by its own. The ports are those of `SERVICE` and `BACKEND`.
#[map]
static BACKENDS: HashMap<u32, u32> = HashMap::with_max_entries(16, 0);

/// The Service of each connection that was translated at a device, by the client's address and port.
#[map]
static TRANSLATED: LruHashMap<[u32; 2], u32> = LruHashMap::with_max_entries(1024, 0);

/// Returns a verdict if the packet goes no further.
#[inline(always)]
pub fn translate(ctx: &TcContext, packet: &mut Packet) -> Option<i32> {
    if packet.dst == SILENT {
        return Some(drop_for(ctx, Reason::NoBackend, 0));
    }
    if WITHOUT_BACKENDS.contains(&packet.dst) {
        if packet.turn_into_refusal(ctx).is_none() {
            return Some(drop_for(ctx, Reason::Invalid, 0));
        }
        // SAFETY: the context is the kernel's.
        return Some(unsafe { bpf_redirect((*ctx.skb.skb).ifindex, 0) } as i32);
    }
    if packet.protocol != TCP || packet.dst_port != SERVICE.1 {
        return None;
    }
    // SAFETY: nothing changes an entry once the programs are attached.
    let backend = *unsafe { BACKENDS.get(packet.dst) }?;
    // A pod that is its own backend needs SNAT, which is left to kube-proxy.
    if backend == packet.src {
        return None;
    }
    let noted = TRANSLATED.insert([packet.src, packet.src_port.into()], packet.dst, 0).ok();
    if noted.and(packet::rewrite(ctx, packet::DESTINATION, (packet.dst, SERVICE.1), (backend, BACKEND.1))).is_none() {
        return Some(drop_for(ctx, Reason::Invalid, 0));
    }
    (packet.dst, packet.dst_port) = (backend, BACKEND.1);
    None
}

#[inline(always)]
pub fn translate_reply(ctx: &TcContext, packet: &Packet) -> Option<()> {
    let is_from_backend = packet.protocol == TCP && packet.src_port == BACKEND.1;
    // SAFETY: an entry that is evicted meanwhile is still readable memory.
    match unsafe { TRANSLATED.get([packet.dst, packet.dst_port.into()]) } {
        Some(&service) if is_from_backend => {
            packet::rewrite(ctx, packet::SOURCE, (packet.src, BACKEND.1), (service, SERVICE.1))
        }
        _ => Some(()),
    }
}

/// The call fails with EPERM. From Linux 5.18 on, Cilium makes that EHOSTUNREACH.
#[cgroup_sock_addr(connect4)]
fn cil_sock4_connect(ctx: SockAddrContext) -> i32 {
    // SAFETY: the kernel passes a valid context, and lets this kind of program write these fields.
    let address = unsafe { &mut *ctx.sock_addr };
    let asked = u32::from_be(address.user_ip4);
    if asked == SERVICE.0 {
        (address.user_ip4, address.user_port) = (BACKEND.0.to_be(), BACKEND.1.to_be().into());
    }
    (!WITHOUT_BACKENDS.contains(&asked)).into()
}
