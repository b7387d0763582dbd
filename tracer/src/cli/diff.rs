//! `podpath diff GOOD BAD`.

use std::path::{Path, PathBuf};

use anyhow::Result;
use clap::Args;
use podpath_analysis::playback::Diff;
use podpath_view as view;

use super::{Common, Exit, Format, answer, files::Files, print};

#[derive(Args)]
pub struct Options {
    /// A recording of when it worked, or a folder of them
    good: PathBuf,
    /// The same of when it failed
    bad: PathBuf,
}

/// It exits with 1 if anything differs, as `diff` does.
pub fn run(options: &Options, common: &Common) -> Result<Exit> {
    let open = |path: &Path| Files::of(path).line_up().map(|(timeline, _)| timeline);
    let diff = Diff::read(&open(&options.good)?, &open(&options.bad)?)?;
    print(&match common.format {
        Format::Json => view::diff::json(&diff),
        _ => view::diff::text(&diff, answer::width(), common.verbose),
    })?;
    let differs = diff.failing.is_some() || diff.nodes.iter().any(|node| !node.differences.is_empty());
    Ok(if differs { Exit::Failure } else { Exit::Healthy })
}
