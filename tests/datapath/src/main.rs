//! tc programs in the shape of Cilium's: they carry IPv4 between a pod and a collect-metadata VXLAN device by
//! redirects, past the node's routing and netfilter.
#![no_std]
#![no_main]

use aya_ebpf::{
    Global,
    bindings::{TC_ACT_OK, TC_ACT_SHOT, bpf_tunnel_key},
    helpers::generated::{
        bpf_redirect, bpf_redirect_neigh, bpf_redirect_peer, bpf_skb_change_type, bpf_skb_set_tunnel_key,
    },
    macros::{cgroup_sock_addr, classifier},
    programs::{SockAddrContext, TcContext},
};

/// The other node, and the /24 of its pods, in host order.
#[unsafe(no_mangle)]
static PEER_NODE: Global<u32> = Global::new(0);
#[unsafe(no_mangle)]
static PEER_PODS: Global<u32> = Global::new(0);
#[unsafe(no_mangle)]
static TUNNEL_DEVICE: Global<u32> = Global::new(0);
#[unsafe(no_mangle)]
static POD_DEVICE: Global<u32> = Global::new(0);

/// Cilium sends the pod's identity as the VNI.
const IDENTITY: u32 = 31337;
/// What a network policy denies.
const DENIED_PORT: u16 = 5432;
const DENIED_BY_POLICY: u32 = 133;
const IPV4: u16 = 0x0800;
const UDP: u8 = 17;

#[classifier]
fn cil_from_lxc(ctx: TcContext) -> i32 {
    let word = |offset| ctx.load(offset).map_or(0, u32::from_be);
    if word(10) as u16 != IPV4 {
        return TC_ACT_OK;
    }
    if word(34) as u16 == DENIED_PORT {
        // SAFETY: the kernel passes a valid context, and lets tc programs write these words.
        unsafe { (*ctx.skb.skb).cb[2] = DENIED_BY_POLICY };
        return TC_ACT_SHOT;
    }
    if word(30) >> 8 != PEER_PODS.load() >> 8 {
        return TC_ACT_OK;
    }
    // Kernels differ in how much of the key they know. This much ends at its label, which all do.
    let length = core::mem::offset_of!(bpf_tunnel_key, tunnel_label) as u32 + 4;
    // SAFETY: zeroes are a valid key, and the helpers read no more than `length` bytes of it.
    unsafe {
        let mut key: bpf_tunnel_key = core::mem::zeroed();
        (key.tunnel_id, key.__bindgen_anon_1.remote_ipv4, key.tunnel_ttl) = (IDENTITY, PEER_NODE.load(), 64);
        bpf_skb_set_tunnel_key(ctx.skb.skb, &raw mut key, length, 0);
        bpf_redirect(TUNNEL_DEVICE.load(), 0) as i32
    }
}

#[classifier]
fn cil_from_vxlan(ctx: TcContext) -> i32 {
    const PACKET_HOST: u32 = 0;
    // SAFETY: the context is the kernel's, and with a length of 0 the last helper reads no parameters.
    unsafe {
        // Cilium does either, depending on its mode. Here UDP goes straight into the pod.
        if ctx.load(23) == Ok(UDP) {
            bpf_skb_change_type(ctx.skb.skb, PACKET_HOST);
            return bpf_redirect_peer(POD_DEVICE.load(), 0) as i32;
        }
        bpf_redirect_neigh(POD_DEVICE.load(), core::ptr::null_mut(), 0, 0) as i32
    }
}

/// Socket-level load balancing, for one Service.
#[cgroup_sock_addr(connect4)]
fn connect4(ctx: SockAddrContext) -> i32 {
    // SAFETY: the kernel passes a valid context, and lets this kind of program write these fields.
    let address = unsafe { &mut *ctx.sock_addr };
    if address.user_ip4 == u32::from_ne_bytes([10, 96, 0, 20]) {
        (address.user_ip4, address.user_port) = (u32::from_ne_bytes([10, 244, 2, 7]), 8080u16.to_be().into());
    }
    1
}

#[panic_handler]
fn panic(_: &core::panic::PanicInfo) -> ! {
    // No path leads here: the verifier would refuse the loop.
    loop {}
}

#[unsafe(link_section = "license")]
#[unsafe(no_mangle)]
static LICENSE: [u8; 13] = *b"Dual MIT/GPL\0";
