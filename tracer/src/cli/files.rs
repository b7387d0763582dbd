//! The recordings that `report`, `replay` and `redact` are given, as files or as folders.

use std::{
    collections::HashSet,
    fs, io,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, ensure};
use clap::Args;
use podpath_analysis::playback::Timeline;
use podpath_recording::{MAX_NODES, ReadError, Recording};

use super::notice;

const MAX_NAMES_IN_NOTICE: usize = 3;

#[derive(Args)]
pub struct Files {
    /// Recordings, folders that hold them, or - for stdin. Those of several nodes are joined
    #[arg(required = true, value_name = "FILE")]
    paths: Vec<PathBuf>,
}

pub struct OpenFile {
    pub path: PathBuf,
    /// A file from the plugin has several.
    pub nodes: Vec<Recording>,
}

impl Files {
    pub fn of(path: &Path) -> Self {
        Self { paths: vec![path.to_owned()] }
    }

    pub fn has_folder(&self) -> bool {
        self.paths.iter().any(|path| is_folder(path))
    }

    pub fn open(&self) -> Result<Vec<OpenFile>> {
        let mut files = Vec::new();
        for path in &self.paths {
            if is_folder(path) {
                files.extend(open_folder(path)?);
            } else {
                let nodes = Recording::open(path).with_context(|| format!("cannot read {}", path.display()))?;
                files.push(OpenFile { path: path.clone(), nodes });
            }
            ensure!(files.len() <= MAX_NODES, "give at most {MAX_NODES} recordings");
        }
        Ok(files)
    }

    /// Puts the nodes on one clock, and also returns each node's file. A recording that is given twice counts once.
    pub fn line_up(&self) -> Result<(Timeline, Vec<PathBuf>)> {
        let mut seen = HashSet::new();
        let mut recordings = Vec::new();
        let mut paths = Vec::new();
        for file in self.open()? {
            for node in file.nodes {
                if seen.insert((node.header.node.clone(), node.header.clock.unix_nanoseconds, node.first_tick)) {
                    recordings.push(node);
                    paths.push(file.path.clone());
                }
            }
        }
        ensure!(recordings.len() <= MAX_NODES, "the files have more than {MAX_NODES} nodes");
        Ok((Timeline::new(recordings)?, paths))
    }
}

fn is_folder(path: &Path) -> bool {
    path != "-" && path.is_dir()
}

/// Recordings are known by their content. One that cannot be read is an error, since an answer without it may be wrong.
fn open_folder(folder: &Path) -> Result<Vec<OpenFile>> {
    let name = folder.display();
    let entries =
        fs::read_dir(folder).and_then(|entries| entries.map(|entry| Ok(entry?.path())).collect::<io::Result<_>>());
    let mut paths: Vec<_> = entries.with_context(|| format!("cannot read the folder {name}"))?;
    paths.sort();
    let mut files = Vec::new();
    let mut others = Vec::new();
    for path in paths {
        // Opening a pipe could wait for ever, and a subfolder often holds redacted copies of the same recordings.
        if !path.is_file() {
            others.push(path);
            continue;
        }
        match Recording::open(&path) {
            Ok(nodes) => files.push(OpenFile { path, nodes }),
            Err(ReadError::Empty | ReadError::Foreign(..)) => others.push(path),
            Err(error) => return Err(error).with_context(|| format!("cannot read {}", path.display())),
        }
        ensure!(files.len() <= MAX_NODES, "{name} holds more than {MAX_NODES} recordings. Name those to read");
    }
    ensure!(!files.is_empty() || !others.is_empty(), "the folder {name} is empty, so it holds no recording");
    ensure!(
        !files.is_empty(),
        "the folder {name} holds no recording, only {}. Subfolders and archives are not searched",
        some_names(&others)
    );
    if !others.is_empty() {
        notice(format_args!("{name}: skipped what is not a recording: {}", some_names(&others)));
    }
    Ok(files)
}

fn some_names(paths: &[PathBuf]) -> String {
    let names = paths.iter().take(MAX_NAMES_IN_NOTICE).filter_map(|path| path.file_name());
    let listed = names.map(|name| format!("{:.60}", name.to_string_lossy())).collect::<Vec<_>>().join(", ");
    match paths.len().saturating_sub(MAX_NAMES_IN_NOTICE) {
        0 => listed,
        more => format!("{listed} and {more} more"),
    }
}
