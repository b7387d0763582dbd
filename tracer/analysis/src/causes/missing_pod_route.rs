//! The node lacks the route or rule that leads to one of its own pods.

use std::net::IpAddr;

use podpath_model::{NodeState, Pod, Route};

use super::{Cause, Class};
use crate::{
    Culprit, Device, Diagnosis, Edit, Effect, Verdict,
    case::{Case, NodeCase, on_node},
    datapaths::aws,
};

pub static CAUSE: Cause =
    Cause { on_failure: Some(explain), on_pod: Some(check), ..Cause::new("missing-pod-route", Class::Root) };

fn explain(case: &Case) -> Option<Diagnosis> {
    let packet = &case.last().packet;
    if !case.vanished() || !case.ended_in_node() || packet.tunnel.is_some() {
        return None;
    }
    let address = packet.tuple.dst.address;
    let pod = case.state.pod_at(address)?;
    let diagnosis = diagnose(case.state, pod, address)?
        .so(Effect::LeftInsteadOfReaching { pod: pod.label(), device: case.device()? });
    // The destination is known to be here, so this outweighs anything about the way that the packet left by.
    Some(Diagnosis { confidence: case.route()?.basis.into(), ..diagnosis })
}

fn check(node: NodeCase, pod: &Pod) -> Vec<Diagnosis> {
    // A bridge may be only a switch for its pods.
    if node.routed_veth(pod).is_none_or(|veth| veth.master.is_some()) || pod.devices.len() != 1 {
        return Vec::new();
    }
    // The AWS CNI gives IPv6 pods a link-local IPv4 address that nothing routes to.
    let routed = pod.addresses.iter().filter(|address| !matches!(address, IpAddr::V4(v4) if v4.is_link_local()));
    let faults = routed.filter_map(|&address| diagnose(node.state, pod, address));
    faults.map(|fault| fault.so(Effect::Unreachable { pod: pod.label() })).collect()
}

fn diagnose(state: &NodeState, pod: &Pod, address: IpAddr) -> Option<Diagnosis> {
    let veth = state.node.link(*pod.devices.first()?)?;
    let device = Device::of(state, state.node.id, veth.master.unwrap_or(veth.index));
    let leads_there =
        |route: &Route| route.dst.contains(&address) && route.next_hops.iter().any(|hop| hop.device == device.index);
    let has_rule = state.node.rules.iter().any(|rule| rule.dst == Some(address.into()));
    let (culprit, edit) = if !state.node.routes.iter().any(leads_there) {
        let culprit =
            Culprit::MissingRoute { place: state.name.clone(), destination: address, device: Some(device.clone()) };
        (culprit, Edit::AddHostRoute { address, device })
    } else if pod.eni.is_some() && !has_rule {
        let rule = aws::destination_rule(address);
        (Culprit::MissingRule(rule), Edit::AddRule(rule))
    } else {
        return None;
    };
    Some(Diagnosis::from_state(Verdict::Lost, culprit).quick_fix(on_node(state, edit)))
}
