//! Connections that sent no packet, or none that was seen.

use podpath_model::{AttemptStart, IfIndex, NodeState, Protocol, RouteKey, SocketError, SocketOutcome};

use super::{general, healthy};
use crate::{
    Cause, Verdict,
    finding::Explanation,
    route::{Query, Router},
    words::ip_command,
};

const POD_HAS_NO_ADDRESS: Cause = Cause("pod-has-no-address");
const NO_ADDRESS_IN_FAMILY: Cause = Cause("no-address-in-family");
const NO_ROUTE: Cause = Cause("no-route");
const CONNECT_FAILED: Cause = Cause("connect-failed");

pub fn without_address(pod: &str, has_namespace: bool) -> Explanation {
    let (lack, evidence) = if has_namespace {
        (
            "its network namespace has no interface with an address, only lo",
            "its namespace has no address but loopback's",
        )
    } else {
        (
            "it has no network namespace, and so no interface or address",
            "the node has a record of it, but no namespace or process",
        )
    };
    let summary = format!(
        "{pod} cannot send a packet: {lack}. Unless the pod has finished, the CNI failed to give it an address."
    );
    Explanation::new(Verdict::NoPath, POD_HAS_NO_ADDRESS, summary)
        .now("Read the pod's events (kubectl describe pod) and the CNI's log; on AWS, /var/log/aws-routed-eni/ipamd.log.")
        .for_good(
            "On AWS, give the CNI's role the permissions to create ENIs and assign addresses (AmazonEKS_CNI_Policy), and \
             check the address limits: free addresses in the subnet, and ENIs and addresses for the instance type.",
        )
        .inferred(evidence.to_owned())
}

/// `reason` is the latest warning among the pod's events.
pub fn stuck(pod: &str, reason: &str) -> Explanation {
    /// The CNI's own words come last.
    const MAX_CHARACTERS: usize = 300;
    let skipped = reason.chars().count().saturating_sub(MAX_CHARACTERS);
    let end = reason.chars().skip(skipped).collect::<String>().trim_end_matches('.').replace(". ", "; ");
    let summary = format!(
        "{pod} cannot send a packet: it has no address yet. Its events say \"{}{end}\".",
        if skipped > 0 { "..." } else { "" }
    );
    let general = without_address(pod, false);
    let is_network = reason.to_lowercase().contains("network");
    let explanation = Explanation::new(Verdict::NoPath, POD_HAS_NO_ADDRESS, summary)
        .inferred(format!("the pod's latest warning is {reason}"));
    if is_network {
        Explanation { fix: general.fix, ..explanation }
    } else {
        explanation.now("Mend what that event names (kubectl describe pod).")
    }
}

/// The headline and the explanation, from what the socket says.
pub fn untraced(
    state: &NodeState,
    attempt: &AttemptStart,
    outcome: &SocketOutcome,
    destination: &str,
) -> (String, Explanation) {
    let source = &attempt.source;
    let unseen = "podpath saw none of its packets";
    let (headline, explanation) = match outcome {
        SocketOutcome::NotSent(error) => ("nothing could be sent", not_sent(state, attempt, destination, error)),
        SocketOutcome::Answered => {
            let limit = if attempt.protocol == Protocol::Tcp { " Only the TCP handshake was tried." } else { "" };
            (
                "answered",
                Explanation::new(
                    Verdict::Delivered,
                    healthy::NONE,
                    format!("{destination} answered, though {unseen}.{limit}"),
                ),
            )
        }
        SocketOutcome::Failed(error) => {
            let cause = if error.was_refused { general::RESET } else { general::ICMP_ERROR };
            let summary = format!(
                "The connection from {source} to {destination} failed with \"{}\", and podpath did not see the packet that said so.",
                error.message
            );
            (
                "refused",
                Explanation::new(Verdict::Refused, cause, summary)
                    .now(format!("Check that {destination} exists and listens.")),
            )
        }
        SocketOutcome::Waiting => {
            let summary = format!("{source} got no answer from {destination}, and {unseen}.");
            let advice = "Look for what can take a packet inside the pod: an unresolved gateway (`ip neigh`), a cgroup program or IPsec.";
            ("no reply", Explanation::new(Verdict::Unknown, general::NOT_OBSERVED, summary).now(advice))
        }
    };
    (headline.to_owned(), explanation)
}

fn not_sent(state: &NodeState, attempt: &AttemptStart, destination: &str, error: &SocketError) -> Explanation {
    let (source, dst) = (&attempt.source, attempt.target.address);
    let failed = format!("{source} cannot send to {destination} (\"{}\")", error.message);
    let netns = state.netns(attempt.netns);
    let own = netns.and_then(|netns| netns.reachable_addresses().find(|own| own.is_ipv4() == dst.is_ipv4()));
    let route = netns.zip(own).map(|(netns, src)| {
        let key = RouteKey { src, dst, mark: 0, ingress: IfIndex::LOOPBACK };
        let query = Query { key, protocol: attempt.protocol, ports: (attempt.local_port, attempt.target.port) };
        Router { netns, query, exit: None }.inferred()
    });
    let explanation = match route {
        None => {
            let family = if dst.is_ipv4() { "IPv4" } else { "IPv6" };
            Explanation::new(Verdict::NoPath, NO_ADDRESS_IN_FAMILY, format!("{failed}: it has no {family} address."))
                .now(format!("Use the target's other address, or give the pod {family} too."))
        }
        Some(route) if route.device.is_none() => {
            let summary = format!("{failed}: it has no usable route to {dst}. Its lookup goes {}.", route.describe());
            Explanation::new(Verdict::NoPath, NO_ROUTE, summary)
                .now(format!("Restore the route (`{} route` in {source}). For a pod, recreating it makes the CNI do that.", ip_command(dst)))
                .inferred(route.describe())
        }
        Some(_) => Explanation::new(Verdict::NoPath, CONNECT_FAILED, format!("{failed}, although it has an address and a route."))
            .now("Look for a cgroup program that refuses the call (`bpftool cgroup tree`), an output rule, or exhausted ports."),
    };
    explanation.observed(format!("the call failed with \"{}\"", error.message))
}
