//! IPsec has a policy for one direction of a pod's traffic, and none for the other.

use podpath_model::NodeState;

use super::{Cause, Class};
use crate::{
    Culprit, Diagnosis, IpsecDirection, Note, Task, Verdict,
    case::Case,
    datapaths::{ipsec, ipsec::Policies},
    expected::RemoteLeg,
};

pub static CAUSE: Cause = Cause { on_remote_leg: Some(check), ..Cause::new("missing-ipsec-policy", Class::Root) };

/// Without the outgoing policy, the peer gets plaintext that it does not accept. Without the other, the kernel forwards
/// nothing that it has decrypted.
fn check(leg: &RemoteLeg) -> Option<Diagnosis> {
    let Policies { outgoing, incoming } = Policies::of(leg)?;
    if [outgoing, incoming].into_iter().flatten().any(|policy| policy.blocks) {
        return None;
    }
    let [encrypting, decrypting] = [outgoing, incoming].map(|policy| policy.filter(|policy| policy.template.is_some()));
    let (direction, mirror) = match (encrypting, decrypting) {
        (None, Some(mirror)) => (IpsecDirection::Out, mirror),
        // A policy whose template is optional lets the packets in too.
        (Some(mirror), None) if incoming.is_none() => (IpsecDirection::Fwd, mirror),
        _ => return None,
    };
    let culprit = Culprit::MissingIpsecPolicy { place: leg.node_name(), direction, from: mirror.dst, to: mirror.src };
    Some(leg.blame(culprit).quick_fix(Task::RestoreIpsecState))
}

/// For a packet that an IPsec policy has dropped, and that `sender` has sent: whether it came in the clear against that policy.
pub fn on_sender(case: &Case, sender: &NodeState) -> Option<Diagnosis> {
    let (policy, was_decrypted) = ipsec::met_on_way_in(case)?;
    if was_decrypted || !sender.node.owns(policy.template?.src) {
        return None;
    }
    let culprit = Culprit::MissingIpsecPolicy {
        place: sender.name.clone(),
        direction: IpsecDirection::Out,
        from: policy.src,
        to: policy.dst,
    };
    let diagnosis = Diagnosis::from_state(Verdict::Dropped, culprit).so(case.dropped());
    Some(diagnosis.note(Note::CameInTheClear).quick_fix(Task::RestoreIpsecState))
}
