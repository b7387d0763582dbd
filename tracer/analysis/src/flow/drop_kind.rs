//! Interprets the kernel's drop reasons and function names.

use std::sync::Arc;

use podpath_model::{DropSite, PacketEvent, Point};

use crate::Basis;

/// What part of the kernel freed a packet, and why, as far as its reason or else its function tells.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum DropKind {
    /// See [`DropSite::frees_spare_copy`].
    SpareCopy,
    /// The frame was for another MAC.
    OtherHost,
    CpuBacklog,
    TcIngress,
    TcEgress,
    Netfilter,
    Checksum,
    UdpChecksum,
    /// Its headers are cut short or make no sense.
    Malformed,
    UnknownProtocol,
    /// A unicast packet in a multicast or broadcast frame.
    UnicastInMulticastFrame,
    Xdp,
    CgroupProgram,
    SecurityModule,
    /// A tc filter points to a chain that is missing, or classifies in circles.
    TcMisconfigured,
    IpsecPolicy,
    /// An ESP packet has no state, fails its integrity check or is a replay.
    IpsecReceive,
    /// WireGuard has no peer for it, or no address for that peer.
    WireGuardTransmit,
    Ipv6Disabled,
    NoMemory,
    Fragments,

    NoRoute,
    NotForwarding,
    ReversePath,
    /// Its source is one of the receiver's own addresses.
    LocalSource,
    /// Its source or destination is an address that no packet may have, such as 0.0.0.0.
    MartianAddress,
    /// It has an address in 127.0.0.0/8, on a device other than `lo`.
    LoopbackAddress,
    /// Input routing, on a kernel that does not say whether it was the route, forwarding or the source.
    InputRouting,
    /// A route that discards packets, on a kernel that gives no reason.
    RejectingRoute,
    /// Forwarding, which refuses a packet whose TTL has run out or that is too large.
    Forwarding,
    TooBig,
    NeighbourUnresolved,
    NeighbourTableFull,
    /// The step that makes a neighbour entry, on a kernel that gives no reason.
    NeighbourOutput,
    Qdisc,
    /// The transmit path, on a kernel that gives no reason.
    Transmit,
    /// A veth would not pass it to its other end.
    VethPeer,
    /// A netkit device's program or policy, or its other end is down.
    Netkit,
    /// A bridge or tunnel had nowhere to send it.
    NoTransmitTarget,
    TunnelReceive,
    /// The outer packet has a congestion mark that the inner one cannot take.
    TunnelEcn,
    /// A tunnel that gets its destination from each packet's metadata got none.
    TunnelMetadata,
    /// A bridge or tunnel does not take the frame's source MAC.
    SourceMac,
    BridgePortBlocked,
    DeviceNotReady,
    DeviceRingFull,
    /// Devices that are stacked on each other passed it round in a circle.
    DeviceLoop,
    TapFilter,
    /// Its checksum could not be filled in, or it could not be cut into segments.
    Offload,
    OpenVswitch,

    NoSocket,
    ReceiveBufferFull,
    /// All sockets of the protocol together have reached its memory limit.
    ProtocolMemory,
    /// The socket's backlog, its filter, or its being closed.
    SocketDeclined,
    /// TCP's socket lookup, on a kernel that gives no reason.
    TcpLookup,
    /// TCP had no use for it: a duplicate, or a late packet.
    TcpDiscard,
    /// Its MD5 or TCP-AO signature is wrong, missing or unexpected.
    TcpSignature,
    TcpMinimumTtl,
    ListenOverflow,
    /// UDP's receive path, on a kernel that gives no reason.
    UdpReceive,
    Icmp,

    Other,
    /// The kernel gave neither a reason nor a function.
    Unexplained,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct DropDetails {
    pub kind: DropKind,
    /// The kernel's name for the reason, less `SKB_DROP_REASON_`.
    pub reason: Option<Arc<str>>,
    /// `Inferred` if the kernel gave no reason, and the function implies this one.
    pub reason_basis: Basis,
    pub function: Option<Arc<str>>,
}

impl DropDetails {
    pub fn of(site: &DropSite) -> Self {
        let implied = implied_reason(site);
        Self {
            kind: DropKind::of(site),
            reason: site.reason.clone().or(implied.map(Arc::from)),
            reason_basis: if implied.is_some() { Basis::Inferred } else { Basis::Observed },
            function: site.function.clone(),
        }
    }
}

impl DropKind {
    /// `None` unless the event is a drop.
    pub fn at(event: &PacketEvent) -> Option<Self> {
        if let Point::Drop(site) = &event.point { Some(Self::of(site)) } else { None }
    }

    pub fn of(site: &DropSite) -> Self {
        if site.frees_spare_copy() {
            return Self::SpareCopy;
        }
        if site.purges_failed_neighbour() {
            return Self::NeighbourUnresolved;
        }
        let function = site.function.as_deref().unwrap_or_default();
        if starts_with_any(function, &["icmp_", "icmpv6_", "ping_"]) {
            return Self::Icmp;
        }
        reason(site).map_or_else(|| Self::by_function(function), Self::by_reason)
    }

    fn by_reason(reason: &str) -> Self {
        match reason {
            "OTHERHOST" => Self::OtherHost,
            "CPU_BACKLOG" | "MACVLAN_BROADCAST_BACKLOG" | "IPVLAN_MULTICAST_BACKLOG" => Self::CpuBacklog,
            "TC_INGRESS" => Self::TcIngress,
            "TC_EGRESS" => Self::TcEgress,
            "NETFILTER_DROP" => Self::Netfilter,
            "TCP_CSUM" | "IP_CSUM" | "ICMP_CSUM" => Self::Checksum,
            "UDP_CSUM" => Self::UdpChecksum,
            "PKT_TOO_SMALL" | "HDR_TRUNC" | "DEV_HDR" | "IPV6_BAD_EXTHDR" | "IPV6_TOO_MANY_EXTHDRS" => Self::Malformed,
            "IP_NOPROTO" | "UNHANDLED_PROTO" | "INVALID_PROTO" => Self::UnknownProtocol,
            "UNICAST_IN_L2_MULTICAST" => Self::UnicastInMulticastFrame,
            "XDP" => Self::Xdp,
            "BPF_CGROUP_EGRESS" => Self::CgroupProgram,
            "SECURITY_HOOK" => Self::SecurityModule,
            "TC_COOKIE_ERROR" | "TC_CHAIN_NOTFOUND" | "TC_RECLASSIFY_LOOP" => Self::TcMisconfigured,
            "XFRM_POLICY" => Self::IpsecPolicy,
            "IPV6DISABLED" => Self::Ipv6Disabled,
            "NOMEM" | "PFMEMALLOC" | "NEIGH_HH_FILLFAIL" => Self::NoMemory,
            "DUP_FRAG" | "FRAG_REASM_TIMEOUT" | "FRAG_TOO_FAR" => Self::Fragments,
            "IP_LOCAL_SOURCE" => Self::LocalSource,
            "IP_INVALID_SOURCE" | "IP_INVALID_DEST" => Self::MartianAddress,
            "IP_LOCALNET" => Self::LoopbackAddress,
            "IP_INNOROUTES" | "IP_OUTNOROUTES" => Self::NoRoute,
            "IP_INADDRERRORS" => Self::NotForwarding,
            "IP_RPFILTER" => Self::ReversePath,
            "IP_INHDR" => Self::Forwarding,
            "PKT_TOO_BIG" => Self::TooBig,
            "NEIGH_FAILED" | "NEIGH_QUEUEFULL" | "NEIGH_DEAD" => Self::NeighbourUnresolved,
            "NEIGH_CREATEFAIL" => Self::NeighbourTableFull,
            "NO_TX_TARGET" => Self::NoTransmitTarget,
            "VXLAN_VNI_NOT_FOUND" | "VXLAN_INVALID_HDR" => Self::TunnelReceive,
            "IP_TUNNEL_ECN" => Self::TunnelEcn,
            "TUNNEL_TXINFO" => Self::TunnelMetadata,
            "MAC_INVALID_SOURCE" | "VXLAN_ENTRY_EXISTS" | "LOCAL_MAC" => Self::SourceMac,
            "BRIDGE_INGRESS_STP_STATE" => Self::BridgePortBlocked,
            "DEV_READY" => Self::DeviceNotReady,
            "FULL_RING" => Self::DeviceRingFull,
            "RECURSION_LIMIT" => Self::DeviceLoop,
            "TAP_FILTER" | "TAP_TXFILTER" => Self::TapFilter,
            "SKB_CSUM" | "SKB_GSO_SEG" | "SKB_BAD_GSO" => Self::Offload,
            "TCP_MINTTL" => Self::TcpMinimumTtl,
            "TCP_LISTEN_OVERFLOW" => Self::ListenOverflow,
            "NO_SOCKET" => Self::NoSocket,
            "SOCKET_RCVBUFF" => Self::ReceiveBufferFull,
            "PROTO_MEM" => Self::ProtocolMemory,
            "SOCKET_BACKLOG" | "SOCKET_FILTER" | "SOCKET_CLOSE" => Self::SocketDeclined,
            _ if starts_with_any(reason, &["QDISC_", "FQ_", "CAKE_"]) => Self::Qdisc,
            _ if starts_with_any(reason, &["TCP_MD5", "TCP_AO", "TCP_AUTH_HDR"]) => Self::TcpSignature,
            _ if starts_with_any(reason, &["OVS_", "OPENVSWITCH_"]) => Self::OpenVswitch,
            _ if reason.starts_with("TCP_") => Self::TcpDiscard,
            _ => Self::Other,
        }
    }

    /// Callers are listed too, since compilers inline the functions that free.
    fn by_function(function: &str) -> Self {
        match function {
            "" => Self::Unexplained,
            "ip_rcv_finish_core" | "ip_rcv_finish" | "ip_rcv" | "ip_sublist_rcv" | "br_nf_pre_routing_finish" => {
                Self::InputRouting
            }
            "ip_error" | "ip6_pkt_drop" | "dst_discard" | "dst_discard_out" => Self::RejectingRoute,
            "ip_forward" | "ip6_forward" => Self::Forwarding,
            "ip_finish_output2" | "ip6_finish_output2" => Self::NeighbourOutput,
            "__dev_queue_xmit" | "kfree_skb_list" => Self::Transmit,
            "__dev_forward_skb" | "__dev_forward_skb2" | "veth_xmit" => Self::VethPeer,
            "ip_expire" | "ip6_frag_expire" | "nf_ct_frag6_expire" => Self::Fragments,
            "xfrm_input" | "xfrm4_esp_rcv" | "xfrm6_esp_rcv" => Self::IpsecReceive,
            "xfrmi_xmit" => Self::IpsecPolicy,
            "wg_xmit" => Self::WireGuardTransmit,
            "netkit_xmit" => Self::Netkit,
            "vxlan_xmit" | "vxlan_xmit_one" => Self::NoTransmitTarget,
            "vxlan_rcv" | "geneve_udp_encap_recv" | "tunnel4_rcv" | "tunnel64_rcv" | "tunnel6_rcv" | "tunnel46_rcv" => {
                Self::TunnelReceive
            }
            "ip_protocol_deliver_rcu" => Self::UnknownProtocol,
            "tcp_v4_rcv" | "tcp_v6_rcv" => Self::TcpLookup,
            _ if starts_with_any(function, &["ovs_", "do_execute_actions"]) => Self::OpenVswitch,
            _ if function.starts_with("tcp_") => Self::TcpDiscard,
            _ if function.contains("fragment") => Self::TooBig,
            _ if function.contains("udp") => Self::UdpReceive,
            _ => Self::Other,
        }
    }
}

/// What became of a packet that a rule handed to a program in user space.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum QueueFate {
    /// No program reads the queue, or it is full.
    NotTaken,
    /// It was dropped on its way back from the program.
    Judged,
}

impl QueueFate {
    fn in_function(function: &str) -> Option<Self> {
        match function {
            "nf_queue" | "__nf_queue" => Some(Self::NotTaken),
            "nf_reinject" | "nfqnl_reinject" => Some(Self::Judged),
            _ => None,
        }
    }
}

pub fn queue_fate(event: &PacketEvent) -> Option<QueueFate> {
    let Point::Drop(site) = &event.point else { return None };
    QueueFate::in_function(site.function.as_deref()?)
}

/// The kernel's reason, or else the one that the function implies.
pub fn reason(site: &DropSite) -> Option<&str> {
    site.reason.as_deref().or_else(|| implied_reason(site))
}

/// For kernels before 5.17, and for the drops that later ones still give no reason for.
fn implied_reason(site: &DropSite) -> Option<&'static str> {
    if site.reason.is_some() {
        return None;
    }
    Some(match site.function.as_deref().unwrap_or_default() {
        "" | "ip_rcv_core" | "ip_rcv" | "ip_list_rcv" | "ip6_rcv_core" | "ipv6_rcv" | "ipv6_list_rcv"
            if site.other_host =>
        {
            "OTHERHOST"
        }
        "nf_hook_slow" | "nft_do_chain" => "NETFILTER_DROP",
        function if QueueFate::in_function(function).is_some() => "NETFILTER_DROP",
        "neigh_invalidate" | "arp_error_report" | "ndisc_error_report" => "NEIGH_FAILED",
        "__neigh_event_send" => "NEIGH_QUEUEFULL",
        "__udp4_lib_rcv" | "__udp6_lib_rcv" => "NO_SOCKET",
        "udp_queue_rcv_one_skb" | "udpv6_queue_rcv_one_skb" => "SOCKET_RCVBUFF",
        "enqueue_to_backlog" => "CPU_BACKLOG",
        "sch_handle_ingress" | "__netif_receive_skb_core" => "TC_INGRESS",
        "sch_handle_egress" => "TC_EGRESS",
        _ => return None,
    })
}

fn starts_with_any(text: &str, starts: &[&str]) -> bool {
    starts.iter().any(|start| text.starts_with(start))
}
