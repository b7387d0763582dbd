//! Each program's working memory, which would not fit on the BPF stack.

use aya_ebpf::{macros::map, maps::PerCpuArray};
use podpath_ebpf::{
    event::{SkbEvent, SkbEventWithBytes, flag, kind},
    parse::{SNAP_LENGTH, Snap},
};

use crate::{
    details::SkbFields,
    kernel::{PacketBounds, Skb, bounded_length, read_into},
    tier::Duty,
};

#[map]
static SCRATCH: PerCpuArray<Scratch> = PerCpuArray::with_max_entries(Program::Decapsulate as u32 + 1, 0);

/// Each program has its own scratch space, because one can interrupt another.
#[derive(Clone, Copy)]
pub enum Program {
    TcIngress,
    TcEgress,
    Socket,
    Receive,
    Transmit,
    Drop,
    Netfilter,
    Encapsulate,
    Decapsulate,
}

#[repr(C)]
pub struct Scratch {
    pub event: SkbEvent,
    pub snap: Snap,
    /// Not zero while a packet is being processed here.
    pub busy: u64,
    /// It comes last, so that the verifier refuses a kernel whose `sk_buff` would not fit.
    pub skb: SkbFields,
}

#[inline(always)]
pub fn scratch_of(program: u32) -> Option<*mut Scratch> {
    SCRATCH.get_ptr_mut(program)
}

impl Scratch {
    #[inline(always)]
    pub fn event_with_bytes(&self) -> &SkbEventWithBytes {
        // SAFETY: its fields are the first two of this struct.
        unsafe { &*core::ptr::from_ref(self).cast() }
    }

    /// Starts a new event, and clears the fields that not every hook sets.
    #[inline(always)]
    pub fn begin(&mut self, skb: Skb, hook: u32, netns: u32, ifindex: u32) -> &mut SkbEvent {
        let event = &mut self.event;
        (event.kind, event.hook, event.skb, event.netns, event.ifindex) = (kind::PACKET, hook, skb.0, netns, ifindex);
        (event.location, event.detail, event.flags, event.original.protocol) = (0, 0, 0, 0);
        event
    }

    /// `place` is the namespace and the device.
    #[inline(always)]
    pub fn begin_at_device(&mut self, skb: Skb, hook: u32, place: (u32, u32), duty: Duty) -> &mut SkbEvent {
        let event = self.begin(skb, hook, place.0, place.1);
        if let Duty::Count { epoch } = duty {
            (event.flags, event.location) = (flag::COUNTED, epoch.into());
        }
        event
    }

    /// The part of the capture buffer that `available` bytes would fill.
    #[inline(always)]
    pub fn snap_buffer(&mut self, available: u64) -> Option<&mut [u8]> {
        let length = bounded_length(available, SNAP_LENGTH)?;
        self.snap.captured = length as u16;
        self.snap.bytes.get_mut(..length)
    }

    /// Copies the packet's first bytes, and returns whether that worked.
    #[inline(always)]
    pub fn capture(&mut self, PacketBounds { ip_header, linear_end, end }: PacketBounds) -> bool {
        self.snap.length = end.wrapping_sub(ip_header) as u32;
        self.snap_buffer(linear_end.saturating_sub(ip_header)).is_some_and(|bytes| read_into(bytes, ip_header))
    }
}
