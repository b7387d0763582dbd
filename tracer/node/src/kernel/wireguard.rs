//! The peers of a namespace's WireGuard devices. The kernel sends their keys along, and those are never looked at.

use std::{io, net::IpAddr};

use ipnet::IpNet;
use netlink_sys::protocols::NETLINK_GENERIC;
use nix::libc;
use podpath_model::{Endpoint, IfIndex, Link, LinkKind, Reading, WireGuardPeer, address_from};

use super::{
    error::cannot_read,
    netlink::{Attributes, Netlink, attribute},
};

/// Generic netlink's header is a command, a version and padding.
const HEADER_LENGTH: usize = 4;
const GET_FAMILY: [u8; HEADER_LENGTH] = [libc::CTRL_CMD_GETFAMILY as u8, 1, 0, 0];
const GET_DEVICE: [u8; HEADER_LENGTH] = [0, 1, 0, 0];

const WGDEVICE_A_IFINDEX: u16 = 1;
const WGDEVICE_A_LISTEN_PORT: u16 = 6;
const WGDEVICE_A_FWMARK: u16 = 7;
const WGDEVICE_A_PEERS: u16 = 8;
const WGPEER_A_ENDPOINT: u16 = 4;
const WGPEER_A_RX_BYTES: u16 = 7;
const WGPEER_A_ALLOWEDIPS: u16 = 9;
const WGALLOWEDIP_A_IPADDR: u16 = 2;
const WGALLOWEDIP_A_CIDR_MASK: u16 = 3;

/// `links` are those of the calling thread's namespace. Without a device nothing is asked, which would load the module.
pub fn wireguard_peers(links: &[Link]) -> Reading<Vec<WireGuardPeer>> {
    let devices: Vec<_> = links.iter().filter(|link| link.kind == LinkKind::WireGuard).map(|link| link.index).collect();
    if devices.is_empty() {
        return Reading::NotAsked;
    }
    read(&devices).map_err(cannot_read("the WireGuard peers")).inspect_err(|error| log::debug!("{error}")).into()
}

fn read(devices: &[IfIndex]) -> io::Result<Vec<WireGuardPeer>> {
    let netlink = Netlink::open_for_secrets(NETLINK_GENERIC)?;
    let request = [&GET_FAMILY[..], &attribute(libc::CTRL_ATTR_FAMILY_NAME as u16, b"wireguard\0")].concat();
    let family_id = |payload: &[u8]| body(payload).array(libc::CTRL_ATTR_FAMILY_ID as u16).map(u16::from_ne_bytes);
    let family = netlink.get(libc::GENL_ID_CTRL as u16, &request, family_id)?;
    let mut peers = Vec::new();
    for &device in devices {
        let request = [&GET_DEVICE[..], &attribute(WGDEVICE_A_IFINDEX, &device.0.to_ne_bytes())].concat();
        peers.extend(join(device, netlink.dump(family, &request, |payload| Some(Part::parse(payload)))?));
    }
    Ok(peers)
}

fn body(payload: &[u8]) -> Attributes<'_> {
    Attributes(payload.get(HEADER_LENGTH..).unwrap_or_default())
}

/// One message of a dump. Only the first has the device's settings.
struct Part {
    listen_port: u16,
    mark: u32,
    peers: Vec<PeerPart>,
}

struct PeerPart {
    /// It has more AllowedIPs of the previous message's last peer.
    continues: bool,
    endpoint: Option<Endpoint>,
    allowed: Vec<IpNet>,
}

impl Part {
    fn parse(payload: &[u8]) -> Self {
        let device = body(payload);
        let peer = |(_, bytes)| {
            let peer = Attributes(bytes);
            PeerPart {
                continues: peer.bytes(WGPEER_A_RX_BYTES).is_none(),
                endpoint: peer.bytes(WGPEER_A_ENDPOINT).and_then(endpoint),
                allowed: peer.nested(WGPEER_A_ALLOWEDIPS).iter().filter_map(|(_, bytes)| prefix(bytes)).collect(),
            }
        };
        Self {
            listen_port: device.array(WGDEVICE_A_LISTEN_PORT).map_or(0, u16::from_ne_bytes),
            mark: device.array(WGDEVICE_A_FWMARK).map_or(0, u32::from_ne_bytes),
            peers: device.nested(WGDEVICE_A_PEERS).iter().map(peer).collect(),
        }
    }
}

fn join(device: IfIndex, parts: Vec<Part>) -> Vec<WireGuardPeer> {
    let (listen_port, mark) = parts.first().map_or((0, 0), |first| (first.listen_port, first.mark));
    let mut peers: Vec<WireGuardPeer> = Vec::new();
    for PeerPart { continues, endpoint, allowed } in parts.into_iter().flat_map(|part| part.peers) {
        match peers.last_mut() {
            Some(last) if continues => last.allowed.extend(allowed),
            _ => peers.push(WireGuardPeer { device, listen_port, mark, endpoint, allowed }),
        }
    }
    peers
}

/// From a `sockaddr_in` or a `sockaddr_in6`.
fn endpoint(bytes: &[u8]) -> Option<Endpoint> {
    let address: IpAddr = address_from(if bytes.len() == 16 { bytes.get(4..8)? } else { bytes.get(8..24)? })?;
    Some(Endpoint { address, port: u16::from_be_bytes([bytes[2], bytes[3]]) })
}

fn prefix(bytes: &[u8]) -> Option<IpNet> {
    let [length] = Attributes(bytes).array(WGALLOWEDIP_A_CIDR_MASK)?;
    IpNet::new(address_from(Attributes(bytes).bytes(WGALLOWEDIP_A_IPADDR)?)?, length).ok()
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn message(device: &[u8], peers: &[Vec<u8>]) -> Vec<u8> {
        let peers: Vec<_> = peers.iter().flat_map(|peer| attribute(0, peer)).collect();
        [&GET_DEVICE[..], device, &attribute(WGDEVICE_A_PEERS, &peers)].concat()
    }

    fn allowing(third_byte: u8) -> Vec<u8> {
        let prefix =
            [attribute(WGALLOWEDIP_A_IPADDR, &[10, 0, third_byte, 0]), attribute(WGALLOWEDIP_A_CIDR_MASK, &[24])];
        attribute(WGPEER_A_ALLOWEDIPS, &attribute(0, &prefix.concat()))
    }

    #[test]
    fn a_peer_that_is_split_over_two_messages_is_one_peer() {
        let whole = |third_byte| [attribute(WGPEER_A_RX_BYTES, &[0; 8]), allowing(third_byte)].concat();
        let first = message(&attribute(WGDEVICE_A_LISTEN_PORT, &7u16.to_ne_bytes()), &[whole(1)]);
        let second = message(&[], &[allowing(2), whole(3)]);
        let peers = join(IfIndex(1), vec![Part::parse(&first), Part::parse(&second)]);
        let found: Vec<_> = peers.iter().map(|peer| (peer.listen_port, peer.allowed.len())).collect();
        assert_eq!(found, [(7, 2), (7, 1)]);
    }

    proptest! {
        #![proptest_config(podpath_model::seeded!())]

        #[test]
        fn only_a_socket_address_is_an_endpoint(bytes in proptest::collection::vec(any::<u8>(), 0..29)) {
            let peer = &Part::parse(&message(&[], &[attribute(WGPEER_A_ENDPOINT, &bytes)])).peers[0];
            prop_assert_eq!(peer.endpoint.is_some(), bytes.len() == 16 || bytes.len() >= 24);
        }
    }
}
