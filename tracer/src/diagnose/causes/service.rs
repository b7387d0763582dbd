//! Service addresses that nothing translated.

use ipnet::IpNet;

use crate::diagnose::{Cause, Verdict, case::Case, finding::Explanation};

const SERVICE_NOT_TRANSLATED: Cause = Cause("service-not-translated");

pub fn explain(case: &Case) -> Option<Explanation> {
    let (state, asked) = (case.state, case.flow.tuple.dst);
    let route = case.route().filter(|route| case.vanished() && route.route.as_deref() == Some("default"))?;
    if case.last().packet.tuple.dst != asked {
        return None;
    }
    // No node knows the Service range, but it is rarely wider than this, and the node's own addresses are outside it.
    let range = IpNet::new(asked.address, asked.address.is_ipv4().then_some(16).unwrap_or(112)).ok()?;
    let known =
        state.cluster_ips.iter().filter(|known| range.contains(*known)).min_by_key(|&&known| known != asked.address)?;
    if state.node.reachable_addresses().any(|own| range.contains(&own)) {
        return None;
    }
    let kinship = if *known == asked.address {
        "is a ClusterIP".to_owned()
    } else {
        format!("looks like a ClusterIP, being close to {known}")
    };
    let summary = format!(
        "Nothing translated {asked}, so the {} left {} by the default route and {}, and nothing came back. {} {kinship}, \
         and kube-proxy has no rule here for it and this port.",
        case.last().packet.noun(),
        state.name,
        route.device.as_ref()?,
        asked.address,
    );
    let explanation = Explanation::new(Verdict::Lost, SERVICE_NOT_TRANSLATED, summary).now(
        "Check the Service's address and port, and that kube-proxy runs on this node and can reach the API (its log).",
    );
    Some(explanation.inferred(format!("{} {kinship}", asked.address)))
}
