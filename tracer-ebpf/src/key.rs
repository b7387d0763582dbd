//! Map keys of one word. The kernel hashes and compares those in a fraction of the time that a whole tuple takes.

use crate::headers::{Address, Tuple};

/// Hashes of a tuple's two ends, under a secret so that nobody can aim for another flow's key.
#[derive(Clone, Copy)]
pub struct Ends {
    src: u64,
    dst: u64,
}

#[inline(always)]
fn mix(state: u64, word: u64) -> u64 {
    let product = (state ^ word).wrapping_mul(0x9e37_79b9_7f4a_7c15);
    product ^ product >> 29
}

impl Ends {
    #[inline(always)]
    pub fn of(tuple: &Tuple, secret: u64) -> Self {
        let end = |address: Address, port: u16| {
            let [high, low] = bytemuck::cast(address);
            mix(mix(mix(secret, high), low), u64::from(tuple.protocol) << 16 | u64::from(port))
        };
        Self { src: end(tuple.src, tuple.src_port), dst: end(tuple.dst, tuple.dst_port) }
    }

    /// The same for both directions.
    #[inline(always)]
    pub fn flow(self) -> u64 {
        self.src.wrapping_add(self.dst)
    }

    /// For one direction at one place.
    #[inline(always)]
    pub fn at(self, place: [u32; 4]) -> u64 {
        let [a, b, c, d] = place.map(u64::from);
        mix(mix(mix(self.src, a << 32 | b), c << 32 | d), self.dst)
    }
}
