//! IPsec has no state to encrypt the packet with, or none to decrypt it.

use std::net::IpAddr;

use podpath_model::{Ipsec, IpsecState, LinkKind};

use super::{Cause, Class};
use crate::{Basis, Culprit, Diagnosis, Note, Task, Verdict, case::Case, datapaths::ipsec, flow::DropKind};

pub static CAUSE: Cause = Cause { on_failure: Some(explain), ..Cause::new("ipsec-no-state", Class::Root) };

fn explain(case: &Case) -> Option<Diagnosis> {
    let ipsec = case.snapshot()?.ipsec.value()?;
    let diagnosis = match case.drop_kind()? {
        DropKind::IpsecReceive => to_decrypt(case, ipsec)?,
        DropKind::IpsecPolicy => for_policy(case, ipsec)?,
        // Without drop reasons, only the function is known.
        DropKind::Forwarding | DropKind::RejectingRoute if case.drop_basis() == Basis::Inferred => {
            for_policy(case, ipsec)?
        }
        _ => return None,
    };
    Some(diagnosis.so(case.dropped()).quick_fix(Task::RestoreIpsecState))
}

fn to_decrypt(case: &Case, ipsec: &Ipsec) -> Option<Diagnosis> {
    let (from, to) = case.last().packet.wire_ends();
    (!ipsec.states.iter().any(|state| connects(state, from, to))).then(|| blame(case, from, to))
}

fn for_policy(case: &Case, ipsec: &Ipsec) -> Option<Diagnosis> {
    let last = case.last();
    let tuple = last.packet.tunnel.map_or(last.packet.tuple, |outer| outer.tuple());
    let is_in_interface = case.link().is_some_and(|link| link.kind == LinkKind::Xfrm);
    // Plaintext is turned away by the policy itself, whatever states there are.
    let incoming = || ipsec::met_on_way_in(case).filter(|&(_, was_decrypted)| was_decrypted).map(|(policy, _)| policy);
    let policy = ipsec::deciding(&ipsec.policies, tuple, last.mark, is_in_interface).or_else(incoming)?;
    let template = policy.template?;
    let or_own = |address: IpAddr, own| if address.is_unspecified() { own } else { address };
    let (from, to) = (or_own(template.src, tuple.src.address), or_own(template.dst, tuple.dst.address));
    // In tunnel mode, a template without a source takes a state from any of the node's addresses.
    let fits = |state: &IpsecState| {
        state.reqid == template.reqid && state.dst == to && (template.src.is_unspecified() || connects(state, from, to))
    };
    let note = Note::WantedByPolicy { src: policy.src, dst: policy.dst };
    (!ipsec.states.iter().any(fits)).then(|| blame(case, from, to).note(note))
}

fn connects(state: &IpsecState, from: IpAddr, to: IpAddr) -> bool {
    state.dst == to && (state.src == from || state.src.is_unspecified())
}

fn blame(case: &Case, from: IpAddr, to: IpAddr) -> Diagnosis {
    let culprit = Culprit::IpsecState { place: case.place(), from, to };
    Diagnosis { confidence: case.drop_confidence(), ..Diagnosis::from_state(Verdict::Dropped, culprit) }
}
