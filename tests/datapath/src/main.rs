//! Programs in the shape of Cilium's, for IPv4. They carry packets between pods, a tunnel and the NIC by redirects,
//! past the node's netfilter, and they balance Services at the socket or at the pod's device.
#![no_std]
#![no_main]

mod packet;
mod services;

use aya_ebpf::{
    Global,
    bindings::{BPF_F_ZERO_CSUM_TX, TC_ACT_OK, TC_ACT_SHOT, bpf_tunnel_key},
    helpers::generated::{
        bpf_fib_lookup, bpf_redirect, bpf_redirect_neigh, bpf_redirect_peer, bpf_skb_change_type,
        bpf_skb_set_tunnel_key,
    },
    macros::{classifier, map},
    maps::HashMap,
    programs::TcContext,
};

use crate::packet::Packet;

/// The other node, and the /24 of its pods, in host order.
#[unsafe(no_mangle)]
static PEER_NODE: Global<u32> = Global::new(0);
#[unsafe(no_mangle)]
static PEER_PODS: Global<u32> = Global::new(0);
/// 0 with native routing.
#[unsafe(no_mangle)]
static TUNNEL_DEVICE: Global<u32> = Global::new(0);
#[unsafe(no_mangle)]
static HAS_HOST_ROUTING: Global<u32> = Global::new(0);
/// The MAC of `cilium_host`, and the ifindex of its other end.
#[unsafe(no_mangle)]
static HOST_MAC: Global<[u8; 6]> = Global::new([0; 6]);
#[unsafe(no_mangle)]
static HOST_PEER_DEVICE: Global<u32> = Global::new(0);

/// By a pod's address: the ifindex of the node's end of its device, and the two MACs of a frame for it.
#[map]
static ENDPOINTS: HashMap<u32, (u32, [u8; 12])> = HashMap::with_max_entries(16, 0);

/// Cilium sends the pod's identity as the VNI.
const IDENTITY: u32 = 31337;
/// No policy allows the first out of a pod, and a policy denies the second into one.
const UNALLOWED_PORT: u16 = 5432;
const DENIED_PORT: u16 = 6379;

#[derive(Clone, Copy)]
enum Reason {
    Policy = 133,
    Invalid = 134,
    Unroutable = 151,
    NoBackend = 158,
    NoRoute = 169,
    PolicyDeny = 181,
}

#[derive(Clone, Copy, PartialEq)]
enum Origin {
    Pod,
    Tunnel,
    Nic,
    Node,
}

#[classifier]
fn cil_from_container(ctx: TcContext) -> i32 {
    let Some(mut packet) = Packet::of(&ctx) else { return TC_ACT_OK };
    if let Some(verdict) = services::translate(&ctx, &mut packet) {
        return verdict;
    }
    if packet.dst_port == UNALLOWED_PORT {
        return drop_for(&ctx, Reason::Policy, 0);
    }
    forward(&ctx, &packet, Origin::Pod)
}

#[classifier]
fn cil_from_overlay(ctx: TcContext) -> i32 {
    Packet::of(&ctx).map_or(TC_ACT_OK, |packet| forward(&ctx, &packet, Origin::Tunnel))
}

#[classifier]
fn cil_from_netdev(ctx: TcContext) -> i32 {
    Packet::of(&ctx).map_or(TC_ACT_OK, |packet| forward(&ctx, &packet, Origin::Nic))
}

/// The node routes to all pods by `cilium_host`, and this runs at its egress.
#[classifier]
fn cil_from_host(ctx: TcContext) -> i32 {
    Packet::of(&ctx).map_or(TC_ACT_OK, |packet| forward(&ctx, &packet, Origin::Node))
}

#[inline(always)]
fn forward(ctx: &TcContext, packet: &Packet, origin: Origin) -> i32 {
    // SAFETY: nothing changes an entry once the programs are attached.
    if let Some(&(device, macs)) = unsafe { ENDPOINTS.get(packet.dst) } {
        return deliver(ctx, packet, device, macs, origin);
    }
    let is_for_peer = packet.dst >> 8 == PEER_PODS.load() >> 8;
    match origin {
        Origin::Pod | Origin::Node if is_for_peer && TUNNEL_DEVICE.load() != 0 => encapsulate(ctx),
        Origin::Pod if is_for_peer && HAS_HOST_ROUTING.load() != 0 => route(ctx, packet),
        Origin::Node => drop_for(ctx, Reason::Unroutable, 0),
        Origin::Tunnel => to_node(ctx),
        _ => TC_ACT_OK,
    }
}

/// The pod's ingress policy is enforced here, so its drops are at the device that the packet came in by.
#[inline(always)]
fn deliver(ctx: &TcContext, packet: &Packet, device: u32, macs: [u8; 12], origin: Origin) -> i32 {
    const PACKET_HOST: u32 = 0;
    if packet.dst_port == DENIED_PORT {
        return drop_for(ctx, Reason::PolicyDeny, 0);
    }
    if services::translate_reply(ctx, packet).and(packet.lower_ttl(ctx)).and(ctx.store(0, &macs, 0).ok()).is_none() {
        return drop_for(ctx, Reason::Invalid, 0);
    }
    // SAFETY: the context is the kernel's.
    unsafe {
        // A netkit device runs its programs while it sends, where there is no peer to switch to.
        let was_received = origin != Origin::Node && (*ctx.skb.skb).ingress_ifindex != 0;
        if HAS_HOST_ROUTING.load() == 0 || !was_received {
            return bpf_redirect(device, 0) as i32;
        }
        bpf_skb_change_type(ctx.skb.skb, PACKET_HOST);
        bpf_redirect_peer(device, 0) as i32
    }
}

/// The node gets its own packets from the tunnel by `cilium_host`.
#[inline(always)]
fn to_node(ctx: &TcContext) -> i32 {
    if ctx.store(0, &HOST_MAC.load(), 0).is_err() {
        return drop_for(ctx, Reason::Invalid, 0);
    }
    // SAFETY: the helper takes no pointer.
    unsafe { bpf_redirect(HOST_PEER_DEVICE.load(), 0) as i32 }
}

#[inline(always)]
fn encapsulate(ctx: &TcContext) -> i32 {
    // Kernels differ in how much of the key they know. This much ends at its label, which all do.
    let length = core::mem::offset_of!(bpf_tunnel_key, tunnel_label) as u32 + 4;
    // SAFETY: zeroes are a valid key, and the helpers read no more than `length` bytes of it.
    unsafe {
        let mut key: bpf_tunnel_key = core::mem::zeroed();
        (key.tunnel_id, key.__bindgen_anon_1.remote_ipv4, key.tunnel_ttl) = (IDENTITY, PEER_NODE.load(), 64);
        bpf_skb_set_tunnel_key(ctx.skb.skb, &raw mut key, length, BPF_F_ZERO_CSUM_TX.into());
        bpf_redirect(TUNNEL_DEVICE.load(), 0) as i32
    }
}

/// BPF host routing: the program looks the route up itself, and the kernel only finds the next hop's MAC.
#[inline(always)]
fn route(ctx: &TcContext, packet: &Packet) -> i32 {
    const AF_INET: u8 = 2;
    const NO_NEIGHBOUR: i64 = 7;
    // SAFETY: zeroes are valid in both structs, and the helpers keep to the sizes that they are given.
    unsafe {
        let mut lookup: aya_ebpf::bindings::bpf_fib_lookup = core::mem::zeroed();
        lookup.family = AF_INET;
        lookup.ifindex = (*ctx.skb.skb).ifindex;
        lookup.__bindgen_anon_3.ipv4_src = packet.src.to_be();
        lookup.__bindgen_anon_4.ipv4_dst = packet.dst.to_be();
        let result = bpf_fib_lookup(ctx.skb.skb.cast(), &raw mut lookup, size_of_val(&lookup) as i32, 0);
        if result != 0 && result != NO_NEIGHBOUR {
            return drop_for(ctx, Reason::NoRoute, result as u8);
        }
        if packet.lower_ttl(ctx).is_none() {
            return drop_for(ctx, Reason::Invalid, 0);
        }
        let mut next_hop: aya_ebpf::bindings::bpf_redir_neigh = core::mem::zeroed();
        next_hop.nh_family = AF_INET.into();
        next_hop.__bindgen_anon_1.ipv4_nh = lookup.__bindgen_anon_4.ipv4_dst;
        bpf_redirect_neigh(lookup.ifindex, &raw mut next_hop, size_of_val(&next_hop) as i32, 0) as i32
    }
}

/// Cilium leaves the reason in the third control word, with a detail in the byte above it.
#[inline(always)]
fn drop_for(ctx: &TcContext, reason: Reason, detail: u8) -> i32 {
    // SAFETY: the kernel passes a valid context, and lets tc programs write these words.
    unsafe { (*ctx.skb.skb).cb[2] = reason as u32 | u32::from(detail) << 8 };
    TC_ACT_SHOT
}

#[panic_handler]
fn panic(_: &core::panic::PanicInfo) -> ! {
    // No path leads here: the verifier would refuse the loop.
    loop {}
}

#[unsafe(link_section = "license")]
#[unsafe(no_mangle)]
static LICENSE: [u8; 13] = *b"Dual MIT/GPL\0";
