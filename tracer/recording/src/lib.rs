//! The records as a file. docs/format.md describes it, and every version that has been released must stay readable.

mod codec;
mod container;
mod output;
mod owner;
mod prune;
mod reader;
mod recorder;
pub mod redact;
mod ring;

pub use container::{Chunker, end_mark, preamble};
pub use output::{Output, create_folder};
use podpath_model::Header;
pub use prune::Pruner;
pub use reader::{Ending, MAX_NODES, ReadError, Reader, Recording};
pub use recorder::{Limits, Recorder};
pub use ring::Ring;

#[cfg(test)]
mod tests;
