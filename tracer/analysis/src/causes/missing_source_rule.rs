//! No rule sends the pod's packets to the route table of its ENI, so they leave by another ENI.

use podpath_model::{NodeState, Pod};

use super::{Cause, Class};
use crate::{
    Culprit, Diagnosis, Edit, Fact, author,
    case::{Case, NodeCase, on_node},
    datapaths::aws,
};

pub static CAUSE: Cause =
    Cause { on_failure: Some(explain), on_pod: Some(check), ..Cause::new("missing-source-rule", Class::Root) };

fn explain(case: &Case) -> Option<Diagnosis> {
    let exit = aws::WrongExit::of(case).filter(|exit| exit.path.lacks_rule() && !exit.missed_its_table())?;
    let diagnosis =
        exit.blame(Culprit::MissingRule { place: case.place(), rule: exit.path.rule() }).inferred(Fact::CulpritInState);
    Some(exit.complete(advise(diagnosis, case.state, &exit.path)))
}

fn check(node: NodeCase, pod: &Pod) -> Vec<Diagnosis> {
    let broken = aws::EniPath::of_secondary(node, pod).filter(aws::EniPath::lacks_rule);
    broken
        .map(|path| {
            advise(
                path.blame(Culprit::MissingRule { place: node.state.name.clone(), rule: path.rule() }),
                node.state,
                &path,
            )
        })
        .collect()
}

fn advise(diagnosis: Diagnosis, state: &NodeState, path: &aws::EniPath) -> Diagnosis {
    let diagnosis = diagnosis
        .quick_fix(on_node(state, Edit::AddRule(path.rule())))
        .permanent_fix(author::of_missing_rule(state, path.rule()));
    if path.lacks_default_route() { diagnosis.quick_fix(path.restore_route()) } else { diagnosis }
}
