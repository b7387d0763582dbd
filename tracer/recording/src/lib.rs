//! The records as a file. docs/format.md describes it, and every version that has been released must stay readable.

mod container;
mod ending;
mod header;
mod legacy;
mod memory;
mod output;
mod owner;
mod prune;
mod read;
mod recorder;
pub mod redact;
mod ring;
mod state;
mod summing;
mod wire;

pub use container::{Chunker, end_mark, preamble};
pub use ending::{Ending, StopReason};
pub use memory::Budget;
pub use output::{Output, create_folder};
pub use prune::Pruner;
pub use read::{MAX_NODES, ReadError, Reader, Recording, Refusal};
pub use recorder::{Limits, Recorder};
pub use ring::{FlowHealth, FlowStatus};
pub use summing::{Connection, Progress};

#[cfg(test)]
mod tests;
