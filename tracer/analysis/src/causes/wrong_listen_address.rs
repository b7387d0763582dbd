//! The listener on that port is bound to loopback, to another address or to the other address family.

use super::{Cause, Class};
use crate::{
    Address, AddressFamily, Culprit, Diagnosis, Task,
    case::{Case, Listeners},
};

pub static CAUSE: Cause = Cause { on_failure: Some(explain), ..Cause::new("wrong-listen-address", Class::Root) };

fn explain(case: &Case) -> Option<Diagnosis> {
    let listeners = Listeners::reached_by(case).filter(|_| case.silence().is_none())?;
    let bound_to: Vec<_> =
        listeners.on_port().map(|listener| Address::of(listener.endpoint, listener.protocol)).collect();
    if bound_to.is_empty() || listeners.taking().is_some() {
        return None;
    }
    let asked_for = case.flow.destination().address;
    let diagnosis =
        Diagnosis::from_state(listeners.verdict, Culprit::ListenAddress { place: case.place(), bound_to, asked_for });
    Some(diagnosis.note(case.error_reply()).quick_fix(Task::ListenOnAll(AddressFamily::of(asked_for))))
}
