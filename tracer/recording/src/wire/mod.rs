//! Format 3: records as CBOR. docs/format.md has the rules that let it grow.
//!
//! The model knows nothing of the format. `schema` says how each of its types is written, `changes` writes state as
//! differences, `events` packs packet events, and `entries` puts records into blocks.

#[macro_use]
mod macros;
mod changes;
mod entries;
mod events;
mod input;
mod out;
mod schema;
mod standard;

pub use entries::{Decoder, Encoder, Owner};
pub use events::{DecoderBlock, Definitions, PackedConntrack, PackedEvent, Site, step_by};
pub use input::Input;
pub use out::Out;

use crate::memory::OverLimit;

/// Longer texts are cut when they are written, and are damage when they are read.
pub const MAX_TEXT_BYTES: usize = 64 << 10;
/// The same for the names of objects and kernel functions, which every flow can hold.
pub const MAX_NAME_BYTES: usize = 1 << 10;

/// Why a value could not be read.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fault {
    /// A variant that a newer podpath added. The nearest optional value, list item or entry around it is skipped.
    Unknown,
    Damaged,
    OverLimit(OverLimit),
}

impl From<OverLimit> for Fault {
    fn from(refusal: OverLimit) -> Self {
        Self::OverLimit(refusal)
    }
}

/// Which of a value's allocations to count.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Measure {
    All,
    /// Those that a clone would make, so nothing behind an `Arc`.
    Clone,
}

/// A type that can be in a recording. Each value is exactly one CBOR item, so a reader can skip it.
pub trait Wire: Sized {
    fn write(&self, out: &mut Out);

    fn read(input: &mut Input) -> Result<Self, Fault>;

    /// The value of a field that was added after the file was written. `None` if the type has no neutral value.
    fn absent() -> Option<Self> {
        None
    }

    /// The memory that it takes beyond its own size.
    fn heap_bytes(&self, _: Measure) -> usize {
        0
    }

    /// Lists are arrays, except that bytes are a byte string.
    fn write_list(items: &[Self], out: &mut Out) {
        out.array(items.len());
        items.iter().for_each(|item| item.write(out));
    }

    fn read_list(input: &mut Input) -> Result<Vec<Self>, Fault> {
        let mut items = Vec::new();
        for _ in 0..input.array()? {
            if let Some(item) = input.or_skip(Self::read)? {
                input.meter.grow(&mut items)?;
                items.push(item);
            }
        }
        Ok(items)
    }
}
