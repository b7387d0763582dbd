//! The xfrm policies and states of the calling thread's namespace. A state's keys are in its attributes, which are never
//! looked at.

use std::{fs, io, net::IpAddr};

use ipnet::IpNet;
use netlink_sys::protocols::NETLINK_XFRM;
use nix::libc;
use podpath_model::{Ipsec, IpsecPolicy, IpsecState, address_from};

use super::{
    error::cannot_read,
    netlink::{Attributes, Netlink},
};

const XFRM_MSG_GETSA: u16 = 0x12;
const XFRM_MSG_GETPOLICY: u16 = 0x15;
const XFRMA_TMPL: u16 = 5;
const XFRMA_MARK: u16 = 21;
const XFRMA_IF_ID: u16 = 31;
const XFRM_POLICY_OUT: u8 = 1;
const XFRM_POLICY_FWD: u8 = 2;
const XFRM_POLICY_ALLOW: u8 = 0;

/// Offsets in `struct xfrm_userpolicy_info`, which begins with its selector.
mod policy {
    pub const DST: usize = 0;
    pub const SRC: usize = 16;
    pub const DST_PORT: usize = 32;
    pub const SRC_PORT: usize = 36;
    pub const FAMILY: usize = 40;
    pub const DST_PREFIX: usize = 42;
    pub const SRC_PREFIX: usize = 43;
    pub const PROTOCOL: usize = 44;
    pub const PRIORITY: usize = 152;
    pub const DIRECTION: usize = 160;
    pub const ACTION: usize = 161;
    pub const LENGTH: usize = 168;
}

/// Where a struct has the fields that identify a state.
struct StateOffsets {
    dst: usize,
    src: usize,
    reqid: usize,
    family: usize,
}

/// `struct xfrm_user_tmpl` and `struct xfrm_usersa_info`.
const TEMPLATE: StateOffsets = StateOffsets { dst: 0, src: 28, reqid: 44, family: 24 };
const TEMPLATE_IS_OPTIONAL: usize = 50;
const STATE: StateOffsets = StateOffsets { dst: 56, src: 80, reqid: 208, family: 212 };
const STATE_SPI: usize = 72;

pub fn ipsec() -> io::Result<Ipsec> {
    read().map_err(cannot_read("the IPsec policies"))
}

fn read() -> io::Result<Ipsec> {
    // Opening a socket would load the module. Once it is loaded, it has a socket of its own in every namespace.
    let sockets = fs::read_to_string("/proc/thread-self/net/netlink")?;
    let protocol = NETLINK_XFRM.to_string();
    if !sockets.lines().any(|line| line.split_whitespace().nth(1) == Some(&protocol)) {
        return Ok(Ipsec::default());
    }
    let netlink = Netlink::open_for_secrets(NETLINK_XFRM)?;
    let policies = |direction| netlink.dump(XFRM_MSG_GETPOLICY, &[], |payload| policy_for(direction, payload));
    Ok(Ipsec {
        policies: policies(XFRM_POLICY_OUT)?,
        forward_policies: Some(policies(XFRM_POLICY_FWD)?),
        states: netlink.dump(XFRM_MSG_GETSA, &[], usable_state)?,
    })
}

fn policy_for(direction: u8, payload: &[u8]) -> Option<IpsecPolicy> {
    let (info, attributes) = payload.split_at_checked(policy::LENGTH)?;
    if info[policy::DIRECTION] != direction {
        return None;
    }
    let attributes = Attributes(attributes);
    let prefix = |at, length: usize| IpNet::new(address(info, at, policy::FAMILY)?, info[length]).ok();
    // Each port is followed by its mask. A range of ports is taken for all of them.
    let port = |at| match field(info, at) {
        Some([high, low, 0xff, 0xff]) => u16::from_be_bytes([high, low]),
        _ => 0,
    };
    let mark = attributes.bytes(XFRMA_MARK).unwrap_or_default();
    let is_needed = |template: &&[u8]| template.get(TEMPLATE_IS_OPTIONAL) == Some(&0);
    let blocks = info[policy::ACTION] != XFRM_POLICY_ALLOW;
    let template = attributes.bytes(XFRMA_TMPL).filter(is_needed).filter(|_| !blocks);
    Some(IpsecPolicy {
        src: prefix(policy::SRC, policy::SRC_PREFIX)?,
        dst: prefix(policy::DST, policy::DST_PREFIX)?,
        protocol: info[policy::PROTOCOL],
        src_port: port(policy::SRC_PORT),
        dst_port: port(policy::DST_PORT),
        mark: (word(mark, 0).unwrap_or(0), word(mark, 4).unwrap_or(0)),
        is_for_interface: attributes.bytes(XFRMA_IF_ID).is_some(),
        priority: word(info, policy::PRIORITY)?,
        template: template.and_then(|template| state(template, &TEMPLATE)),
        blocks,
    })
}

/// While the kernel waits for a key exchange, it holds a state that has no SPI.
fn usable_state(payload: &[u8]) -> Option<IpsecState> {
    state(payload, &STATE).filter(|_| word(payload, STATE_SPI) != Some(0))
}

fn state(bytes: &[u8], at: &StateOffsets) -> Option<IpsecState> {
    Some(IpsecState {
        src: address(bytes, at.src, at.family)?,
        dst: address(bytes, at.dst, at.family)?,
        reqid: word(bytes, at.reqid)?,
    })
}

fn address(bytes: &[u8], at: usize, family_at: usize) -> Option<IpAddr> {
    let length = match i32::from(u16::from_ne_bytes(field(bytes, family_at)?)) {
        libc::AF_INET => 4,
        libc::AF_INET6 => 16,
        _ => return None,
    };
    address_from(bytes.get(at..at + length)?)
}

fn word(bytes: &[u8], at: usize) -> Option<u32> {
    field(bytes, at).map(u32::from_ne_bytes)
}

fn field<const N: usize>(bytes: &[u8], at: usize) -> Option<[u8; N]> {
    bytes.get(at..)?.first_chunk().copied()
}

#[cfg(test)]
mod tests {
    use proptest::{collection::vec, prelude::*};

    use super::*;

    /// The size of `struct xfrm_usersa_info`.
    const STATE_LENGTH: usize = 224;

    proptest! {
        #![proptest_config(podpath_model::seeded!())]

        #[test]
        fn a_state_does_not_depend_on_its_keys(mut info in vec(1..=u8::MAX, STATE_LENGTH), keys in vec(any::<u8>(), 0..200)) {
            info[STATE.family..][..2].copy_from_slice(&(libc::AF_INET as u16).to_ne_bytes());
            prop_assert!(usable_state(&info).is_some());
            prop_assert_eq!(usable_state(&[&info[..], &keys].concat()), usable_state(&info));
        }

        #[test]
        fn a_cut_policy_is_left_out(length in 0..2 * policy::LENGTH) {
            let mut message = vec![0; 2 * policy::LENGTH];
            message[policy::FAMILY..][..2].copy_from_slice(&(libc::AF_INET6 as u16).to_ne_bytes());
            message[policy::DIRECTION] = XFRM_POLICY_OUT;
            prop_assert_eq!(policy_for(XFRM_POLICY_OUT, &message[..length]).is_some(), length >= policy::LENGTH);
        }
    }
}
