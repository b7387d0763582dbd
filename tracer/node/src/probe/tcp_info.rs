//! What the kernel knows of one of the script's TCP connections.

use std::{io, os::fd::AsRawFd, time::Duration};

use linux_raw_sys::net::{TCPI_OPT_TIMESTAMPS, tcp_info};
use nix::libc;
use tokio::net::TcpStream;

const TCP_ESTABLISHED: u8 = 1;
const TCP_HEADER_LENGTH: u32 = 20;
const TIMESTAMPS_LENGTH: u32 = 12;

pub struct TcpInfo {
    info: tcp_info,
    ip_header_length: u32,
}

impl TcpInfo {
    pub fn of(stream: &TcpStream) -> io::Result<Self> {
        let mut length = size_of::<tcp_info>() as libc::socklen_t;
        // SAFETY: the struct has only numbers, and the kernel writes no more than `length` bytes of it.
        let info = unsafe {
            let mut info: tcp_info = std::mem::zeroed();
            let value = (&raw mut info).cast();
            nix::errno::Errno::result(libc::getsockopt(
                stream.as_raw_fd(),
                libc::IPPROTO_TCP,
                libc::TCP_INFO,
                value,
                &mut length,
            ))?;
            info
        };
        Ok(Self { info, ip_header_length: if stream.local_addr()?.is_ipv4() { 20 } else { 40 } })
    }

    pub fn is_established(&self) -> bool {
        self.info.tcpi_state == TCP_ESTABLISHED
    }

    /// The peer's kernel has all that was sent.
    pub fn is_acknowledged(&self) -> bool {
        self.info.tcpi_unacked == 0
    }

    pub fn retransmissions(&self) -> u32 {
        self.info.tcpi_total_retrans
    }

    /// How many segments without data have come.
    pub fn bare_segments(&self) -> u32 {
        self.info.tcpi_segs_in.wrapping_sub(self.info.tcpi_data_segs_in)
    }

    /// How long to wait for an acknowledgement that the peer's kernel sends at once.
    pub fn patience(&self) -> Duration {
        Duration::from_micros(self.info.tcpi_rtt.into()) * 2 + Duration::from_millis(30)
    }

    /// Of IP and TCP, without options.
    pub fn headers_length(&self) -> u32 {
        self.ip_header_length + TCP_HEADER_LENGTH
    }

    /// The size of the largest packet that this end would send.
    pub fn largest_out(&self) -> u32 {
        self.packet_size(self.info.tcpi_snd_mss)
    }

    /// The same for the peer, which keeps to the MSS that this end has announced, and presumably to its own.
    pub fn largest_in(&self) -> u32 {
        let is_limited_by_peer = self.largest_out() < self.info.tcpi_pmtu;
        if is_limited_by_peer { self.largest_out() } else { self.packet_size(self.info.tcpi_advmss) }
    }

    fn packet_size(&self, mss: u32) -> u32 {
        let has_timestamps = u32::from(self.info.tcpi_options) & TCPI_OPT_TIMESTAMPS != 0;
        mss + self.headers_length() + if has_timestamps { TIMESTAMPS_LENGTH } else { 0 }
    }
}
