//! The start of a summary: what is to blame.

use podpath_analysis::{
    BranchPart, Confidence, Culprit, FailedPacket, Finding, HopStep, IpsecDirection, NamedRule, Outcome, PacketKind,
    RulePurpose, SnatPurpose, TrafficPolicyField, TrafficSide, Verdict, flow::Direction,
};
use podpath_model::HookResult;

use super::{
    application, command::rule_spec, drop, error_reply, evidence::failed_read, family, firewall, joined, packet, route,
    rule, side, timing, traffic,
};

/// A sentence without its full stop. `None` if there is neither a culprit nor a packet to speak of.
pub fn clause(finding: &Finding, culprit: &Culprit) -> Option<String> {
    let (packet, node) = (packet(finding), &finding.node);
    Some(match culprit {
        Culprit::None => match &finding.backend {
            Some(backend) => format!("{backend} answered for {}", finding.destination),
            None => format!("{} answered", finding.destination),
        },
        Culprit::Unknown { place: None, .. } => return None,
        Culprit::Unknown { place: Some(place), device: None } => format!("The {packet} was last seen in {place}"),
        Culprit::Unknown { place: Some(place), device: Some(device) } => {
            format!("The {packet} was last seen at {device} in {place}")
        }
        Culprit::FailedRead(read) => format!("Some checks did not run: podpath {}", failed_read(read)),

        Culprit::LinkDown { place, device, is_up: false } => format!("{device} is down in {place}"),
        Culprit::LinkDown { place, device, .. } => format!("{device} has no carrier in {place}"),
        Culprit::BridgePort { place, device, bridge } => {
            format!("The host veth {device} is not a port of the bridge {bridge} on {place}")
        }
        Culprit::MissingAddress { place, device, address: Some(address) } => {
            format!("{device} in {place} has lost its address {address}")
        }
        Culprit::MissingAddress { place, device, .. } => format!("{device} in {place} has no address"),
        Culprit::MissingNeighbour { place, device, address } => {
            format!("The permanent neighbour entry for {address} on {device} is missing in {place}")
        }
        Culprit::FdbEntry { place, device, mac, next_hop } => {
            format!("{device} on {place} has no FDB entry for {mac}, the MAC of the next hop {next_hop}")
        }
        Culprit::StaleFdbEntry { place, device, remote, node, actual, .. } => {
            format!("The FDB of {device} on {place} sends packets for {node} to {remote}, but {node} is at {actual}")
        }
        Culprit::DuplicateAddress { place, device, address, pod } => {
            format!("{address}, the address of {pod}, is also on {device} in {place}")
        }
        Culprit::DuplicateMac { device, mac, .. } => format!("{device} has the same MAC, {mac}, on more than one node"),
        Culprit::UnusedAddress { place, address } => format!("No pod on {place} has the address {address}"),
        Culprit::PodSysctl { place, name, value } => format!("{name} is {value} in {place}"),
        Culprit::MissingSetMember { place, set, member } => {
            format!("{member} is missing from the set {set} on {place}")
        }
        Culprit::ServiceChain { service, chain } => format!(
            "kube-proxy has the chain {chain} for Service {service} on {node}, and no rule that leads the Service's address there"
        ),
        Culprit::GatewayEntry { pod, gateway, entry_mac, device, device_mac } => format!(
            "The host veth {device} has MAC {device_mac}, but the permanent neighbour entry for gateway {gateway} in \
             {pod} still has {entry_mac}"
        ),
        Culprit::WrongMac { device, device_mac, sent_to, .. } => {
            format!("The frame was sent to MAC {sent_to}, but {device} has {device_mac}")
        }
        Culprit::Neighbour { device, address, .. } => {
            let protocol = if address.is_ipv4() { "ARP" } else { "neighbour discovery" };
            format!("Nobody answers {protocol} for {address} on {device}")
        }
        Culprit::Mtu { device, mtu } => format!("The MTU of {device} is {mtu}"),
        Culprit::NestedMtu { place, device, mtu, fits } => {
            format!("{device} in {place} has an MTU of {mtu}, and the pod's own interface only {fits}")
        }
        Culprit::BranchEni { pod, device, missing } => {
            let vlan = device.as_ref().map(|device| format!(" ({device})")).unwrap_or_default();
            match missing {
                BranchPart::Link => format!("The branch ENI of {pod}{vlan} is down"),
                BranchPart::Rule => format!("No rule sends {pod} to the table of its branch ENI{vlan}"),
                BranchPart::Route => format!("The table of the branch ENI of {pod}{vlan} has no default route"),
            }
        }
        Culprit::Hairpin { device, bridge } => format!("Hairpin mode is off on {device}, a port of {bridge}"),
        Culprit::Qdisc { device, qdisc, .. } => format!("The queue of {device} (`{qdisc}`) was full or over its rate"),
        Culprit::SlowQdisc { place, device, qdisc } => {
            let qdisc = qdisc.as_ref().map(|qdisc| format!(" (`{qdisc}`)")).unwrap_or_default();
            let wait = match finding.outcome {
                Outcome::Queued { wait, .. } => timing::duration(wait),
                _ => "long".to_owned(),
            };
            format!("The qdisc of {device} in {place}{qdisc} holds packets in its queue for {wait}")
        }
        Culprit::TcProgram { place, device, side: at, programs, .. } => format!(
            "{place} dropped the {packet} in a program at tc {} of {device}: {}",
            side(*at),
            programs.join(", ")
        ),
        Culprit::Sysctl { name, value } => format!("{name} is {value}"),

        Culprit::RouteTable { table, .. } => format!("Table {table} has no route"),
        Culprit::MissingRule { place, rule } => {
            format!("The rule `{}` (priority {}) is missing in {place}", rule_spec(rule), rule.priority)
        }
        Culprit::MissingRoute { place, destination, .. } if destination.is_unspecified() => {
            format!("{place} has no default route")
        }
        Culprit::MissingRoute { place, destination, device: None } => format!("{place} has no route to {destination}"),
        Culprit::MissingRoute { place, destination, device: Some(device) } => {
            format!("{place} has no route to {destination} through {device}")
        }
        Culprit::Route { place, mark, rule, table, result: Some(result) } => {
            format!("{place} routes the packet by {} (mark {mark:#x})", route::step(*rule, *table, result))
        }
        Culprit::Route { result: None, .. } => {
            format!("The packet took a way that the routes of {node} do not explain")
        }

        Culprit::FirewallRule { place, rule } => {
            let verb = if finding.verdict == Verdict::Refused { "rejected" } else { "dropped" };
            let actor = rule.owner.map_or(place.clone(), |owner| format!("{} on {place}", firewall::owner(owner)));
            format!("{actor} {verb} the {packet} in {}, by {}", rule::place(rule), rule::name(rule))
        }
        Culprit::RewritingRule { place, rule } => {
            format!("{place} changed the packet in {}, by {}", rule::place(rule), rule::name(rule))
        }
        Culprit::NotrackRule { place, rule } => {
            format!("{place} keeps this traffic from conntrack in {}, by {}", rule::place(rule), rule::name(rule))
        }
        Culprit::MissingFirewallRule { place, table, chain, purpose } => {
            let rule = match purpose {
                RulePurpose::PrimaryEniMark => {
                    "The AWS CNI's rule that sets or restores the mark 0x80 for the primary ENI"
                }
                RulePurpose::VpcExemption => "The AWS CNI's rule that exempts traffic within the VPC",
                RulePurpose::Jump => "A jump that pod traffic needs",
                RulePurpose::PodDispatch => "Calico's rule for the pod's device",
                RulePurpose::ProfileJump => "Calico's jump to the profile of the pod's namespace",
                RulePurpose::ProfileAllows => "Calico's rule that allows a namespace's traffic by default",
                RulePurpose::ReturnIfAllowed => "Calico's rule that lets allowed traffic go on",
                RulePurpose::DefaultPolicyJump => "kube-router's jump for a pod that no policy selects",
                RulePurpose::DefaultPolicyAllows => "kube-router's rule that allows traffic by default",
                RulePurpose::AcceptAllowed => "Calico's rule that accepts what its policies allow",
                RulePurpose::AcceptEstablished => "The rule that accepts established connections",
                RulePurpose::AcceptServiceTraffic => "kube-proxy's rule that accepts Service traffic from outside",
                RulePurpose::AcceptTunnel => "Calico's rule that accepts tunnel packets from its nodes",
            };
            format!("{rule} is missing or not reached in table {table}, chain {chain} on {place}")
        }
        Culprit::MissingSnat { place, purpose, .. } => {
            let traffic = match purpose {
                SnatPurpose::Outbound => "the pod's traffic to the outside",
                SnatPurpose::Hairpin => "a Service's connection back to the pod that made it",
                SnatPurpose::NodePort => "an outside client's connection to a backend on another node",
            };
            format!("No rule on {place} masquerades {traffic}")
        }
        Culprit::NeighbourEntry { place, device, address, entry_mac, actual_mac } => {
            let entry = format!("The permanent neighbour entry for {address} on {device} in {place}");
            match actual_mac {
                Some(actual) => format!("{entry} has MAC {entry_mac}, but that address is at {actual}"),
                None => format!("{entry} has MAC {entry_mac}, which may be out of date"),
            }
        }
        Culprit::FirewallRules { place, rules } => {
            let name = |rule: &NamedRule| format!("{} in {}", rule::name(rule), rule::place(rule));
            let rules = joined(rules.iter().map(name), ", or by ");
            format!("{place} dropped the {packet} by {rules}; they have matches that podpath cannot evaluate")
        }
        Culprit::WayIn { to, protocol, ports, nodes, .. } => {
            super::inbound::nothing_arrived(finding, to, *protocol, ports, nodes)
        }
        Culprit::WebhookCertificate { configuration, dns_name, flaw } => {
            super::inbound::certificate(configuration, dns_name, *flaw)
        }
        Culprit::NetworkPolicy { pod, side: at, source, policies, denied_by } => {
            let from = if *at == TrafficSide::Ingress { format!(" from {source}") } else { String::new() };
            let traffic = format!("this {} traffic of {pod}", side(*at));
            let has_reason = finding.notes.iter().any(|note| matches!(note, podpath_analysis::Note::PoliciesDeny(_)));
            match denied_by {
                Some(policy) => format!("A Deny rule of the policy {policy} matches {traffic}{from}"),
                None if policies.is_empty() || has_reason => format!("Network policy denies {traffic}{from}"),
                None => format!("Network policy denies {traffic}{from} (tried: {})", policies.join(", ")),
            }
        }
        Culprit::ConntrackEntry { service, backend } if service == backend => {
            format!("An old conntrack entry for UDP {service} leaves it untranslated")
        }
        Culprit::ConntrackEntry { service, backend } => {
            format!("An old conntrack entry for UDP {service} still sends it to {backend}")
        }
        Culprit::ConntrackInvalid { place } => format!("Conntrack in {place} marked the packet INVALID"),
        Culprit::ConntrackClash { source, .. } => {
            format!("Conntrack found no free source port on {source} for the new connection")
        }

        Culprit::Service { service } => format!("Service {service} has no ready endpoints"),
        Culprit::TrafficPolicy { service, field } => {
            let field = match field {
                Some(TrafficPolicyField::Internal) => "`internalTrafficPolicy: Local`",
                Some(TrafficPolicyField::External) => "`externalTrafficPolicy: Local`",
                None => "`internalTrafficPolicy: Local` or `externalTrafficPolicy: Local`",
            };
            format!("Service {service} has {field} and no ready endpoint on {node}")
        }
        Culprit::Selector { service, selector } => {
            format!("The selector {selector} of Service {service} matches no pod in its namespace")
        }
        Culprit::UnreadyPods { service } => format!("None of the pods that Service {service} selects is ready"),
        Culprit::ServiceRules { service } => {
            format!("kube-proxy's rules for Service {service} are out of date on {node}")
        }
        Culprit::MissingServiceRule { address } => format!("kube-proxy has no rule for {address} on {node}"),
        Culprit::ServicePort { service, protocol, address } => {
            let service = service.as_ref().map_or("The Service".to_owned(), |name| format!("Service {name}"));
            match address.port {
                Some(port) => format!("{service} at {} has no {protocol} port {port}", address.ip),
                None => format!("{service} at {} takes only its own ports, and no ping", address.ip),
            }
        }
        Culprit::UnallocatedAddress { address } => format!("No Service has the ClusterIP {address}"),
        Culprit::SourceRanges { service, source } => {
            format!("The `loadBalancerSourceRanges` of Service {service} do not include {source}")
        }
        Culprit::TargetPort { service, target_port: Some(name), .. } => {
            format!("Service {service} has `targetPort: {name}`, and none of its ready pods has a port of that name")
        }
        Culprit::TargetPort { service, port_name, .. } if port_name.is_empty() => {
            format!("The port of Service {service} has no name, and its EndpointSlices have no such port")
        }
        Culprit::TargetPort { service, port_name, .. } => {
            format!("The EndpointSlices of Service {service} have no port named {port_name}")
        }
        Culprit::IpvsService { protocol, address } => {
            format!("The IPVS virtual service {protocol} {address} has no backend")
        }
        Culprit::IpvsTimeout { protocol, address } => {
            format!("The IPVS virtual service {protocol} {address} has forgotten this connection")
        }

        Culprit::MissingListener { place, protocol, port } => {
            format!("Nothing listens on {protocol} port {port} in {place}")
        }
        Culprit::ListenAddress { place, bound_to, asked_for } => {
            format!("The listener in {place} is bound to {} and not to {asked_for}", joined(bound_to, " and "))
        }
        Culprit::AcceptQueue { place, listener } => {
            format!("The listener on {listener} in {place} has a full accept queue")
        }
        Culprit::ReceiveBuffer { place, port: Some(port) } => {
            format!("The receive buffer of the socket on UDP port {port} in {place} is full")
        }
        Culprit::ReceiveBuffer { place, .. } => {
            format!("The receive buffer of the client's UDP socket in {place} is full")
        }
        Culprit::Proxy { place, address, mesh, is_inbound } => {
            application::redirect(place, *address, *mesh, *is_inbound)
        }
        Culprit::Application { server, stage, problem } => application::problem(finding, server, *stage, *problem),
        Culprit::ReceiveWindow { receiver } => {
            format!(
                "The application at {receiver} has stopped reading, so its receive window has been zero for seconds"
            )
        }
        Culprit::IdleTimeout { from, to } => format!(
            "{} a NAT gateway, load balancer or firewall between {from} and {to} has forgotten the idle connection",
            if finding.confidence == Confidence::Suspected { "The first suspect is that" } else { "An idle timeout:" }
        ),
        Culprit::Middlebox { from, to, .. } if finding.tried.is_none() => {
            format!("Something in the network between {from} and {to} reset the connection after it had opened")
        }
        Culprit::Middlebox { from, to, stage } => {
            format!(
                "Something in the network between {from} and {to} reset the connection during {}",
                application::stage(*stage)
            )
        }

        Culprit::Network { from, to, protocol, port: None } if protocol.has_ports() => match finding.packet {
            None if finding.verdict == Verdict::Degraded => {
                format!(
                    "Some SYNs between {from} and {to}, or their answers, get lost, which costs each connection a second"
                )
            }
            Some(FailedPacket { kind: PacketKind::Tcp, .. }) | None => format!(
                "Packets between {from} and {to} stopped getting through in mid-connection, after the same port had answered"
            ),
            Some(FailedPacket { direction: Direction::Reply, .. }) => {
                format!("The way back from {from} to {to} lost the reply; the request had come in, so the port is open")
            }
            Some(_) => {
                format!("Some packets between {from} and {to} get lost; others get through, so the port is open")
            }
        },
        Culprit::Network { from, to, protocol, port } if finding.confidence == Confidence::Suspected => format!(
            "The first suspect is a security group, network ACL or firewall that blocks {} between {from} and {to}",
            traffic(*protocol, *port)
        ),
        Culprit::Network { from, to, protocol, port } => format!(
            "The network between {from} and {to} lost the packet, as it does when a security group, network ACL or \
             firewall blocks {}",
            traffic(*protocol, *port)
        ),
        Culprit::LossyPath { from, to } => format!("The way from {from} to {to} loses packets"),
        Culprit::PathMtu { to, device, mtu } if finding.confidence == Confidence::Suspected => format!(
            "The first suspect is an MTU black hole between {node} and {to}: {device} has MTU {mtu}, and something on \
             the way may carry less and send no ICMP error"
        ),
        Culprit::PathMtu { to, device, mtu } => format!(
            "The network between {node} and {to} is an MTU black hole: {device} has MTU {mtu}, and something on the \
             way carries less and sends no ICMP error"
        ),
        Culprit::SourceCheck { source, device } => format!(
            "The first suspect is a security group or firewall that does not allow pod addresses: the packet was not \
             encapsulated, and its source {source} is in no subnet of {device}"
        ),
        Culprit::EnaAllowance { device, counter } => format!(
            "The first suspect is a network allowance of the AWS instance: {counter} of {device} was rising while the \
             {packet} got no answer"
        ),
        Culprit::DnatElsewhere { address } => {
            format!("Another host, likely the node of {address}, changed the packet's destination and sent it back")
        }
        Culprit::FarNode { address, destination } => format!(
            "The suspects are the node {address}, a policy on it, and {destination} itself, since other flows through \
             that tunnel are answered"
        ),
        Culprit::TunnelSettings { place, peer, encapsulation, port, vni } => {
            let settings = port.zip(*vni).map(|(port, vni)| format!(" to UDP port {port} with VNI {vni}"));
            format!("{peer} sends {encapsulation}{}, and {place} has no such tunnel", settings.unwrap_or_default())
        }
        Culprit::TunnelChecksum { peer } => format!("The tunnel packet from {peer} has a bad UDP checksum"),
        Culprit::TunnelRefusal { by, peer, encapsulation, port } => {
            let port = port.map(|port| format!(" on UDP port {port}")).unwrap_or_default();
            format!("{by} answered the {encapsulation} packet for {peer}{port} with {}", error_reply(finding))
        }
        Culprit::Refusal { by } => format!("The {packet} was answered with {} from {by}", error_reply(finding)),

        Culprit::DnsName { name, server } => format!("The DNS server {server} answers, and has no address for {name}"),
        Culprit::DnsServer { server, replica, code } => {
            application::dns_server(*server, replica.as_ref(), code.as_deref())
        }
        Culprit::DnsQuery { replica, record_type, .. } => format!(
            "The {} query to {replica} got no answer, while other queries to it did",
            record_type.map_or("DNS".to_owned(), |kind| kind.to_string())
        ),
        Culprit::DnsUpstream { replica, address, code } => {
            application::dns_upstream(replica, *address, code.as_deref())
        }
        Culprit::SearchDomain { name, answered_as, address } => {
            format!("A wildcard under a search domain captures {name}: {answered_as} answered with {address}")
        }
        Culprit::PodAddress { pod, has_namespace: true } => format!("{pod} has no interface with an address, only lo"),
        Culprit::PodAddress { pod, .. } => format!("{pod} has no network namespace, and no interface or address"),
        Culprit::AddressFamily { pod, family: missing } => format!("{pod} has no {} address", family(*missing)),
        Culprit::SourcePorts { place } => format!("{place} has no free source port for {}", finding.destination),
        Culprit::SocketError { place, error } => format!("The connection from {place} failed with \"{error}\""),
        Culprit::IpsecState { place, from, to } => format!("{place} has no IPsec state from {from} to {to}"),
        Culprit::WireGuardPeer { place, device, address, has_peer: false } => {
            format!("No WireGuard peer of {device} in {place} has {address} in its AllowedIPs")
        }
        Culprit::WireGuardPeer { place, device, address, .. } => {
            format!("The WireGuard peer for {address} on {device} in {place} has no endpoint")
        }
        Culprit::Decryption { place, peer, encapsulation } => format!(
            "The {encapsulation} packets from {peer} reach {place}, and are not decrypted there. The first suspect is a \
             key that the two nodes do not agree on"
        ),
        Culprit::IpsecPolicy { place, from, to } => {
            format!("An IPsec policy in {place} blocks packets from {from} to {to}, or wants them encrypted")
        }
        Culprit::MissingIpsecPolicy { place, direction: IpsecDirection::Out, from, to } => {
            format!("{place} has no IPsec policy (dir out) to encrypt packets from {from} to {to}")
        }
        Culprit::MissingIpsecPolicy { place, direction: IpsecDirection::Fwd, from, to } => {
            format!("{place} has no IPsec policy (dir fwd) to let in the packets from {from} to {to} that it decrypts")
        }
        Culprit::WrongAddress { place, device, address } => {
            format!("{device} on {place} has the address {address}, which is in none of that node's blocks")
        }
        Culprit::PodSubnet { place, device, subnet, leased } => {
            format!("{device} on {place} has the pod subnet {subnet}, but flannel has given that node {leased}")
        }
        Culprit::LocalSource { place, source, device } => {
            format!("The packet came in by {device} from {source}, which is an address of {place} itself")
        }
        Culprit::Ttl { at } => format!("The TTL of the {packet} ran out at {at}"),
        Culprit::RoutingLoop { place, destination, device, gateway } => {
            let next_hop = gateway.map(|gateway| format!(" -> {gateway}")).unwrap_or_default();
            format!(
                "Packets for {destination} go round a routing loop until their TTL runs out: {place} -> {device}{next_hop} -> {place}"
            )
        }
        Culprit::DropSite { place, drop_kind, reason, function, .. } => {
            let site = drop::site(reason.as_deref(), function.as_deref());
            format!("{place} dropped the {packet}: {}{} ({site})", drop::meaning(*drop_kind), dropping_hook(finding))
        }
    })
}

/// " at the FORWARD hook", if a probe saw which it was.
fn dropping_hook(finding: &Finding) -> String {
    let hook = finding.hops.iter().find_map(|hop| match hop.step {
        HopStep::Netfilter { hook, verdict: Some(HookResult::Drop) } => Some(hook),
        _ => None,
    });
    hook.map(|hook| format!(" at the {hook} hook")).unwrap_or_default()
}
