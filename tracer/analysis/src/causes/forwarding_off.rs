//! IP forwarding is off, for the node or for the device that the packet came in by.

use std::{collections::BTreeSet, net::IpAddr};

use podpath_model::NodeState;

use super::{Cause, Class};
use crate::{
    Culprit, Diagnosis, Edit, Effect, PermanentFix, Verdict,
    case::{Case, NodeCase, RoutingDrop, on_node},
    datapaths::cilium,
    expected::{self, Namespaces, PodLeg},
    names::sysctl_name,
};

pub static CAUSE: Cause = Cause {
    on_failure: Some(explain),
    on_node: Some(check),
    on_pod_leg: Some(of_pod),
    ..Cause::new("forwarding-off", Class::Root)
};

fn explain(case: &Case) -> Option<Diagnosis> {
    let drop = RoutingDrop::of(case).filter(|drop| !case.state.node.owns(drop.key.dst))?;
    let sysctl = switch_if_off(|path| drop.snapshot.sysctl(path), drop.key.dst, &drop.entry.name)?;
    Some(diagnose(case.state, sysctl).so(case.dropped()))
}

/// The kernel answers ARP by proxy only on a device that forwards, so the pod's packets never get as far as a drop.
fn of_pod(leg: &PodLeg) -> Option<Diagnosis> {
    let (state, gateway) = (leg.namespaces.state, leg.proxied_gateway()?);
    let name = switch_if_off(|path| leg.namespaces.sysctl(path), gateway, &leg.veth.name)?;
    Some(diagnose(state, name).so(Effect::DropsForwardedTraffic))
}

fn check(node: NodeCase) -> Vec<Diagnosis> {
    let state = node.state;
    let namespaces = Namespaces::of(state);
    let mut sysctls = BTreeSet::new();
    let of_cilium = cilium::leaves_outside_to_node(state).then(|| node.cilium_addresses());
    for (address, entry) in node.routed_addresses().chain(of_cilium.into_iter().flatten()) {
        let devices = expected::exits(&namespaces, address).chain([entry]);
        sysctls.extend(
            devices.filter_map(|device| switch_if_off(|path| node.snapshot.sysctl(path), address, &device.name)),
        );
    }
    sysctls.into_iter().map(|sysctl| diagnose(state, sysctl).so(Effect::DropsForwardedTraffic)).collect()
}

/// The sysctl that turns forwarding off for packets that come in by `device`, if one does.
fn switch_if_off(sysctl: impl Fn(&str) -> Option<i64>, family_of: IpAddr, device: &str) -> Option<String> {
    let is_off = |path: &str| sysctl(path) == Some(0);
    let own = format!("ipv4/conf/{device}/forwarding");
    let path = match family_of {
        IpAddr::V4(_) if !is_off(&own) => return None,
        IpAddr::V4(_) if is_off("ipv4/ip_forward") => "ipv4/ip_forward",
        IpAddr::V4(_) => &own,
        IpAddr::V6(_) => Some("ipv6/conf/all/forwarding").filter(|path| is_off(path))?,
    };
    Some(sysctl_name(path))
}

fn diagnose(state: &NodeState, name: String) -> Diagnosis {
    Diagnosis::from_state(Verdict::Dropped, Culprit::Sysctl { name: name.clone(), value: 0 })
        .quick_fix(on_node(state, Edit::SetSysctl { name, value: 1 }))
        .permanent_fix(PermanentFix::FindHardeningFile)
}
