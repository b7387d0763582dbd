//! IPsec by policies, with no device. A pod's traffic needs one policy to be encrypted, and another to be let in.

use podpath_model::{Endpoint, IfIndex, IpsecPolicy, Protocol, RouteKey, Tuple};

use crate::{HopStep, case::Case, expected::RemoteLeg, route::Query};

/// The policies that decide on a pod's traffic with an address elsewhere.
pub struct Policies<'a> {
    pub outgoing: Option<&'a IpsecPolicy>,
    pub incoming: Option<&'a IpsecPolicy>,
}

impl<'a> Policies<'a> {
    /// `None` where marks or devices pick the policies, as under Cilium: those of the two directions need not match.
    pub fn of(leg: &RemoteLeg<'a>) -> Option<Self> {
        let state = leg.namespaces.state;
        let ipsec = state.snapshot(state.node.id).filter(|_| leg.pod.is_some())?.ipsec.value()?;
        let forward = ipsec.forward_policies.as_ref()?;
        if ipsec.policies.iter().chain(forward).any(|policy| policy.is_for_interface || policy.mark != (0, 0)) {
            return None;
        }
        let (own_port, other_port) = leg.end.ports;
        let src = Endpoint { address: leg.end.other, port: own_port };
        let tuple =
            Tuple { protocol: leg.end.protocol, src, dst: Endpoint { address: leg.end.address, port: other_port } };
        let winner = |policies, tuple| deciding(policies, tuple, 0, false);
        Some(Self { outgoing: winner(&ipsec.policies, tuple), incoming: winner(forward, tuple.reversed()) })
    }
}

/// The policy that wins for a packet, which is in an xfrm device or not.
pub fn deciding(policies: &[IpsecPolicy], tuple: Tuple, mark: u32, is_in_interface: bool) -> Option<&IpsecPolicy> {
    let selects = |policy: &&IpsecPolicy| policy.is_for_interface == is_in_interface && policy.selects(tuple, mark);
    policies.iter().filter(selects).min_by_key(|policy| policy.priority)
}

/// The route lookup for the ESP packets, if a policy in tunnel mode takes the leg's traffic.
pub fn outer_query(leg: &RemoteLeg) -> Option<Query> {
    let template = Policies::of(leg)?.outgoing?.template.filter(|template| !template.dst.is_unspecified())?;
    let key = RouteKey { src: template.src, dst: template.dst, mark: 0, ingress: IfIndex::LOOPBACK };
    Some(Query { key, protocol: Protocol::Esp, ports: (0, 0) })
}

/// The forward policy that the failed packet met, and whether that packet had been decrypted.
pub fn met_on_way_in<'a>(case: &Case<'a>) -> Option<(&'a IpsecPolicy, bool)> {
    let (last, policies) = (case.last(), case.snapshot()?.ipsec.value()?.forward_policies.as_ref()?);
    let was_decrypted = case.hops.iter().any(|hop| matches!(hop.step, HopStep::Decapsulate { .. }));
    Some((deciding(policies, last.packet.tuple, last.mark, false)?, was_decrypted))
}
