//! Reads the fields that only a reported packet needs.

use bytemuck::{Pod, Zeroable};
use podpath_ebpf::{
    event::{HAS_CONNTRACK_ENTRY, SkbEvent, flag, hook},
    headers::{Address, Tuple, protocol},
    layout::ABSENT,
};

use crate::kernel::{AF_INET, AF_INET6, Device, ETHERNET_HEADER, Skb, can_load_directly, layout, read, read_into};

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
        // The entry is a conntrack template, which has no tuples.
        _ => return,
    };
    tuple.protocol = raw.protocol.into();
    tuple.src_port = u16::from_be(raw.src_port);
    let is_icmp = matches!(tuple.protocol, protocol::ICMP | protocol::ICMPV6);
    tuple.dst_port = if is_icmp { tuple.src_port } else { u16::from_be(raw.dst_port) };
}

#[repr(C)]
pub struct SkbFields {
    skb: Skb,
    /// The `struct sk_buff` as far as `data`, which comes after every other field that podpath reads.
    copy: [u8; 512],
}

impl SkbFields {
    /// Where each read is a call, one copy is cheaper than a dozen of them.
    #[inline(always)]
    pub fn open(&mut self, skb: Skb) {
        self.skb = skb;
        if !can_load_directly()
            && let Some(bytes) = self.copy.get_mut(..layout!(skb_data) as usize + size_of::<u64>())
        {
            read_into(bytes, skb.0);
        }
    }

    #[inline(always)]
    fn field<T: Pod>(&self, offset: u64) -> T {
        if can_load_directly() {
            return read(self.skb.0 + offset);
        }
        // SAFETY: the verifier knows the offset and checks it, and the copy is aligned like the original.
        unsafe { self.copy.as_ptr().add(offset as usize).cast::<T>().read() }
    }

    #[inline(always)]
    pub fn device(&self) -> Device {
        Device(self.field(layout!(skb_dev)))
    }

    #[inline(always)]
    pub fn length(&self) -> u32 {
        self.field(layout!(skb_len))
    }

    #[inline(always)]
    pub fn packet_type(&self) -> u8 {
        self.field::<u8>(layout!(skb_pkt_type)) >> (layout!(skb_pkt_type_shift) & 7) & 7
    }

    #[inline(always)]
    pub fn has_extensions(&self) -> bool {
        layout!(skb_extensions) != ABSENT.into() && self.field::<u8>(layout!(skb_extensions)) != 0
    }

    #[inline(always)]
    pub fn read_conntrack(&self, event: &mut SkbEvent) {
        event.conntrack_info = 0;
        if layout!(skb_nfct) == ABSENT.into() || layout!(conntrack_original) == ABSENT.into() {
            return;
        }
        let tagged: u64 = self.field(layout!(skb_nfct));
        let entry = tagged & !7;
        event.conntrack_info = tagged as u16 & 7;
        if entry == 0 {
            return;
        }
        event.conntrack_info |= HAS_CONNTRACK_ENTRY;
        // An encapsulated packet's entry is the tunnel's, and its addresses say nothing of the inner flow's NAT.
        if event.headers.outer.protocol == 0 {
            read_conntrack_tuple(entry + layout!(conntrack_original), &mut event.original);
            read_conntrack_tuple(entry + layout!(conntrack_reply), &mut event.reply);
        }
    }

    /// The id of the cgroup that made the packet's socket, or 0.
    #[inline(always)]
    pub fn cgroup(&self) -> u64 {
        const TCP_TIME_WAIT: u8 = 6;
        const TCP_NEW_SYN_RECV: u8 = 12;
        /// Before Linux 5.15 the pointer's low bits are flags, and this one says that it is cgroup v1's data instead.
        const IS_DATA: u64 = 1;

        let socket: u64 = self.field(layout!(skb_sk));
        if socket == 0 || layout!(sock_cgroup) == ABSENT.into() {
            return 0;
        }
        // In these two states the kernel keeps a smaller struct, which has no cgroup.
        let full_socket = match read(socket + layout!(sock_state)) {
            TCP_TIME_WAIT => return 0,
            TCP_NEW_SYN_RECV => read(socket + layout!(sock_listener)),
            _ => socket,
        };
        let tagged: u64 = read(full_socket + layout!(sock_cgroup));
        if tagged & IS_DATA != 0 {
            return 0;
        }
        read(read::<u64>((tagged & !3) + layout!(cgroup_file)) + layout!(file_id))
    }

    #[inline(always)]
    pub fn read_details(&self, event: &mut SkbEvent) {
        let head: u64 = self.field(layout!(skb_head));
        let header_at = |offset| head + u64::from(self.field::<u16>(offset));
        event.mark = self.field(layout!(skb_mark));
        event.ingress = self.field(layout!(skb_iif));
        event.routed_to = Device::of_route(self.field(layout!(skb_dst))).ifindex();
        let shared = head + u64::from(self.field::<u32>(layout!(skb_end)));
        event.segment_size = read::<u16>(shared + layout!(shared_segment_size)).into();
        event.tc_control_word = self.field(layout!(skb_control) + layout!(control_tc_data) + 8);
        let is_arriving = event.hook == hook::RECEIVE && event.flags & flag::BY_TC == 0;
        let ip_header =
            if is_arriving { self.field(layout!(skb_data)) } else { header_at(layout!(skb_network_header)) };
        let frame = header_at(layout!(skb_mac_header));
        if frame + u64::from(ETHERNET_HEADER) == ip_header {
            event.flags |= flag::HAS_MACS;
            let ([a, b, c, d, e, f], [g, h, i]) = (read(frame), read(read(self.device().0 + layout!(device_address))));
            event.macs = [[a, b, c], [d, e, f], [g, h, i]];
        }
    }
}
