//! Finds the process behind a netlink port. Notices of new and deleted routes and rules carry that of their author.

use std::{fs, path::PathBuf};

use foldhash::HashMap;

use super::Host;

const MAX_REMEMBERED: usize = 1000;

/// By socket, since a search of every process's files is slow.
#[derive(Default)]
pub struct Authors(HashMap<u64, Option<String>>);

impl Authors {
    pub fn name(&mut self, host: &Host, port: u32) -> Option<String> {
        let Some(inode) = socket_at(port) else {
            // A process's first socket has its pid as the port. Later ones have negative numbers.
            return i32::try_from(port).ok().map(|pid| format!("pid {pid}, now gone"));
        };
        if self.0.len() >= MAX_REMEMBERED {
            self.0.clear();
        }
        let search = || {
            let socket = PathBuf::from(format!("socket:[{inode}]"));
            let holds_it = |process: &PathBuf| {
                let mut files = fs::read_dir(process.join("fd")).into_iter().flatten().flatten();
                files.any(|file| fs::read_link(file.path()).is_ok_and(|target| target == socket))
            };
            let process = [host.proc().join(port.to_string())].into_iter().chain(host.processes()).find(holds_it)?;
            let name = fs::read(process.join("comm")).ok()?;
            Some(format!("{} (pid {})", String::from_utf8_lossy(&name).trim_end(), process.file_name()?.display()))
        };
        self.0.entry(inode).or_insert_with(search).clone()
    }
}

/// The inode of the routing socket that has this port.
fn socket_at(port: u32) -> Option<u64> {
    let sockets = fs::read_to_string("/proc/thread-self/net/netlink").ok()?;
    sockets.lines().find_map(|line| match line.split_whitespace().collect::<Vec<_>>()[..] {
        [_, "0", found, .., inode] if found.parse() == Ok(port) => inode.parse().ok(),
        _ => None,
    })
}
