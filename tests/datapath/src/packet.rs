//! Reads and rewrites an IPv4 packet without options, behind an Ethernet header.

use aya_ebpf::{bindings::BPF_F_PSEUDO_HDR, helpers::generated::bpf_skb_change_tail, programs::TcContext};

pub const TCP: u8 = 6;
const IPV4: u16 = 0x0800;

const ETHER_TYPE: usize = 12;
const IP_HEADER: usize = 14;
const TTL: usize = 22;
const PROTOCOL: usize = 23;
const IP_CHECKSUM: usize = 24;
const TCP_CHECKSUM: usize = 50;
/// The offsets of an address and of its port.
pub const SOURCE: (usize, usize) = (26, 34);
pub const DESTINATION: (usize, usize) = (30, 36);

/// In host order.
pub struct Packet {
    pub protocol: u8,
    pub src: u32,
    pub dst: u32,
    pub src_port: u16,
    pub dst_port: u16,
}

impl Packet {
    #[inline(always)]
    pub fn of(ctx: &TcContext) -> Option<Self> {
        let short = |offset| ctx.load(offset).ok().map(u16::from_be);
        let long = |offset| ctx.load(offset).ok().map(u32::from_be);
        short(ETHER_TYPE).filter(|&kind| kind == IPV4)?;
        Some(Self {
            protocol: ctx.load(PROTOCOL).ok()?,
            src: long(SOURCE.0)?,
            dst: long(DESTINATION.0)?,
            src_port: short(SOURCE.1)?,
            dst_port: short(DESTINATION.1)?,
        })
    }

    #[inline(always)]
    pub fn lower_ttl(&self, ctx: &TcContext) -> Option<()> {
        let ttl: u8 = ctx.load(TTL).ok()?;
        let lowered = ttl.wrapping_sub(1);
        let word = |ttl| u16::from_ne_bytes([ttl, self.protocol]).into();
        ctx.l3_csum_replace(IP_CHECKSUM, word(ttl), word(lowered), 2).ok()?;
        ctx.store(TTL, &lowered, 0).ok()
    }

    /// Turns the packet into the ICMP error that its destination would send for a closed port.
    #[inline(always)]
    pub fn turn_into_refusal(&self, ctx: &TcContext) -> Option<()> {
        const LENGTH: usize = 56;
        let [to, from]: [[u8; 6]; 2] = ctx.load(0).ok()?;
        let quoted: [u32; 7] = ctx.load(IP_HEADER).ok()?;
        let mut ip = [0x4500_0000 | LENGTH as u32, 0, 0x4001_0000, self.dst, self.src].map(u32::to_be);
        let mut icmp = [0x0303_0000_u32.to_be(), 0];
        ip[2] |= checksum(sum(ip));
        icmp[0] |= checksum(sum(icmp) + sum(quoted));
        // SAFETY: the context is the kernel's.
        if unsafe { bpf_skb_change_tail(ctx.skb.skb, (IP_HEADER + LENGTH) as u32, 0) } != 0 {
            return None;
        }
        ctx.store(0, &[from, to], 0).ok()?;
        ctx.store(IP_HEADER, &ip, 0).ok()?;
        ctx.store(SOURCE.1, &icmp, 0).ok()?;
        ctx.store(SOURCE.1 + size_of_val(&icmp), &quoted, 0).ok()
    }
}

/// Replaces one end of a TCP packet.
#[inline(always)]
pub fn rewrite(ctx: &TcContext, offsets: (usize, usize), from: (u32, u16), to: (u32, u16)) -> Option<()> {
    let (old, new) = (from.0.to_be(), to.0.to_be());
    ctx.l3_csum_replace(IP_CHECKSUM, old.into(), new.into(), 4).ok()?;
    ctx.l4_csum_replace(TCP_CHECKSUM, old.into(), new.into(), u64::from(BPF_F_PSEUDO_HDR) | 4).ok()?;
    ctx.l4_csum_replace(TCP_CHECKSUM, from.1.to_be().into(), to.1.to_be().into(), 2).ok()?;
    ctx.store(offsets.0, &new, 0).ok()?;
    ctx.store(offsets.1, &to.1.to_be(), 0).ok()
}

#[inline(always)]
fn sum<const N: usize>(words: [u32; N]) -> u64 {
    words.into_iter().map(|word| u64::from(u32::from_be(word))).sum()
}

/// The Internet checksum, as the second half of a word in network order.
#[inline(always)]
fn checksum(sum: u64) -> u32 {
    (0xffff - (sum % 0xffff) as u32).to_be()
}
