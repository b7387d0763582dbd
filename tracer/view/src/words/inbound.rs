//! Traffic from beyond the nodes: that it never came, a webhook's certificate, and the rules for clients outside.

use std::net::IpAddr;

use ipnet::IpNet;
use podpath_analysis::{Culprit, Finding, InboundNote, InboundTask, OutsideRules};
use podpath_model::{CertificateFlaw, InboundClient, PROBE_PATH, Protocol};

use super::{counted, listed, prefix};

/// "TCP port 30080", or "that traffic".
fn traffic(protocol: Option<Protocol>, ports: &[u16]) -> String {
    let protocol = protocol.map(|protocol| protocol.to_string());
    let ports = (!ports.is_empty()).then(|| format!("port {}", listed(ports.iter())));
    let words: Vec<_> = protocol.into_iter().chain(ports).collect();
    if words.is_empty() { "that traffic".to_owned() } else { words.join(" ") }
}

pub fn nothing_arrived(
    finding: &Finding,
    to: &[IpNet],
    protocol: Option<Protocol>,
    ports: &[u16],
    nodes: &[String],
) -> String {
    let nodes = format!("any node that was traced ({})", listed(nodes.iter()));
    match to {
        [to] if finding.source != "any" => {
            format!("Nothing of this connection to {} of {} arrived at {nodes}", traffic(protocol, ports), prefix(*to))
        }
        _ => format!("Nothing that matches {} arrived at {nodes}, or left one", finding.destination),
    }
}

pub fn certificate(configuration: &str, dns_name: &str, flaw: CertificateFlaw) -> String {
    let problem = match flaw {
        CertificateFlaw::Expired => "its certificate has expired".to_owned(),
        CertificateFlaw::NotYetValid => "its certificate is not valid yet".to_owned(),
        CertificateFlaw::WrongName => format!("its certificate does not have the name {dns_name}"),
        CertificateFlaw::UnknownIssuer => "no CA in the `caBundle` has signed its certificate".to_owned(),
        CertificateFlaw::IssuerExpired => "the CA in the `caBundle` that signed its certificate has expired".to_owned(),
        CertificateFlaw::NoCaBundle => "the `caBundle` holds no certificate".to_owned(),
        CertificateFlaw::NoTls => "its server does not speak TLS".to_owned(),
    };
    format!("The API server cannot trust the webhook of {configuration}: {problem}")
}

pub fn note(finding: &Finding, note: &InboundNote) -> String {
    let node = &finding.node;
    match note {
        InboundNote::RequestSent(Some(status)) => {
            format!("The API server connected, sent one `GET {PROBE_PATH}`, and got HTTP {status}.")
        }
        InboundNote::RequestSent(None) => {
            format!("The API server connected and tried one `GET {PROBE_PATH}`, which the server did not take.")
        }
        InboundNote::HandshakeOnly => "This machine made a TCP handshake, and sent no data.".to_owned(),
        InboundNote::CertificateFits(configuration) => {
            format!("Its certificate is in date, has the Service's name, and fits the `caBundle` of {configuration}.")
        }
        InboundNote::ClientHasNoAnswer(InboundClient::ApiServer) => {
            format!("But the API server got no response to its `GET {PROBE_PATH}` in time.")
        }
        InboundNote::ClientHasNoAnswer(InboundClient::Here) => "But no answer got back to this machine.".to_owned(),
        InboundNote::AnsweredBeforeNodes => {
            "Something before the nodes answered the handshake, such as a load balancer that waits for a request."
                .to_owned()
        }
        InboundNote::OthersArrive(count) => {
            format!("Meanwhile {} from other addresses did arrive there.", counted(*count as u32, "connection"))
        }
        InboundNote::BackendsFail { failed, tried } => {
            format!("Of the {tried} backends that were dialled, {failed} failed.")
        }
        InboundNote::OutsideTakesOtherRules(rules) => {
            let local = "the Service has `externalTrafficPolicy: Local`";
            let reason = match rules {
                OutsideRules::Local { has_endpoint_here: false } => {
                    format!("{local}, and {node} has none of its endpoints, so it drops their connections")
                }
                OutsideRules::Local { has_endpoint_here: true } => {
                    format!("{local}, so they reach only the endpoints on {node}, and with their own addresses")
                }
                OutsideRules::SourceRanges(ranges) if ranges.is_empty() => {
                    "only those in the Service's `loadBalancerSourceRanges` get through".to_owned()
                }
                OutsideRules::SourceRanges(ranges) => {
                    format!("the Service's `loadBalancerSourceRanges` let only {} through", listed(ranges.iter()))
                }
                OutsideRules::Firewall => {
                    format!("the firewall of {node} would drop a connection from a public address")
                }
            };
            format!("Clients outside the cluster take other rules: {reason}.")
        }
    }
}

pub fn task(finding: &Finding, task: &InboundTask) -> String {
    match (task, &finding.culprit) {
        (InboundTask::OpenWayIn { client, node_port }, Culprit::WayIn { from, to, protocol, ports, .. }) => {
            let to = if to.is_empty() { "the nodes".to_owned() } else { listed(to.iter().map(|&range| prefix(range))) };
            let rule = format!("{} from {} to {to}", traffic(*protocol, ports), sender(*client, from));
            let start = if client.is_some() { "Allow" } else { "If a client has been trying, check its address, and allow" };
            let behind = node_port.map_or(String::new(), |port| {
                format!(" Also allow TCP port {port} from the load balancer to the nodes, and check that it counts them as healthy.")
            });
            format!("{start} {rule}, in the security groups and firewalls before the nodes.{behind}")
        }
        (InboundTask::MendCertificate, Culprit::WebhookCertificate { configuration, dns_name, flaw }) => match flaw {
            CertificateFlaw::Expired | CertificateFlaw::IssuerExpired => {
                "Renew it, and restart the webhook's pods if they read it only as they start.".to_owned()
            }
            CertificateFlaw::NotYetValid => "Check the clocks of this machine and of the one that issued it.".to_owned(),
            CertificateFlaw::WrongName => format!("Issue a certificate with {dns_name} among its subject alternative names."),
            CertificateFlaw::UnknownIssuer | CertificateFlaw::NoCaBundle => format!(
                "Put the issuer's certificate in the `caBundle` of {configuration}. If a controller such as cert-manager's cainjector should do that, read its log."
            ),
            CertificateFlaw::NoTls => "Point the Service's `targetPort` at the port on which the webhook serves TLS.".to_owned(),
        },
        (InboundTask::TestFromOutside, _) => {
            format!("To test their way, run `kubectl podpath why from:here {}`.", super::shell_word(&finding.destination.to_string()))
        }
        _ => "Check that the server responds, and that the network lets its replies back to the client. --timeout waits longer.".to_owned(),
    }
}

fn sender(client: Option<InboundClient>, addresses: &[IpAddr]) -> String {
    let known = listed(addresses.iter());
    match client {
        Some(InboundClient::ApiServer) if addresses.is_empty() => "the control plane".to_owned(),
        Some(InboundClient::ApiServer) => format!("the control plane ({known})"),
        Some(InboundClient::Here) if addresses.is_empty() => "this machine".to_owned(),
        Some(InboundClient::Here) => format!("this machine ({known}, or the address that NAT gives it)"),
        None => "it".to_owned(),
    }
}
