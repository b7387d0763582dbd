//! How a file ends, and why its recording stopped.

use serde::Serialize;

/// The state in which a reader finds the end of a file.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Ending {
    Whole,
    Cut,
    Damaged,
}

/// Why podpath stopped recording.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum StopReason {
    /// `--duration` had passed.
    TimeUp,
    Signal,
    SizeLimit,
    /// `--until-finding` had its finding.
    Finding,
    /// `why` or `doctor` had answered.
    Answer,
    /// The TUI's user saved the recent past.
    Saved,
    Error,
}
