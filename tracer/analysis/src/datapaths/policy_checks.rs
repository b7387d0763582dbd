//! Compares what became of a connection with what the API's NetworkPolicies say of it.

use podpath_model::{Kind, NodeState, Point, Protocol, Tuple};

use super::{cni, mesh};
use crate::{
    Diagnosis, Fact, Note, PeerKind, PolicyCheck, PolicySelection, Program, QuickFix, RuleOwner, Task, TrafficSide,
    case::Case,
    flow::{Flow, Path},
    network_policies::{self, Connection},
};

pub const BOTH_SIDES: [TrafficSide; 2] = [TrafficSide::Egress, TrafficSide::Ingress];

/// With the culprit's sentence, these make the three of a summary.
const MAX_NOTES: usize = 2;

/// The request as it last was on the node. That is after the node's NAT, and before any redirect in the server's pod.
fn on_node(state: &NodeState, request: &Path) -> Option<Tuple> {
    Some(request.events().rfind(|event| event.netns == Some(state.node.id))?.packet.tuple)
}

/// The client's egress and then the server's ingress, as far as they can be evaluated.
fn of_request(state: &NodeState, flow: &Flow, request: &Path) -> Vec<PolicyCheck> {
    let Some(Tuple { protocol, src, dst }) = on_node(state, request) else { return Vec::new() };
    let client = flow.tuple.src.address;
    if state.service_at(protocol, dst).is_some() {
        let is_dropped = matches!(request.last().point, Point::Drop(_));
        return if is_dropped { of_backends(state, Connection { protocol, client, server: dst }) } else { Vec::new() };
    }
    let mut checks = Vec::new();
    // If the client's node has not translated the destination, it has judged another than this.
    if state.hosts(client) || dst == flow.tuple.dst {
        checks.extend(network_policies::check(
            state,
            Connection { protocol, client, server: dst },
            TrafficSide::Egress,
        ));
    }
    let arriving = Connection { protocol, client: src.address, server: dst };
    checks.extend(network_policies::check(state, arriving, TrafficSide::Ingress));
    checks
}

/// Policies are about a Service's backend, but a program on the pod's link judges before one is picked. So there is a
/// verdict only if it is the same whichever is picked.
fn of_backends(state: &NodeState, to_service: Connection) -> Vec<PolicyCheck> {
    let of_backend = |server| -> Vec<_> {
        let check = |side| network_policies::check(state, Connection { server, ..to_service }, side);
        BOTH_SIDES.into_iter().filter_map(check).collect()
    };
    let verdicts = |checks: &[PolicyCheck]| -> Vec<_> {
        checks.iter().map(|check| (check.side, check.is_allowed(), check.is_denied())).collect()
    };
    let mut each = state.sample_backends(to_service.protocol, to_service.server).into_iter().map(of_backend);
    let first = each.next().unwrap_or_default();
    if each.all(|other| verdicts(&other) == verdicts(&first)) { first } else { Vec::new() }
}

pub fn of_flow(state: &NodeState, flow: &Flow) -> Vec<PolicyCheck> {
    flow.request.path.as_ref().map_or(Vec::new(), |request| of_request(state, flow, request))
}

pub fn of_failure(case: &Case) -> Vec<PolicyCheck> {
    // A dry run is no traffic, so a recording does not have its pods' policies.
    if case.is_dry_run {
        Vec::new()
    } else if case.is_request() {
        of_request(case.state, case.flow, &case.failure.path)
    } else {
        of_flow(case.state, case.flow)
    }
}

/// A node enforces the policies of its own pods.
fn is_enforced_here(case: &Case, side: TrafficSide) -> bool {
    let end = if side == TrafficSide::Ingress { case.flow.destination() } else { case.flow.tuple.src };
    case.state.pod_at(end.address).is_some()
}

/// The first of these sides that this node enforces, and whose policies deny the request.
pub fn denial_here(case: &Case, sides: &[TrafficSide]) -> Option<PolicyCheck> {
    let mut denials = of_failure(case).into_iter().filter(|check| case.is_request() && check.is_denied());
    denials.find(|check| sides.contains(&check.side) && is_enforced_here(case, check.side))
}

/// For a request that something on this node dropped, which may enforce these sides.
pub fn weigh_drop(case: &Case, sides: &[TrafficSide], mut diagnosis: Diagnosis) -> Diagnosis {
    if !case.is_request() {
        return diagnosis;
    }
    let checks = of_failure(case);
    let enforced: Vec<_> = sides.iter().copied().filter(|&side| is_enforced_here(case, side)).collect();
    let allowing: Vec<_> = checks.iter().filter(|check| enforced.contains(&check.side) && check.is_allowed()).collect();
    if let Some(denial) = denial_here(case, sides) {
        forget_guesses(&mut diagnosis);
        // The API names the pods and ports, where the node's rules have only sets.
        diagnosis.notes.retain(|note| !matches!(note, Note::Policy(_)));
        diagnosis = with_openings(&checks, diagnosis.note(Note::PoliciesDeny(denial.into())));
    } else if !enforced.is_empty() && allowing.len() == enforced.len() {
        forget_guesses(&mut diagnosis);
        diagnosis = match allowing.into_iter().find(|check| check.needs_ip_block_in_cluster()) {
            Some(check) => {
                diagnosis.note(Note::OnlyIpBlockAllows(check.clone().into())).quick_fix(Task::ReplaceIpBlock)
            }
            None => diagnosis.note(Note::PoliciesAllow),
        };
        diagnosis = diagnosis.quick_fix(Task::FindOtherPolicy(engine(case.state)));
    } else {
        diagnosis = with_selecting(case, sides, diagnosis);
    }
    with_mesh_port(case, diagnosis)
}

/// For a request that left the node and got no answer. It has passed its pod's egress policies.
pub fn weigh_loss(case: &Case, diagnosis: Diagnosis) -> Diagnosis {
    if !case.is_request() {
        return diagnosis;
    }
    match of_failure(case).into_iter().find(|check| check.side == TrafficSide::Ingress) {
        Some(check) if check.is_allowed() || case.has_worked() => diagnosis,
        Some(check) if check.is_denied() => {
            let diagnosis = diagnosis.note(Note::PoliciesMayDeny(check.clone().into()));
            with_mesh_port(case, with_openings(&[check], diagnosis))
        }
        _ => with_selecting(case, &[TrafficSide::Ingress], diagnosis),
    }
}

/// For a new connection that got through. CNIs differ in what they make of a node, so that proves nothing.
pub fn weigh_delivery(checks: &[PolicyCheck], diagnosis: Diagnosis) -> Diagnosis {
    let denial = checks.iter().find(|check| check.is_denied() && check.peer_kind != PeerKind::Node);
    diagnosis.note(denial.map(|check| Note::PoliciesNotEnforced(check.clone().into())))
}

/// Takes back what was said without knowing the policies.
fn forget_guesses(diagnosis: &mut Diagnosis) {
    diagnosis.notes.retain(|note| !matches!(note, Note::MayBeNetworkPolicy | Note::ByRule(_)));
    let is_guess =
        |step: &QuickFix| matches!(step, QuickFix::Do(Task::AllowInNetworkPolicy | Task::CheckNetworkPolicies { .. }));
    diagnosis.advice.quick.retain(|step| !is_guess(step));
}

/// Once the first side is opened the other would deny it, so both are advised at once.
pub fn with_openings(checks: &[PolicyCheck], mut diagnosis: Diagnosis) -> Diagnosis {
    for check in checks.iter().filter(|check| check.is_denied()) {
        diagnosis = diagnosis.quick_fix(QuickFix::Allow(check.clone().into()));
    }
    diagnosis
}

/// Says so if the port is a mesh's, and keeps the summary short. The later notes say more than the earlier.
pub fn with_mesh_port(case: &Case, diagnosis: Diagnosis) -> Diagnosis {
    let mut diagnosis = diagnosis.note(mesh_port(case));
    diagnosis.notes.drain(..diagnosis.notes.len().saturating_sub(MAX_NOTES));
    diagnosis
}

fn mesh_port(case: &Case) -> Option<Note> {
    let Tuple { protocol, dst, .. } = on_node(case.state, &case.failure.path)?;
    let (port, mesh) =
        mesh::INBOUND_PORTS.into_iter().find(|&(port, _)| protocol == Protocol::Tcp && port == dst.port)?;
    let api = &case.state.api_cache;
    let server = api.holder(Kind::Pod, dst.address).and_then(|name| api.pod(name));
    let declared = server.and_then(|pod| pod.ports.iter().find(|declared| declared.number == port));
    let is_applications = declared.is_some_and(|declared| !declared.name.starts_with("linkerd"));
    (!is_applications).then_some(Note::MeshPort { mesh, port })
}

/// All that can be said of policies whose rules cannot be evaluated is that they select the pod.
fn with_selecting(case: &Case, sides: &[TrafficSide], mut diagnosis: Diagnosis) -> Diagnosis {
    for &side in sides.iter().filter(|_| case.flow.tuple.protocol.has_ports()) {
        let end = if side == TrafficSide::Ingress { case.flow.destination() } else { case.flow.tuple.src };
        let Some(pod) = case.state.api_cache.holder(Kind::Pod, end.address) else { continue };
        let selecting = network_policies::selecting(case.state, pod, side);
        if !selecting.is_empty() {
            let policies = selecting.iter().map(|(name, _)| name.name.to_string()).collect();
            let selection = PolicySelection { pod: pod.clone(), side, policies };
            diagnosis = diagnosis.quick_fix(Task::AllowInOneOf(selection.clone()));
            diagnosis = diagnosis.inferred(Fact::SelectedByPolicies(selection));
        }
    }
    diagnosis
}

/// The node's CNI that enforces NetworkPolicies.
fn engine(state: &NodeState) -> Option<Program> {
    let mut programs = cni::all(state).map(|found| found.program);
    programs.find(|program| matches!(program, Program::Calico | Program::Cilium | Program::KubeRouter | Program::Ovn))
}

/// Whether this node has a program that enforces NetworkPolicies. Then the other nodes have it too.
pub fn are_enforced(state: &NodeState) -> bool {
    engine(state).is_some() || super::table_of(state, RuleOwner::PolicyAgent).is_some()
}
