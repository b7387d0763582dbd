//! Another rule or route sent the pod's packet out by an ENI that does not have its address.

use super::{Cause, Class};
use crate::{Culprit, Diagnosis, Task, case::Case, datapaths::aws};

pub static CAUSE: Cause = Cause { on_failure: Some(explain), ..Cause::new("wrong-eni", Class::Root) };

fn explain(case: &Case) -> Option<Diagnosis> {
    let exit = aws::WrongExit::of(case).filter(|exit| !exit.missed_its_table() && !exit.path.lacks_rule())?;
    let task = Task::CorrectRouting { source: exit.path.source, owner: exit.path.owner_device() };
    Some(exit.blame(Culprit::route(exit.route)).quick_fix(task))
}
