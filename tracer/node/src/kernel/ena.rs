//! The counters in which an AWS NIC (ENA) reports packets that exceeded the instance's network allowances.

use std::{io, os::fd::AsRawFd};

use nix::{errno::Errno, libc};
use socket2::{Domain, Socket, Type};

use super::netlink::c_text;

const GET_DRIVER_INFO: u32 = 0x03;
const GET_STRINGS: u32 = 0x1b;
const GET_STATISTICS: u32 = 0x1d;
const STATISTICS_SET: u32 = 1;
const NAME_LENGTH: usize = 32;
/// The kernel writes every statistic that the NIC has, whatever size the caller states. ENA has about 35 for each of
/// at most 128 queues.
const MAX_STATISTICS: usize = 16_384;

/// The device's `*_allowance_exceeded` counters, if it is an ENA. It must be in the calling thread's namespace.
pub fn allowance_counters(device: &str) -> io::Result<Vec<(String, u64)>> {
    let driver = match ethtool(device, &[GET_DRIVER_INFO], 256) {
        Err(error) if error.raw_os_error() == Some(libc::EOPNOTSUPP) => return Ok(Vec::new()),
        driver => driver?,
    };
    if c_text(&driver[4..]) != "ena" {
        return Ok(Vec::new());
    }
    let names = ethtool(device, &[GET_STRINGS, STATISTICS_SET], 12 + MAX_STATISTICS * NAME_LENGTH)?;
    let values = ethtool(device, &[GET_STATISTICS], 8 + MAX_STATISTICS * 8)?;
    Ok(exceeded(&names[12..], &values[8..]))
}

fn exceeded(names: &[u8], values: &[u8]) -> Vec<(String, u64)> {
    let names = names.chunks_exact(NAME_LENGTH).map(c_text).take_while(|name| !name.is_empty());
    let values = values.as_chunks().0.iter().copied().map(u64::from_ne_bytes);
    names.zip(values).filter(|(name, _)| name.ends_with("_allowance_exceeded")).collect()
}

/// Makes one ethtool ioctl, since netlink has no driver statistics. The kernel writes its answer over the request.
fn ethtool(device: &str, request: &[u32], answer_size: usize) -> io::Result<Vec<u8>> {
    let socket = Socket::new(Domain::IPV4, Type::DGRAM, None)?;
    let mut buffer = vec![0; answer_size];
    buffer[..request.len() * 4].copy_from_slice(bytemuck::cast_slice(request));
    let mut call = libc::ifreq {
        ifr_name: std::array::from_fn(|index| device.as_bytes().get(index).map_or(0, |&byte| byte as libc::c_char)),
        ifr_ifru: libc::__c_anonymous_ifr_ifru { ifru_data: buffer.as_mut_ptr().cast() },
    };
    // SAFETY: each request's answer fits the size that its caller gives, and the buffer outlives the call.
    let status = unsafe { libc::ioctl(socket.as_raw_fd(), libc::SIOCETHTOOL as _, &raw mut call) };
    Errno::result(status)?;
    Ok(buffer)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_allowances_are_kept_each_with_its_own_value() {
        let names =
            ["tx_timeout", "pps_allowance_exceeded", "conntrack_allowance_available", "", "x_allowance_exceeded"];
        let names = names.map(|name| format!("{name:\0<32}")).concat();
        let values = [1u64, 2, 3, 4, 5].map(u64::to_ne_bytes).concat();
        assert_eq!(exceeded(names.as_bytes(), &values), [("pps_allowance_exceeded".to_owned(), 2)]);
    }
}
