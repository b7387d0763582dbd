//! A NodePort or a load balancer's address has other rules for clients outside the cluster than for its pods and nodes.

use std::sync::Arc;

use podpath_model::{Endpoint, Kind, NodeState, Object, Service, ServiceEntry, Tuple};

use crate::{
    Culprit, Diagnosis, InboundNote, InboundTask, Note, OutsideRules, Task,
    case::Case,
    causes, doctor,
    dry_run::{self, Connection},
    flow::{Direction, End, Failure, Flow, Flows},
};

/// For a connection from inside that got through, which says nothing of clients outside if they take other rules.
pub fn warn(state: &NodeState, flow: &Flow, mut diagnosis: Diagnosis) -> Diagnosis {
    let service = state.service_at(flow.tuple.protocol, flow.tuple.dst);
    let Some(service) = service.filter(|service| !matches!(service.entry, ServiceEntry::ClusterIp(_))) else {
        return diagnosis;
    };
    let Some(rules) = by_api(state, service).or_else(|| by_dry_run(state, flow.tuple)) else { return diagnosis };
    diagnosis.notes.insert(0, Note::Inbound(InboundNote::OutsideTakesOtherRules(rules)));
    diagnosis.notes.truncate(2);
    diagnosis.quick_fix(Task::Inbound(InboundTask::TestFromOutside))
}

fn by_api(state: &NodeState, entry: &Service) -> Option<OutsideRules> {
    let api = &state.api_cache;
    let Object::Service(service) = api.get(Kind::Service, &entry.name)? else { return None };
    let is_here = |endpoint: &&podpath_model::ApiEndpoint| endpoint.is_ready && state.hosts(endpoint.address);
    let has_endpoint_here = api.endpoints(&entry.name)?.iter().any(is_here);
    let local = service.is_external_local.then_some(OutsideRules::Local { has_endpoint_here });
    // The ranges do not apply to a NodePort, and matter less than a node that drops every client.
    let has_ranges = entry.entry != ServiceEntry::NodePort && !service.source_ranges.is_empty();
    if has_ranges && (local.is_none() || has_endpoint_here) {
        return Some(OutsideRules::SourceRanges(service.source_ranges.clone()));
    }
    local
}

/// Takes the same connection through the node's rules, from an address outside.
fn by_dry_run(state: &NodeState, inside: Tuple) -> Option<OutsideRules> {
    let tuple = Tuple { src: Endpoint { address: doctor::outside(inside.dst.address), ..inside.src }, ..inside };
    let syn = dry_run::run(state, Connection { tuple, backend: None }, None).into_iter().next()?;
    syn.firewall_drop.filter(|_| syn.path.end == End::Dropped)?;
    let (mut flow, path) = (Flow::made_up(tuple, state), Arc::new(syn.path));
    flow.add_made_up(Direction::Request, &path, state);
    let (failure, no_flows) = (Failure::of_silence(Direction::Request, path), Flows::default());
    let mut case = Case::new(state, &no_flows, &flow, &failure);
    case.is_dry_run = true;
    match causes::of_failure(&case).1.culprit {
        Culprit::TrafficPolicy { .. } => Some(OutsideRules::Local { has_endpoint_here: false }),
        Culprit::SourceRanges { .. } => Some(OutsideRules::SourceRanges(Vec::new())),
        Culprit::FirewallRule { .. } => Some(OutsideRules::Firewall),
        _ => None,
    }
}
