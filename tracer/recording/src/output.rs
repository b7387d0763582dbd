//! Where a recording goes: a file that only its owner can read, or standard output.

use std::{
    fs::{self, File},
    io::{self, IsTerminal, Write},
    os::{fd::AsFd, unix::fs::OpenOptionsExt},
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, bail, ensure};

pub struct Output {
    path: PathBuf,
    /// Not a file of podpath's own, but stdout, a pipe or a device.
    pub is_stream: bool,
    /// Made at the first write, so that a run that cannot start leaves things as they were.
    file: Option<File>,
    replaces: bool,
    pub written: u64,
}

impl Output {
    pub fn new(path: &Path, may_replace: bool) -> Result<Self> {
        let (name, existing) = (path.display(), fs::metadata(path).ok());
        let mut output = Self { path: path.to_owned(), is_stream: false, file: None, replaces: false, written: 0 };
        if path == "-" || path == "/dev/stdout" {
            ensure!(
                !io::stdout().is_terminal(),
                "a recording is binary, and stdout is a terminal. Give -o a file, or run ssh and kubectl without -t"
            );
            (output.path, output.is_stream, output.file) =
                ("-".into(), true, Some(io::stdout().as_fd().try_clone_to_owned()?.into()));
        } else if existing.as_ref().is_some_and(fs::Metadata::is_dir) {
            bail!("{name} is a folder. Give -o a file's name");
        } else if existing.is_some_and(|existing| !existing.is_file()) {
            let file = File::options().write(true).open(path).with_context(|| format!("cannot write to {name}"))?;
            (output.is_stream, output.file) = (true, Some(file));
        } else {
            output.replaces = fs::symlink_metadata(path).is_ok();
            ensure!(may_replace || !output.replaces, "{name} exists. Give another name, or --force to replace it");
            ensure!(output.folder().is_dir(), "cannot write {name}: there is no folder {}", output.folder().display());
        }
        Ok(output)
    }

    pub fn is_stdout(&self) -> bool {
        self.path == Path::new("-")
    }

    pub fn name(&self) -> String {
        if self.is_stdout() { "stdout".to_owned() } else { self.path.display().to_string() }
    }

    fn folder(&self) -> &Path {
        self.path.parent().filter(|folder| !folder.as_os_str().is_empty()).unwrap_or(Path::new("."))
    }

    pub fn append(&mut self, bytes: &[u8]) -> Result<()> {
        if self.file.is_none() && self.replaces {
            return self.replace(|file| file.write_all(bytes));
        }
        let create = || File::options().write(true).create_new(true).mode(0o600).open(&self.path);
        let written = self.file.take().map_or_else(create, Ok).and_then(|file| self.file.insert(file).write_all(bytes));
        written.with_context(|| format!("cannot write to {}", self.name()))?;
        self.written += bytes.len() as u64;
        Ok(())
    }

    /// The old content stays until the new is whole.
    pub fn replace(&mut self, fill: impl FnOnce(&mut File) -> io::Result<()>) -> Result<()> {
        let write = || {
            let mut new = tempfile::Builder::new().prefix(".podpath-").tempfile_in(self.folder())?;
            fill(new.as_file_mut())?;
            let file = new.persist(&self.path)?;
            io::Result::Ok((file.metadata()?.len(), Some(file)))
        };
        (self.written, self.file) = write().with_context(|| format!("cannot write to {}", self.name()))?;
        Ok(())
    }
}
