//! A packet's arrival at the far end of a pod's veth, which no probe sees while podpath only counts.

use std::sync::Arc;

use podpath_model::{Frame, LinkKind, NodeState, Observer, PacketEvent, Point};

/// The event that the receive tracepoint would have reported after this one.
pub fn unseen_after(sent: &PacketEvent, state: &NodeState) -> Option<Arc<PacketEvent>> {
    if !sent.while_counting || !matches!(sent.point, Point::Transmit(_)) {
        return None;
    }
    let (netns, device) = sent.netns.zip(sent.device)?;
    let far_end = state.far_end(netns, device).filter(|link| link.kind == LinkKind::Veth && link.up)?;
    // A pod's other veths lead elsewhere, and their peers' numbers mean nothing on the node.
    far_end.peer.filter(|peer| peer.index == device)?;
    let far_netns = if netns == state.node.id { state.pod_behind(device)?.netns? } else { state.node.id };
    Some(Arc::new(PacketEvent {
        point: Point::Receive(Observer::Inferred),
        netns: Some(far_netns),
        device: Some(far_end.index),
        followed: true,
        frame: sent.frame.zip(far_end.mac).map(|(frame, device)| Frame { device, ..frame }),
        // The kernel clears these as a packet changes namespace.
        conntrack: None,
        ingress: None,
        routed_to: None,
        mark: 0,
        counts: None,
        sender: None,
        ..sent.clone()
    }))
}

/// Whether the packet got there, going by the event that came next.
pub fn precedes(arrival: &PacketEvent, sent: &PacketEvent, next: &PacketEvent) -> bool {
    match next.point {
        Point::Receive(_) => (next.netns, next.device) != (arrival.netns, arrival.device),
        _ => next.netns != sent.netns,
    }
}
