//! A UDP sender that never pauses keeps the translation of its first packet, which the rules no longer give.

use podpath_model::{Action, Endpoint, Protocol};

use super::{Cause, Class};
use crate::{
    Address, Confidence, Culprit, Diagnosis, Edit, Fact, Note, PermanentFix,
    applied_by::FirstHook,
    case::{Case, Silence, on_node},
};

pub static CAUSE: Cause =
    Cause { on_failure: Some(explain), misdirects: true, ..Cause::new("stale-conntrack-entry", Class::Root) };

const MAX_BACKENDS_LISTED: usize = 3;

fn explain(case: &Case) -> Option<Diagnosis> {
    let (state, flow, path) = (case.state, case.flow, &case.failure.path);
    let (asked, used) = (flow.tuple.dst, flow.destination());
    let is_tracked = path.events().any(|event| event.netns == Some(state.node.id) && event.conntrack.is_some());
    let is_in_doubt = case.silence().is_some_and(|silence| silence != Silence::Failure);
    if flow.tuple.protocol != Protocol::Udp || !case.is_request() || !is_tracked || is_in_doubt {
        return None;
    }
    // IPVS translates without these rules.
    let virtual_services = case.node_snapshot()?.virtual_services.value()?;
    if virtual_services.iter().any(|service| (service.protocol, service.endpoint) == (Protocol::Udp, asked)) {
        return None;
    }
    let arrival = FirstHook::of(state, path, state.node.id)?;
    let rules = arrival.nat_rules();
    let is_translated_now = rules.iter().any(|rule| rule.is_certain);
    let has_lost_endpoints = flow.backend.is_some() && flow.parties.service.is_some();
    if rules.iter().any(|rule| arrival.fits(rule)) || !(is_translated_now || has_lost_endpoints) {
        return None;
    }
    let backends = rules.iter().filter_map(|rule| match *rule.action {
        Action::Dnat { address, port } => Some(Endpoint { address: address?, port: port.unwrap_or(asked.port) }),
        _ => None,
    });
    let culprit = Culprit::ConntrackEntry {
        service: Address::of(asked, Protocol::Udp),
        backend: Address::of(used, Protocol::Udp),
    };
    let diagnosis = Diagnosis::new(case.verdict(), Confidence::Inferred, culprit)
        .note(Note::RulesNowGive(backends.take(MAX_BACKENDS_LISTED).collect()))
        .note(Note::EntryNeverExpires)
        .quick_fix(on_node(state, Edit::DeleteUdpConntrackEntries { service: asked.address, backend: used.address }))
        .permanent_fix(PermanentFix::UpgradeKubeProxy)
        .observed(Fact::ConntrackExpectsReply(path.conntrack()?.reply));
    Some(diagnosis)
}
