//! Connections open, but several needed another SYN, which costs each a second.

use podpath_model::Protocol;

use super::{Cause, Class};
use crate::{Confidence, Culprit, Diagnosis, Task, Verdict, case::ProbeCase};

pub static CAUSE: Cause = Cause { on_probe: Some(explain), ..Cause::new("syn-retransmitted", Class::Unexplained) };

const ENOUGH_FOR_A_RATE: usize = 10;

fn explain(case: &ProbeCase) -> Option<Diagnosis> {
    let &ProbeCase::RepeatedSyns { from, to, connections } = case else { return None };
    let culprit = Culprit::Network { from, to, protocol: Protocol::Tcp, port: None };
    let diagnosis = Diagnosis::new(Verdict::Degraded, Confidence::Suspected, culprit);
    let diagnosis = if connections < ENOUGH_FOR_A_RATE { diagnosis.quick_fix(Task::RepeatTest) } else { diagnosis };
    Some(diagnosis.quick_fix(Task::TraceThere(to)))
}
