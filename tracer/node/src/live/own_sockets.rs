//! Finds the packets of podpath's own TCP connections: to the API server, and those that the TUI's `why` makes.

use std::{fs, net::SocketAddr, time::Duration};

use nix::sys::socket::{SockaddrStorage, getsockname};
use podpath_model::{Endpoint, PacketEvent, Protocol, Time};

#[derive(Default)]
pub struct OwnSockets {
    local_ends: Vec<Endpoint>,
    listed: Option<Time>,
}

impl OwnSockets {
    /// A socket exists before its SYN does, so a list that was made after a SYN tells whose that is.
    pub fn has_sent(&mut self, event: &PacketEvent, now: impl FnOnce() -> Time) -> bool {
        /// The list is also made again this often, so that a closed socket's port can go to someone else.
        const KEEP: Duration = Duration::from_secs(1);
        let tuple = event.packet.tuple;
        if event.followed || tuple.protocol != Protocol::Tcp {
            return false;
        }
        let opens = event.packet.segment().is_some_and(|segment| segment.opens());
        if self.listed.is_none_or(|listed| event.time > listed + if opens { Duration::ZERO } else { KEEP }) {
            self.listed = Some(now());
            self.local_ends = list();
        }
        self.local_ends.contains(&tuple.src)
    }
}

fn list() -> Vec<Endpoint> {
    let descriptors = fs::read_dir("/proc/self/fd").into_iter().flatten().flatten();
    let local_end = |entry: fs::DirEntry| {
        let address: SockaddrStorage = getsockname(entry.file_name().to_str()?.parse().ok()?).ok()?;
        let v4 = address.as_sockaddr_in().map(|&v4| SocketAddr::from(v4));
        v4.or_else(|| address.as_sockaddr_in6().map(|&v6| v6.into())).map(Endpoint::from)
    };
    descriptors.filter_map(local_end).collect()
}
