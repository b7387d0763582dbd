//! Settles which rule dropped a packet, from the search of the ruleset and from what the probes saw.

use podpath_model::{
    Action, FirewallBackend, HookResult, IfIndex, KernelProbe, NetfilterHook, Netns, PacketEvent, Point, RouteKey,
    Ruleset,
};

use super::Case;
use crate::{
    Basis, Culprit, Diagnosis, Evidence, Fact, NamedRule, Note,
    datapaths::{calico, kube_proxy},
    firewall::{CandidateRule, PacketFields, droppers, rules_that},
    flow::{self, DropKind, QueueFate},
    route,
};

/// With more candidates than this, naming them helps nobody.
const MAX_CANDIDATES: usize = 3;

pub enum FirewallDrop<'a> {
    /// Netfilter did not drop it, the rules could not be read, or too many of them are possible.
    Undetermined,
    /// Netfilter dropped it in one of these hooks, and no rule or policy there matches it.
    NoRule(Vec<NetfilterHook>),
    Rule(Box<MatchedRule<'a>>),
    /// They have matches that podpath cannot work out.
    OneOf(Vec<CandidateRule<'a>>),
}

pub struct MatchedRule<'a> {
    pub candidate: CandidateRule<'a>,
    pub hook: NetfilterHook,
    /// The packet as the rule saw it.
    pub fields: PacketFields,
    basis: Basis,
    evidence: Vec<Evidence>,
}

impl MatchedRule<'_> {
    pub fn named(&self) -> Box<NamedRule> {
        Box::new((&self.candidate).into())
    }

    pub fn note(&self) -> Note {
        Note::ByRule(self.named())
    }

    /// The rule itself as the culprit.
    pub fn culprit(&self, case: &Case) -> Culprit {
        Culprit::FirewallRule { place: case.place(), rule: self.named() }
    }

    /// A culprit that this rule stands for is as sure as the rule is, and has its evidence.
    pub fn blame(&self, case: &Case, culprit: Culprit) -> Diagnosis {
        Diagnosis { evidence: self.evidence.clone(), ..Diagnosis::new(case.verdict(), self.basis.into(), culprit) }
    }
}

impl<'a> FirewallDrop<'a> {
    pub fn rule(&self) -> Option<&MatchedRule<'a>> {
        if let Self::Rule(rule) = self { Some(rule) } else { None }
    }

    pub(super) fn find(case: &Case<'a>) -> Self {
        let last = case.last();
        let netns = last.netns.and_then(|netns| case.state.netns(netns));
        let ruleset = case.snapshot().and_then(|snapshot| snapshot.ruleset.value());
        let (Some(DropKind::Netfilter), Some(netns), Some(ruleset)) = (case.drop_kind(), netns, ruleset) else {
            return Self::Undetermined;
        };
        let received = case.failure.path.events().filter(|event| matches!(event.point, Point::Receive(_)));
        let ports = received.filter(|event| event.netns == last.netns).filter_map(|event| event.device);
        let fields = ports.fold(PacketFields::of(last, netns), |fields, port| fields.entered_by(netns, port));
        let hooks = possible_hooks(case, &fields);
        let suspects = suspects(case, ruleset, &hooks, &fields);
        if suspects.is_empty() {
            return Self::NoRule(hooks.into_iter().filter(|hook| hook.is_ip()).collect());
        }
        let mut candidates: Vec<_> = suspects.iter().map(|(_, candidate)| candidate.clone()).collect();
        let matched = |candidate: &CandidateRule<'a>, basis, facts: Vec<Fact>| {
            let is_from_same_base = |other: &CandidateRule| std::ptr::eq(other.chains[0], candidate.chains[0]);
            let hook = suspects.iter().find(|(_, other)| is_from_same_base(other)).unwrap_or(&suspects[0]).0;
            let evidence = facts.into_iter().map(|fact| Evidence { basis, fact }).collect();
            Self::Rule(Box::new(MatchedRule {
                candidate: candidate.clone(),
                hook,
                fields: fields.clone(),
                basis,
                evidence,
            }))
        };

        if let Some(acted) = rules_seen(case) {
            let last_to_act = acted.last().map(std::slice::from_ref).unwrap_or_default();
            if let Some(rule) = candidates.iter().find(|candidate| candidate.is_among(last_to_act)) {
                return matched(rule, Basis::Observed, vec![Fact::LastRuleToAct(Box::new(rule.into()))]);
            }
            // A probe saw a rule drop it that the search has ruled out, so the search is not to be trusted.
            if acted.last().is_some_and(|&handle| has_dropping_rule(&candidates, handle)) {
                return Self::Undetermined;
            }
            if let Some(policy) = policy_by_elimination(&candidates) {
                return matched(policy, Basis::Observed, vec![Fact::NoRuleActed(Box::new(policy.into()))]);
            }
        }
        let is_likely = |candidate: &CandidateRule| {
            let tests_way_back =
                candidate.rule.is_some_and(|(_, rule)| rule.conditions.iter().any(calico::tests_reverse_path));
            (fields.may_be_invalid() || !candidate.is_only_for_invalid())
                && kube_proxy::fits_ipvs(case, candidate)
                && !(tests_way_back && came_by_way_back(last, netns))
        };
        if candidates.iter().any(is_likely) {
            candidates.retain(is_likely);
        }
        if candidates.len() > MAX_CANDIDATES {
            return Self::Undetermined;
        }
        // An error reply shows that the rule rejects. Its absence shows nothing, since ICMP is rate-limited.
        if case.failure.answer.is_some() {
            candidates.retain(CandidateRule::rejects);
        }
        match &candidates[..] {
            [] => Self::Undetermined,
            [rule] => {
                let matches = Fact::RuleMatches(Box::new(rule.into()));
                matched(rule, Basis::Inferred, several_backends(ruleset, rule).into_iter().chain([matches]).collect())
            }
            _ => Self::OneOf(candidates),
        }
    }
}

/// The rules that can have dropped the packet, each with its hook, up to the first that it cannot have got past.
fn suspects<'a>(
    case: &Case,
    ruleset: &'a Ruleset,
    hooks: &[NetfilterHook],
    fields: &PacketFields,
) -> Vec<(NetfilterHook, CandidateRule<'a>)> {
    let in_hooks = |search: &dyn Fn(NetfilterHook) -> Vec<CandidateRule<'a>>| {
        let mut found = Vec::new();
        for &hook in hooks {
            found.extend(search(hook).into_iter().map(|candidate| (hook, candidate)));
            if found.iter().any(|(_, candidate)| candidate.is_certain || candidate.rule.is_none()) {
                break;
            }
        }
        found
    };
    let dropping = || in_hooks(&|hook| droppers(ruleset, hook, fields));
    let queueing =
        || in_hooks(&|hook| rules_that(ruleset, hook, fields, |action| matches!(action, Action::Queue { .. })));
    let proxying =
        || in_hooks(&|hook| rules_that(ruleset, hook, fields, |action| matches!(action, Action::Tproxy { .. })));
    match flow::queue_fate(case.last()) {
        Some(QueueFate::NotTaken) => queueing(),
        // The hook's later chains run there too, once the program has accepted the packet.
        Some(QueueFate::Judged) => {
            Some(dropping()).filter(|found| found.iter().any(|(_, rule)| rule.is_certain)).unwrap_or_else(queueing)
        }
        None => Some(dropping()).filter(|found| !found.is_empty()).unwrap_or_else(proxying),
    }
}

fn came_by_way_back(event: &PacketEvent, netns: &Netns) -> bool {
    let (src, dst) = event.packet.wire_ends();
    event.ingress.is_some_and(|ingress| {
        route::way_back(netns, RouteKey { src, dst, mark: event.mark, ingress }, event.packet.tuple).leaves_by(ingress)
    })
}

fn has_dropping_rule(candidates: &[CandidateRule], handle: u64) -> bool {
    let rules = candidates.iter().flat_map(|candidate| candidate.table.chains.iter()).flat_map(|chain| &chain.rules);
    let mut with_handle = rules.filter(|rule| rule.handle == Some(handle));
    with_handle.any(|rule| matches!(rule.actions.last(), Some(Action::Drop | Action::Reject)))
}

/// The probes see every nftables rule that acts. If none of the candidates did, a policy is left, unless a legacy
/// table, which the probes do not see, has a candidate too.
fn policy_by_elimination<'a, 'b>(candidates: &'b [CandidateRule<'a>]) -> Option<&'b CandidateRule<'a>> {
    let mut unseen = candidates.iter().filter(|candidate| candidate.rule.is_none_or(|(_, rule)| rule.handle.is_none()));
    let only = unseen.next().filter(|_| unseen.next().is_none())?;
    (only.rule.is_none() && only.table.backend != FirewallBackend::IptablesLegacy).then_some(only)
}

/// People look at the rules of one tool and miss those of another.
fn several_backends(ruleset: &Ruleset, matched: &CandidateRule) -> Option<Fact> {
    let mut in_use = Vec::new();
    for table in &ruleset.tables {
        if table.chains.iter().any(|chain| !chain.rules.is_empty()) && !in_use.contains(&table.backend) {
            in_use.push(table.backend);
        }
    }
    (in_use.len() > 1).then_some(Fact::SeveralBackends { in_use, matched: matched.table.backend })
}

/// The handles of the rules that acted in the hook that dropped it, if probes saw all of that hook.
fn rules_seen<'a>(case: &Case<'a>) -> Option<&'a [u64]> {
    let step = case.failure.path.steps.iter().rfind(|step| step.verdict == Some(HookResult::Drop))?;
    let saw_all = case.state.blind_spot(case.flow.tuples(), step.event.time, &[KernelProbe::Netfilter]).is_none();
    saw_all.then_some(&step.rules)
}

/// The hook that a probe saw, or those that the packet's devices allow, in order.
fn possible_hooks(case: &Case, fields: &PacketFields) -> Vec<NetfilterHook> {
    use NetfilterHook as Hook;
    let dropping = case.failure.path.steps.iter().find(|step| step.verdict == Some(HookResult::Drop));
    if let Some(&Point::Netfilter { hook, .. }) = dropping.map(|step| &step.event.point) {
        return vec![hook];
    }
    let PacketEvent { ingress, routed_to, packet, .. } = case.last();
    let is_own_outer_packet = packet.tunnel.is_some() && case.tunnel_device().is_some();
    let of_bridge = |is_on_bridge: bool, numbers: &[u8]| -> Vec<_> {
        numbers.iter().copied().map(Hook::bridge).filter(|_| is_on_bridge).collect()
    };
    let of_ip = |numbers: &[u8]| numbers.iter().copied().map(Hook::ip).collect();
    let leaving =
        |first| [of_bridge(fields.goes_to_bridge(), &[first, Hook::POSTROUTING]), vec![Hook::EGRESS]].concat();
    let is_switched = fields.is_bridged() == Some(true);
    match (ingress.filter(|_| !is_own_outer_packet), routed_to) {
        (None, _) => [of_ip(&[Hook::OUTPUT, Hook::POSTROUTING]), leaving(Hook::OUTPUT)].concat(),
        // Without br_netfilter, a packet crosses a bridge with no route.
        (Some(_), None) => [
            vec![Hook::INGRESS],
            of_bridge(fields.came_from_bridge(), &[Hook::PREROUTING]),
            if case.last().device == *ingress || !fields.goes_to_bridge() {
                of_ip(&[Hook::PREROUTING])
            } else {
                leaving(Hook::FORWARD)
            },
            of_bridge(fields.came_from_bridge(), &[Hook::INPUT]),
        ]
        .concat(),
        (Some(_), Some(IfIndex::LOOPBACK)) => {
            [of_ip(&[Hook::INPUT]), of_bridge(fields.came_from_bridge(), &[Hook::INPUT])].concat()
        }
        (Some(_), Some(_)) if is_switched => {
            [of_bridge(true, &[Hook::FORWARD]), of_ip(&[Hook::FORWARD, Hook::POSTROUTING]), leaving(Hook::OUTPUT)]
                .concat()
        }
        (Some(_), Some(_)) => {
            let passed_up = of_bridge(fields.came_from_bridge(), &[Hook::INPUT]);
            [of_ip(&[Hook::FORWARD, Hook::POSTROUTING]), leaving(Hook::OUTPUT), passed_up].concat()
        }
    }
}
