//! Typed reads of kernel memory. A read that fails gives zeroes, so a stale or null pointer is harmless.

use aya_ebpf::helpers::generated::bpf_probe_read_kernel;
use bytemuck::Pod;
use podpath_ebpf::{
    layout::{CAST_PLACEHOLDER, Layout},
    settings::slot,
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
pub const LOOPBACK_IFINDEX: u32 = 1;

/// Whether [`read`] takes a few instructions. Otherwise it takes three calls, and one large read beats several small ones.
#[inline(always)]
pub fn can_load_directly() -> bool {
    layout!(cast_type) != 0
}

/// The verifier turns `bpf_rdonly_cast` into a move, and guards the load through its result against faults.
#[inline(always)]
fn load<T: Pod>(address: u64) -> T {
    let struct_id = layout!(cast_type);
    // SAFETY: the loader replaces the placeholder with that function, and casts to a struct that starts with a `u64`.
    unsafe {
        let cast: extern "C" fn(u64, u64) -> *const T = core::mem::transmute(CAST_PLACEHOLDER as usize);
        cast(address, struct_id).read_volatile()
    }
}

#[inline(always)]
fn load_words<T: Pod>(address: u64) -> T {
    #[repr(align(8))]
    struct Words<T>(T);

    let mut value = core::mem::MaybeUninit::<Words<T>>::uninit();
    // SAFETY: the words fill `value`, and any bytes make a `Pod`.
    unsafe {
        for word in 0..size_of::<Words<T>>() / 8 {
            value.as_mut_ptr().cast::<u64>().add(word).write(load(address + 8 * word as u64));
        }
        value.assume_init().0
    }
}

#[inline(always)]
pub fn read<T: Pod>(address: u64) -> T {
    if can_load_directly() {
        return if size_of::<T>() == align_of::<T>() { load(address) } else { load_words(address) };
    }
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

/// An assignment of a large value between maps would become a call that moves one byte at a time.
#[inline(always)]
pub fn copy<T: Pod>(to: &mut T, from: &T) {
    const { assert!(align_of::<T>() == 8) };
    let (to, from) = (core::ptr::from_mut(to).cast::<u64>(), core::ptr::from_ref(from).cast::<u64>());
    for word in 0..size_of::<T>() / 8 {
        // SAFETY: both are aligned values of that size.
        unsafe { to.add(word).write_volatile(from.add(word).read_volatile()) };
    }
}

/// A length from 1 to `most`, in a form whose bounds the verifier sees on the register that a helper gets. Before
/// Linux 6.8, it learns nothing from a comparison with 0.
#[inline(always)]
pub fn bounded_length(available: u64, most: usize) -> Option<usize> {
    let last = core::hint::black_box(available.min(most as u64).wrapping_sub(1));
    (last < most as u64).then(|| last as usize + 1)
}

/// A pointer as a plain number, on which the verifier allows any arithmetic.
#[inline(always)]
pub fn as_scalar(mut pointer: u64) -> u64 {
    // SAFETY: two negations of one register.
    unsafe { core::arch::asm!("{0} = -{0}", "{0} = -{0}", inout(reg) pointer, options(pure, nomem, nostack)) };
    pointer
}

#[inline(always)]
pub fn is_ip(ether_type: u16) -> bool {
    matches!(u16::from_be(ether_type), 0x0800 | 0x86dd)
}

/// A pointer whose type the verifier knows. Its fields load directly on every kernel.
#[derive(Clone, Copy)]
pub struct BtfPointer(pub u64);

impl BtfPointer {
    #[inline(always)]
    pub fn field<T: Pod>(self, offset: u64) -> T {
        // SAFETY: the verifier checks the offset against the type, and a fault gives zeroes.
        unsafe { ((self.0 + offset) as *const T).read_volatile() }
    }

    #[inline(always)]
    pub fn deref(self, offset: u64) -> Self {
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
    /// From an skb's `_skb_refdst`, whose low bit is a flag.
    #[inline(always)]
    pub fn of_route(tagged: u64) -> Self {
        Self(if tagged & !1 == 0 { 0 } else { read((tagged & !1) + layout!(dst_device)) })
    }

    #[inline(always)]
    pub fn ifindex(self) -> u32 {
        if self.0 == 0 { 0 } else { read(self.0 + layout!(device_ifindex)) }
    }

    #[inline(always)]
    pub fn namespace(self) -> u32 {
        if self.0 == 0 { 0 } else { namespace(read(self.0 + layout!(device_net))) }
    }
}

/// Where a packet's bytes are in kernel memory.
pub struct PacketBounds {
    pub ip_header: u64,
    pub linear_end: u64,
    /// Where it would end if its page fragments followed the linear part.
    pub end: u64,
}

/// A `struct sk_buff`.
#[derive(Clone, Copy, PartialEq)]
pub struct Skb(pub u64);

impl Skb {
    /// Its place in an array of `1 << bits` entries.
    #[inline(always)]
    pub fn slot(self, bits: u32) -> u32 {
        slot(self.0, bits)
    }

    #[inline(always)]
    pub fn device(self) -> Device {
        Device(read(self.0 + layout!(skb_dev)))
    }

    /// The device that the attached route leads to.
    #[inline(always)]
    pub fn routed_device(self) -> Device {
        Device::of_route(read(self.0 + layout!(skb_dst)))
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
    fn head(self) -> u64 {
        read(self.0 + layout!(skb_head))
    }

    #[inline(always)]
    pub fn network_header(self) -> u64 {
        self.head() + u64::from(read::<u16>(self.0 + layout!(skb_network_header)))
    }

    #[inline(always)]
    pub fn bytes(self) -> PacketBounds {
        let head = self.head();
        PacketBounds {
            ip_header: head + u64::from(read::<u16>(self.0 + layout!(skb_network_header))),
            linear_end: head + u64::from(read::<u32>(self.0 + layout!(skb_tail))),
            end: read::<u64>(self.0 + layout!(skb_data)) + u64::from(read::<u32>(self.0 + layout!(skb_len))),
        }
    }
}
