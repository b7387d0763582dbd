//! A packet kept a source address that no answer can get back to.

use podpath_model::{Action, ServiceEntry};

use super::{Cause, Class};
use crate::{
    Confidence, Culprit, Diagnosis, Effect, Fact, HopStep, Note, PermanentFix, SnatPurpose, Task, Verdict,
    case::Case,
    datapaths::{aws, cni, kube_proxy},
    expected::{Namespaces, PeerRouting},
    firewall,
    firewall::PacketFields,
    flow::DropKind,
};

pub static CAUSE: Cause = Cause { on_failure: Some(explain), ..Cause::new("missing-snat", Class::Root) };

fn explain(case: &Case) -> Option<Diagnosis> {
    for_service(case).or_else(|| outbound(case))
}

/// kube-proxy masquerades these two kinds of connection in every mode.
pub fn for_service(case: &Case) -> Option<Diagnosis> {
    let (state, client, backend) = (case.state, case.flow.tuple.src.address, case.flow.backend?.address);
    let is_rewritten_here =
        case.hops.iter().any(|hop| hop.netns == state.node.id && matches!(hop.step, HopStep::Dnat { .. }));
    if !case.is_request() || !is_rewritten_here || case.last().packet.sender() != client {
        return None;
    }
    let entry = state.service_at(case.flow.tuple.protocol, case.flow.tuple.dst)?.entry;
    let is_from_outside =
        state.pod_at(client).is_none() && !state.node.owns(client) && !matches!(entry, ServiceEntry::ClusterIp(_));
    let (purpose, effect) = match case.drop_kind() {
        Some(DropKind::LocalSource | DropKind::InputRouting) if client == backend => {
            (SnatPurpose::Hairpin, case.dropped())
        }
        None if is_from_outside && case.vanished() => (SnatPurpose::NodePort, Effect::ReplyBypassesNode),
        Some(DropKind::Netfilter) if is_from_outside && !state.hosts(backend) && is_unmarked_at_policy(case) => {
            (SnatPurpose::NodePort, case.dropped())
        }
        _ => return None,
    };
    if case.is_dry_run && !kube_proxy::asks_for_masquerade(case.node_snapshot()?.ruleset.value()?, purpose) {
        return None;
    }
    let culprit = Culprit::MissingSnat { place: state.name.clone(), source: client, purpose };
    Some(
        Diagnosis::from_state(case.verdict(), culprit)
            .so(effect)
            .quick_fix(Task::RestartKubeProxy)
            .permanent_fix(PermanentFix::FindWhatFlushesRules),
    )
}

fn is_unmarked_at_policy(case: &Case) -> bool {
    let Some(ruleset) = case.node_snapshot().and_then(|snapshot| snapshot.ruleset.value()) else { return false };
    let last = case.last();
    // A repeated SYN has no mark either, and its conntrack entry shows what became of the first.
    let is_masqueraded = last.conntrack.is_some_and(|entry| entry.reply.dst.address != entry.original.src.address);
    let is_at_policy = case.firewall().rule().is_some_and(|matched| matched.candidate.rule.is_none());
    is_at_policy && !is_masqueraded && last.mark & kube_proxy::masquerade_mark(ruleset) == 0
}

fn outbound(case: &Case) -> Option<Diagnosis> {
    let (state, packet) = (case.state, &case.last().packet);
    if !case.vanished() || !case.is_request() || packet.tunnel.is_some() {
        return None;
    }
    let (source, destination, device) = (packet.sender(), packet.tuple.dst.address, case.device()?);
    let (pod, route) = (state.pod_at(source)?, case.route()?);
    let ruleset = case.node_snapshot()?.ruleset.value()?;
    let namespaces = Namespaces::of(state);
    let confidence = if pod.eni.is_some() {
        // The AWS CNI marks what it is going to translate. With external SNAT it does neither.
        (route.mark & aws::PRIMARY_ENI_MARK != 0 && aws::marks_outbound(ruleset) && !aws::has_snat(ruleset))
            .then_some(route.basis.into())?
    } else {
        let peers = PeerRouting::of(&namespaces, source)?;
        if peers.covers(&namespaces, destination) || namespaces.is_on_link(device.index, source) {
            return None;
        }
        // The network around a tunnel does not know the pods. With BGP, its routers may.
        let is_unroutable = peers.tunnel.is_some() && !case.is_dry_run;
        let is_meant = cni::means_to_masquerade(ruleset, &PacketFields::of(case.last(), &state.node));
        if is_unroutable || is_meant { Confidence::Inferred } else { Confidence::Suspected }
    };
    let diagnosis = Diagnosis::new(
        Verdict::Lost,
        confidence,
        Culprit::MissingSnat { place: state.name.clone(), source, purpose: SnatPurpose::Outbound },
    )
    .so(Effect::LeftWithPodAddress { source, device })
    .note(
        firewall::unreached_chain(ruleset, source, |action| matches!(action, Action::Snat { .. }))
            .map(Note::NothingJumpsTo),
    )
    .quick_fix(Task::RestartCniAgent(cni::recognise(state)))
    .permanent_fix(PermanentFix::FindWhatFlushesRules)
    .observed(Fact::SentOn { device: case.device()?, packet: packet.tuple });
    Some(diagnosis)
}
