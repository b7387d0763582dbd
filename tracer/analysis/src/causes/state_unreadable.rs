//! `doctor` could not read a part of the node's state that its checks need.

use podpath_model::StatePart;

use super::{Cause, Class};
use crate::{Confidence, Culprit, Diagnosis, FailedRead, Task, Verdict, case::NodeCase};

pub static CAUSE: Cause = Cause { on_node: Some(check), ..Cause::new("state-unreadable", Class::Unexplained) };

fn check(node: NodeCase) -> Vec<Diagnosis> {
    const NEEDED: [StatePart; 3] = [StatePart::Sysctls, StatePart::NeighbourTables, StatePart::TcPrograms];
    let failed = node.snapshot.failures().filter(|(part, _)| NEEDED.contains(part));
    let diagnose = |(part, error): (StatePart, &str)| {
        let read = FailedRead { place: node.state.name.clone(), part, error: error.to_owned() };
        Diagnosis::new(Verdict::Unknown, Confidence::Suspected, Culprit::FailedRead(read))
            .quick_fix(Task::RestoreAccess)
    };
    failed.map(diagnose).collect()
}
