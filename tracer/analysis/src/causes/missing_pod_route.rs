//! The node lacks the route or rule that leads to one of its own pods.

use podpath_model::{Route, TableId};

use super::{Cause, Class};
use crate::{
    Culprit, Diagnosis, Edit, Effect, Verdict, author,
    datapaths::{aws, cilium},
    expected::{PodLeg, lacks_local_route},
};

pub static CAUSE: Cause = Cause { on_pod_leg: Some(check), ..Cause::new("missing-pod-route", Class::Root) };

fn check(leg: &PodLeg) -> Option<Diagnosis> {
    on_node(leg).or_else(|| in_pod(leg))
}

fn in_pod(leg: &PodLeg) -> Option<Diagnosis> {
    let address = leg.end.address;
    if !lacks_local_route(leg.inside, address) {
        return None;
    }
    let culprit =
        Culprit::MissingRoute { place: leg.pod.label(), destination: address, device: Some(leg.interface.into()) };
    Some(leg.blame(culprit).quick_fix(leg.in_pod(Edit::AddLocalRoute { address, device: leg.interface.into() })))
}

fn on_node(leg: &PodLeg) -> Option<Diagnosis> {
    let (entry, address, node) = (leg.way_in()?, leg.end.address, leg.node());
    if cilium::takes_over(node, &leg.inward_route()) {
        return None;
    }
    // A route to an address that the CNI did not give the pod could take it from its owner.
    if !leg.pod.assigned.is_empty() && leg.assigned().is_none() {
        return None;
    }
    let arrives = leg.inward_route().leaves_by(entry.index);
    let leads_there =
        |route: &Route| route.dst.contains(&address) && route.next_hops.iter().any(|hop| hop.device == entry.index);
    // Only packets from a secondary ENI's pods need the rule, and `doctor` speaks for those too.
    let needs_rule = leg.pod.eni.is_some() && (!arrives || leg.end.other.is_unspecified());
    let (culprit, edit) = if !node.routes.iter().any(leads_there) {
        let mut subnets = leg.namespaces.subnets(entry.index, address).map(|subnet| subnet.trunc());
        let prefix = subnets.find(|subnet| subnet.contains(&address)).unwrap_or(address.into());
        let culprit =
            Culprit::MissingRoute { place: leg.node_name(), destination: address, device: Some(entry.into()) };
        (culprit, Edit::AddRoute { prefix, gateway: None, device: entry.into(), table: TableId::MAIN })
    } else if needs_rule && node.rules.iter().all(|rule| rule.dst != Some(address.into())) {
        let rule = aws::destination_rule(address);
        (Culprit::MissingRule { place: leg.node_name(), rule }, Edit::AddRule(rule))
    } else {
        return None;
    };
    let mut diagnosis = Diagnosis::from_state(Verdict::Lost, culprit).so(Effect::Unreachable { pod: leg.pod.label() });
    if let Edit::AddRule(rule) = edit {
        diagnosis = diagnosis.permanent_fix(author::of_missing_rule(leg.namespaces.state, rule));
    }
    Some(diagnosis.quick_fix(leg.on_node(edit)))
}
