//! Reads a namespace's links, addresses, neighbours, rules and routes.

use std::{
    io,
    net::{IpAddr, Ipv4Addr, Ipv6Addr},
    os::fd::{AsFd, AsRawFd},
};

use ipnet::IpNet;
use netlink_packet_core::{Emitable, Parseable};
use netlink_packet_route::{
    AddressFamily,
    address::{AddressAttribute, AddressMessage},
    neighbour::{NeighbourAddress, NeighbourAttribute, NeighbourHeader, NeighbourMessage, NeighbourState},
    neighbour_table::{NeighbourTableAttribute, NeighbourTableMessage},
    nsid::{NsidAttribute, NsidMessage},
    route::{RouteAddress, RouteAttribute, RouteFlags, RouteMessage, RouteNextHopFlags, RouteType, RouteVia},
    rule::{self, RuleAttribute, RuleFlags, RuleMessage},
};
use netlink_sys::protocols::NETLINK_ROUTE;
use nix::libc;
use podpath_model::*;

use super::{
    NetnsHandle,
    error::{cannot_read, unknown_format},
    links::link,
    netlink::{Attributes, Netlink, attribute},
    wireguard_peers,
};

/// A routing socket. It keeps its namespace alive, so one in a pod is closed after a single read.
pub struct Routing(pub(super) Netlink);

impl Routing {
    /// Opens it in the calling thread's namespace.
    pub fn open() -> io::Result<Self> {
        Netlink::open(NETLINK_ROUTE).map(Self).map_err(cannot_read("routing netlink"))
    }

    pub fn read(&self, id: NetnsId) -> io::Result<Netns> {
        let resolved = |payload: &[u8]| neighbour(payload)?.entry;
        let mut netns = Netns {
            id,
            links: self.links()?,
            addresses: self.0.dump(libc::RTM_GETADDR, &[0; 8], address).map_err(cannot_read("the addresses"))?,
            neighbours: self.0.dump(libc::RTM_GETNEIGH, &[0; 12], resolved).map_err(cannot_read("the neighbours"))?,
            rules: self.0.dump(libc::RTM_GETRULE, &[0; 12], rule).map_err(cannot_read("the routing rules"))?,
            routes: self.0.dump(libc::RTM_GETROUTE, &[0; 12], route).map_err(cannot_read("the routes"))?,
            fdb: None,
            wireguard_peers: Reading::NotAsked,
        };
        // The kernel lists these in hash order, which would make equal states differ.
        netns.links.sort_by_key(|link| link.index);
        netns.neighbours.sort_by_key(|neighbour| (neighbour.device, neighbour.address));
        Ok(netns)
    }

    /// As [`Self::read`], with the forwarding entries of VXLAN devices and the peers of WireGuard ones.
    pub fn read_node(&self, id: NetnsId) -> io::Result<Netns> {
        let mut node = self.read(id)?;
        let mut fdb = Vec::new();
        if node.links.iter().any(|link| matches!(link.kind, LinkKind::Vxlan { .. })) {
            let mut request = NeighbourMessage::default();
            request.header.family = AddressFamily::Bridge;
            let entries = self.0.dump(libc::RTM_GETNEIGH, &emit(&request), fdb_entry);
            fdb = entries.map_err(cannot_read("the VXLAN forwarding entries"))?;
            fdb.sort_by_key(|entry| (entry.device, entry.mac.0, entry.remote));
        }
        node.fdb = Some(fdb);
        node.wireguard_peers = wireguard_peers(&node.links);
        Ok(node)
    }

    pub fn links(&self) -> io::Result<Vec<Link>> {
        // Statistics can cost a call into a NIC's firmware.
        const RTEXT_FILTER_SKIP_STATS: u32 = 1 << 3;
        let request = [&[0; 16], &attribute(libc::IFLA_EXT_MASK, &RTEXT_FILTER_SKIP_STATS.to_ne_bytes())[..]].concat();
        self.0.dump(libc::RTM_GETLINK, &request, link).map_err(cannot_read("the network devices"))
    }

    /// The neighbours that the kernel is asking for, or has given up on.
    pub fn silent_neighbours(&self) -> io::Result<Vec<(IfIndex, IpAddr)>> {
        let silent = |payload: &[u8]| neighbour(payload).filter(|it| it.is_silent).map(|it| (it.device, it.address));
        let mut all = self.0.dump(libc::RTM_GETNEIGH, &[0; 12], silent).map_err(cannot_read("the neighbours"))?;
        all.sort_unstable();
        Ok(all)
    }

    /// The IPv4 and the IPv6 table, which all namespaces share. Their sysctls exist only in the first namespace, but
    /// netlink shows them in any.
    pub fn neighbour_tables(&self) -> io::Result<[Option<TableUse>; 2]> {
        let read = |family| {
            let mut request = NeighbourTableMessage::default();
            request.header.family = family;
            let messages = self.0.dump(libc::RTM_GETNEIGHTBL, &emit(&request), |payload| Some(table_use(payload)))?;
            // The table comes first, and then its settings for each device. A disabled family has no messages.
            messages.first().map(|table| table.ok_or_else(unknown_format)).transpose()
        };
        let tables = read(AddressFamily::Inet).and_then(|ipv4| Ok([ipv4, read(AddressFamily::Inet6)?]));
        tables.map_err(cannot_read("the neighbour tables' sizes"))
    }

    /// The nsid by which this namespace knows another, if it has one. Asking does not assign one.
    pub fn nsid_of(&self, other: &NetnsHandle) -> io::Result<Option<i32>> {
        let mut request = NsidMessage::default();
        request.attributes.push(NsidAttribute::Fd(other.as_fd().as_raw_fd().cast_unsigned()));
        let nsid = self.0.get(libc::RTM_GETNSID, &emit(&request), nsid).map_err(cannot_read("a namespace's nsid"))?;
        Ok((nsid >= 0).then_some(nsid))
    }
}

fn emit(message: &impl Emitable) -> Vec<u8> {
    let mut bytes = vec![0; message.buffer_len()];
    message.emit(&mut bytes);
    bytes
}

fn table_use(payload: &[u8]) -> Option<TableUse> {
    let (mut entries, mut limit) = (None, None);
    for attribute in parse::<NeighbourTableMessage>(payload)?.attributes {
        match attribute {
            NeighbourTableAttribute::Config(config) => entries = Some(config.entries),
            NeighbourTableAttribute::Threshold3(threshold) => limit = Some(threshold),
            _ => {}
        }
    }
    Some(TableUse { entries: entries?.into(), limit: limit?.into() })
}

fn nsid(payload: &[u8]) -> Option<i32> {
    parse::<NsidMessage>(payload)?.attributes.into_iter().find_map(|attribute| match attribute {
        NsidAttribute::Id(nsid) => Some(nsid),
        _ => None,
    })
}

fn parse<T: Parseable<[u8]>>(payload: &[u8]) -> Option<T> {
    T::parse(payload).inspect_err(|error| log::debug!("skipping a netlink message: {error}")).ok()
}

fn address(payload: &[u8]) -> Option<LinkAddress> {
    let message: AddressMessage = parse(payload)?;
    let (mut local, mut peer) = (None, None);
    for attribute in message.attributes {
        match attribute {
            AddressAttribute::Local(address) => local = Some(address),
            AddressAttribute::Address(address) => peer = Some(address),
            _ => {}
        }
    }
    let address = IpNet::new(local.or(peer)?, message.header.prefix_len).ok()?;
    Some(LinkAddress { device: IfIndex(message.header.index), address })
}

/// A neighbour entry in any state.
pub struct NeighbourStatus {
    pub device: IfIndex,
    pub address: IpAddr,
    /// `None` while it is unresolved.
    pub entry: Option<Neighbour>,
    /// It has been asked for, and has not answered.
    pub is_silent: bool,
}

pub(super) fn neighbour(payload: &[u8]) -> Option<NeighbourStatus> {
    let message: NeighbourMessage = parse(payload)?;
    let (mut address, mut mac) = (None, None);
    for attribute in message.attributes {
        match attribute {
            NeighbourAttribute::Destination(NeighbourAddress::Inet(v4)) => address = Some(v4.into()),
            NeighbourAttribute::Destination(NeighbourAddress::Inet6(v6)) => address = Some(v6.into()),
            NeighbourAttribute::LinkLayerAddress(bytes) => mac = bytes.try_into().ok().map(Mac),
            _ => {}
        }
    }
    let (device, address, state) = (IfIndex(message.header.ifindex), address?, message.header.state);
    let permanent = state == NeighbourState::Permanent;
    let entry = mac.filter(|_| state != NeighbourState::Noarp).map(|mac| Neighbour { device, address, mac, permanent });
    let is_silent = matches!(state, NeighbourState::Incomplete | NeighbourState::Failed);
    Some(NeighbourStatus { device, address, entry, is_silent })
}

/// `None` for any other neighbour message. A bridge's own entries have no remote address.
pub(super) fn fdb_entry(payload: &[u8]) -> Option<FdbEntry> {
    let header = NeighbourHeader::parse(payload).ok().filter(|header| header.family == AddressFamily::Bridge)?;
    let attributes = Attributes(payload.get(12..)?);
    Some(FdbEntry {
        device: IfIndex(header.ifindex),
        mac: Mac(attributes.array(libc::NDA_LLADDR)?),
        remote: address_from(attributes.bytes(libc::NDA_DST)?)?,
    })
}

/// The prefix that holds every address of the family, or `None` for families other than IPv4 and IPv6.
fn any_address(family: AddressFamily) -> Option<IpNet> {
    match family {
        AddressFamily::Inet => IpNet::new(Ipv4Addr::UNSPECIFIED.into(), 0).ok(),
        AddressFamily::Inet6 => IpNet::new(Ipv6Addr::UNSPECIFIED.into(), 0).ok(),
        _ => None,
    }
}

pub(super) fn rule(payload: &[u8]) -> Option<Rule> {
    let RuleMessage { header, attributes, .. } = parse(payload)?;
    let (mut table, mut target, mut mark, mut mask) = (u32::from(header.table), 0, None, None);
    let mut rule = Rule::new(0, any_address(header.family)?, RuleAction::Continue);
    (rule.has_other_selectors, rule.inverted) = (header.tos != 0, header.flags.contains(RuleFlags::Invert));
    for attribute in attributes {
        match attribute {
            RuleAttribute::Priority(priority) => rule.priority = priority,
            RuleAttribute::Source(address) => rule.src = IpNet::new(address, header.src_len).ok()?,
            RuleAttribute::Destination(address) => rule.dst = IpNet::new(address, header.dst_len).ok(),
            RuleAttribute::FwMark(value) => mark = Some(value),
            RuleAttribute::FwMask(value) => mask = Some(value),
            RuleAttribute::Iifname(name) => rule.ingress = Some(name),
            RuleAttribute::IpProtocol(protocol) => rule.protocol = Some(protocol.into()),
            RuleAttribute::SourcePortRange(ports) => rule.src_ports = Some(ports.start..=ports.end),
            RuleAttribute::DestinationPortRange(ports) => rule.dst_ports = Some(ports.start..=ports.end),
            RuleAttribute::SuppressPrefixLen(length) => rule.suppress_prefix = length.try_into().ok(),
            RuleAttribute::Table(id) => table = id,
            RuleAttribute::Goto(priority) => target = priority,
            RuleAttribute::Oifname(_)
            | RuleAttribute::UidRange(_)
            | RuleAttribute::TunId(_)
            | RuleAttribute::L3MDev(true) => {
                rule.has_other_selectors = true;
            }
            _ => {}
        }
    }
    rule.mark = (mark.is_some() || mask.is_some()).then(|| (mark.unwrap_or(0), mask.unwrap_or(u32::MAX)));
    rule.action = match header.action {
        rule::RuleAction::ToTable => RuleAction::Lookup(TableId(table)),
        rule::RuleAction::Goto => RuleAction::Goto(target),
        rule::RuleAction::Blackhole => RuleAction::Reject(Rejection::Blackhole),
        rule::RuleAction::Unreachable => RuleAction::Reject(Rejection::Unreachable),
        rule::RuleAction::Prohibit => RuleAction::Reject(Rejection::Prohibit),
        _ => RuleAction::Continue,
    };
    Some(rule)
}

pub(super) fn route(payload: &[u8]) -> Option<Route> {
    let RouteMessage { header, attributes, .. } = parse(payload)?;
    // Entries of the path MTU cache are not routes.
    if header.flags.bits() & libc::RTM_F_CLONED != 0 {
        return None;
    }
    let kind = match header.kind {
        RouteType::Unicast => RouteKind::Unicast,
        RouteType::Local => RouteKind::Local,
        RouteType::Throw => RouteKind::Throw,
        RouteType::BlackHole => RouteKind::Reject(Rejection::Blackhole),
        RouteType::Unreachable => RouteKind::Reject(Rejection::Unreachable),
        RouteType::Prohibit => RouteKind::Reject(Rejection::Prohibit),
        _ => return None,
    };
    let (table, dst) = (TableId(header.table.into()), any_address(header.address_family)?);
    let is_onlink = header.flags.contains(RouteFlags::Onlink);
    let mut route =
        Route { table, dst, metric: 0, kind, next_hops: Vec::new(), protocol: header.protocol.into(), is_onlink };
    let next_hop =
        |device, attributes: &[_]| NextHop { device: IfIndex(device), gateway: attributes.iter().find_map(gateway) };
    for attribute in &attributes {
        match attribute {
            RouteAttribute::Table(id) => route.table = TableId(*id),
            RouteAttribute::Priority(metric) => route.metric = *metric,
            RouteAttribute::Destination(dst) => {
                route.dst = IpNet::new(ip(dst)?, header.destination_prefix_length).ok()?
            }
            RouteAttribute::Oif(device) => route.next_hops = vec![next_hop(*device, &attributes)],
            RouteAttribute::MultiPath(hops) => {
                route.next_hops = hops.iter().map(|hop| next_hop(hop.interface_index, &hop.attributes)).collect();
                route.is_onlink = hops.iter().any(|hop| hop.flags.contains(RouteNextHopFlags::Onlink));
            }
            _ => {}
        }
    }
    Some(route)
}

fn gateway(attribute: &RouteAttribute) -> Option<IpAddr> {
    match attribute {
        RouteAttribute::Gateway(address) => ip(address),
        RouteAttribute::Via(RouteVia::Inet6(v6)) => Some((*v6).into()),
        _ => None,
    }
}

fn ip(address: &RouteAddress) -> Option<IpAddr> {
    match address {
        RouteAddress::Inet(v4) => Some((*v4).into()),
        RouteAddress::Inet6(v6) => Some((*v6).into()),
        _ => None,
    }
}
