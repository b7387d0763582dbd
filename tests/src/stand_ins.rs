//! The least of what a daemon does for the kernel, where no shell command can do it.

use std::{
    io::Read,
    net::UdpSocket,
    os::fd::AsRawFd,
    sync::{Arc, Weak},
    thread,
    time::Duration,
};

use anyhow::Result;
use nix::{errno::Errno, libc};
use serde::Deserialize;
use socket2::{Domain, Socket, Type};

#[derive(Clone, Copy, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum StandIn {
    /// An IKE daemon's socket, by which the kernel takes ESP on UDP 4500.
    EspInUdp,
    /// A program that reads this NFQUEUE, and drops every packet.
    DroppingQueue(u16),
}

impl StandIn {
    /// It runs in the calling thread's namespace, for as long as the socket is kept.
    pub fn start(self) -> Result<Arc<Socket>> {
        match self {
            Self::EspInUdp => esp_in_udp().map(Arc::new),
            Self::DroppingQueue(number) => dropping_queue(number),
        }
    }
}

fn esp_in_udp() -> Result<Socket> {
    const UDP_ENCAP: libc::c_int = 100;
    const ESP_IN_UDP: libc::c_int = 2;
    let socket = UdpSocket::bind("0.0.0.0:4500")?;
    let (value, length) = (&ESP_IN_UDP as *const libc::c_int, size_of::<libc::c_int>() as libc::socklen_t);
    // SAFETY: the kernel reads one int, which is a constant.
    Errno::result(unsafe { libc::setsockopt(socket.as_raw_fd(), libc::IPPROTO_UDP, UDP_ENCAP, value.cast(), length) })?;
    Ok(socket.into())
}

fn dropping_queue(number: u16) -> Result<Arc<Socket>> {
    let socket = Socket::new(Domain::from(libc::AF_NETLINK), Type::DGRAM, Some(libc::NETLINK_NETFILTER.into()))?;
    socket.set_read_timeout(Some(Duration::from_millis(100)))?;
    let bind = [libc::NFQNL_CFG_CMD_BIND as u8, 0, 0, 0];
    socket.send(&message(libc::NFQNL_MSG_CONFIG, number, libc::NFQA_CFG_CMD, &bind))?;
    let copy_no_data = [0, 0, 0, 0, libc::NFQNL_COPY_META as u8, 0, 0, 0];
    socket.send(&message(libc::NFQNL_MSG_CONFIG, number, libc::NFQA_CFG_PARAMS, &copy_no_data))?;
    let socket = Arc::new(socket);
    let kept = Arc::downgrade(&socket);
    thread::spawn(move || drop_packets(&kept, number));
    Ok(socket)
}

fn drop_packets(kept: &Weak<Socket>, number: u16) -> std::io::Result<()> {
    // A packet's id starts the first attribute of its message.
    const ID: std::ops::Range<usize> = 24..28;
    let mut packet = [0; 512];
    while let Some(socket) = kept.upgrade() {
        if (&*socket).read(&mut packet).is_ok_and(|length| length >= ID.end) {
            let verdict = [&libc::NF_DROP.to_be_bytes(), &packet[ID]].concat();
            socket.send(&message(libc::NFQNL_MSG_VERDICT, number, libc::NFQA_VERDICT_HDR, &verdict))?;
        }
    }
    Ok(())
}

/// A request about a queue, with one attribute.
fn message(kind: libc::c_int, queue: u16, attribute: libc::c_int, value: &[u8]) -> Vec<u8> {
    let attribute_length = 4 + value.len() as u16;
    let parts: [&[u8]; 8] = [
        &(20 + u32::from(attribute_length)).to_ne_bytes(),
        &((libc::NFNL_SUBSYS_QUEUE << 8 | kind) as u16).to_ne_bytes(),
        &(libc::NLM_F_REQUEST as u16).to_ne_bytes(),
        // The sequence number, the sender, the family and the version.
        &[0; 10],
        &queue.to_be_bytes(),
        &attribute_length.to_ne_bytes(),
        &(attribute as u16).to_ne_bytes(),
        value,
    ];
    parts.concat()
}
