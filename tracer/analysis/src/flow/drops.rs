//! Tells lost packets from the many that healthy traffic frees through the same tracepoint.

use podpath_model::{Content, DropSite, PacketEvent, Point, Protocol};

/// Why a packet was dropped, by the kernel's name for it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Reason<'a> {
    pub name: &'a str,
    /// The kernel gave none, and the place implies this one.
    pub inferred: bool,
}

pub fn reason(site: &DropSite) -> Option<Reason<'_>> {
    if let Some(name) = &site.reason {
        return Some(Reason { name, inferred: false });
    }
    // The callers are listed too, since compilers inline the functions that free.
    let name = match site.function.as_deref().unwrap_or_default() {
        "" | "ip_rcv_core" | "ip_rcv" | "ip_list_rcv" | "ip6_rcv_core" | "ipv6_rcv" | "ipv6_list_rcv"
            if site.other_host =>
        {
            "OTHERHOST"
        }
        "nf_hook_slow" | "nft_do_chain" => "NETFILTER_DROP",
        "neigh_invalidate" | "arp_error_report" | "ndisc_error_report" => "NEIGH_FAILED",
        "__neigh_event_send" => "NEIGH_QUEUEFULL",
        "__udp4_lib_rcv" | "__udp6_lib_rcv" => "NO_SOCKET",
        "udp_queue_rcv_one_skb" | "udpv6_queue_rcv_one_skb" => "SOCKET_RCVBUFF",
        "enqueue_to_backlog" => "CPU_BACKLOG",
        "sch_handle_ingress" | "__netif_receive_skb_core" if !site.other_host => "TC_INGRESS",
        "sch_handle_egress" => "TC_EGRESS",
        _ => return None,
    };
    Some(Reason { name, inferred: true })
}

fn site_of(event: &PacketEvent) -> Option<(&DropSite, &str, &str)> {
    let Point::Drop(site) = &event.point else { return None };
    Some((site, reason(site).map_or("", |reason| reason.name), site.function.as_deref().unwrap_or_default()))
}

/// A sniffer's clone, a piece that GRO merged into another packet, or what was left in a socket that closed. It says
/// nothing about the packet's way.
pub fn is_spare_copy(event: &PacketEvent) -> bool {
    const FUNCTIONS: [&str; 11] = [
        "skb_release_data",
        "packet_",
        "tpacket_",
        "raw_",
        "rawv6_",
        "skb_queue_purge",
        "skb_rbtree_purge",
        "sk_stream_kill_queues",
        "inet_sock_destruct",
        "udp_destruct",
        "udpv6_destruct",
    ];
    site_of(event).is_some_and(|(_, reason, function)| {
        matches!(reason, "QUEUE_PURGE" | "PACKET_SOCK_ERROR")
            || FUNCTIONS.iter().any(|start| function.starts_with(start))
    })
}

/// The packet reached the protocol it was meant for, which had no use for it: a duplicate, or a late one. If TCP does
/// mind, it answers with a reset or goes unanswered, and that is what gets reported.
pub fn was_consumed(event: &PacketEvent) -> bool {
    const TCP_FAULTS: [&str; 6] =
        ["TCP_CSUM", "TCP_MD5", "TCP_AO", "TCP_AUTH_HDR", "TCP_MINTTL", "TCP_LISTEN_OVERFLOW"];
    let Some((site, reason, function)) = site_of(event) else { return false };
    let packet = &event.packet;
    match packet.content {
        Content::Tcp(segment) => match reason {
            "NO_SOCKET" => !segment.opens(),
            "SOCKET_BACKLOG" | "SOCKET_FILTER" | "SOCKET_CLOSE" | "SOCKET_RCVBUFF" | "PROTO_MEM" => true,
            "" => site.in_socket || function.starts_with("tcp_"),
            _ => reason.starts_with("TCP_") && !TCP_FAULTS.iter().any(|start| reason.starts_with(start)),
        },
        Content::Udp => matches!(reason, "SOCKET_FILTER" | "SOCKET_CLOSE"),
        _ => reason == "NO_SOCKET" || ["icmp_", "icmpv6_", "ping_"].iter().any(|start| function.starts_with(start)),
    }
}

/// A free that is no loss, whatever else the flow does.
pub fn is_harmless(event: &PacketEvent) -> bool {
    is_spare_copy(event) || was_consumed(event)
}

/// As far as a kernel without reasons tells.
pub fn found_no_tcp_socket(event: &PacketEvent) -> bool {
    let is_lookup = |(_, reason, function)| {
        reason == "NO_SOCKET" || matches!((reason, function), ("", "tcp_v4_rcv" | "tcp_v6_rcv"))
    };
    event.packet.segment().is_some() && site_of(event).is_some_and(is_lookup)
}

pub fn has_reason(event: &PacketEvent, name: &str) -> bool {
    site_of(event).is_some_and(|(_, reason, _)| reason == name)
}

/// A free for no known reason, in mid-connection or at an unknown place. It was a loss only if the data is sent again
/// or the answer stays away.
pub fn is_doubtful(event: &PacketEvent) -> bool {
    let is_mid_connection = event.packet.segment().is_some_and(|segment| !segment.syn);
    site_of(event).is_some_and(|(_, reason, function)| reason.is_empty() && (is_mid_connection || function.is_empty()))
}

/// The kernel gave neither a reason nor a place.
pub fn is_unexplained(event: &PacketEvent) -> bool {
    site_of(event).is_some_and(|(_, reason, function)| reason.is_empty() && function.is_empty())
}

/// Losing it breaks nothing: the connection is ending, or the answer came after its socket closed.
pub fn is_dispensable(event: &PacketEvent, is_reply: bool) -> bool {
    let packet = &event.packet;
    match packet.content {
        Content::Tcp(segment) => {
            // Conntrack forgets a closed connection, and kube-proxy drops what it does not know.
            let is_stray_ack = !segment.syn && event.conntrack.is_none() && has_reason(event, "NETFILTER_DROP");
            segment.rst || packet.payload == 0 && (segment.fin || is_stray_ack)
        }
        Content::IcmpError(_) => true,
        _ => is_reply && packet.tuple.protocol == Protocol::Udp && has_reason(event, "NO_SOCKET"),
    }
}
