//! Netfilter drops: the rule or the policy.

use podpath_model::{
    Action, Content, FirewallBackend, HookResult, IfIndex, KernelProbe, NetfilterHook, PacketEvent, Point,
};

use super::{answer_label, conntrack, general::way, service};
use crate::{
    Cause, HopStep, Verdict,
    case::Case,
    finding::Explanation,
    firewall::{CandidateRule, PacketFields, droppers},
    words::{destination_label, host_label},
};

pub const FIREWALL_RULE: Cause = Cause("firewall-rule");
const FIREWALL_POLICY: Cause = Cause("firewall-policy");
pub const NETWORK_POLICY: Cause = Cause("network-policy");
const NO_LOCAL_ENDPOINTS: Cause = Cause("service-without-local-endpoints");

/// With more suspects than this, naming them helps nobody.
const MAX_SUSPECTS: usize = 3;

pub fn explain(case: &Case) -> Option<Explanation> {
    case.reason().filter(|reason| reason.name == "NETFILTER_DROP")?;
    let last = case.last();
    let (netns, snapshot) = (case.state.netns(last.netns?)?, case.state.snapshot(last.netns?)?);
    if let Some(full) = conntrack::table_full(case, snapshot) {
        return Some(full);
    }
    let ruleset = snapshot.ruleset.value()?;
    let (facts, hooks) = (PacketFields::of(last, netns), possible_hooks(case));
    let Some(found) = hooks.iter().map(|&hook| droppers(ruleset, hook, &facts)).find(|found| !found.is_empty()) else {
        return conntrack::insert_failed(case, &hooks);
    };
    let acted = rules_seen(case);
    let last_to_act = acted.and_then(<[u64]>::last).map(std::slice::from_ref).unwrap_or_default();
    if let Some(culprit) = found.iter().find(|suspect| suspect.is_among(last_to_act)) {
        let seen = format!("the last rule to act was in {}: {}", culprit.place(), culprit.culprit());
        return Some(named(case, culprit, &facts).observed(seen));
    }
    // The probe saw a rule drop it that the search has ruled out, so the search is not to be trusted.
    let rules = found.iter().flat_map(|suspect| &suspect.table.chains).flat_map(|chain| &chain.rules);
    let is_contradicted = rules
        .filter(|rule| rule.handle.is_some_and(|handle| last_to_act == [handle]))
        .any(|rule| matches!(rule.actions.last(), Some(Action::Drop | Action::Reject)));
    // None of the nftables rules acted, which leaves a policy.
    let is_unseen = |suspect: &&CandidateRule| suspect.rule.is_none_or(|(_, rule)| rule.handle.is_none());
    if let (Some(_), &[policy @ CandidateRule { rule: None, .. }]) =
        (acted, &found.iter().filter(is_unseen).collect::<Vec<_>>()[..])
        && policy.table.backend != FirewallBackend::IptablesLegacy
        && !is_contradicted
    {
        let seen = format!("no rule gave the verdict, so it was the policy of {}", policy.place());
        return Some(named(case, policy, &facts).observed(seen));
    }
    if is_contradicted || found.len() > MAX_SUSPECTS {
        return None;
    }
    // An answer shows whether it was a REJECT, but its absence shows nothing, since ICMP is rate-limited.
    let was_answered = case.failure.answer.is_some();
    let found: Vec<_> = found.iter().filter(|suspect| suspect.rejects() || !was_answered).collect();
    let (&first, others) = found.split_first()?;
    let mut explanation = if others.is_empty() { named(case, first, &facts) } else { one_of(case, &found) };
    let mut backends: Vec<_> = ruleset
        .tables
        .iter()
        .filter(|table| table.chains.iter().any(|chain| !chain.rules.is_empty()))
        .map(|table| table.backend.to_string())
        .collect();
    backends.sort();
    backends.dedup();
    if backends.len() > 1 {
        explanation = explanation.inferred(format!(
            "there are rules in {}, and it was {}'s that matched",
            backends.join(" and "),
            first.table.backend
        ));
    }
    Some(found.iter().fold(explanation, |explanation, suspect| {
        explanation.inferred(format!("the packet matches {}: {}", suspect.place(), suspect.culprit()))
    }))
}

/// The rules that acted in the hook that dropped it, if probes saw all of that hook.
fn rules_seen<'a>(case: &Case<'a>) -> Option<&'a [u64]> {
    let step = case.failure.path.steps.iter().rfind(|step| step.verdict == Some(HookResult::Drop))?;
    (case.state.last_loss < Some(step.event.time) && !case.state.coverage.lacks(KernelProbe::Netfilter))
        .then_some(&step.rules)
}

/// The hook that a probe saw, or those that the packet's devices allow, in order.
fn possible_hooks(case: &Case) -> Vec<NetfilterHook> {
    let dropping = case.failure.path.steps.iter().find(|step| step.verdict == Some(HookResult::Drop));
    if let Some(&Point::Netfilter { hook, .. }) = dropping.map(|step| &step.event.point) {
        return vec![hook].into_iter().filter(|hook| hook.is_ip()).collect();
    }
    let PacketEvent { ingress, routed_to, packet, .. } = case.last();
    let was_wrapped_here =
        packet.tunnel.is_some() && case.hops.iter().any(|hop| matches!(hop.step, HopStep::Encapsulate { .. }));
    let numbers: &[u8] = match (ingress.filter(|_| !was_wrapped_here), routed_to) {
        (None, _) => &[NetfilterHook::OUTPUT, NetfilterHook::POSTROUTING],
        (Some(_), None) => &[NetfilterHook::PREROUTING],
        (Some(_), Some(IfIndex::LOOPBACK)) => &[NetfilterHook::INPUT],
        (Some(_), Some(_)) => &[NetfilterHook::FORWARD, NetfilterHook::POSTROUTING],
    };
    numbers.iter().copied().map(NetfilterHook::ip).collect()
}

fn verdict(case: &Case) -> Verdict {
    if case.failure.answer.is_some() { Verdict::Refused } else { Verdict::Dropped }
}

/// " The client gets ...", where a rule answers.
fn effect(case: &Case) -> String {
    let Some(answer) = &case.failure.answer else { return String::new() };
    let reported = match answer.last().packet.content {
        Content::IcmpError(error) if !error.is_port_unreachable() && error.reporter.is_ipv4() => "No route to host",
        Content::IcmpError(error) if !error.is_port_unreachable() => "Permission denied",
        _ => "Connection refused",
    };
    format!(" It answers with {}, which the client reports as \"{reported}\".", answer_label(answer))
}

fn named(case: &Case, suspect: &CandidateRule, facts: &PacketFields) -> Explanation {
    let (place, packet, target) = (case.place(), case.packet(), destination_label(case.flow));
    let action = if suspect.rejects() { "rejected" } else { "dropped" };
    let by_rule = format!("{place} {action} the {packet} in {}, by {}.", suspect.place(), suspect.culprit());
    let (comment, listing) = (suspect.comment().unwrap_or_default(), suspect.listing());
    let explanation = |cause, summary| Explanation::new(verdict(case), cause, summary);
    let is_from_map =
        suspect.table.name == "kube-proxy" && suspect.element.is_some_and(|element| element.comment.is_some());

    if comment.ends_with("has no local endpoints") || is_from_map && !suspect.rejects() {
        let summary =
            format!("Service {target} has the traffic policy Local and no ready endpoint on {place}. {by_rule}");
        explanation(NO_LOCAL_ENDPOINTS, summary).now(
            "Run one of its pods on this node, or set its internalTrafficPolicy or externalTrafficPolicy to Cluster.",
        )
    } else if comment.ends_with("has no endpoints") || is_from_map {
        let summary =
            format!("Service {target} has no ready endpoints, so kube-proxy rejects it. {by_rule}{}", effect(case));
        service::without_endpoints(case, verdict(case), summary)
    } else if let Some((pod, direction)) = policed_pod(case, suspect) {
        let policies: Vec<_> = suspect.comments_passed.iter().filter_map(|comment| policy_name(comment)).collect();
        let tried = if policies.is_empty() { String::new() } else { format!(" (tried: {})", policies.join(", ")) };
        let summary = format!("Network policy denies this {direction} traffic of {pod}{tried}. {by_rule}");
        explanation(NETWORK_POLICY, summary)
            .now(format!("If it should pass, allow it in a NetworkPolicy that selects {pod} for {direction}."))
    } else if facts.is_invalid() && suspect.rule.is_some_and(|(_, rule)| rule.tests_connection_state()) {
        let summary = format!(
            "{by_rule} Conntrack holds it INVALID: it is outside the TCP window, or belongs to no connection that conntrack has seen both ways."
        );
        conntrack::invalid(verdict(case), summary)
    } else if suspect.rule.is_none() {
        let summary = format!("{by_rule} No rule accepted it first.{}", way(case));
        explanation(FIREWALL_POLICY, summary)
            .now(format!("Accept pod traffic in that chain, or set its policy to ACCEPT (`{listing}`)."))
            .for_good("Find what set the policy: Docker does so for FORWARD when it starts, as do ufw and firewalld.")
    } else {
        let rest = if case.failure.answer.is_some() { effect(case) } else { way(case) };
        explanation(FIREWALL_RULE, by_rule + &rest)
            .now(format!("Delete the rule, or accept this traffic before it (`{listing}`)."))
    }
}

fn one_of(case: &Case, suspects: &[&CandidateRule]) -> Explanation {
    let list: Vec<_> = suspects.iter().map(|suspect| format!("{} in {}", suspect.culprit(), suspect.place())).collect();
    let summary = format!(
        "{} dropped the {} by {}. They have matches that podpath cannot work out.",
        case.place(),
        case.packet(),
        list.join(", or by ")
    );
    Explanation::new(verdict(case), FIREWALL_RULE, summary)
        .now(format!("See whose counter rises (`{}`).", suspects[0].listing()))
}

/// The pod whose chain of Calico's or kube-router's holds the rule, and the direction in which it is policed.
fn policed_pod(case: &Case, suspect: &CandidateRule) -> Option<(String, &'static str)> {
    let tuple = case.last().packet.tuple;
    let is_ingress = suspect.chains.iter().rev().find_map(|chain| match &chain.name {
        name if name.contains("cali-tw-") => Some(true),
        name if name.contains("cali-fw-") => Some(false),
        name if name.starts_with("KUBE-POD-FW-") => {
            let destination = case.state.pod_at(tuple.dst.address).and_then(|pod| pod.name.as_ref());
            let mut words = suspect.comment().unwrap_or_default().split([' ', ':', '/']);
            let is_named = destination.is_some_and(|pod| words.any(|word| *word == *pod.name));
            Some(is_named || case.state.pod_at(tuple.src.address).is_none())
        }
        _ => None,
    })?;
    Some(if is_ingress {
        (host_label(case.state, tuple.dst.address), "ingress")
    } else {
        (host_label(case.state, tuple.src.address), "egress")
    })
}

/// Calico comments a policy's first rule with `KIND NAME ingress` or `egress`, and kube-router the jump to it.
fn policy_name(comment: &str) -> Option<&str> {
    let (start, last) = comment.rsplit_once(' ')?;
    match last {
        _ if start == "run through nw policy" => Some(last),
        "ingress" | "egress" => start.rsplit(' ').next(),
        _ => None,
    }
}
