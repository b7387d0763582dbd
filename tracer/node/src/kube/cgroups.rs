//! Names the pod behind a cgroup's id. On the host network, nothing else tells one pod's sockets from another's.

use std::{
    fs::{self, File},
    os::fd::{AsRawFd, FromRawFd, OwnedFd},
    path::PathBuf,
    sync::Arc,
};

use foldhash::HashMap;
use nix::{errno::Errno, libc};
use podpath_model::ObjectName;

use super::kubelet::{logged_pods, uid_in};
use crate::kernel::Host;

/// Where cgroup v2 is mounted: beside v1, and alone.
const MOUNTS: [&str; 2] = ["/sys/fs/cgroup/unified", "/sys/fs/cgroup"];
const MAX_REMEMBERED: usize = 4096;

pub struct Cgroups {
    host: Arc<Host>,
    /// The kernel never gives an id twice.
    pods: HashMap<u64, Option<Arc<ObjectName>>>,
}

impl Cgroups {
    pub fn new(host: Arc<Host>) -> Self {
        Self { host, pods: HashMap::default() }
    }

    pub fn pod(&mut self, id: u64) -> Option<Arc<ObjectName>> {
        if self.pods.len() >= MAX_REMEMBERED {
            self.pods.clear();
        }
        let look_up = || {
            let uid = uid_in(path_of(id)?.to_str()?)?;
            logged_pods(&self.host).into_iter().find(|pod| pod.pod_uid.as_ref() == Some(&uid))?.pod.map(Arc::new)
        };
        self.pods.entry(id).or_insert_with(look_up).clone()
    }
}

/// A cgroup's id is its folder's file handle, which spares a walk through a thousand folders.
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
        OwnedFd::from_raw_fd(Errno::result(opened).ok()? as i32)
    };
    fs::read_link(format!("/proc/self/fd/{}", folder.as_raw_fd())).ok()
}
