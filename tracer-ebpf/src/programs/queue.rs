//! Times the followed packets that a qdisc has held. A device without a queue never gets here.

use crate::{
    follow,
    kernel::{Skb, layout, read},
    maps::submit,
    report::now,
};

/// Shorter waits are part of ordinary forwarding, in nanoseconds.
const SHORTEST_WAIT: u64 = 200_000;
/// A qdisc hands over packets in lists of about this length.
const MAX_PACKETS: u32 = 9;

#[inline(always)]
pub fn on_dequeue(mut skb: Skb, packets: u32) {
    for position in 1..=MAX_PACKETS {
        report_wait(skb);
        if position >= packets {
            return;
        }
        // The link to the next one is an `sk_buff`'s first field.
        skb = Skb(read(skb.0));
    }
}

#[inline(always)]
fn report_wait(skb: Skb) {
    let Some(slot) = follow::slot_of_followed(skb).filter(|slot| slot.queueing.enqueued != 0) else { return };
    let wait = &mut slot.queueing;
    wait.dequeued = now();
    // The packet may be long gone, and its buffer now hold one that podpath does not parse.
    let is_same_packet = || {
        let device = skb.device();
        skb.is_ip()
            && read::<u32>(skb.0 + layout!(skb_len)) == wait.length
            && (device.namespace(), device.ifindex()) == (wait.netns, wait.ifindex)
    };
    if wait.dequeued.saturating_sub(wait.enqueued) >= SHORTEST_WAIT && is_same_packet() {
        submit(wait);
    }
    wait.enqueued = 0;
}
