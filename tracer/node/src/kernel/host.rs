//! The node's files, which a debug pod finds under `/host`.

use std::{
    ffi::OsString,
    fs::{self, File},
    io,
    os::fd::{AsRawFd, OwnedFd},
    path::{Path, PathBuf},
};

use nix::fcntl::{OFlag, OpenHow, ResolveFlag, openat2};

const DEBUG_POD_ROOT: &str = "/host";

pub struct Host {
    path: PathBuf,
    root: OwnedFd,
}

impl Host {
    /// Without a path: `/host` if it holds a node's files, else `/`.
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

    /// Absolute links, such as `/var/run`, stay inside the node's files. A FIFO does not block.
    pub fn file(&self, path: &Path) -> io::Result<File> {
        let flags = OFlag::O_RDONLY | OFlag::O_CLOEXEC | OFlag::O_NONBLOCK;
        Ok(openat2(&self.root, path, OpenHow::new().flags(flags).resolve(ResolveFlag::RESOLVE_IN_ROOT))?.into())
    }

    /// The entries of a folder. Empty if there is none.
    pub fn list(&self, folder: &str) -> Vec<(OsString, fs::Metadata)> {
        let Ok(folder) = self.file(Path::new(folder)) else { return Vec::new() };
        let entries = fs::read_dir(format!("/proc/self/fd/{}", folder.as_raw_fd())).into_iter().flatten().flatten();
        entries.filter_map(|entry| Some((entry.file_name(), entry.metadata().ok()?))).collect()
    }

    /// The folder of each process: the node's own, which a pod without `hostPID` sees only there, else podpath's.
    pub fn processes(&self) -> impl Iterator<Item = PathBuf> + use<> {
        let entries = fs::read_dir(self.proc()).into_iter().flatten().flatten();
        entries
            .filter(|entry| entry.file_name().to_str().is_some_and(|pid| pid.parse::<u32>().is_ok()))
            .map(|entry| entry.path())
    }

    pub fn proc(&self) -> PathBuf {
        Some(self.path.join("proc")).filter(|proc| proc.join("1").is_dir()).unwrap_or_else(|| "/proc".into())
    }
}
