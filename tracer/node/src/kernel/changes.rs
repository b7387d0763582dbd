//! Receives netlink notifications from this namespace and from every namespace behind its veths. One socket does it for
//! all, because a socket inside a pod would keep the pod's namespace alive.

use std::{
    io::{self, IoSliceMut},
    net::IpAddr,
    os::fd::{AsFd, AsRawFd},
    time::Duration,
};

use netlink_packet_core::NetlinkBuffer;
use netlink_sys::{Socket, protocols::NETLINK_ROUTE};
use nix::{
    errno::Errno,
    libc,
    poll::{PollFd, PollFlags, PollTimeout, poll},
    sys::socket::{ControlMessageOwned, MsgFlags, recvmsg},
};
use podpath_model::{IfIndex, Neighbour, RoutingEntry};

use super::{
    netlink::{DATAGRAM_LENGTH, messages},
    routing,
};

/// The most that one wait reads, so that it ends even in a storm of changes.
const MAX_DATAGRAMS: usize = 10_000;

const GROUPS: [u32; 8] = [
    libc::RTNLGRP_LINK,
    libc::RTNLGRP_NEIGH,
    libc::RTNLGRP_IPV4_IFADDR,
    libc::RTNLGRP_IPV4_ROUTE,
    libc::RTNLGRP_IPV4_RULE,
    libc::RTNLGRP_IPV6_IFADDR,
    libc::RTNLGRP_IPV6_ROUTE,
    libc::RTNLGRP_IPV6_RULE,
];

/// An `nsid` of `None` is this namespace.
#[derive(Clone, Debug)]
pub enum Change {
    /// Most of these only report that an entry was confirmed or aged.
    Neighbour { nsid: Option<i32>, device: IfIndex, address: IpAddr, entry: Option<Neighbour> },
    Other {
        nsid: Option<i32>,
        /// A route or a rule, and the netlink port that asked for the change.
        edit: Option<(RoutingEntry, u32)>,
    },
    /// Notifications were lost, so anything may have changed.
    Overrun,
}

pub struct Changes(Socket);

impl Changes {
    pub fn listen() -> io::Result<Self> {
        let mut socket = Socket::new(NETLINK_ROUTE)?;
        socket.bind_auto()?;
        socket.set_listen_all_namespaces(true)?;
        GROUPS.into_iter().try_for_each(|group| socket.add_membership(group))?;
        Ok(Self(socket))
    }

    /// The changes that are queued. If there are none, it waits up to `timeout` for one.
    pub fn wait(&self, timeout: Duration) -> Vec<Change> {
        // An interrupted wait is just a short one.
        let _ =
            poll(&mut [PollFd::new(self.0.as_fd(), PollFlags::POLLIN)], timeout.try_into().unwrap_or(PollTimeout::MAX));
        let mut changes = Vec::new();
        let mut datagram = vec![0; DATAGRAM_LENGTH];
        for _ in 0..MAX_DATAGRAMS {
            match self.receive(&mut datagram) {
                Ok((length, nsid)) => {
                    changes.extend(messages(&datagram[..length]).filter_map(|message| change(&message, nsid)));
                }
                Err(Errno::ENOBUFS) => changes.push(Change::Overrun),
                Err(Errno::EAGAIN | Errno::EINTR) => break,
                Err(error) => {
                    log::debug!("cannot receive netlink notifications: {error}");
                    changes.push(Change::Overrun);
                    break;
                }
            }
        }
        changes
    }

    fn receive(&self, datagram: &mut [u8]) -> nix::Result<(usize, Option<i32>)> {
        let mut control = nix::cmsg_space!(i32);
        let mut buffers = [IoSliceMut::new(datagram)];
        let received = recvmsg::<()>(self.0.as_raw_fd(), &mut buffers, Some(&mut control), MsgFlags::MSG_DONTWAIT)?;
        let nsid = received.cmsgs()?.find_map(|message| match message {
            ControlMessageOwned::Unknown(message) => message.data_bytes.first_chunk().copied().map(i32::from_ne_bytes),
            _ => None,
        });
        Ok((received.bytes, nsid))
    }
}

fn change(message: &NetlinkBuffer<&[u8]>, nsid: Option<i32>) -> Option<Change> {
    let entry = match message.message_type() {
        libc::RTM_NEWNEIGH | libc::RTM_DELNEIGH if routing::fdb_entry(message.payload()).is_some() => None,
        kind @ (libc::RTM_NEWNEIGH | libc::RTM_DELNEIGH) => {
            let routing::NeighbourStatus { device, address, entry, .. } = routing::neighbour(message.payload())?;
            return Some(Change::Neighbour {
                nsid,
                device,
                address,
                entry: entry.filter(|_| kind == libc::RTM_NEWNEIGH),
            });
        }
        libc::RTM_NEWRULE | libc::RTM_DELRULE => routing::rule(message.payload()).map(RoutingEntry::Rule),
        libc::RTM_NEWROUTE | libc::RTM_DELROUTE => routing::route(message.payload()).map(RoutingEntry::Route),
        _ => None,
    };
    // Port 0 is the kernel.
    Some(Change::Other { nsid, edit: entry.zip(Some(message.port_number()).filter(|&port| port != 0)) })
}
