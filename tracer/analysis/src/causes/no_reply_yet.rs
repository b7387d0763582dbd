//! A live flow has not failed, and has no reply so far.

use super::{Cause, Class};
use crate::{Culprit, Diagnosis, Note, case::FlowCase, flow::Health};

pub static CAUSE: Cause = Cause { on_flow: Some(describe), ..Cause::new("no-reply-yet", Class::Unexplained) };

fn describe(case: &FlowCase) -> Option<Diagnosis> {
    let note = if case.flow.health() == Health::Waiting { Note::TooEarly } else { Note::OneWay };
    (!case.is_answered()).then(|| Diagnosis::unknown(Culprit::Unknown { place: None, device: None }).note(note))
}
