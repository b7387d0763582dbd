//! Parses a link message. netlink-packet-route would reject the whole link if a newer kernel extended any attribute, so
//! this picks out the few that are needed.

use std::net::IpAddr;

use netlink_packet_route::link::{LinkFlags, LinkHeader};
use nix::libc;
use podpath_model::{IfIndex, Link, LinkKind, Mac, Peer, address_from};

use super::netlink::Attributes;

const IFLA_BRPORT_MODE: u16 = 4;
const IFLA_VXLAN_ID: u16 = 1;
const IFLA_VXLAN_LINK: u16 = 3;
const IFLA_VXLAN_LOCAL: u16 = 4;
const IFLA_VXLAN_PORT: u16 = 15;
const IFLA_VXLAN_LOCAL6: u16 = 17;
const IFLA_GENEVE_ID: u16 = 1;
const IFLA_GENEVE_PORT: u16 = 5;
const IFLA_IPTUN_LOCAL: u16 = 2;
const IFLA_IPTUN_REMOTE: u16 = 3;
const IFLA_IPTUN_COLLECT_METADATA: u16 = 19;
const IFLA_IPVLAN_MODE: u16 = 1;
const IPVLAN_MODE_L2: u16 = 0;

pub(super) fn link(payload: &[u8]) -> Option<Link> {
    let header = LinkHeader::parse(payload).inspect_err(|error| log::debug!("skipping a link: {error}")).ok()?;
    let attributes = Attributes(payload.get(16..)?);
    let info = attributes.nested(libc::IFLA_LINKINFO);
    let driver = info.text(libc::IFLA_INFO_KIND);
    let settings = info.nested(libc::IFLA_INFO_DATA);
    let kind = match &driver {
        Some(driver) => kind(driver, settings),
        None if header.flags.contains(LinkFlags::Loopback) => LinkKind::Loopback,
        None => LinkKind::Physical,
    };
    let nsid = attributes.array(libc::IFLA_LINK_NETNSID).map(i32::from_ne_bytes);
    // Old kernels leave the peer out when its index equals the link's own.
    let peer = Peer { nsid, index: index(attributes, libc::IFLA_LINK).unwrap_or(IfIndex(header.index)) };
    let parent = match kind {
        LinkKind::Vxlan { .. } => index(settings, IFLA_VXLAN_LINK),
        _ if kind.is_subinterface() => index(attributes, libc::IFLA_LINK),
        _ => None,
    };
    let local = match kind {
        LinkKind::Vxlan { .. } => address(settings, IFLA_VXLAN_LOCAL).or(address(settings, IFLA_VXLAN_LOCAL6)),
        LinkKind::Ipip { .. } => address(settings, IFLA_IPTUN_LOCAL),
        _ => None,
    };
    Some(Link {
        index: IfIndex(header.index),
        name: attributes.text(libc::IFLA_IFNAME)?,
        kind,
        mac: attributes.array(libc::IFLA_ADDRESS).map(Mac),
        up: header.flags.contains(LinkFlags::Up),
        mtu: attributes.array(libc::IFLA_MTU).map_or(0, u32::from_ne_bytes),
        hairpin: info.nested(libc::IFLA_INFO_SLAVE_DATA).array(IFLA_BRPORT_MODE) == Some([1]),
        master: index(attributes, libc::IFLA_MASTER),
        peer: matches!(kind, LinkKind::Veth | LinkKind::Netkit).then_some(peer),
        has_carrier: header.flags.contains(LinkFlags::LowerUp),
        parent: parent.filter(|_| nsid.is_none()),
        local,
        is_dummy: driver.as_deref() == Some("dummy"),
    })
}

fn kind(driver: &str, settings: Attributes) -> LinkKind {
    let port = |kind| settings.array(kind).map_or(0, u16::from_be_bytes);
    let vni = |kind| settings.array(kind).map(u32::from_ne_bytes).filter(|&vni| vni != 0);
    match driver {
        "veth" => LinkKind::Veth,
        "netkit" => LinkKind::Netkit,
        "bridge" => LinkKind::Bridge,
        "openvswitch" => LinkKind::OpenVswitch,
        "vxlan" => LinkKind::Vxlan { port: port(IFLA_VXLAN_PORT), vni: vni(IFLA_VXLAN_ID) },
        "geneve" => LinkKind::Geneve { port: port(IFLA_GENEVE_PORT), vni: vni(IFLA_GENEVE_ID) },
        "ipip" | "sit" | "ip6tnl" => LinkKind::Ipip {
            is_multipoint: address(settings, IFLA_IPTUN_REMOTE).is_none()
                && settings.bytes(IFLA_IPTUN_COLLECT_METADATA).is_none(),
        },
        "wireguard" => LinkKind::WireGuard,
        "xfrm" | "vti" | "vti6" => LinkKind::Xfrm,
        "bond" | "team" => LinkKind::Bond,
        "vlan" => LinkKind::Vlan,
        "macvlan" | "macvtap" => LinkKind::Macvlan,
        "ipvlan" | "ipvtap" => {
            LinkKind::Ipvlan { is_routed: settings.array(IFLA_IPVLAN_MODE) != Some(IPVLAN_MODE_L2.to_ne_bytes()) }
        }
        // These NICs have a kind, because they are configured through netlink.
        "ipoib" | "dsa" => LinkKind::Physical,
        _ => LinkKind::Other,
    }
}

fn index(attributes: Attributes, kind: u16) -> Option<IfIndex> {
    IfIndex::new(u32::from_ne_bytes(attributes.array(kind)?))
}

/// `None` for "any".
fn address(attributes: Attributes, kind: u16) -> Option<IpAddr> {
    address_from(attributes.bytes(kind)?).filter(|address| !address.is_unspecified())
}
