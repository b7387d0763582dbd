//! A packet was translated to the address of one ENI and left by another, for want of the AWS CNI's mark or its rule.

use std::net::IpAddr;

use podpath_model::{NodeState, Role, TableId};

use super::{Cause, Class};
use crate::{
    Confidence, Culprit, Device, Diagnosis, Edit, Effect, Note, PermanentFix, Program, RulePurpose, Task, Verdict,
    author,
    case::{Case, NodeCase, on_node},
    datapaths::aws,
    firewall::PacketFields,
    flow::{DropKind, End},
};

pub static CAUSE: Cause =
    Cause { on_failure: Some(explain), on_node: Some(check), ..Cause::new("node-address-on-wrong-eni", Class::Root) };

pub(super) fn explain(case: &Case) -> Option<Diagnosis> {
    let state = case.state;
    let (source, used) = source_and_exit(case)?;
    let owner = state.node.link(state.node.holder_of(source)?).filter(|owner| owner.index != used.index)?;
    let was_translated = case.failure.path.first_tuple().src.address != source;
    if !was_translated || !aws::is_in_use(state) || state.role(state.node.id, owner.index) != Some(Role::Uplink) {
        return None;
    }
    let route = case.route()?;
    let effect = Effect::LeftByWrongEni { source, used, owner: Some(owner.into()) };
    // No mark helps against a rule that comes before the mark's own.
    let is_preempted = route.winner().and_then(|winner| winner.rule).is_some_and(|rule| {
        state.node.rules.iter().any(|own| own.priority == rule && !aws::is_own_rule(own))
            && rule < aws::MARK_RULE.priority
    });
    let diagnosis = if !is_preempted && route.mark & aws::PRIMARY_ENI_MARK == 0 {
        let ruleset = case.node_snapshot()?.ruleset.value()?;
        let ((table, chain), purpose) =
            if case.is_request() && aws::stays_in_vpc(ruleset, &PacketFields::of(case.last(), &state.node)) {
                (("nat", aws::SNAT_CHAIN), RulePurpose::VpcExemption)
            } else {
                (aws::chain_that_marks(ruleset, case.is_request() && !case.has_worked()), RulePurpose::PrimaryEniMark)
            };
        let culprit = Culprit::MissingFirewallRule {
            place: state.name.clone(),
            table: table.to_owned(),
            chain: chain.to_owned(),
            purpose,
        };
        Diagnosis::new(Verdict::Lost, Confidence::Inferred, culprit)
            .quick_fix(Task::RestartCniAgent(Some(Program::AwsCni)))
            .permanent_fix(PermanentFix::FindWhatFlushesRules)
    } else if !is_preempted && lacks_mark_rule(state) {
        missing_mark_rule(state)
    } else {
        Diagnosis::new(Verdict::Lost, route.basis.into(), Culprit::route(state.name.clone(), route))
            .quick_fix(Task::CorrectRouting { source, owner: Some(owner.into()) })
    };
    Some(diagnosis.so(effect).note(Note::SourceCheck { is_vpc: true }))
}

fn source_and_exit(case: &Case) -> Option<(IpAddr, Device)> {
    let packet = &case.last().packet;
    if case.drop_kind() == Some(DropKind::NeighbourUnresolved) && packet.tunnel.is_none() {
        return Some((packet.sender(), case.device()?));
    }
    match case.unanswered_end().filter(|_| packet.tunnel.is_none())? {
        End::Left => Some((packet.sender(), case.device()?)),
        // It waits for ARP, which may go unanswered for a foreign address too. The replies show its source after SNAT.
        End::InTransit if case.is_request() => {
            let reply = case.flow.reply.path.as_ref()?.first();
            let exit = case.route()?.device.clone()?;
            let is_uplink = case.state.role(case.state.node.id, exit.index) == Some(Role::Uplink);
            is_uplink.then_some((reply.packet.tuple.dst.address, exit))
        }
        _ => None,
    }
}

fn check(node: NodeCase) -> Vec<Diagnosis> {
    let state = node.state;
    let on_secondary = state.pods.iter().find(|pod| pod.eni.is_some_and(|eni| eni.table != TableId::MAIN));
    let marks = node.snapshot.ruleset.value().is_some_and(|ruleset| aws::marks_outbound(ruleset));
    let affected = on_secondary.filter(|_| marks && lacks_mark_rule(state));
    affected
        .map(|pod| missing_mark_rule(state).so(Effect::OutboundLeavesByWrongEni { pod: pod.label() }))
        .into_iter()
        .collect()
}

fn lacks_mark_rule(state: &NodeState) -> bool {
    state.node.rules.iter().all(|rule| rule.mark.is_none_or(|(value, _)| value != aws::PRIMARY_ENI_MARK))
}

fn missing_mark_rule(state: &NodeState) -> Diagnosis {
    Diagnosis::from_state(Verdict::Lost, Culprit::MissingRule { place: state.name.clone(), rule: aws::MARK_RULE })
        .quick_fix(on_node(state, Edit::AddRule(aws::MARK_RULE)))
        .permanent_fix(author::of_missing_rule(state, aws::MARK_RULE))
}
