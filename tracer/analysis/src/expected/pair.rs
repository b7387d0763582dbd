//! What one node has on record about another, beside what that node really has.

use podpath_model::{Link, NodeState};

use super::{End, Namespaces, PeerRouting, RemoteLeg};
use crate::{
    Culprit,
    causes::{self, Diagnosed},
};

pub struct NodePair<'a> {
    pub near: &'a NodeState,
    /// `end.address` is on the far node.
    pub end: End,
    /// The near node's way there.
    pub leg: Option<RemoteLeg<'a>>,
    pub far: &'a NodeState,
    /// The far node's tunnel for pod traffic.
    pub far_tunnel: Option<&'a Link>,
}

/// The first condition that fails on the way from `near` to `end.address` on `far`, with the node that has the culprit.
pub fn first_disagreement<'a>(near: &'a NodeState, far: &'a NodeState, end: End) -> Option<(&'a NodeState, Diagnosed)> {
    let (near_namespaces, far_namespaces) = (Namespaces::of(near), Namespaces::of(far));
    let far_tunnel = PeerRouting::of(&far_namespaces, end.address).and_then(|peers| peers.tunnel);
    let pair = NodePair { near, end, leg: RemoteLeg::of(&near_namespaces, end), far, far_tunnel };
    let (cause, diagnosis) = causes::of_pair(&pair)?;
    let node = match &diagnosis.culprit {
        Culprit::MissingAddress { .. } | Culprit::TunnelSettings { .. } => far,
        Culprit::WrongAddress { place, .. } if *place == far.name => far,
        _ => near,
    };
    Some((node, (cause, diagnosis)))
}
