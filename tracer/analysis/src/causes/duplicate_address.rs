//! A pod's address is also on another pod, or on a node.

use std::net::IpAddr;

use podpath_model::{Link, Netns, Pod};

use super::{Cause, Class};
use crate::{
    Culprit, Diagnosis, Effect, PermanentFix, Task, Verdict,
    case::{FlowCase, NodeCase},
    datapaths::cilium,
    expected::{End, Namespaces, NodePair, PodLeg},
};

pub static CAUSE: Cause = Cause {
    on_flow: Some(of_answered),
    on_pod_leg: Some(of_pod),
    on_node_pair: Some(of_pair),
    on_pod: Some(check),
    ..Cause::new("duplicate-address", Class::Root)
};

/// While the node's route still leads to a routed pod, a second owner harms only the traffic between the two.
fn of_pod(leg: &PodLeg) -> Option<Diagnosis> {
    let diagnosis = second_owner(leg)?;
    let peer = leg.namespaces.pod_with(leg.end.other).filter(|peer| peer.netns != leg.pod.netns);
    let is_peer_owner =
        peer.and_then(|peer| leg.namespaces.get(peer.netns?)).is_some_and(|peer| peer.owns(leg.end.address));
    let inward = leg.inward_route();
    let leads_to_pod = inward.leaves_by(leg.veth.index) || cilium::takes_over(leg.node(), &inward);
    (is_peer_owner || !leads_to_pod).then_some(diagnosis)
}

/// On a bridge the node answers ARP for the address too, so a connection gets through only when the pod is the faster.
fn of_answered(case: &FlowCase) -> Option<Diagnosis> {
    let (client, server) = (case.flow.tuple.src.address, case.flow.destination().address);
    if !case.is_probe {
        return None;
    }
    let namespaces = Namespaces::of(case.state);
    let contested = |end: End| {
        let pod = namespaces.pod_with(end.address).filter(|_| case.state.node.owns(end.address))?;
        second_owner(&PodLeg::of(&namespaces, pod, end)?)
    };
    let diagnosis = [End::between(server, client), End::between(client, server)].into_iter().find_map(contested)?;
    Some(Diagnosis { verdict: Verdict::Degraded, ..diagnosis })
}

fn check(node: NodeCase, pod: &Pod) -> Vec<Diagnosis> {
    let namespaces = Namespaces::of(node.state);
    End::of_pod(pod).into_iter().filter_map(|end| second_owner(&PodLeg::of(&namespaces, pod, end)?)).collect()
}

fn second_owner(leg: &PodLeg) -> Option<Diagnosis> {
    let address = leg.end.address;
    let holder = |netns: &Netns| netns.link(netns.holder_of(address)?).cloned();
    // What a pod has on its other interfaces is its own affair.
    let in_sibling = |other: &Pod| {
        let veth = leg.node().link(*other.devices.first()?).filter(|veth| veth.up)?;
        let interface = holder(leg.namespaces.get(other.netns?)?)
            .filter(|link| veth.peer.is_some_and(|peer| peer.index == link.index))?;
        // Of two pods that were both given it, the same one is named whichever is looked at.
        let is_first = other.addresses.contains(&address) && other.label() < leg.pod.label();
        Some(if is_first {
            (leg.pod.label(), leg.interface.clone(), other.label())
        } else {
            (other.label(), interface, leg.pod.label())
        })
    };
    let on_node = holder(leg.node()).map(|device| (leg.node_name(), device, leg.pod.label()));
    let (place, device, pod) =
        on_node.or_else(|| leg.siblings().find_map(in_sibling)).filter(|_| leg.inside.owns(address))?;
    Some(diagnose(place, &device, pod, address))
}

/// The far node hands the answers to its own pod. Containers without a name may be on a private bridge.
fn of_pair(pair: &NodePair) -> Option<Diagnosis> {
    let is_asked_about = |address: &&IpAddr| pair.end.other.is_unspecified() || **address == pair.end.other;
    let with_twin = |pod: &Pod, address: IpAddr| {
        let twin = pair.far.pod_at(address).filter(|twin| twin.name.is_some() && twin.name != pod.name)?;
        let inside = pair.far.netns(twin.netns?)?;
        Some(diagnose(twin.label(), inside.link(inside.holder_of(address)?)?, pod.label(), address))
    };
    let mut named = pair.near.pods.iter().filter(|pod| pod.name.is_some());
    named.find_map(|pod| pod.addresses.iter().filter(is_asked_about).find_map(|&address| with_twin(pod, address)))
}

fn diagnose(place: String, device: &Link, pod: String, address: IpAddr) -> Diagnosis {
    let effect = Effect::TakesPacketsOf { pod: pod.clone() };
    Diagnosis::from_state(Verdict::Dropped, Culprit::DuplicateAddress { place, device: device.into(), address, pod })
        .so(effect)
        .quick_fix(Task::RecreateForNewAddress)
        .permanent_fix(PermanentFix::OneOwnerForEachAddress)
}
