//! Netfilter drops: the rule, the policy, or conntrack.

use super::{answer_label, general::way};
use crate::{
    diagnose::{
        Cause, HopStep, Verdict,
        case::Case,
        finding::Explanation,
        firewall::{Facts, Suspect, suspects},
        words::{destination_label, host_label},
    },
    trace::{Action, Content, HookResult, IfIndex, Inspection, NetfilterHook, Point, Sighting, connection_state},
};

pub const FIREWALL_RULE: Cause = Cause("firewall-rule");
const FIREWALL_POLICY: Cause = Cause("firewall-policy");
const NETWORK_POLICY: Cause = Cause("network-policy");
pub const NO_ENDPOINTS: Cause = Cause("service-without-endpoints");
const NO_LOCAL_ENDPOINTS: Cause = Cause("service-without-local-endpoints");
const CONNTRACK_INVALID: Cause = Cause("conntrack-invalid");
pub const CONNTRACK_FULL: Cause = Cause("conntrack-full");
const CONNTRACK_INSERT_FAILED: Cause = Cause("conntrack-insert-failed");

/// With more suspects than this, naming them helps nobody.
const MAX_SUSPECTS: usize = 3;

pub fn explain(case: &Case) -> Option<Explanation> {
    case.reason().filter(|reason| reason.name == "NETFILTER_DROP")?;
    let last = case.last();
    let (netns, inspection) = (case.state.netns(last.netns?)?, case.state.inspection(last.netns?)?);
    if let Some(full) = table_full(case, inspection) {
        return Some(full);
    }
    let (facts, hooks) = (Facts::of(last, netns), possible_hooks(case));
    let Some(found) =
        hooks.iter().map(|&hook| suspects(&inspection.ruleset, hook, &facts)).find(|found| !found.is_empty())
    else {
        return insert_failed(case, &hooks);
    };
    let acted = case
        .failure
        .path
        .steps
        .iter()
        .rfind(|step| step.verdict == Some(HookResult::Drop))
        .and_then(|step| step.last_rule);
    let has_acted = |suspect: &Suspect| acted.is_some() && suspect.rule.is_some_and(|(_, rule)| rule.handle == acted);
    if let Some(culprit) = found.iter().find(|suspect| has_acted(suspect)) {
        return Some(named(case, culprit, &facts).observed(format!(
            "the last rule to act was in {}: {}",
            culprit.place(),
            culprit.culprit()
        )));
    }
    // The probe saw a rule drop it that the search has ruled out, so the search is not to be trusted.
    let rules = found.iter().flat_map(|suspect| &suspect.table.chains).flat_map(|chain| &chain.rules);
    let is_contradicted = rules
        .filter(|rule| acted.is_some() && rule.handle == acted)
        .any(|rule| matches!(rule.actions.last(), Some(Action::Drop | Action::Reject)));
    if is_contradicted || found.len() > MAX_SUSPECTS {
        return None;
    }
    // An answer shows whether it was a REJECT, but its absence shows nothing, since ICMP is rate-limited.
    let was_answered = case.failure.answer.is_some();
    let found: Vec<_> = found.iter().filter(|suspect| suspect.rejects || !was_answered).collect();
    let (&first, others) = found.split_first()?;
    let mut explanation = if others.is_empty() { named(case, first, &facts) } else { one_of(case, &found) };
    let mut backends: Vec<_> = inspection
        .ruleset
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

/// The hook that a probe saw, or those that the packet's devices allow, in order.
fn possible_hooks(case: &Case) -> Vec<NetfilterHook> {
    let dropping = case.failure.path.steps.iter().find(|step| step.verdict == Some(HookResult::Drop));
    if let Some(&Point::Netfilter { hook, .. }) = dropping.map(|step| &step.sighting.point) {
        return vec![hook].into_iter().filter(|hook| hook.is_ip()).collect();
    }
    let Sighting { ingress, routed_to, packet, .. } = case.last();
    let was_wrapped_here =
        packet.tunnel.is_some() && case.hops.iter().any(|hop| matches!(hop.step, HopStep::Wrap { .. }));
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

fn named(case: &Case, suspect: &Suspect, facts: &Facts) -> Explanation {
    let (place, packet, target) = (case.place(), case.packet(), destination_label(case.flow));
    let action = if suspect.rejects { "rejected" } else { "dropped" };
    let by_rule = format!("{place} {action} the {packet} in {}, by {}.", suspect.place(), suspect.culprit());
    let (comment, listing) = (suspect.comment().unwrap_or_default(), suspect.listing());
    let explanation = |cause, summary| Explanation::new(verdict(case), cause, summary);
    let is_from_map =
        suspect.table.name == "kube-proxy" && suspect.element.is_some_and(|element| element.comment.is_some());

    if comment.ends_with("has no local endpoints") || is_from_map && !suspect.rejects {
        let summary =
            format!("Service {target} has the traffic policy Local and no ready endpoint on {place}. {by_rule}");
        explanation(NO_LOCAL_ENDPOINTS, summary).now(
            "Run one of its pods on this node, or set its internalTrafficPolicy or externalTrafficPolicy to Cluster.",
        )
    } else if comment.ends_with("has no endpoints") || is_from_map {
        let summary =
            format!("Service {target} has no ready endpoints, so kube-proxy rejects it. {by_rule}{}", effect(case));
        explanation(NO_ENDPOINTS, summary)
            .now("Check that its selector matches pods, and that they are ready (`kubectl describe service`).")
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
        explanation(CONNTRACK_INVALID, summary)
            .now("sysctl -w net.netfilter.nf_conntrack_tcp_be_liberal=1")
            .for_good("Make both directions of the connection cross this node; if they do, keep the sysctl.")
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

fn one_of(case: &Case, suspects: &[&Suspect]) -> Explanation {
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
fn policed_pod(case: &Case, suspect: &Suspect) -> Option<(String, &'static str)> {
    let tuple = case.last().packet.tuple;
    let is_ingress = suspect.chains.iter().rev().find_map(|chain| match &chain.name {
        name if name.contains("cali-tw-") => Some(true),
        name if name.contains("cali-fw-") => Some(false),
        name if name.starts_with("KUBE-POD-FW-") => {
            let destination = case.state.pod_at(tuple.dst.address).and_then(|pod| pod.name.as_ref());
            let is_named = destination.zip(suspect.comment()).is_some_and(|(pod, comment)| comment.contains(&pod.name));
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

/// Calico comments a policy's first rule with `KIND NAME ingress` or `egress`.
fn policy_name(comment: &str) -> Option<&str> {
    let mut words = comment.rsplit(' ');
    matches!(words.next()?, "ingress" | "egress").then(|| words.next())?
}

/// The count and the limit.
pub fn conntrack_use(inspection: &Inspection) -> Option<(i64, i64)> {
    inspection
        .sysctl("netfilter/nf_conntrack_count")
        .zip(inspection.sysctl("netfilter/nf_conntrack_max"))
        .filter(|(_, limit)| *limit > 0)
}

pub fn conntrack_fix(explanation: Explanation, limit: i64) -> Explanation {
    explanation
        .now(format!("sysctl -w net.netfilter.nf_conntrack_max={}", limit * 2))
        .for_good("Raise kube-proxy's conntrack.maxPerCore, which sets this limit, or find what opens so many connections (`conntrack -L`).")
}

fn table_full(case: &Case, inspection: &Inspection) -> Option<Explanation> {
    // Entries come and go, so the count that is read a moment later can be a little below the limit.
    let (count, limit) = conntrack_use(inspection).filter(|(count, limit)| count * 100 >= limit * 99)?;
    (case.last().connection_state == connection_state::INVALID && case.last().packet.tunnel.is_none()).then(|| {
        let summary = format!(
            "{} dropped the {} because its conntrack table is full: {count} entries, and nf_conntrack_max is {limit}.",
            case.place(),
            case.packet()
        );
        conntrack_fix(Explanation::new(Verdict::Dropped, CONNTRACK_FULL, summary), limit)
            .inferred(format!("the packet has no conntrack entry, and {count} of {limit} are in use"))
    })
}

/// A new connection that no rule drops, lost at the hook where its entry is confirmed.
fn insert_failed(case: &Case, hooks: &[NetfilterHook]) -> Option<Explanation> {
    let last = case.last();
    let entry = last
        .conntrack
        .filter(|entry| last.connection_state == connection_state::NEW && entry.reply != entry.original.reversed())?;
    hooks.iter().find(|hook| hook.number == NetfilterHook::POSTROUTING).filter(|_| last.device == last.routed_to)?;
    let summary = format!(
        "{} dropped the {} when conntrack could not insert its entry: no rule drops it, and its translation {} must be taken. \
         Either the SNAT ports are used up, or two packets raced for one.",
        case.place(),
        case.packet(),
        entry.reply.reversed(),
    );
    let explanation = Explanation::new(Verdict::Dropped, CONNTRACK_INSERT_FAILED, summary).now(
        "Confirm with insert_failed in `conntrack -S`. Give the SNAT rule more ports or addresses, and --random-fully.",
    );
    Some(explanation.inferred("no rule or policy of the remaining hooks matches the packet".to_owned()))
}
