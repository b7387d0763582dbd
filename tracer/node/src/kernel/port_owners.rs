//! Finds the process that owns a netlink port. The kernel's notification of a route or rule change names the port that
//! asked for it.

use std::{fs, num::NonZeroUsize, path::PathBuf};

use lru::LruCache;

use super::Host;

const CACHE_SIZE: NonZeroUsize = NonZeroUsize::new(1000).unwrap();

/// Owners are cached by the socket's inode, since a search of every process's files is slow.
pub struct PortOwners(LruCache<u64, Option<String>>);

impl Default for PortOwners {
    fn default() -> Self {
        Self(LruCache::sparse(CACHE_SIZE))
    }
}

impl PortOwners {
    /// The process's name and pid.
    pub fn describe(&mut self, host: &Host, port: u32) -> Option<String> {
        let Some(inode) = socket_at(port) else {
            // A process's first socket has its pid as the port. Later ones have negative numbers.
            return i32::try_from(port).ok().map(|pid| format!("pid {pid}, now gone"));
        };
        self.0.get_or_insert(inode, || find_owner(host, port, inode)).clone()
    }
}

fn find_owner(host: &Host, port: u32, inode: u64) -> Option<String> {
    let socket = PathBuf::from(format!("socket:[{inode}]"));
    let holds_socket = |process: &PathBuf| {
        let mut files = fs::read_dir(process.join("fd")).into_iter().flatten().flatten();
        files.any(|file| fs::read_link(file.path()).is_ok_and(|target| target == socket))
    };
    let likeliest = host.proc().join(port.to_string());
    // systemd opens networkd's socket for it and keeps a copy, so it counts only if no other process has the socket.
    let init = host.proc().join("1");
    let others = [likeliest].into_iter().chain(host.processes()).filter(|process| *process != init);
    let process = others.chain([init.clone()]).find(holds_socket)?;
    let name = fs::read(process.join("comm")).ok()?;
    Some(format!("{} (pid {})", String::from_utf8_lossy(&name).trim_end(), process.file_name()?.display()))
}

/// The inode of the routing socket that has this port.
fn socket_at(port: u32) -> Option<u64> {
    let sockets = fs::read_to_string("/proc/thread-self/net/netlink").ok()?;
    sockets.lines().find_map(|line| match line.split_whitespace().collect::<Vec<_>>()[..] {
        [_, "0", found, .., inode] if found.parse() == Ok(port) => inode.parse().ok(),
        _ => None,
    })
}
