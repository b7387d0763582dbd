//! A packet for a ClusterIP left by the default route, because no rule translated it.

use std::net::IpAddr;

use ipnet::IpNet;
use podpath_model::{NodeState, ServiceEntry};

use super::{Cause, Class};
use crate::{Address, Confidence, Culprit, Diagnosis, Effect, Note, Task, Verdict, case::Case};

pub static CAUSE: Cause = Cause { on_failure: Some(explain), ..Cause::new("service-not-translated", Class::Root) };

fn explain(case: &Case) -> Option<Diagnosis> {
    let (state, protocol, asked) = (case.state, case.flow.tuple.protocol, case.flow.tuple.dst);
    let route = case.route().filter(|route| route.prefix().is_some_and(|prefix| prefix.prefix_len() == 0))?;
    if !case.vanished() || case.last().packet.tuple.dst != asked {
        return None;
    }
    let is_listed = state
        .service_at(protocol, asked)
        .is_some_and(|service| service.entry == ServiceEntry::ClusterIp(asked.address));
    let culprit = Culprit::MissingServiceRule { address: Address::of(asked, protocol) };
    let diagnosis = if is_listed || state.cluster_ips.contains(&asked.address) {
        Diagnosis::from_state(Verdict::Lost, culprit)
    } else {
        Diagnosis::new(Verdict::Lost, Confidence::Suspected, culprit)
            .note(Note::NearClusterIp(cluster_ip_near(state, asked.address)?))
    };
    Some(
        diagnosis
            .so(Effect::LeftUntranslated { device: route.device.clone()? })
            .quick_fix(Task::CheckServiceAndKubeProxy),
    )
}

/// No node knows the Service range. It holds every prefix between its ClusterIPs, is rarely narrower than a /24 or
/// wider than a /16, and has none of the node's own addresses.
fn cluster_ip_near(state: &NodeState, address: IpAddr) -> Option<IpAddr> {
    let widest = IpNet::new(address, if address.is_ipv4() { 16 } else { 112 }).ok()?;
    let known = || state.cluster_ips.range(widest.network()..=widest.broadcast());
    let (&lowest, highest) = (known().next()?, known().next_back()?);
    let mut range = IpNet::new(lowest, widest.prefix_len() + 8).ok()?;
    while !range.contains(highest) {
        range = range.supernet()?;
    }
    let has_own = state.node.reachable_addresses().any(|own| range.contains(&own));
    (range.contains(&address) && !has_own).then_some(lowest)
}
