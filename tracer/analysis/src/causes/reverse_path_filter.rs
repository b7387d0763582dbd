//! `rp_filter` dropped the packet, because the way back to its source is not the device that it came in by.

use podpath_model::{Endpoint, NetnsSnapshot, NodeState, Pod, Protocol, RouteKey, Tuple};

use super::{Cause, Class};
use crate::{
    AddressFamily, Culprit, Device, Diagnosis, Edit, Effect, Note, PermanentFix, QuickFix, Task, Verdict,
    case::{Case, NodeCase, RoutingDrop, on_node},
    datapaths::cilium,
    names::sysctl_name,
    route::{self, FailedReversePath, LOOSE_REVERSE_PATH},
};

pub static CAUSE: Cause =
    Cause { on_failure: Some(explain), on_pod: Some(check_cilium), ..Cause::new("reverse-path-filter", Class::Root) };

fn explain(case: &Case) -> Option<Diagnosis> {
    let drop = RoutingDrop::of(case)?;
    diagnose(case.state, drop.snapshot, drop.key, case.last().packet.tuple)
}

/// Cilium's pods send by their own devices, and the node reaches them by `cilium_host`. No dry run covers those pods.
fn check_cilium(node: NodeCase, pod: &Pod) -> Vec<Diagnosis> {
    let netns = &node.state.node;
    let check = || {
        let veth = netns.link(*pod.devices.first()?).filter(|veth| cilium::is_own_veth(netns, veth))?;
        let src = pod.addresses.iter().copied().find(|address| address.is_ipv4())?;
        let dst = AddressFamily::Ipv4.anywhere();
        let [from, to] = [src, dst].map(|address| Endpoint { address, port: 0 });
        let tuple = Tuple { protocol: Protocol::Tcp, src: from, dst: to };
        diagnose(node.state, node.snapshot, RouteKey { src, dst, mark: 0, ingress: veth.index }, tuple)
    };
    check().into_iter().collect()
}

fn diagnose(state: &NodeState, snapshot: &NetnsSnapshot, key: RouteKey, tuple: Tuple) -> Option<Diagnosis> {
    let FailedReversePath { path, value, way_back } = route::failed_reverse_path(&state.node, snapshot, key, tuple)?;
    let entry = Device::of(state, state.node.id, key.ingress);
    let path_of = |device: &str| format!("ipv4/conf/{device}/rp_filter");
    let set = |device, value| on_node(state, Edit::SetSysctl { name: sysctl_name(&path_of(device)), value }).into();
    let quick_fixes: Vec<QuickFix> = if way_back.device.is_none() {
        // Even a loose filter needs some route back.
        vec![Task::RestoreNodeRoute(AddressFamily::Ipv4).into()]
    } else if route::can_be_loose(&state.node, entry.index) {
        vec![set(entry.name.as_str(), LOOSE_REVERSE_PATH)]
    } else {
        // The higher of the two values counts.
        let is_on = |device: &&str| snapshot.sysctl(&path_of(device)) != Some(0);
        ["all", &entry.name].into_iter().filter(is_on).map(|device| set(device, 0)).collect()
    };
    let diagnosis = Diagnosis::from_state(Verdict::Dropped, Culprit::Sysctl { name: sysctl_name(&path), value })
        .so(Effect::FailedReversePath { entry })
        .note(Note::RouteBack { source: key.src, route: way_back })
        .permanent_fix(PermanentFix::KeepLooseReversePath);
    Some(quick_fixes.into_iter().fold(diagnosis, Diagnosis::quick_fix))
}
