//! The packet left the node, and nothing came back.

use super::{Cause, Class};
use crate::{Confidence, Diagnosis, Fact, Note, Task, Verdict, case::Case, datapaths::policy_checks};

pub static CAUSE: Cause =
    Cause { on_failure: Some(explain), wants_deep_probes: true, ..Cause::new("no-reply", Class::Unexplained) };

fn explain(case: &Case) -> Option<Diagnosis> {
    let device = case.device().filter(|_| case.vanished())?;
    let network = case.network();
    let diagnosis = Diagnosis::new(Verdict::Lost, Confidence::Suspected, network.culprit())
        .note(Note::OrFarHost(network.to))
        .note(Note::NothingCameBack(device.clone()))
        .quick_fix(case.network_task())
        .quick_fix(Task::TraceThere(network.to))
        .observed(Fact::SentOn { device, packet: case.last().packet.tuple });
    Some(policy_checks::weigh_loss(case, diagnosis))
}
