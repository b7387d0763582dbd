//! A Service picked its own caller, and the bridge will not send a frame back out of the port that it came in by.

use super::{Cause, Class};
use crate::{
    Culprit, Device, Diagnosis, Edit, Effect, PermanentFix, Verdict,
    case::{Case, on_node},
    datapaths::bridge,
    flow::DropKind,
};

pub static CAUSE: Cause = Cause { on_failure: Some(explain), ..Cause::new("hairpin-off", Class::Root) };

fn explain(case: &Case) -> Option<Diagnosis> {
    let (client, backend) = bridge::client_and_backend_ports(case)?;
    let died_in_bridge = case.ended_in_node()
        && matches!(case.drop_kind()?, DropKind::NoTransmitTarget | DropKind::Other | DropKind::Unexplained);
    if client.index != backend.index || client.hairpin || !died_in_bridge {
        return None;
    }
    let bridge = Device::of(case.state, case.state.node.id, client.master?);
    let diagnosis = Diagnosis::from_state(Verdict::Dropped, Culprit::Hairpin { device: client.into(), bridge })
        .so(Effect::NotSentBackToCaller)
        .quick_fix(on_node(case.state, Edit::EnableHairpin { device: client.into() }))
        .permanent_fix(PermanentFix::EnableHairpinInCni);
    Some(diagnosis)
}
