//! Asks the CPU for memory before it is needed. On a busy node, what a flow needs has left the cache by its next packet.

use std::sync::Arc;

const CACHE_LINE_BYTES: usize = 64;
const INTO_NEAREST_CACHE: i32 = 0;

/// It does not wait, so the misses of several values overlap.
#[inline]
pub fn prefetch<T: ?Sized>(value: &T) {
    let start = std::ptr::from_ref(value).cast::<u8>();
    for offset in (0..size_of_val(value)).step_by(CACHE_LINE_BYTES) {
        branches::prefetch_read_data::<_, INTO_NEAREST_CACHE>(start.wrapping_add(offset));
    }
}

/// Fetches the reference counts, which come just before the value and are all that a clone or a drop needs.
#[inline]
pub fn prefetch_counts<T>(value: &Arc<T>) {
    let counts = Arc::as_ptr(value).cast::<usize>().wrapping_sub(2);
    branches::prefetch_read_data::<_, INTO_NEAREST_CACHE>(counts);
}
