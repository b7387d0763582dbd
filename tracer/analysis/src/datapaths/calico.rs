//! Calico: its policies, the rules by which it protects a node apart from them, and those that pod traffic needs.

use std::net::IpAddr;

use podpath_model::{
    Action, Chain, Condition, Field, FirewallRule, FirewallTable, Link, Netns, NodeState, Rejection, RouteKind,
};

use super::{
    Gap,
    policy::{Denial, PolicyChain},
};
use crate::{
    CalicoGuard, Datapath, Mode, Program, RuleOwner, RulePurpose, TrafficSide,
    case::{Case, MatchedRule},
    expected::is_same_family,
    firewall::{self, owner},
};

/// The end of the comment on the rule that drops IPIP from strangers.
const IPIP_GUARD: &str = "from non-Calico hosts";

pub fn recognise(state: &NodeState) -> Option<Datapath> {
    let links = || state.node.links.iter();
    let is_own = |name: &str| name.starts_with("cali") || name.ends_with(".calico") || name.ends_with(".cali");
    if !links().any(|link| is_own(&link.name)) {
        super::table_of(state, RuleOwner::Calico)?;
    }
    // Every namespace gets a `tunl0` once the module is loaded. Calico gives it an address.
    let has_address = |index| state.node.addresses.iter().any(|held| held.device == index);
    let tunnels = links().filter(|link| is_own(&link.name) || link.name == "tunl0" && has_address(link.index));
    let is_guest = super::aws::is_in_use(state) || super::flannel::recognise(state).is_some();
    let mode = super::mode_of(tunnels).unwrap_or(if is_guest { Mode::PolicyOnly } else { Mode::Routed });
    Some(Datapath { program: Program::Calico, mode: Some(mode) })
}

/// Whether it is Calico's VXLAN device for that address family.
pub fn is_own_tunnel(device: &Link, family_of: IpAddr) -> bool {
    device.name == if family_of.is_ipv4() { "vxlan.calico" } else { "vxlan-v6.calico" }
}

/// Whether it is Calico's WireGuard device, and has a peer for the address.
pub fn encrypts_for(node: &Netns, device: &Link, address: IpAddr) -> bool {
    device.name.ends_with(".cali") && node.wireguard_peer(device.index, address).is_some()
}

/// Whether Felix is set to use IPIP. `tunl0` says nothing of that, since every namespace has one.
pub fn uses_ipip(state: &NodeState) -> bool {
    let tables = super::node_rules(state).into_iter().flat_map(|ruleset| &ruleset.tables);
    let mut rules = tables.filter_map(|table| table.chain("cali-INPUT")).flat_map(|chain| &chain.rules);
    rules.any(|rule| rule.comment.as_deref().is_some_and(|comment| comment.ends_with(IPIP_GUARD)))
}

/// The node's tunnel that has this address, if the address is in none of the blocks that the node announces.
pub fn tunnel_outside_blocks(state: &NodeState, address: IpAddr) -> Option<&Link> {
    recognise(state).filter(|found| found.mode != Some(Mode::PolicyOnly))?;
    let tunnel = state.node.link(state.node.holder_of(address)?).filter(|link| link.kind.encapsulation().is_some())?;
    let blackholes = state.node.routes.iter().filter(|route| route.kind == RouteKind::Reject(Rejection::Blackhole));
    let mut blocks = blackholes.filter(|route| is_same_family(route.dst.addr(), address)).peekable();
    (blocks.peek().is_some() && blocks.all(|route| !route.dst.contains(&address))).then_some(tunnel)
}

pub fn denial<'a>(matched: &MatchedRule<'a>) -> Option<Denial<'a>> {
    let pod_chain = pod_chain(matched)?;
    let (_, later) = matched.candidate.since_entering(pod_chain)?;
    let policies = later.iter().filter_map(|&(_, chain)| Some(PolicyChain { name: policy_name(chain)?, chain }));
    let side = if pod_chain.name.contains("cali-tw-") { TrafficSide::Ingress } else { TrafficSide::Egress };
    Some(Denial { side, policies: policies.collect() })
}

/// A policy's first rule has the comment `KIND NAME ingress` or `egress`. Until v3.32, the name of a Kubernetes policy
/// has a prefix there.
fn policy_name(chain: &Chain) -> Option<String> {
    let is_policy = chain.name.contains("cali-pi-") || chain.name.contains("cali-po-");
    let name = chain.rules.first().filter(|_| is_policy)?.comment.as_deref()?.rsplit(' ').nth(1)?;
    Some(name.replacen("knp.default.", "", 1))
}

/// What the rule guards against, if it is one of those.
pub fn guard(case: &Case, matched: &MatchedRule) -> Option<CalicoGuard> {
    let (_, rule) = matched.candidate.rule.filter(|_| matched.candidate.owner() == Some(RuleOwner::Calico))?;
    let comment = rule.comment.as_deref().unwrap_or_default();
    let (state, last) = (case.state, case.last());
    let (source, _) = last.packet.wire_ends();
    if comment.ends_with("from non-allowed hosts") || comment.ends_with(IPIP_GUARD) {
        return Some(CalicoGuard::UnknownHost { source });
    }
    if comment.ends_with("originating in workloads") {
        return Some(CalicoGuard::TunnelFromPod);
    }
    if pod_chain(matched).is_some() && comment.ends_with("no profiles matched") {
        return Some(CalicoGuard::NoProfile);
    }
    let device = |index| crate::Device::of(state, state.node.id, index);
    if comment.ends_with("Unknown interface") {
        let is_to_pod = matched.candidate.chains.iter().any(|chain| chain.name.contains("cali-to-wl-"));
        let index = if is_to_pod { last.routed_to } else { last.ingress }?;
        let pod = state.pod_behind(index).map(|pod| pod.label());
        return Some(CalicoGuard::UnknownInterface { device: device(index), pod });
    }
    if !rule.conditions.iter().any(tests_reverse_path) {
        return None;
    }
    let index = last.ingress?;
    if state.pod_behind(index).is_some_and(|pod| pod.addresses.contains(&source)) {
        Some(CalicoGuard::NoRouteBack { source, device: device(index) })
    } else {
        Some(CalicoGuard::SpoofedSource { source, device: device(index) })
    }
}

pub fn tests_reverse_path(condition: &Condition) -> bool {
    match condition {
        Condition::Unknown(name) | Condition::Compare { field: Field::Other(name), .. } => {
            name == "rpfilter" || name == "fib"
        }
        _ => false,
    }
}

/// The chain for one side of a pod's traffic that the packet was in.
fn pod_chain<'a>(matched: &MatchedRule<'a>) -> Option<&'a Chain> {
    matched
        .candidate
        .chains
        .iter()
        .copied()
        .rfind(|chain| chain.name.contains("cali-tw-") || chain.name.contains("cali-fw-"))
}

/// The set that the sender of a tunnel's packet would have had to be in.
pub fn set_of_hosts<'a>(matched: &MatchedRule<'a>) -> Option<&'a str> {
    let (table, chain) = (matched.candidate.table, matched.candidate.chains.last()?);
    let mut accepting = chain.rules.iter().filter(|rule| rule.actions == [Action::Accept]);
    accepting.find_map(|rule| Some(firewall::only_set_missed(rule, table, &matched.fields)?.0))
}

/// The rule that should have kept the packet from this drop in one of Calico's chains.
pub fn gap_before<'a>(matched: &MatchedRule<'a>, guard: Option<&CalicoGuard>) -> Option<Gap<'a>> {
    let last = *matched.candidate.chains.last()?;
    let (chain, purpose) = match guard {
        Some(CalicoGuard::UnknownInterface { .. }) => (last, RulePurpose::PodDispatch),
        Some(CalicoGuard::UnknownHost { .. }) if !last.rules.iter().any(tests_set) => (last, RulePurpose::AcceptTunnel),
        Some(CalicoGuard::NoProfile) => gap_in_profiles(matched.candidate.table, last)?,
        Some(_) => return None,
        // No policy is meant to see a packet of a connection that was let in.
        None => {
            let chain = pod_chain(matched).filter(|_| matched.fields.is_established())?;
            (!chain.rules.iter().any(|rule| rule.accepts_by(&Field::ConnectionState)))
                .then_some((chain, RulePurpose::AcceptEstablished))?
        }
    };
    Some(Gap { owner: RuleOwner::Calico, chain: &chain.name, purpose, rule: FirewallRule::default() })
}

fn tests_set(rule: &FirewallRule) -> bool {
    rule.conditions.iter().any(|condition| matches!(condition, Condition::InSet { .. } | Condition::Unknown(_)))
}

/// A pod's chain jumps to its namespace's profile, which marks the packet as allowed, and then returns if it is.
fn gap_in_profiles<'a>(table: &'a FirewallTable, pod_chain: &'a Chain) -> Option<(&'a Chain, RulePurpose)> {
    let profile_of = |rule| {
        table.chain(owner::target(rule).filter(|name| name.contains("cali-pri-") || name.contains("cali-pro-"))?)
    };
    let Some(first) = pod_chain.rules.iter().position(|rule| profile_of(rule).is_some()) else {
        return Some((pod_chain, RulePurpose::ProfileJump));
    };
    let rest = &pod_chain.rules[first..];
    let mut actions =
        rest.iter().filter_map(profile_of).flat_map(|profile| &profile.rules).flat_map(|rule| &rule.actions);
    if !actions.any(|action| matches!(action, Action::SetMark { .. })) {
        return Some((profile_of(&rest[0])?, RulePurpose::ProfileAllows));
    }
    (!rest.iter().any(returns_by_mark)).then_some((pod_chain, RulePurpose::ReturnIfAllowed))
}

fn returns_by_mark(rule: &FirewallRule) -> bool {
    rule.actions == [Action::Return] && rule.tests(&Field::Mark)
}

/// What is missing on the way from FORWARD to the pods' chains, and from their verdict to an accept.
pub fn forward_gaps(table: &FirewallTable) -> Vec<Gap<'_>> {
    let (Some(base), Some(own)) = (table.chain("FORWARD"), table.chain("cali-FORWARD")) else { return Vec::new() };
    let gap = |chain, purpose, conditions, action| {
        let rule = FirewallRule { conditions, actions: vec![action], ..FirewallRule::default() };
        Gap { owner: RuleOwner::Calico, chain, purpose, rule }
    };
    let mut gaps = Vec::new();
    for (dispatch, field) in [("cali-from-wl-dispatch", Field::InName), ("cali-to-wl-dispatch", Field::OutName)] {
        if table.chain(dispatch).is_some() && own.rules.iter().all(|rule| owner::target(rule) != Some(dispatch)) {
            let is_pods = vec![Condition::equals(field, b"cali", None, false)];
            gaps.push(gap(&own.name, RulePurpose::Jump, is_pods, Action::Jump(dispatch.to_owned())));
        }
    }
    // The mark for "allowed" can be configured, so it is taken from a rule that tests it.
    let mut pods_rules =
        table.chains.iter().filter(|chain| chain.name.starts_with("cali-fw-")).flat_map(|chain| &chain.rules);
    if let Some(model) = pods_rules.find(|rule| returns_by_mark(rule))
        && !base.rules.iter().chain(&own.rules).any(|rule| rule.accepts_by(&Field::Mark))
    {
        gaps.push(gap(&base.name, RulePurpose::AcceptAllowed, model.conditions.clone(), Action::Accept));
    }
    gaps
}
