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

/// No node knows the Service range, but it is rarely wider than a /16, and the node's own addresses are outside it.
fn cluster_ip_near(state: &NodeState, address: IpAddr) -> Option<IpAddr> {
    let range = IpNet::new(address, if address.is_ipv4() { 16 } else { 112 }).ok()?;
    if state.node.reachable_addresses().any(|own| range.contains(&own)) {
        return None;
    }
    state.cluster_ips.iter().copied().find(|known| range.contains(known))
}
