//! Names the pod behind a cgroup's id. On the host network, nothing else tells one pod's sockets from another's.

use std::{
    fs::{self, File},
    num::{NonZeroU64, NonZeroUsize},
    os::fd::{AsRawFd, FromRawFd, OwnedFd},
    path::PathBuf,
    sync::Arc,
};

use lru::LruCache;
use nix::{errno::Errno, libc};
use podpath_model::ObjectName;

use super::kubelet::{logged_pods, uid_in};
use crate::kernel::Host;

/// Where cgroup v2 is mounted on a node that also has v1, and on one that does not.
const MOUNTS: [&str; 2] = ["/sys/fs/cgroup/unified", "/sys/fs/cgroup"];
const CACHE_SIZE: NonZeroUsize = NonZeroUsize::new(4096).unwrap();

pub type CgroupId = NonZeroU64;

pub struct Cgroups {
    host: Arc<Host>,
    /// The kernel never reuses an id, so an entry cannot go stale.
    pods: LruCache<CgroupId, Option<Arc<ObjectName>>>,
}

impl Cgroups {
    pub fn new(host: Arc<Host>) -> Self {
        Self { host, pods: LruCache::sparse(CACHE_SIZE) }
    }

    /// Whether [`Self::pod`] can answer without reading the node's files.
    pub fn is_cached(&self, id: CgroupId) -> bool {
        self.pods.contains(&id)
    }

    pub fn pod(&mut self, id: CgroupId) -> Option<Arc<ObjectName>> {
        let look_up = || {
            let uid = uid_in(path_of(id.get())?.to_str()?)?;
            logged_pods(&self.host).into_iter().find(|pod| pod.pod_uid.as_ref() == Some(&uid))?.pod.map(Arc::new)
        };
        self.pods.get_or_insert(id, look_up).clone()
    }
}

/// A cgroup's id is its folder's file handle, so the folder is opened without searching the tree.
fn path_of(id: u64) -> Option<PathBuf> {
    const FILEID_KERNFS: i32 = 0xfe;
    #[repr(C)]
    struct Handle {
        length: u32,
        kind: i32,
        id: u64,
    }

    let mount = MOUNTS.into_iter().find_map(|mount| File::open(mount).ok())?;
    let (handle, flags) =
        (Handle { length: size_of_val(&id) as u32, kind: FILEID_KERNFS, id }, libc::O_PATH | libc::O_CLOEXEC);
    // SAFETY: `handle` is a `struct file_handle` of the length that it states, and the descriptor returned is new.
    let folder = unsafe {
        let opened = libc::syscall(libc::SYS_open_by_handle_at, mount.as_raw_fd(), &raw const handle, flags);
        OwnedFd::from_raw_fd(
            Errno::result(opened).inspect_err(|error| log::debug!("cannot open cgroup {id}: {error}")).ok()? as i32,
        )
    };
    fs::read_link(format!("/proc/self/fd/{}", folder.as_raw_fd())).ok()
}
