//! A pod with security groups of its own has lost the VLAN, rule or route that leads to its branch ENI.

use std::net::IpAddr;

use podpath_model::{NodeState, Pod};

use super::{Cause, Class};
use crate::{
    Culprit, Device, Diagnosis, Effect, Note, Task, Verdict,
    case::NodeCase,
    datapaths::{aws, branch_eni},
    expected::RemoteLeg,
};

pub static CAUSE: Cause =
    Cause { on_remote_leg: Some(of_way_out), on_pod: Some(check), ..Cause::new("branch-eni-unrouted", Class::Root) };

fn of_way_out(leg: &RemoteLeg) -> Option<Diagnosis> {
    // What leaves the VPC may be meant to take the primary ENI.
    let pod = leg.pod.filter(|_| leg.end.mark & aws::PRIMARY_ENI_MARK == 0)?;
    diagnose(leg.namespaces.state, pod, leg.end.other)
}

fn check(node: NodeCase, pod: &Pod) -> Vec<Diagnosis> {
    pod.addresses.iter().filter_map(|&address| diagnose(node.state, pod, address)).collect()
}

fn diagnose(state: &NodeState, pod: &Pod, address: IpAddr) -> Option<Diagnosis> {
    let (missing, vlan) = branch_eni::missing_part(state, pod, address)?;
    let culprit = Culprit::BranchEni { pod: pod.label(), device: vlan.map(Device::from), missing };
    Some(
        Diagnosis::from_state(Verdict::Lost, culprit)
            .so(Effect::LeavesByWrongEni { pod: pod.label() })
            .note(Note::SourceCheck { is_vpc: true })
            .quick_fix(Task::RecreateForBranchEni),
    )
}
