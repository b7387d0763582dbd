//! A map for keys that are handed out one after another.

use std::{
    collections::HashMap,
    hash::{BuildHasherDefault, Hasher},
};

/// The entries in use are mostly the newest, and this keeps those side by side in memory.
pub type SerialMap<K, V> = HashMap<K, V, BuildHasherDefault<SerialHasher>>;

#[derive(Default)]
pub struct SerialHasher(u64);

impl Hasher for SerialHasher {
    fn write(&mut self, bytes: &[u8]) {
        bytes.iter().for_each(|&byte| self.write_u64(self.0 << 8 | u64::from(byte)));
    }

    fn write_u64(&mut self, number: u64) {
        self.0 = number;
    }

    /// Runs of 8 stay together. Longer ones would make the table's searches long.
    fn finish(&self) -> u64 {
        let run = (self.0 >> 3).wrapping_mul(0x9e37_79b9_7f4a_7c15).rotate_left(32);
        (run << 3 | self.0 & 7) ^ self.0 << 57
    }
}
