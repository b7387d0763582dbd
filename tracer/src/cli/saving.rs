//! `-o FILE`, for the commands that can write a recording.

use std::path::PathBuf;

use anyhow::Result;
use bytesize::ByteSize;
use clap::Args;
use podpath_recording::Output;

use super::notice;

/// What GitHub takes as an attachment.
pub const ATTACHMENT_BYTES: u64 = 25_000_000;

#[derive(Args)]
pub struct Saving {
    /// Write a recording to this file, or to stdout for -. The name of a format, such as json, is that format
    #[arg(short, long, value_name = "FILE")]
    output: Option<PathBuf>,
    /// Replace that file if it exists
    #[arg(long, requires = "output")]
    force: bool,
}

impl Saving {
    /// Checks the path before anything is started. Nothing is written yet.
    pub fn prepare(&self) -> Result<Option<Output>> {
        self.output.as_deref().map(|path| Output::new(path, self.force)).transpose()
    }
}

/// Says what has been written, and what else people need to know to pass it on.
pub fn say_written(output: &Output, what: &str) {
    let name = output.name();
    let hint = match output.written {
        _ if output.is_stream => "",
        _ if output.stays_with_root => ". It belongs to root, so reading it takes sudo",
        size if size > ATTACHMENT_BYTES => ". That is more than GitHub takes as an attachment",
        _ if !name.ends_with(".gz") => ". GitHub takes it as an attachment once its name ends in .gz",
        _ => "",
    };
    notice(format_args!("wrote {name}: {what}, {}{hint}", ByteSize(output.written).display().si()));
}
