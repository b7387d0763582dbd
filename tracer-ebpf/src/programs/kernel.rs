//! Typed reads of kernel memory. A read that fails gives zeroes, so a stale or null pointer is harmless.

use aya_ebpf::helpers::generated::bpf_probe_read_kernel;
use bytemuck::{Pod, Zeroable};
use podpath_ebpf::{
    event::{PacketEvent, flag, hook},
    headers::{Address, Tuple, protocol},
    layout::{ABSENT, Layout},
};

/// Replaced by the loader. It is read-only, so the verifier treats each field as a constant.
#[unsafe(no_mangle)]
pub static LAYOUT: Layout = bytemuck::zeroed();

macro_rules! layout {
    ($field:ident) => {
        // SAFETY: a field of a static. Volatile, or the compiler would fold in the zeroes.
        u64::from(unsafe { core::ptr::read_volatile(&raw const $crate::kernel::LAYOUT.$field) })
    };
}
pub(crate) use layout;

pub const AF_INET: u16 = 2;
pub const AF_INET6: u16 = 10;
pub const ETHERNET_HEADER: u32 = 14;

#[inline(always)]
pub fn read<T: Pod>(address: u64) -> T {
    let mut value = core::mem::MaybeUninit::<T>::uninit();
    // SAFETY: the helper writes all of `value`, with zeroes on a fault, and any bytes make a `Pod`.
    unsafe {
        bpf_probe_read_kernel(value.as_mut_ptr().cast(), size_of::<T>() as u32, address as *const _);
        value.assume_init()
    }
}

#[inline(always)]
pub fn read_into(bytes: &mut [u8], address: u64) -> bool {
    // SAFETY: the helper writes no more than the slice holds.
    unsafe { bpf_probe_read_kernel(bytes.as_mut_ptr().cast(), bytes.len() as u32, address as *const _) == 0 }
}

/// A pointer as a plain number, on which the verifier allows any arithmetic.
#[inline(always)]
pub fn number(mut pointer: u64) -> u64 {
    // SAFETY: two negations of one register.
    unsafe { core::arch::asm!("{0} = -{0}", "{0} = -{0}", inout(reg) pointer, options(pure, nomem, nostack)) };
    pointer
}

#[inline(always)]
pub fn is_ip(ether_type: u16) -> bool {
    matches!(u16::from_be(ether_type), 0x0800 | 0x86dd)
}

/// A pointer whose type the verifier knows. Its fields take one instruction to load, where [`read`] takes three calls.
#[derive(Clone, Copy)]
pub struct Typed(pub u64);

impl Typed {
    #[inline(always)]
    pub fn field<T: Pod>(self, offset: u64) -> T {
        // SAFETY: the verifier checks the offset against the type, and a fault gives zeroes.
        unsafe { ((self.0 + offset) as *const T).read_volatile() }
    }

    #[inline(always)]
    pub fn follow(self, offset: u64) -> Self {
        Self(self.field(offset))
    }
}

/// The inode that names a `struct net`.
#[inline(always)]
pub fn namespace(net: u64) -> u32 {
    read(net + layout!(net_inode))
}

#[derive(Clone, Copy)]
pub struct Device(pub u64);

impl Device {
    #[inline(always)]
    pub fn ifindex(self) -> u32 {
        read(self.0 + layout!(device_ifindex))
    }

    #[inline(always)]
    pub fn namespace(self) -> u32 {
        if self.0 == 0 { 0 } else { namespace(read(self.0 + layout!(device_net))) }
    }
}

/// `struct nf_conntrack_tuple`, whose layout has not changed since Linux 2.6.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
struct ConntrackTuple {
    src: [u32; 4],
    src_port: u16,
    family: u16,
    dst: [u32; 4],
    dst_port: u16,
    protocol: u8,
    direction: u8,
}

#[inline(never)]
fn read_conntrack_tuple(address: u64, tuple: &mut Tuple) {
    let raw: ConntrackTuple = read(address);
    (tuple.src, tuple.dst) = match raw.family {
        AF_INET => (Address::v4(raw.src[0].to_ne_bytes()), Address::v4(raw.dst[0].to_ne_bytes())),
        AF_INET6 => (Address::v6(bytemuck::cast(raw.src)), Address::v6(bytemuck::cast(raw.dst))),
        // A template, not a connection.
        _ => return,
    };
    tuple.protocol = raw.protocol.into();
    tuple.src_port = u16::from_be(raw.src_port);
    let is_icmp = matches!(tuple.protocol, protocol::ICMP | protocol::ICMPV6);
    tuple.dst_port = if is_icmp { tuple.src_port } else { u16::from_be(raw.dst_port) };
}

/// Where a packet lies.
pub struct Bytes {
    pub ip_header: u64,
    pub linear_end: u64,
    /// As if its fragments came right after.
    pub end: u64,
}

/// A `struct sk_buff`.
#[derive(Clone, Copy, PartialEq)]
pub struct Skb(pub u64);

impl Skb {
    #[inline(always)]
    pub fn device(self) -> Device {
        Device(read(self.0 + layout!(skb_dev)))
    }

    /// The device that the attached route leads to.
    #[inline(always)]
    pub fn routed_device(self) -> Device {
        match read::<u64>(self.0 + layout!(skb_dst)) & !1 {
            0 => Device(0),
            route => Device(read(route + layout!(dst_device))),
        }
    }

    #[inline(always)]
    pub fn socket_namespace(self) -> u32 {
        match read::<u64>(self.0 + layout!(skb_sk)) {
            0 => 0,
            socket => namespace(read(socket + layout!(sock_net))),
        }
    }

    #[inline(always)]
    pub fn is_ip(self) -> bool {
        is_ip(read(self.0 + layout!(skb_protocol)))
    }

    #[inline(always)]
    pub fn packet_type(self) -> u8 {
        read::<u8>(self.0 + layout!(skb_pkt_type)) >> (layout!(skb_pkt_type_shift) & 7) & 7
    }

    #[inline(always)]
    fn head(self) -> u64 {
        read(self.0 + layout!(skb_head))
    }

    #[inline(always)]
    fn data(self) -> u64 {
        read(self.0 + layout!(skb_data))
    }

    #[inline(always)]
    pub fn network_header(self) -> u64 {
        self.head() + u64::from(read::<u16>(self.0 + layout!(skb_network_header)))
    }

    #[inline(always)]
    pub fn bytes(self) -> Bytes {
        let head = self.head();
        Bytes {
            ip_header: head + u64::from(read::<u16>(self.0 + layout!(skb_network_header))),
            linear_end: head + u64::from(read::<u32>(self.0 + layout!(skb_tail))),
            end: self.data() + u64::from(read::<u32>(self.0 + layout!(skb_len))),
        }
    }

    #[inline(always)]
    pub fn read_conntrack(self, event: &mut PacketEvent) {
        event.conntrack_info = 0;
        // A wrapped packet's entry is the tunnel's, not the flow's.
        if layout!(skb_nfct) == ABSENT.into()
            || layout!(conntrack_original) == ABSENT.into()
            || event.headers.outer.protocol != 0
        {
            return;
        }
        let tagged: u64 = read(self.0 + layout!(skb_nfct));
        let entry = tagged & !7;
        event.conntrack_info = tagged as u16 & 7;
        if entry != 0 {
            read_conntrack_tuple(entry + layout!(conntrack_original), &mut event.original);
            read_conntrack_tuple(entry + layout!(conntrack_reply), &mut event.reply);
        }
    }

    /// Fills in what only a reported packet needs.
    #[inline(always)]
    pub fn read_details(self, event: &mut PacketEvent) {
        event.mark = read(self.0 + layout!(skb_mark));
        event.ingress = read(self.0 + layout!(skb_iif));
        event.routed_to = self.routed_device().ifindex();
        let shared = self.head() + u64::from(read::<u32>(self.0 + layout!(skb_end)));
        event.segment_size = read::<u16>(shared + layout!(shared_segment_size)).into();
        if event.hook == hook::DROP {
            event.tc_scratch = read(self.0 + layout!(skb_control) + layout!(control_tc_scratch) + 8);
        }
        let frame = self.head() + u64::from(read::<u16>(self.0 + layout!(skb_mac_header)));
        let is_arriving = event.hook == hook::RECEIVE && event.flags & flag::BY_TC == 0;
        if frame + u64::from(ETHERNET_HEADER) == if is_arriving { self.data() } else { self.network_header() } {
            event.flags |= flag::HAS_MACS;
            read_into(event.macs[..2].as_flattened_mut(), frame);
            read_into(&mut event.macs[2], read(self.device().0 + layout!(device_address)));
        }
    }
}
