//! The counters in which an AWS network card reports packets that went over the instance's allowances.

use std::os::fd::AsRawFd;

use nix::libc;
use socket2::{Domain, Socket, Type};

use super::netlink::c_text;

const GET_DRIVER_INFO: u32 = 0x03;
const GET_STRINGS: u32 = 0x1b;
const GET_STATISTICS: u32 = 0x1d;
const STATISTICS_SET: u32 = 1;
const NAME_LENGTH: usize = 32;
/// The kernel writes as many as the card has at that moment, whatever room the caller claims. ENA has about 35 for each
/// of at most 128 queues.
const MAX_STATISTICS: usize = 16_384;

/// `None` unless the device, in the calling thread's namespace, is an ENA.
pub fn allowances(device: &str) -> Option<Vec<(String, u64)>> {
    let driver = ask(device, &[GET_DRIVER_INFO], 256)?;
    (c_text(&driver[4..]) == "ena").then_some(())?;
    let names = ask(device, &[GET_STRINGS, STATISTICS_SET], 12 + MAX_STATISTICS * NAME_LENGTH)?;
    let values = ask(device, &[GET_STATISTICS], 8 + MAX_STATISTICS * 8)?;
    Some(exceeded(&names[12..], &values[8..]))
}

fn exceeded(names: &[u8], values: &[u8]) -> Vec<(String, u64)> {
    let names = names.chunks_exact(NAME_LENGTH).map(c_text).take_while(|name| !name.is_empty());
    let values = values.as_chunks().0.iter().copied().map(u64::from_ne_bytes);
    names.zip(values).filter(|(name, _)| name.ends_with("_allowance_exceeded")).collect()
}

/// One ethtool request, whose answer takes its place. Driver statistics have no netlink form.
fn ask(device: &str, request: &[u32], room: usize) -> Option<Vec<u8>> {
    let socket = Socket::new(Domain::IPV4, Type::DGRAM, None).ok()?;
    let mut buffer = vec![0; room];
    buffer[..request.len() * 4].copy_from_slice(bytemuck::cast_slice(request));
    let mut call = libc::ifreq {
        ifr_name: std::array::from_fn(|index| device.as_bytes().get(index).map_or(0, |&byte| byte as libc::c_char)),
        ifr_ifru: libc::__c_anonymous_ifr_ifru { ifru_data: buffer.as_mut_ptr().cast() },
    };
    // SAFETY: each request's answer fits the room that its caller gives, and the buffer outlives the call.
    let status = unsafe { libc::ioctl(socket.as_raw_fd(), libc::SIOCETHTOOL as _, &raw mut call) };
    (status == 0).then_some(buffer)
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
