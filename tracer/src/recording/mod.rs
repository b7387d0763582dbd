//! The records as a file. docs/format.md describes it, and every version that has been released must stay readable.

mod codec;
mod container;
mod header;
mod output;
mod reader;
mod recorder;
mod ring;

pub use container::{Chunker, end_mark, preamble};
pub use header::{Header, Versions};
pub use output::Output;
pub use reader::{Ending, MAX_NODES, ReadError, Reader, Recording};
pub use recorder::{Recorder, Room};
pub use ring::Ring;

#[cfg(test)]
mod tests;
