//! Services that have no backend, and Service addresses that nothing translated.

use ipnet::IpNet;
use podpath_model::{ObjectName, Pod, ServiceEntry};

use super::answer_label;
use crate::{Cause, Verdict, case::Case, doctor, finding::Explanation, flow, flow::Direction, words::shell_word};

const SERVICE_NOT_TRANSLATED: Cause = Cause("service-not-translated");
pub const NO_ENDPOINTS: Cause = Cause("service-without-endpoints");
const IPVS_ENTRY_EXPIRED: Cause = Cause("ipvs-entry-expired");

const MAX_NEXT_COMMANDS: usize = 3;

/// A Service loses its endpoints when its pods are cut off, and those may be on this node.
pub fn without_endpoints(case: &Case, verdict: Verdict, summary: String) -> Explanation {
    let namespace = |name: &Option<ObjectName>| name.as_ref().map(|name| name.namespace.clone());
    let may_be_its_own =
        |pod: &&Pod| pod.name.is_some() && namespace(&pod.name) == namespace(&case.flow.parties.service);
    let cut_off = case.state.pods.iter().filter(may_be_its_own).filter(|pod| doctor::is_cut_off(case.state, pod));
    let explanation = Explanation::new(verdict, NO_ENDPOINTS, summary)
        .now("Check that its selector matches pods, and that they are ready (`kubectl describe service`).");
    cut_off.take(MAX_NEXT_COMMANDS).map(Pod::label).fold(explanation, |explanation, pod| {
        explanation
            .now(format!("podpath why {}", shell_word(&pod)))
            .inferred(format!("{pod} is in the Service's namespace, and has a fault of its own"))
    })
}

/// IPVS drops what it has no backend for, and leaves to the node's own sockets what it has no entry for.
pub fn ipvs(case: &Case) -> Option<Explanation> {
    let (state, last) = (case.state, case.last());
    case.drop_site().filter(|_| case.failure.direction == Direction::Request && case.netns() == state.node.id)?;
    let service = state.snapshot(state.node.id)?.virtual_service(last.packet.tuple.protocol, last.packet.tuple.dst)?;
    let is_mid_connection = last.packet.segment().is_some_and(|segment| !segment.opens());
    if case.reason().is_some_and(|reason| reason.name == "NETFILTER_DROP") {
        let answer = case.failure.answer.as_deref().map(answer_label);
        let summary = format!(
            "The IPVS virtual service {service} on {} has no backend. Its Service has no ready endpoints, or none on this \
             node if its traffic policy is Local.{}",
            state.name,
            answer.as_ref().map(|answer| format!(" IPVS answers with {answer}.")).unwrap_or_default(),
        );
        let verdict = if answer.is_some() { Verdict::Refused } else { Verdict::Dropped };
        return service.backends.is_empty().then(|| {
            without_endpoints(case, verdict, summary).inferred(format!("{service} has no backend with a weight"))
        });
    }
    (is_mid_connection && flow::found_no_tcp_socket(last)).then(|| {
        let summary = format!(
            "The IPVS virtual service {service} has no entry for this connection any more, so the {} went to {}'s own \
             sockets, which reset it. IPVS forgets an idle connection after 15 minutes by default, and one whose backend is gone.",
            case.packet(),
            state.name,
        );
        Explanation::new(Verdict::Dropped, IPVS_ENTRY_EXPIRED, summary)
            .now("Make the client send keep-alives more often than `ipvsadm -L --timeout` says, or reconnect.")
            .for_good("Raise kube-proxy's ipvs.tcpTimeout above the pods' net.ipv4.tcp_keepalive_time.")
    })
}

pub fn not_translated(case: &Case) -> Option<Explanation> {
    let (state, asked) = (case.state, case.flow.tuple.dst);
    let route = case.route().filter(|route| case.vanished() && route.route.as_deref() == Some("default"))?;
    if case.last().packet.tuple.dst != asked {
        return None;
    }
    // No node knows the Service range, but it is rarely wider than this, and the node's own addresses are outside it.
    let range = IpNet::new(asked.address, if asked.address.is_ipv4() { 16 } else { 112 }).ok()?;
    let by_api = state
        .service_at(case.flow.tuple.protocol, asked)
        .filter(|service| service.entry == ServiceEntry::ClusterIp(asked.address));
    let known = by_api
        .map(|_| &asked.address)
        .into_iter()
        .chain(&state.cluster_ips)
        .filter(|known| range.contains(*known))
        .min_by_key(|&&known| known != asked.address)?;
    if by_api.is_none() && state.node.reachable_addresses().any(|own| range.contains(&own)) {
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
