//! Conntrack holds the packet INVALID, so a rule drops it or nothing translates it back.

use podpath_model::{Field, PacketEvent, Point, connection_state};

use super::{Cause, Class};
use crate::{
    Confidence, Culprit, Diagnosis, Edit, Effect, Fact, Note, PermanentFix, Verdict,
    case::{Case, on_node},
    flow,
    names::sysctl_name,
};

pub static CAUSE: Cause = Cause { on_failure: Some(explain), ..Cause::new("conntrack-invalid", Class::Root) };

fn explain(case: &Case) -> Option<Diagnosis> {
    let be_liberal = Edit::SetSysctl { name: sysctl_name("netfilter/nf_conntrack_tcp_be_liberal"), value: 1 };
    let diagnosis = match dropped_by_rule(case) {
        Some(diagnosis) => diagnosis.quick_fix(case.here(be_liberal)),
        None => not_translated_back(case)?.quick_fix(on_node(case.state, be_liberal)),
    };
    Some(diagnosis.permanent_fix(PermanentFix::SymmetricPath))
}

fn dropped_by_rule(case: &Case) -> Option<Diagnosis> {
    let matched = case.firewall().rule()?;
    let tests_state = matched.candidate.rule.is_some_and(|(_, rule)| rule.tests(&Field::ConnectionState));
    (matched.fields.is_invalid() && tests_state).then(|| {
        let diagnosis = matched.blame(case, Culprit::ConntrackInvalid { place: case.place() });
        diagnosis.so(Effect::Rejected { place: case.place() }).note(matched.note()).note(Note::WhyInvalid)
    })
}

/// A reply in mid-connection that reached a socket layer as the backend sent it.
fn not_translated_back(case: &Case) -> Option<Diagnosis> {
    let (state, last) = (case.state, case.last());
    let is_untranslated = !case.is_request() && last.packet.tuple != case.flow.tuple.reversed();
    let is_past_conntrack =
        |event: &&PacketEvent| event.netns == Some(state.node.id) && !matches!(event.point, Point::Receive(_));
    if !is_untranslated || !flow::found_no_tcp_socket(last) {
        return None;
    }
    let diagnosis = |confidence| {
        Diagnosis::new(Verdict::Dropped, confidence, Culprit::ConntrackInvalid { place: state.name.clone() })
            .so(Effect::ReplyNotTranslatedBack)
            .note(Note::WhyInvalid)
            .note(Note::ResetMayEndConnection)
    };
    let on_node: Vec<_> = case.failure.path.events().filter(is_past_conntrack).collect();
    if on_node.iter().any(|event| event.connection_state == connection_state::INVALID) {
        return Some(diagnosis(Confidence::Inferred).observed(Fact::NoConntrackEntry));
    }
    // The node only counted this packet. Its conntrack translated the request, and so should have translated this.
    let mut request = case.flow.request.path.iter().flat_map(|path| path.events()).filter(is_past_conntrack);
    let was_translated = request.any(|event| event.conntrack.is_some_and(|entry| entry.has_nat()))
        && !state.is_ipvs_address(case.flow.tuple.dst.address);
    (on_node.is_empty() && was_translated && last.packet.payload > 0).then(|| diagnosis(Confidence::Suspected))
}
