//! The route table of the pod's ENI has no route, so the pod's packets leave by another ENI.

use podpath_model::Pod;

use super::{Cause, Class};
use crate::{
    Culprit, Diagnosis, author,
    case::{Case, NodeCase},
    datapaths::aws,
    expected::RemoteLeg,
};

pub static CAUSE: Cause = Cause {
    on_failure: Some(explain),
    on_pod: Some(check),
    on_remote_leg: Some(of_way_out),
    ..Cause::new("empty-route-table", Class::Root)
};

fn explain(case: &Case) -> Option<Diagnosis> {
    let exit = aws::WrongExit::of(case).filter(aws::WrongExit::missed_its_table)?;
    Some(exit.complete(advise(exit.blame(culprit(&exit.path)), &exit.path)))
}

fn check(node: NodeCase, pod: &Pod) -> Vec<Diagnosis> {
    let broken = aws::EniPath::of_secondary(node, pod).filter(|path| !path.lacks_rule() && path.lacks_default_route());
    broken.map(|path| advise(path.blame(culprit(&path)), &path)).collect()
}

fn of_way_out(leg: &RemoteLeg) -> Option<Diagnosis> {
    let path = aws::EniPath::with_empty_table(leg)?;
    Some(advise(path.blame(culprit(&path)), &path))
}

fn culprit(path: &aws::EniPath) -> Culprit {
    Culprit::RouteTable { table: path.table, device: path.owner_device() }
}

fn advise(diagnosis: Diagnosis, path: &aws::EniPath) -> Diagnosis {
    diagnosis.quick_fix(path.restore_route()).permanent_fix(author::of_empty_table(path.state, path.table, path.owner))
}
