//! A Service picked its own caller, and the bridge will not send a frame back out of the port that it came in by.

use foldhash::HashSet;
use podpath_model::{Link, NodeState};

use super::{Cause, Class};
use crate::{
    Culprit, Device, Diagnosis, Edit, Effect, PermanentFix, Verdict,
    case::{Case, NodeCase, on_node},
    datapaths::{bridge, kube_proxy},
    flow::DropKind,
};

pub static CAUSE: Cause =
    Cause { on_failure: Some(explain), on_node: Some(check), ..Cause::new("hairpin-off", Class::Root) };

fn explain(case: &Case) -> Option<Diagnosis> {
    let (client, backend) = bridge::client_and_backend_ports(case)?;
    let died_in_bridge = case.ended_in_node()
        && matches!(case.drop_kind()?, DropKind::NoTransmitTarget | DropKind::Other | DropKind::Unexplained);
    if client.index != backend.index || client.hairpin || !died_in_bridge {
        return None;
    }
    Some(diagnose(case.state, client)?.so(Effect::NotSentBackToCaller))
}

/// A promiscuous bridge needs no hairpin mode, so it counts as missing only if the bridge's other ports have it.
fn check(node: NodeCase) -> Vec<Diagnosis> {
    let links = &node.state.node.links;
    let is_odd_one =
        |port: &&Link| !port.hairpin && links.iter().any(|other| other.hairpin && other.master == port.master);
    let ports: Vec<_> =
        node.state.pods.iter().filter_map(|pod| Some((pod, node.routed_veth(pod).filter(is_odd_one)?))).collect();
    let Some(ruleset) = node.snapshot.ruleset.value().filter(|_| !ports.is_empty()) else { return Vec::new() };
    let rules = kube_proxy::service_rules(ruleset);
    let backends: HashSet<_> = rules.iter().flat_map(|rule| &rule.backends).map(|backend| backend.address).collect();
    let of_backends =
        ports.into_iter().filter(|(pod, _)| pod.addresses.iter().any(|address| backends.contains(address)));
    of_backends
        .filter_map(|(pod, port)| Some(diagnose(node.state, port)?.so(Effect::CannotCallItself { pod: pod.label() })))
        .collect()
}

fn diagnose(state: &NodeState, port: &Link) -> Option<Diagnosis> {
    let bridge = Device::of(state, state.node.id, port.master?);
    let diagnosis = Diagnosis::from_state(Verdict::Dropped, Culprit::Hairpin { device: port.into(), bridge })
        .quick_fix(on_node(state, Edit::EnableHairpin { device: port.into() }))
        .permanent_fix(PermanentFix::EnableHairpinInCni);
    Some(diagnosis)
}
