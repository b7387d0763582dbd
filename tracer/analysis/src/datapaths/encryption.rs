//! WireGuard and IPsec. An encrypted packet that cannot be tied to its plaintext belongs to a flow between the nodes.

use podpath_model::{
    Encapsulation, Endpoint, IfIndex, LinkKind, NodeState, Point, Protocol, RouteKey, Time, Tunnel, WireGuardPeer,
};

use crate::{
    FailedPacket, Finding, Hop, Note, PacketKind,
    case::Case,
    explain,
    flow::{Direction, End, FailureKind, Flow, Flows},
    route::{Query, Router},
};

const ESP_IN_UDP_PORT: u16 = 4500;

/// The encrypted packet that an unanswered one left as, or would have left as.
pub fn outer_packet(case: &Case) -> Option<Tunnel> {
    let outer = case.last().packet.tunnel.filter(|_| case.failure.path.end == End::Left);
    let encrypted = outer.filter(|outer| outer.encapsulation.is_encrypted()).or_else(|| awaiting_handshake(case));
    encrypted.filter(|_| case.failure.kind == FailureKind::Unanswered)
}

/// The outer packet for one that was last seen entering a WireGuard device, which holds it until it has a session.
pub fn awaiting_handshake(case: &Case) -> Option<Tunnel> {
    let (node, last) = (&case.state.node, case.last());
    let is_sent = case.ended_in_node() && matches!(last.point, Point::Transmit(_));
    let device = node.link(last.device?).filter(|link| is_sent && link.kind == LinkKind::WireGuard)?;
    let peer = node.wireguard_peer(device.index, last.packet.wire_ends().1)?;
    let (dst, query) = (peer.endpoint?, query_for(peer)?);
    let exit = Router { netns: node, query, exit: None }.inferred().device?;
    let mut addresses = node.addresses.iter().filter(|held| held.device == exit.index).map(|held| held.address.addr());
    let address = addresses.find(|own| own.is_ipv4() == dst.address.is_ipv4())?;
    Some(Tunnel::new(Encapsulation::WireGuard, Endpoint { address, port: peer.listen_port }, dst))
}

/// The route lookup for the outer packets to a peer.
pub fn query_for(peer: &WireGuardPeer) -> Option<Query> {
    let Endpoint { address: dst, port } = peer.endpoint?;
    let src = crate::AddressFamily::of(dst).anywhere();
    let key = RouteKey { src, dst, mark: peer.mark, ingress: IfIndex::LOOPBACK };
    Some(Query { key, protocol: Protocol::Udp, ports: (peer.listen_port, port) })
}

/// Whether the flow's packets are those of the node's WireGuard or IPsec.
pub fn is_outer_flow(state: &NodeState, flow: &Flow) -> bool {
    let is_own = |end: Endpoint| {
        let mut peers = state.node.wireguard_peers.items();
        (end.port == ESP_IN_UDP_PORT || peers.any(|peer| peer.listen_port == end.port)) && state.node.owns(end.address)
    };
    match flow.tuple.protocol {
        Protocol::Udp => is_own(flow.tuple.src) || is_own(flow.tuple.dst),
        protocol => protocol == Protocol::Esp,
    }
}

/// Whether a node has seen an outer packet like this one since then.
pub fn was_seen(flows: &Flows, outer: Tunnel, since: Time) -> bool {
    let side = flows.find(outer.tuple()).and_then(|(id, direction)| Some(flows.get(id)?.side(direction)));
    side.is_some_and(|side| side.last_packet >= Some(since))
}

/// Makes the finding that of the outer flow, if this node has dropped packets of that flow since `since`. Returns the
/// hops of the dropped packet, with `direction` if it went the same way as `outer`.
pub fn blame_dropped_ciphertext(
    finding: &mut Finding,
    (state, flows): (&NodeState, &Flows),
    (outer, direction): (Tunnel, Direction),
    since: Time,
) -> Option<Vec<Hop>> {
    let (id, outer_direction) = flows.find(outer.tuple())?;
    let flow = flows.get(id)?;
    let failure = flow.active_failure().filter(|failure| {
        failure.kind == FailureKind::Dropped && flow.side(failure.direction).last_packet >= Some(since)
    })?;
    let dropped = explain::failure(Case::new(state, flows, flow, failure));
    let (from, to) = failure.path.last().packet.wire_ends();
    let note = Note::DroppedCiphertext { encapsulation: outer.encapsulation, from, to };
    let direction = if failure.direction == outer_direction { direction } else { direction.opposite() };
    let answer = dropped.packet.and_then(|packet| packet.answer);
    finding.packet = Some(FailedPacket { kind: PacketKind::Encrypted, direction, answer });
    finding.cause = dropped.cause;
    finding.verdict = dropped.verdict;
    finding.confidence = dropped.confidence;
    finding.culprit = dropped.culprit;
    finding.effect = dropped.effect;
    finding.notes = [dropped.notes, vec![note]].concat();
    finding.advice = dropped.advice;
    finding.evidence = dropped.evidence;
    finding.outcome = dropped.outcome;
    finding.node = dropped.node;
    finding.failed_reads = dropped.failed_reads;
    finding.ruled_out.clear();
    let own_hops = dropped.hops.into_iter().filter(|hop| hop.direction == failure.direction);
    Some(own_hops.map(|hop| Hop { direction, ..hop }).collect())
}
