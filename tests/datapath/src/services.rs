//! One Service that has a backend, and a few that have none.

use core::ops::RangeInclusive;

use aya_ebpf::{
    helpers::generated::bpf_redirect,
    macros::{cgroup_sock_addr, map},
    maps::LruHashMap,
    programs::{SockAddrContext, TcContext},
};

use crate::{
    Reason, drop_for,
    packet::{self, Packet, TCP},
};

const fn cluster_ip(host: u8) -> u32 {
    u32::from_be_bytes([10, 96, 0, host])
}

const SERVICE: (u32, u16) = (cluster_ip(20), 80);
const BACKEND: (u32, u16) = (u32::from_be_bytes([10, 244, 2, 7]), 8080);
const WITHOUT_BACKENDS: RangeInclusive<u32> = cluster_ip(22)..=cluster_ip(29);
/// Cilium rejects a packet for such a Service or drops it, by a setting. Here the address decides.
const SILENT: u32 = cluster_ip(23);

/// The client ports of the connections that were translated at a device.
#[map]
static TRANSLATED: LruHashMap<u16, u8> = LruHashMap::with_max_entries(1024, 0);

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
    if packet.protocol == TCP && (packet.dst, packet.dst_port) == SERVICE {
        let noted = TRANSLATED.insert(packet.src_port, 1, 0).ok();
        if noted.and(packet::rewrite(ctx, packet::DESTINATION, SERVICE, BACKEND)).is_none() {
            return Some(drop_for(ctx, Reason::Invalid, 0));
        }
        (packet.dst, packet.dst_port) = BACKEND;
    }
    None
}

#[inline(always)]
pub fn translate_reply(ctx: &TcContext, packet: &Packet) -> Option<()> {
    let is_from_backend = packet.protocol == TCP && (packet.src, packet.src_port) == BACKEND;
    if is_from_backend && TRANSLATED.get_ptr(packet.dst_port).is_some() {
        return packet::rewrite(ctx, packet::SOURCE, BACKEND, SERVICE);
    }
    Some(())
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
