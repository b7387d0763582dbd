//! Opens and enters network namespaces.

use std::{
    fs::File,
    io,
    os::{
        fd::{AsFd, AsRawFd, BorrowedFd},
        unix::fs::{MetadataExt, OpenOptionsExt},
    },
    path::{Path, PathBuf},
    thread,
};

use nix::{
    libc,
    sched::{CloneFlags, setns},
};
use podpath_model::NetnsId;

use super::{
    Host,
    error::{if_exists, namespace_gone},
};

/// Where `ip netns` and container runtimes mount namespaces.
const MOUNT_FOLDER: &str = "/run/netns";

/// A way to open a namespace again. A handle is not kept, because it would keep a deleted pod's namespace alive.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Locator {
    /// A path in the node's files.
    OnHost(PathBuf),
    /// A path in podpath's own file system.
    Local(PathBuf),
}

impl Locator {
    pub fn own() -> Self {
        Self::Local("/proc/thread-self/ns/net".into())
    }

    /// The places that a name or path, as the node or the user would write it, can mean.
    pub fn named(name: &Path) -> [Self; 2] {
        let is_bare_name = name.components().count() == 1;
        let path = if is_bare_name { Path::new(MOUNT_FOLDER).join(name) } else { name.to_owned() };
        [Self::OnHost(path.clone()), Self::Local(path)]
    }

    pub fn of_process(folder: &Path) -> Self {
        Self::Local(folder.join("ns/net"))
    }

    /// Every namespace that can be found, the cheapest to find first. A namespace can come more than once.
    pub fn all(host: &Host) -> impl Iterator<Item = Self> {
        let mounted =
            host.list(MOUNT_FOLDER).into_iter().map(|(name, _)| Self::OnHost(Path::new(MOUNT_FOLDER).join(name)));
        let local =
            std::fs::read_dir(MOUNT_FOLDER).into_iter().flatten().flatten().map(|entry| Self::Local(entry.path()));
        // A debug pod does not see namespaces mounted after it started, but it sees their processes.
        mounted.chain(local).chain(host.processes().map(|folder| Self::of_process(&folder)))
    }

    pub fn open(&self, host: &Host) -> io::Result<NetnsHandle> {
        let file = match self {
            Self::OnHost(path) => host.file(path)?,
            Self::Local(path) => File::options().read(true).custom_flags(libc::O_NONBLOCK).open(path)?,
        };
        let is_namespace = nix::sys::statfs::fstatfs(&file)?.filesystem_type() == nix::sys::statfs::NSFS_MAGIC;
        // SAFETY: this request takes no argument, and the file is known to be a namespace.
        if !is_namespace || unsafe { libc::ioctl(file.as_raw_fd(), libc::NS_GET_NSTYPE) } != libc::CLONE_NEWNET {
            return Err(io::Error::new(io::ErrorKind::InvalidInput, "not a network namespace"));
        }
        Ok(NetnsHandle { id: NetnsId(file.metadata()?.ino() as u32), file })
    }

    /// Opens the namespace `id` again. By now the path may be gone, or lead to another namespace.
    pub fn reopen(&self, host: &Host, id: NetnsId) -> io::Result<NetnsHandle> {
        if_exists(self.open(host))?.filter(|handle| handle.id == id).ok_or_else(namespace_gone)
    }
}

pub struct NetnsHandle {
    pub id: NetnsId,
    file: File,
}

impl NetnsHandle {
    /// Runs `work` on a thread of its own inside the namespace. Sockets that it opens belong to that namespace.
    pub fn enter<T: Send>(&self, work: impl FnOnce() -> io::Result<T> + Send) -> io::Result<T> {
        let inside = || {
            setns(&self.file, CloneFlags::CLONE_NEWNET)?;
            work()
        };
        thread::scope(|scope| scope.spawn(inside).join()).unwrap_or_else(|panic| std::panic::resume_unwind(panic))
    }
}

impl AsFd for NetnsHandle {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.file.as_fd()
    }
}
