//! Map keys of one word. The kernel hashes and compares those in a fraction of the time that a whole tuple takes.

use crate::headers::{Address, Tuple};

/// Hashes of a tuple's two endpoints. They are keyed with a secret, so that nobody can craft a collision.
#[derive(Clone, Copy)]
pub struct EndpointHashes {
    src: u64,
    dst: u64,
}

#[inline(always)]
fn mix(state: u64, word: u64) -> u64 {
    let product = (state ^ word).wrapping_mul(0x9e37_79b9_7f4a_7c15);
    product ^ product >> 29
}

impl EndpointHashes {
    #[inline(always)]
    pub fn of(tuple: &Tuple, secret: u64) -> Self {
        let end = |address: Address, port: u16| {
            let [high, low] = bytemuck::cast(address);
            mix(mix(mix(secret, high), low), u64::from(tuple.protocol) << 16 | u64::from(port))
        };
        Self { src: end(tuple.src, tuple.src_port), dst: end(tuple.dst, tuple.dst_port) }
    }

    /// The flow's key, which is the same for both directions.
    #[inline(always)]
    pub fn flow(self) -> u64 {
        self.src.wrapping_add(self.dst)
    }

    /// The key of one direction's counter at one hook point: a namespace, a device, a hook and a drop site.
    #[inline(always)]
    pub fn counter(self, hook_point: [u32; 4]) -> u64 {
        let [a, b, c, d] = hook_point.map(u64::from);
        mix(mix(mix(self.src, a << 32 | b), c << 32 | d), self.dst)
    }
}
