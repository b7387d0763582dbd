//! Tells lost packets from the many that healthy traffic frees through the same tracepoint.

use podpath_model::{Content, NodeState, PacketEvent, Point, Protocol};

use super::drop_kind::{DropKind, reason};

/// The packet reached the protocol it was meant for, which had no use for it: a duplicate, or a late one. If TCP does
/// mind, it answers with a reset or goes unanswered, and that is what gets reported.
pub fn was_consumed(event: &PacketEvent) -> bool {
    let Point::Drop(site) = &event.point else { return false };
    let kind = DropKind::of(site);
    match event.packet.content {
        Content::Tcp(segment) => match kind {
            DropKind::NoSocket => !segment.opens(),
            DropKind::SocketDeclined
            | DropKind::ReceiveBufferFull
            | DropKind::ProtocolMemory
            | DropKind::TcpLookup
            | DropKind::TcpDiscard => true,
            _ => site.in_socket && reason(site).is_none(),
        },
        Content::Udp => kind == DropKind::SocketDeclined,
        _ => matches!(kind, DropKind::NoSocket | DropKind::Icmp),
    }
}

/// A later fragment is also freed with the packet that it has been made part of, which has an event of its own.
pub fn is_spent_fragment(event: &PacketEvent) -> bool {
    use DropKind::{Netfilter, Netkit, OpenVswitch, Qdisc, TcEgress, TcIngress};
    matches!(event.packet.content, Content::Fragment { .. })
        && !matches!(DropKind::at(event), Some(TcIngress | TcEgress | Netkit | OpenVswitch | Netfilter | Qdisc))
}

/// Whether the kernel freed the packet without losing anything.
pub fn is_harmless(event: &PacketEvent) -> bool {
    DropKind::at(event) == Some(DropKind::SpareCopy) || was_consumed(event) || is_spent_fragment(event)
}

/// Whether TCP found no socket for the packet, as far as a kernel without drop reasons tells.
pub fn found_no_tcp_socket(event: &PacketEvent) -> bool {
    event.packet.segment().is_some() && matches!(DropKind::at(event), Some(DropKind::NoSocket | DropKind::TcpLookup))
}

/// The packet was freed for no known reason, in mid-connection or by an unknown function. That was a loss only if
/// the data is retransmitted, or no answer comes.
pub fn is_doubtful(event: &PacketEvent) -> bool {
    let Point::Drop(site) = &event.point else { return false };
    let is_mid_connection = event.packet.segment().is_some_and(|segment| !segment.syn);
    reason(site).is_none() && (is_mid_connection || site.function.is_none())
}

/// A router turned TCP data away as too large, and its ICMP error makes the sender cut the data smaller. That has
/// failed only if the data comes again and is still too large.
pub fn starts_mtu_discovery(event: &PacketEvent, state: &NodeState) -> bool {
    let Point::Drop(site) = &event.point else { return false };
    let is_too_big = match DropKind::of(site) {
        DropKind::TooBig => true,
        DropKind::Forwarding if site.reason.is_none() && event.packet.ttl > 1 => {
            let way_out = event.netns.zip(event.routed_to).and_then(|(netns, device)| state.link(netns, device));
            way_out.is_some_and(|link| event.packet.wire_length() > link.mtu)
        }
        _ => false,
    };
    is_too_big && event.packet.segment().is_some_and(|segment| !segment.syn) && event.packet.payload > 0
}

/// Losing this packet breaks nothing: the connection is ending, or the answer came after its socket closed.
pub fn is_dispensable(event: &PacketEvent, is_reply: bool) -> bool {
    let (packet, kind) = (&event.packet, DropKind::at(event));
    match packet.content {
        Content::Tcp(segment) => {
            // Conntrack forgets a closed connection, and kube-proxy drops what conntrack does not know.
            let is_stray_ack = !segment.syn && event.conntrack.is_none() && kind == Some(DropKind::Netfilter);
            segment.rst || packet.payload == 0 && (segment.fin || is_stray_ack)
        }
        Content::IcmpError(_) => true,
        _ => is_reply && packet.tuple.protocol == Protocol::Udp && kind == Some(DropKind::NoSocket),
    }
}
