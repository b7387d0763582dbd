//! Works out how to get a packet past the rule that dropped it, and tries that on a copy of the rules first.

use std::net::IpAddr;

use ipnet::IpNet;
use podpath_model::{
    Action, Condition, Field, FirewallBackend, FirewallRule, NetfilterHook, NodeState, Protocol, Role, Route, Ruleset,
    TableId,
};

use super::{Case, MatchedRule};
use crate::{
    Diagnosis, Edit, NamedRule, Note, PermanentFix, RuleOwner, Task, Traffic,
    datapaths::{encryption, firewalld, ufw},
    dry_run::{self, Connection},
    firewall::{self, CandidateRule, PacketFields, trial},
    flow::Direction,
};

/// If more changes than this are needed, the firewall is meant to keep the traffic out.
const MAX_EDITS: usize = 4;

/// A packet that has to get through a hook.
pub struct Blocked {
    pub hook: NetfilterHook,
    pub fields: PacketFields,
    pub traffic: Traffic,
    /// The addresses of the pods on the sender's node, or the sender's alone. `None` unless a pod sent it.
    pub pod_range: Option<IpNet>,
}

impl Blocked {
    fn new(case: &Case, hook: NetfilterHook, fields: PacketFields, is_reply: bool) -> Self {
        let traffic = Traffic::of(fields.tuple(), is_reply);
        Self { hook, fields, traffic, pod_range: pod_range(case.state, traffic.from) }
    }

    /// Whether it goes to a port, or is a tunnel's protocol. A host firewall lets replies in by their connection.
    pub fn can_be_opened(&self) -> bool {
        !self.traffic.is_reply && self.traffic.protocol != Protocol::Icmp
    }

    /// Whom to open a host firewall to.
    pub fn source(&self) -> IpNet {
        self.pod_range.unwrap_or(self.traffic.from.into())
    }
}

/// Adds the advice for a rule or policy that no more specific cause explains.
pub fn advise(case: &Case, matched: &MatchedRule, mut diagnosis: Diagnosis) -> Diagnosis {
    let named = matched.named();
    let (edits, obstacle) = match plan(case, matched) {
        Ok(edits) => (edits, None),
        Err(obstacle) => (Vec::new(), obstacle),
    };
    if let Some(fix) = permanent_fix(&named, &edits) {
        diagnosis = diagnosis.permanent_fix(fix);
    }
    if edits.is_empty() {
        // The packet has already got past the earlier rules of its chain.
        let position = |rule: &NamedRule| rule.rule.as_ref().map_or(usize::MAX, |(position, _)| *position);
        let is_ahead = |other: &NamedRule| {
            (other.backend, &other.table, &other.chains) != (named.backend, &named.table, &named.chains)
                || position(other) > position(&named)
        };
        let next = obstacle.filter(|obstacle| is_ahead(obstacle)).map(Note::NextRule);
        return diagnosis.note(next).quick_fix(Task::ChangeRule(named));
    }
    diagnosis = diagnosis.quick_fix(Task::RunIfTrafficIsWanted);
    edits.into_iter().fold(diagnosis, |diagnosis, edit| diagnosis.quick_fix(case.here(edit)))
}

fn permanent_fix(named: &NamedRule, edits: &[Edit]) -> Option<PermanentFix> {
    let has_commands = !edits.is_empty();
    match named.owner {
        Some(RuleOwner::Firewalld) => has_commands.then_some(PermanentFix::KeepInFirewalld),
        Some(RuleOwner::Ufw) if matches!(edits, [Edit::AcceptAhead { .. }]) => Some(PermanentFix::KeepInUfwFile),
        Some(RuleOwner::Ufw) => has_commands.then_some(PermanentFix::KeepInUfw),
        Some(RuleOwner::Docker) if named.rule.is_none() => Some(PermanentFix::AcceptPodsBesideDocker),
        Some(_) => None,
        None => Some(PermanentFix::FindRuleAuthor),
    }
}

/// The edits after which the packet and its reply pass. The error has the rule that no command gets it past.
fn plan(case: &Case, matched: &MatchedRule) -> Result<Vec<Edit>, Option<Box<NamedRule>>> {
    let recorded = case.snapshot().and_then(|snapshot| snapshot.ruleset.value()).ok_or(None)?;
    let (hook, fields) = (matched.hook, &matched.fields);
    // A rule that keeps pods from the cloud's metadata service protects the node's credentials.
    if is_metadata_service(fields.tuple().dst.address) {
        return Err(None);
    }
    // A tunnel's outer packets are requests in both directions.
    let is_outer = case.last().packet.tunnel.is_some() || encryption::is_outer_flow(case.state, case.flow);
    let dropped = Blocked::new(case, hook, fields.clone(), !case.is_request() && !is_outer);
    let has_reply = case.is_request() && !is_outer;
    let reply = has_reply.then(|| Blocked::new(case, hook_of_reply(hook), fields.of_reply(), true));

    let (first_edit, mut rules) = get_past(recorded, &dropped, &matched.candidate)?;
    let mut edits = vec![first_edit];
    let mut known = [Some(dropped), reply].into_iter().flatten();
    while let Some(blocked) = known.next().or_else(|| blocked_elsewhere(case, &rules)) {
        while let Some(next) = obstacles(&rules, blocked.hook, &blocked.fields).first() {
            if !(next.is_certain || next.rule.is_none()) || edits.len() == MAX_EDITS {
                return Err(Some(Box::new(next.into())));
            }
            let (edit, changed) = get_past(&rules, &blocked, next)?;
            edits.push(edit);
            rules = changed;
        }
    }
    // The made-up ports of a dry run are not the ones to open.
    let is_narrow = |edit: &Edit| matches!(edit, Edit::AcceptAhead { .. });
    if case.is_dry_run && edits.iter().any(is_narrow) { Err(None) } else { Ok(edits) }
}

/// The next packet of the handshake that the same namespace would drop, in any of its hooks.
fn blocked_elsewhere(case: &Case, rules: &Ruleset) -> Option<Blocked> {
    let connection = Connection { tuple: case.flow.tuple, backend: case.flow.backend.map(|backend| backend.address) };
    let trip = dry_run::run(case.state, connection, Some((case.netns(), rules))).pop()?;
    let drop = trip
        .firewall_drop
        .filter(|drop| drop.netns == case.netns() && !obstacles(rules, drop.hook, &drop.fields).is_empty())?;
    Some(Blocked::new(case, drop.hook, drop.fields, trip.direction == Direction::Reply))
}

pub fn obstacles<'a>(rules: &'a Ruleset, hook: NetfilterHook, fields: &PacketFields) -> Vec<CandidateRule<'a>> {
    let mut candidates = firewall::droppers(rules, hook, fields);
    candidates.retain(|candidate| fields.may_be_invalid() || !candidate.is_only_for_invalid());
    candidates
}

/// One edit, and the rules as they would be after it.
fn get_past(
    rules: &Ruleset,
    blocked: &Blocked,
    candidate: &CandidateRule,
) -> Result<(Edit, Ruleset), Option<Box<NamedRule>>> {
    let named = Box::new(NamedRule::from(candidate));
    let accepting = trial::with_accept(rules, &named, &blocked.traffic);
    let through_owner = match named.owner {
        Some(RuleOwner::Firewalld) => firewalld::open(blocked, candidate),
        Some(RuleOwner::Ufw) if ufw::needs_own_rule(blocked, candidate) => {
            return by_hand(rules, accepting, blocked, named);
        }
        Some(RuleOwner::Ufw) => ufw::open(blocked, candidate),
        // Docker sets the policy, and leaves the rest of that chain to others.
        Some(RuleOwner::Docker) if named.rule.is_none() => return by_hand(rules, accepting, blocked, named),
        Some(_) => None,
        None => return by_hand(rules, accepting, blocked, named),
    };
    through_owner.map(|edit| (edit, accepting)).ok_or(Some(named))
}

/// For a rule that no known program would put back.
fn by_hand(
    rules: &Ruleset,
    accepting: Ruleset,
    blocked: &Blocked,
    named: Box<NamedRule>,
) -> Result<(Edit, Ruleset), Option<Box<NamedRule>>> {
    if !can_be_addressed(&named) {
        return Err(Some(named));
    }
    let deleted = trial::without(rules, &named);
    if named.rule.as_ref().is_some_and(|(_, rule)| is_only_for(rule, &blocked.traffic)) {
        return Ok((Edit::DeleteFirewallRule(named), deleted));
    }
    // An accept skips the rest of its base chain, which may enforce network policy or mark the packet for routing.
    if let Some(skipped) = obstacles(&deleted, blocked.hook, &blocked.fields)
        .iter()
        .find(|next| next.owner().is_some_and(RuleOwner::is_clusters))
    {
        return Err(Some(Box::new(skipped.into())));
    }
    // In a NAT chain it would also skip the translation.
    let translations = |rules| firewall::translators(rules, blocked.hook, &blocked.fields).len();
    if translations(&accepting) < translations(&deleted) {
        return Err(Some(named));
    }
    let marks = |rules| firewall::markers(rules, blocked.hook, &blocked.fields, blocked.traffic.is_reply).len();
    if blocked.hook.precedes_routing() && marks(&accepting) < marks(&deleted) {
        return Err(Some(named));
    }
    Ok((Edit::AcceptAhead { rule: named, traffic: blocked.traffic }, accepting))
}

/// nft parses its arguments as a script, so shell quoting does not keep an odd name from becoming a command.
fn can_be_addressed(named: &NamedRule) -> bool {
    let is_plain = |name: &str| {
        name.starts_with(|first: char| first.is_ascii_alphabetic())
            && name.chars().all(|character| character.is_ascii_alphanumeric() || "_-./".contains(character))
    };
    let lacks_handle = named.rule.as_ref().is_some_and(|(_, rule)| rule.handle.is_none());
    is_plain(&named.table) && is_plain(named.chain()) && !(named.backend == FirewallBackend::Nftables && lacks_handle)
}

/// Whether the rule stops nothing but this client from reaching this server, so that deleting it opens nothing else.
fn is_only_for(rule: &FirewallRule, traffic: &Traffic) -> bool {
    let is_ipv6 = traffic.to.is_ipv6();
    let has_one = |field: &Field| rule.exact(field).is_some_and(|value| value.len() == if is_ipv6 { 16 } else { 4 });
    let is_understood = rule.conditions.iter().all(|condition| matches!(condition, Condition::Compare { .. }));
    is_understood
        && matches!(rule.actions[..], [Action::Drop | Action::Reject])
        && has_one(&Field::src(is_ipv6))
        && has_one(&Field::dst(is_ipv6))
        && (traffic.port.is_none() || rule.exact(&Field::DST_PORT).or(rule.exact(&Field::SRC_PORT)).is_some())
}

fn hook_of_reply(hook: NetfilterHook) -> NetfilterHook {
    match (hook, hook.number) {
        (NetfilterHook::INGRESS, _) => NetfilterHook::EGRESS,
        (NetfilterHook::EGRESS, _) => NetfilterHook::INGRESS,
        (_, NetfilterHook::INPUT) => NetfilterHook { number: NetfilterHook::OUTPUT, ..hook },
        (_, NetfilterHook::OUTPUT) => NetfilterHook { number: NetfilterHook::INPUT, ..hook },
        _ => hook,
    }
}

fn is_metadata_service(address: IpAddr) -> bool {
    match address {
        IpAddr::V4(v4) => v4.octets() == [169, 254, 169, 254],
        IpAddr::V6(v6) => v6.segments() == [0xfd00, 0xec2, 0, 0, 0, 0, 0, 0x254],
    }
}

/// A route into a bridge or a tunnel leads to pods only. One to an uplink may also lead to other hosts.
fn pod_range(state: &NodeState, source: IpAddr) -> Option<IpNet> {
    let routes = state.node.routes.iter().filter(|route| route.table == TableId::MAIN && route.dst.contains(&source));
    let route = routes.max_by_key(|route| route.dst.prefix_len());
    let role = |route: &Route| state.role(state.node.id, route.next_hops.first()?.device);
    let is_pod = state.pod_at(source).is_some() || state.pod_name(source).is_some();
    match route.filter(|route| !route.is_default()) {
        Some(route) if role(route) == Some(Role::Tunnel) => Some(route.dst),
        Some(route) if role(route) == Some(Role::Bridge) && is_pod && has_only_pods(state, route) => Some(route.dst),
        _ => is_pod.then(|| source.into()),
    }
}

/// A bridge that has an uplink among its ports reaches other hosts too.
fn has_only_pods(state: &NodeState, route: &Route) -> bool {
    let bridge = route.next_hops.first().map(|hop| hop.device);
    let mut ports = state.node.links.iter().filter(|link| link.master == bridge);
    ports.all(|port| state.role(state.node.id, port.index) != Some(Role::Uplink))
}
