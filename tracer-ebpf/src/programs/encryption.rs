//! Ties a packet to its ciphertext. WireGuard and IPsec work in place, so both are in the same skb.
//!
//! The kernel reuses an skb at once. So the skb's address is never the only evidence, and each note is removed as soon
//! as its packet has gone another way.

use aya_ebpf::{macros::map, maps::Array};
use podpath_ebpf::{
    event::{SkbEvent, flag, hook},
    headers::{Headers, Tuple, encapsulation},
};

use crate::{
    details::SkbFields,
    follow,
    kernel::{Skb, copy, layout, read},
    maps::is_tunnel,
    report::now,
};

const PLAINTEXT_SLOT_BITS: u32 = 10;
const CIPHERTEXT_SLOT_BITS: u32 = 12;
/// In nanoseconds. Only a packet in a tunnel device may wait longer, as it does for a handshake.
const LONGEST_WAIT: u64 = 200_000_000;
/// What encryption adds, with padding and with a tunnel's headers inside it.
const MIN_GROWTH: u32 = 16;
const MAX_GROWTH: u32 = 320;
const FROM_A_POD: u32 = u32::MAX;

/// The node's reported packets that may yet be encrypted.
#[map]
static PLAINTEXTS: Array<Plaintext> = Array::with_max_entries(1 << PLAINTEXT_SLOT_BITS, 0);
/// The encrypted packets that the node has received.
#[map]
static CIPHERTEXTS: Array<Ciphertext> = Array::with_max_entries(1 << CIPHERTEXT_SLOT_BITS, 0);

#[repr(C)]
struct Plaintext {
    skb: u64,
    time: u64,
    headers: Headers,
    /// The device that it came in by, which IPsec leaves in the skb. It is [`FROM_A_POD`] if only the pod's end saw it.
    ingress: u32,
    /// A hash of its ciphertext's headers once that has been seen, and else 0.
    became: u32,
    is_in_tunnel: bool,
}

#[repr(C)]
struct Ciphertext {
    skb: u64,
    time: u64,
    tuple: Tuple,
    ifindex: u32,
    encapsulation: u8,
}

#[inline(always)]
fn slot<T>(map: &Array<T>, bits: u32, skb: u64) -> Option<&'static mut T> {
    // SAFETY: array entries live as long as the program. A race between CPUs loses a tie at worst.
    map.get_ptr_mut(Skb(skb).slot(bits)).map(|entry| unsafe { &mut *entry })
}

/// Takes a packet in the node's namespace that looks encrypted. If it was followed before it was encrypted, the event
/// becomes one of that packet.
#[inline(always)]
pub fn on_ciphertext(event: &mut SkbEvent) {
    if event.headers.outer.protocol != 0 {
        return;
    }
    if event.hook != hook::RECEIVE {
        return restore_plaintext(event);
    }
    if let Some(note) = slot(&CIPHERTEXTS, CIPHERTEXT_SLOT_BITS, event.skb) {
        let Headers { tuple, ciphertext, .. } = event.headers;
        *note = Ciphertext { skb: event.skb, time: now(), tuple, ifindex: event.ifindex, encapsulation: ciphertext };
    }
}

#[inline(always)]
fn restore_plaintext(event: &mut SkbEvent) {
    let skb = Skb(event.skb);
    let Some(note) = slot(&PLAINTEXTS, PLAINTEXT_SLOT_BITS, event.skb).filter(|note| note.skb == event.skb) else {
        return;
    };
    let Headers { tuple, ciphertext, digest, ip_id, length, .. } = event.headers;
    let hash = (digest ^ ip_id << 8 ^ length << 1) | 1;
    let is_same_packet = if note.became != 0 {
        note.became == hash
    } else if !(MIN_GROWTH..=MAX_GROWTH).contains(&length.wrapping_sub(note.headers.length)) {
        false
    } else {
        let ingress = read::<u32>(skb.0 + layout!(skb_iif));
        note.is_in_tunnel
            || ciphertext == encapsulation::ESP
                && (ingress == note.ingress || note.ingress == FROM_A_POD && ingress != 0)
                && now().wrapping_sub(note.time) < LONGEST_WAIT
    };
    if !is_same_packet || !follow::may_be_followed(skb) {
        return;
    }
    note.became = hash;
    copy(&mut event.headers, &note.headers);
    (event.headers.outer, event.headers.encapsulation) = (tuple, ciphertext);
    (event.headers.option_bytes, event.headers.outer_is_quoted) = (0, 0);
    // The flow's other packets cannot be told here, so a count would be wrong.
    if event.hook != hook::DROP {
        event.flags &= !flag::COUNTED;
    }
}

/// Takes a packet that a pod sends while podpath only counts. The node may encrypt it before any other hook sees it.
#[inline(always)]
pub fn on_leaving_pod(event: &SkbEvent) {
    if let Some(note) = slot(&PLAINTEXTS, PLAINTEXT_SLOT_BITS, event.skb) {
        copy(&mut note.headers, &event.headers);
        (note.skb, note.ingress) = (event.skb, FROM_A_POD);
        (note.time, note.became, note.is_in_tunnel) = (event.time, 0, false);
    }
}

/// Takes each event in the node's namespace that is about to be reported.
#[inline(always)]
pub fn on_report(event: &mut SkbEvent, skb: &SkbFields) {
    if event.headers.outer.protocol != 0 && event.headers.encapsulation >= encapsulation::WIREGUARD {
        return;
    }
    if let Some(note) = slot(&PLAINTEXTS, PLAINTEXT_SLOT_BITS, event.skb) {
        let is_in_tunnel = event.hook == hook::TRANSMIT && is_tunnel(event.ifindex);
        let is_gone = event.hook == hook::DROP || event.hook == hook::TRANSMIT && !is_in_tunnel;
        note.skb = if is_gone { 0 } else { event.skb };
        copy(&mut note.headers, &event.headers);
        note.ingress = if event.hook == hook::RECEIVE { event.ifindex } else { event.ingress };
        (note.time, note.became, note.is_in_tunnel) = (event.time, 0, is_in_tunnel);
    }
    if event.hook != hook::RECEIVE || event.headers.ciphertext != 0 {
        return;
    }
    let Some(note) = slot(&CIPHERTEXTS, CIPHERTEXT_SLOT_BITS, event.skb).filter(|note| note.skb == event.skb) else {
        return;
    };
    note.skb = 0;
    // Without a device of its own, IPsec hands the packet to the NIC again, with its state attached.
    let was_decrypted = is_tunnel(event.ifindex) || note.encapsulation == encapsulation::ESP && skb.has_extensions();
    if was_decrypted && event.headers.outer.protocol == 0 && event.time.wrapping_sub(note.time) < LONGEST_WAIT {
        (event.headers.outer, event.headers.encapsulation) = (note.tuple, note.encapsulation);
        (event.headers.option_bytes, event.headers.outer_is_quoted) = (0, 0);
        (event.location, event.detail) = (note.time, note.ifindex);
        event.flags |= flag::DECRYPTED;
    }
}
