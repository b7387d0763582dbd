//! Counts one direction of a flow at one hook, and picks the few packets that are worth following hop by hop.

use bytemuck::{Pod, Zeroable};

use crate::headers::{Headers, content, tcp};

/// A flow with traffic has a packet followed at least this often, in nanoseconds.
pub const REFRESH_INTERVAL: u64 = 1_000_000_000;
/// At most this many packets are followed in one interval, so that a noisy flow cannot fill the ring buffer.
const FOLLOWED_PER_INTERVAL: u32 = 8;
/// Queries are matched with their replies, so DNS gets more.
const DNS_FOLLOWED_PER_INTERVAL: u32 = 200;
/// Every link carries packets of this length, so a shorter one says nothing about the path's MTU.
const ALWAYS_FITS: u16 = 576;
/// No link has a larger MTU. Anything longer is a GSO packet that has yet to be segmented.
const LONGEST_FRAME: u32 = 9216;
/// A segment that is further ahead than this is taken for a stray one.
const LARGEST_HOLE: u32 = 1 << 24;

/// An atomic addition. It is written in assembly because Rust's atomics have none for BPF.
#[inline(always)]
pub fn add(total: &mut u64, amount: u64) {
    cfg_select! {
        target_arch = "bpf" => {
            // SAFETY: it changes only what `total` refers to.
            unsafe { core::arch::asm!("lock *(u64 *)({} + 0) += {}", in(reg) total, in(reg) amount) }
        }
        _ => *total = total.wrapping_add(amount),
    }
}

/// How many sequence numbers a segment uses.
#[inline(always)]
fn sequence_space(headers: &Headers) -> u32 {
    headers.payload + u32::from(headers.tcp_flags & tcp::FIN) + u32::from(headers.tcp_flags & tcp::SYN) / 2
}

#[inline(always)]
fn seq_end(headers: &Headers) -> u32 {
    headers.seq.wrapping_add(sequence_space(headers))
}

#[inline(always)]
fn frame_length(headers: &Headers) -> u16 {
    headers.length.min(LONGEST_FRAME) as u16
}

#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, Pod, Zeroable)]
pub struct Counter {
    pub packets: u64,
    pub bytes: u64,
    /// TCP's sequence numbers: all that passed, those that had passed before, and those that were skipped.
    pub data: u64,
    pub repeated_data: u64,
    pub skipped_data: u64,
    /// When the connection's first and last packets passed.
    pub first_packet: u64,
    pub last_packet: u64,
    /// When its first TCP data passed, or 0.
    pub first_data: u64,
    /// Since when TCP's receive window has been zero, or 0 while it is open.
    pub zero_window_since: u64,
    interval_start: u64,
    last_followed: u64,
    /// How many packets have been followed since `interval_start`.
    followed: u32,
    pub retransmissions: u32,
    /// The TCP sequence number after the furthest byte seen.
    seq_end: u32,
    /// The latest acknowledgement. Valid when `tcp_flags` has ACK.
    pub ack: u32,
    /// Every TCP flag seen in this connection.
    pub tcp_flags: u32,
    /// The length of the longest packet, up to [`LONGEST_FRAME`].
    longest: u16,
    /// Whether the packet counted last repeated sequence numbers already seen.
    pub last_was_repeat: u16,
}

impl Counter {
    /// Whether the packet is worth following. It must be asked before the packet is counted.
    #[inline(always)]
    pub fn is_notable(&self, headers: &Headers, now: u64) -> bool {
        let is_unusual = match headers.content {
            // A hole means that something before it was lost or is late, or that it is far out of the window.
            content::TCP => {
                headers.tcp_flags & (tcp::SYN | tcp::RST) != 0
                    || headers.seq.wrapping_sub(self.seq_end) as i32 > 0
                    || self.is_repeated_by(headers)
            }
            content::UDP => headers.may_be_dns() && self.followed < DNS_FOLLOWED_PER_INTERVAL,
            content => content == content::ICMP_ERROR,
        };
        // The longest packet so far shows what the path's MTU lets through.
        let is_longest = frame_length(headers) > self.longest.max(ALWAYS_FITS);
        is_unusual || is_longest || self.packets == 0 || now.saturating_sub(self.last_followed) >= REFRESH_INTERVAL
    }

    #[inline(always)]
    pub fn count(&mut self, headers: &Headers, now: u64) {
        self.last_was_repeat = 0;
        if headers.content == content::TCP {
            self.track_tcp(headers, now);
        }
        if self.packets == 0 {
            self.first_packet = now;
        }
        self.last_packet = now;
        self.longest = self.longest.max(frame_length(headers));
        add(&mut self.packets, 1);
        add(&mut self.bytes, headers.length.into());
    }

    #[inline(always)]
    fn is_repeated_by(&self, headers: &Headers) -> bool {
        self.packets > 0 && sequence_space(headers) > 0 && seq_end(headers).wrapping_sub(self.seq_end) as i32 <= 0
    }

    /// Whether the packet starts a new connection on the same ports.
    #[inline(always)]
    fn is_replaced_by(&self, headers: &Headers) -> bool {
        headers.tcp_flags & tcp::SYN != 0 && seq_end(headers) != self.seq_end
    }

    /// Whether counting the packet would clear totals that user space may have yet to read.
    #[inline(always)]
    pub fn would_lose_totals(&self, headers: &Headers, now: u64) -> bool {
        self.is_replaced_by(headers)
            && self.packets > 1
            && now.saturating_sub(self.last_followed) < 2 * REFRESH_INTERVAL
    }

    #[inline(always)]
    fn track_tcp(&mut self, headers: &Headers, now: u64) {
        if self.is_replaced_by(headers) {
            (self.packets, self.bytes, self.retransmissions, self.tcp_flags, self.followed) = (0, 0, 0, 0, 0);
            (self.data, self.repeated_data, self.skipped_data, self.first_data) = (0, 0, 0, 0);
        }
        if self.first_data == 0 && headers.payload > 0 {
            self.first_data = now;
        }
        if headers.has_zero_window == 0 || headers.tcp_flags & (tcp::SYN | tcp::RST) != 0 {
            self.zero_window_since = 0;
        } else if self.zero_window_since == 0 {
            self.zero_window_since = now;
        }
        self.data += u64::from(sequence_space(headers));
        let hole = headers.seq.wrapping_sub(self.seq_end);
        if self.packets > 0 && hole <= LARGEST_HOLE {
            self.skipped_data += u64::from(hole);
        }
        if self.is_repeated_by(headers) {
            self.retransmissions += 1;
            self.repeated_data += u64::from(sequence_space(headers));
            self.last_was_repeat = 1;
        } else if self.packets == 0 || seq_end(headers).wrapping_sub(self.seq_end) as i32 > 0 {
            self.seq_end = seq_end(headers);
        }
        if headers.tcp_flags & tcp::ACK != 0 {
            self.ack = headers.ack;
        }
        self.tcp_flags |= u32::from(headers.tcp_flags);
    }

    #[inline(always)]
    pub fn was_followed_since(&self, time: u64) -> bool {
        self.last_followed >= time
    }

    /// Takes one packet from this interval's quota of followed packets. Returns false if the quota is used up.
    #[inline(always)]
    pub fn take_quota(&mut self, headers: &Headers, now: u64) -> bool {
        if now.saturating_sub(self.interval_start) >= REFRESH_INTERVAL {
            (self.interval_start, self.followed) = (now, 0);
        }
        if self.followed >= if headers.may_be_dns() { DNS_FOLLOWED_PER_INTERVAL } else { FOLLOWED_PER_INTERVAL } {
            return false;
        }
        self.followed += 1;
        self.last_followed = now;
        true
    }
}
