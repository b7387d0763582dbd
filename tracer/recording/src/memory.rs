//! Limits the memory that decoded recordings take. A small file can unpack into a great deal of state.

use std::sync::{
    Arc,
    atomic::{AtomicUsize, Ordering::Relaxed},
};

const BASE_LIMIT: usize = 512 << 20;
/// Decoded firewall rules take some 25 times their size in a file, and a reader can hold two versions and a block.
const LIMIT_PER_FILE_BYTE: usize = 100;
const MAX_LIMIT: usize = usize::saturating_mul(4, 1 << 30);
/// A meter takes from its budget in steps, so that threads seldom touch the shared count.
const STEP: usize = 64 << 10;

#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error(
    "the recorded state needs more than {} MiB of memory, the limit for recordings of this size. \
     Open fewer at once; a single one that needs this much is damaged",
    .limit >> 20
)]
pub struct OverLimit {
    pub limit: usize,
}

/// The memory that the readers of a set of files may take together.
#[derive(Debug)]
pub struct Budget {
    limit: AtomicUsize,
    used: AtomicUsize,
}

impl Default for Budget {
    fn default() -> Self {
        Self::new(BASE_LIMIT)
    }
}

impl Budget {
    pub fn new(limit: usize) -> Self {
        Self { limit: limit.into(), used: 0.into() }
    }

    /// Raises the limit in proportion to a file's size, so that large, real recordings open.
    pub fn allow_for_file(&self, bytes: u64) {
        let more = usize::try_from(bytes).unwrap_or(usize::MAX).saturating_mul(LIMIT_PER_FILE_BYTE);
        self.limit.fetch_add(more.min(MAX_LIMIT), Relaxed);
    }

    fn take(&self, bytes: usize) -> Result<(), OverLimit> {
        let limit = self.limit.load(Relaxed).min(MAX_LIMIT);
        let add = |used: usize| used.checked_add(bytes).filter(|&sum| sum <= limit);
        self.used.fetch_update(Relaxed, Relaxed, add).map(drop).map_err(|_| OverLimit { limit })
    }
}

/// One holder's share of a [`Budget`], given back when it is dropped. The default meter has no limit.
#[derive(Debug, Default)]
pub struct Meter {
    budget: Option<Arc<Budget>>,
    used: usize,
    reserved: usize,
    refusal: Option<OverLimit>,
}

impl Meter {
    pub fn new(budget: &Arc<Budget>) -> Self {
        Self { budget: Some(budget.clone()), used: 0, reserved: 0, refusal: None }
    }

    pub fn used(&self) -> usize {
        self.used
    }

    /// Call it before allocating. Once it has failed, it always does.
    pub fn charge(&mut self, bytes: usize) -> Result<(), OverLimit> {
        self.used = self.used.saturating_add(bytes);
        if self.used > self.reserved
            && self.refusal.is_none()
            && let Some(budget) = &self.budget
        {
            let more = (self.used - self.reserved).max(STEP);
            match budget.take(more) {
                Ok(()) => self.reserved += more,
                Err(refusal) => self.refusal = Some(refusal),
            }
        }
        self.refusal.map_or(Ok(()), Err)
    }

    /// Replaces all charges so far.
    pub fn set(&mut self, bytes: usize) -> Result<(), OverLimit> {
        self.release_down_to(bytes);
        self.used = 0;
        self.charge(bytes)
    }

    /// Makes room for one more item, and charges for the growth.
    pub fn grow<T>(&mut self, items: &mut Vec<T>) -> Result<(), OverLimit> {
        if items.len() == items.capacity() {
            let more = (items.len() / 2).max(1);
            self.charge(allocation(more * size_of::<T>()))?;
            items.reserve_exact(more);
        }
        Ok(())
    }

    fn release_down_to(&mut self, bytes: usize) {
        let spare = self.reserved.saturating_sub(bytes);
        self.reserved -= spare;
        if let Some(budget) = &self.budget {
            budget.used.fetch_sub(spare, Relaxed);
        }
    }
}

impl Drop for Meter {
    fn drop(&mut self) {
        self.release_down_to(0);
    }
}

/// What an allocator uses for this many bytes: it rounds up, and keeps a header.
pub fn allocation(bytes: usize) -> usize {
    if bytes == 0 { 0 } else { bytes.saturating_add(24) }
}

/// The same for an `Arc`, with its two counts.
pub fn arc_allocation(bytes: usize) -> usize {
    allocation(bytes.saturating_add(2 * size_of::<usize>()))
}

/// The same for a B-tree, whose nodes have room for eleven items and can be half empty.
pub fn tree_allocation<T>(length: usize) -> usize {
    length.div_ceil(5).saturating_mul(allocation(11 * size_of::<T>()))
}
