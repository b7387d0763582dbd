//! The node's files, which a debug pod finds under `/host`.

use std::{
    ffi::OsString,
    fs::{self, File},
    io,
    os::fd::{AsRawFd, OwnedFd},
    path::{Path, PathBuf},
};

use nix::fcntl::{OFlag, OpenHow, ResolveFlag, openat2};

use super::error::if_exists;

const DEBUG_POD_ROOT: &str = "/host";

pub struct Host {
    path: PathBuf,
    root: OwnedFd,
}

impl Host {
    /// The default path is `/host` if that holds a node's files, and otherwise `/`.
    pub fn open(path: Option<&Path>) -> io::Result<Self> {
        let debug_pod = Path::new(DEBUG_POD_ROOT);
        let is_debug_pod = || debug_pod.join("var").is_dir();
        let path = path.unwrap_or_else(|| if is_debug_pod() { debug_pod } else { Path::new("/") });
        // Unlike a plain open, this fails on a file.
        fs::read_dir(path)?;
        Ok(Self { path: path.to_owned(), root: File::open(path)?.into() })
    }

    /// Where one of the node's paths is, for messages.
    pub fn display(&self, path: &str) -> String {
        self.path.join(path.trim_start_matches('/')).display().to_string()
    }

    /// Opens a file. Absolute symlinks, such as `/var/run`, resolve inside the node's files, and a FIFO does not block.
    pub fn file(&self, path: &Path) -> io::Result<File> {
        let flags = OFlag::O_RDONLY | OFlag::O_CLOEXEC | OFlag::O_NONBLOCK;
        Ok(openat2(&self.root, path, OpenHow::new().flags(flags).resolve(ResolveFlag::RESOLVE_IN_ROOT))?.into())
    }

    /// The entries of a folder, or none if it is missing or unreadable. These files only add names, so podpath goes on.
    pub fn list(&self, folder: &str) -> Vec<(OsString, fs::Metadata)> {
        let listing =
            if_exists(self.try_list(folder)).inspect_err(|error| log::debug!("cannot list {folder}: {error}"));
        listing.unwrap_or_default().unwrap_or_default()
    }

    fn try_list(&self, folder: &str) -> io::Result<Vec<(OsString, fs::Metadata)>> {
        let folder = self.file(Path::new(folder))?;
        let mut entries = Vec::new();
        for entry in fs::read_dir(format!("/proc/self/fd/{}", folder.as_raw_fd()))? {
            let entry = entry?;
            if let Some(metadata) = if_exists(entry.metadata())? {
                entries.push((entry.file_name(), metadata));
            }
        }
        Ok(entries)
    }

    /// The folder of each process in [`Self::proc`].
    pub fn processes(&self) -> impl Iterator<Item = PathBuf> + use<> {
        let entries = fs::read_dir(self.proc()).into_iter().flatten().flatten();
        entries
            .filter(|entry| entry.file_name().to_str().is_some_and(|pid| pid.parse::<u32>().is_ok()))
            .map(|entry| entry.path())
    }

    /// The node's `/proc` if it is mounted, which is how a pod without `hostPID` sees the node's processes.
    pub fn proc(&self) -> PathBuf {
        Some(self.path.join("proc")).filter(|proc| proc.join("1").is_dir()).unwrap_or_else(|| "/proc".into())
    }
}
