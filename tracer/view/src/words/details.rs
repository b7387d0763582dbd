//! The rest of a summary: what the culprit does, and the notes.

use podpath_analysis::{Effect, ErrorReply, Finding, KernelTable, Note, Program, Verdict, flow::QueueFate};
use podpath_model::{LinkKind, ObjectName};

use super::{application, counted, error_reply, evidence, firewall, joined, listed, packet, route, rule, server};

/// What follows "so".
pub fn effect(finding: &Finding, effect: &Effect) -> String {
    let (packet, node) = (packet(finding), &finding.node);
    let table_name = |table| if table == KernelTable::Conntrack { "conntrack" } else { "neighbour" };
    match effect {
        Effect::Rejected { place } if finding.verdict == Verdict::Refused => format!("{place} rejected the {packet}"),
        Effect::Dropped { place } | Effect::Rejected { place } => format!("{place} dropped the {packet}"),
        Effect::DropsForwardedTraffic => format!("{node} drops the pod traffic that it should forward"),
        Effect::DropsEveryFrame => format!("{node} drops every frame from the pod as meant for another host"),
        Effect::LeftByWrongEni { source, used, owner: Some(owner) } => {
            format!("{source} left by {used} although it belongs to {owner}")
        }
        Effect::LeftByWrongEni { source, used, owner: None } => {
            format!("{source} left by {used} although it belongs to another ENI")
        }
        Effect::LeavesByWrongEni { pod } => format!("packets from {pod} leave by the wrong ENI"),
        Effect::OutboundLeavesByWrongEni { pod } => format!("packets from {pod} to the outside leave by the wrong ENI"),
        Effect::LeftWithPodAddress { source, device } => {
            format!("the {packet} left by {device} with the pod's own address {source}, which nothing there can answer")
        }
        Effect::ReplyBypassesNode => {
            format!("{} answers the client directly, and the client discards that", server(finding))
        }
        Effect::StayedUntranslated => {
            format!("the node kept the {packet} for itself, and has no listener on that port")
        }
        Effect::CutOff { pod } => format!("{pod} is cut off"),
        Effect::CannotReach { address } if address.is_unspecified() => "pod traffic cannot leave the node".to_owned(),
        Effect::CannotReach { address } => format!("packets cannot get to {address}"),
        Effect::NoWayToPeer { block } => format!("the pods in {block} on another node are unreachable"),
        Effect::UnknownTo { node } => format!("{node} has no route to it"),
        Effect::SentElsewhere => {
            format!("the connection to {} went to {} and failed there", finding.destination, server(finding))
        }
        Effect::LeftWithForeignSource { source } => {
            format!(
                "the {packet} left with the source {source}, which {node} does not have, and no answer can come back"
            )
        }
        Effect::IgnoresArp => format!("the pod does not answer the ARP requests of {node}, and gets no packets"),
        Effect::TakesPacketsOf { pod } => format!("packets for {pod} can end up there"),
        Effect::Unreachable { pod } => format!("{pod} is unreachable"),
        Effect::CannotSend => "it cannot send".to_owned(),
        Effect::FailedReversePath { entry } => format!("{node} dropped the {packet}, which came in by {entry}"),
        Effect::TableFull { table, entries, place } => {
            format!("the {} table is full at {entries} entries, and {place} dropped the {packet}", table_name(*table))
        }
        Effect::TableNearlyFull { table, entries } => format!(
            "the {} table, at {entries} entries, has little or no room left, and \
             packets that need a new entry get dropped",
            table_name(*table)
        ),
        Effect::PacketTooBig { place, size } => format!("{place} dropped the {packet}, which has {size} bytes"),
        Effect::FullSizeTooBig { sender, mtu, overhead } => {
            let overhead = overhead.map(|bytes| format!(", plus {bytes} for the tunnel")).unwrap_or_default();
            format!("full-size packets from {sender} (MTU {mtu}{overhead}) do not fit")
        }
        Effect::ReplyNotTranslatedBack => format!(
            "the reply from {} was not translated back to {}, and matched no socket",
            server(finding),
            finding.destination
        ),
        Effect::BridgedServicesFail => "a Service fails whenever it picks a backend on its client's bridge".to_owned(),
        Effect::NotSentBackToCaller => {
            format!(
                "the bridge dropped the packet when {} picked the caller itself as the backend",
                finding.destination
            )
        }
        Effect::OffNetwork { pod, device } => format!("{pod} is cut off from the network of its {device}"),
        Effect::CannotCallItself { pod } => format!("{pod} cannot reach a Service that picks the pod itself"),
        Effect::LeftUntranslated { device } => {
            format!("the {packet} left untranslated by the default route and {device}, and nothing came back")
        }
        Effect::SentToGoneBackend => {
            format!("the connection went to {}, which is not one of its endpoints", server(finding))
        }
        Effect::ResetByNode => format!("the packet went to the sockets of {node} itself, which reset it"),
        Effect::NewConnectionsIgnored => "the kernel ignores new connections until the process accepts some".to_owned(),
        Effect::TargetNotTested => format!("the handshake says nothing about {}", finding.destination),
    }
}

/// A whole sentence.
pub fn note(finding: &Finding, note: &Note) -> String {
    let packet = packet(finding);
    let fixed = match note {
        Note::AnsweredUnseen => "podpath saw none of the packets.",
        Note::OnlyHandshakeTried => "Only the TCP handshake was tried: no data was sent.",
        Note::FullSizePassed { bytes, both_ways } => {
            return format!(
                "Full-size packets of {bytes} bytes get there{} too.",
                if *both_ways { " and back" } else { "" }
            );
        }
        Note::EchoLost(bytes) => {
            return format!("On the way back a packet of {bytes} bytes was lost, and a small one was not.");
        }
        Note::MtuDiscovered { full, mtu } => {
            return format!("The path takes {mtu} bytes and not {full}, and an ICMP error tells the sender so.");
        }
        Note::SizeUntested => "Full-size packets could not be tested: the server closed first, or ignores the test.",
        Note::SynRepeated(1) => "One handshake needed a second SYN.",
        Note::SynRepeated(more) => return format!("One handshake needed {} SYNs.", more.saturating_add(1)),
        Note::PartedWays { first, later } if first == later => {
            return format!("The SYN and later packets left by {first} for different nodes.");
        }
        Note::PartedWays { first, later } => return format!("The SYN left by {first}, and later packets by {later}."),
        Note::LargeReplies { size, was_tried: true } => {
            return format!(
                "The MSS that {} announces allows replies of {size} bytes, and one of that size was lost.",
                finding.source
            );
        }
        Note::LargeReplies { size, .. } => {
            return format!(
                "The MSS that {} announces allows replies of {size} bytes, which are lost unless a router tells the server.",
                finding.source
            );
        }
        Note::AsksForTooMuch { mtu } => {
            return format!(
                "The pods have MTU {mtu}, so their clients send packets that the NIC discards, and data from one never came."
            );
        }
        Note::ReplyMissing(bytes) => {
            return format!("The server has sent {bytes} bytes that never came, while its small packets do.");
        }
        Note::ResetTtl { server, reset } => {
            return format!("The reset came with a TTL of {reset}, and the server's own packets with {server}.");
        }
        Note::NetworkIsFine => "The network is not at fault.",
        Note::ThroughProxy => "That came through a sidecar.",
        Note::ProxyEnded(web) => return application::proxy_ended(web),
        Note::PassesWithoutProxy => {
            "Past the proxy the network carries it, and the proxy has made no connection of its own."
        }
        Note::OnlyIndirectFails => "The backends cannot be reached directly, so they were not tried one by one.",
        Note::AnswersForCluster => "It answers for the cluster's own names.",
        Note::Ndots(ndots) => {
            return format!("With ndots:{ndots}, the search domains are tried before the name itself.");
        }
        Note::PathsNotKept => "There are too many flows to keep the paths of idle ones.",
        Note::TooEarly => "It is too early to say whether an answer will come.",
        Note::OneWay => {
            "Packets were seen in one direction only, and none was dropped. That is normal for one-way UDP and for a \
             connection that is ending."
        }

        Note::ErrorReply => return sender_got(finding),
        Note::NoErrorReplySeen => "podpath did not see the packet that brought the error.",
        Note::ByRule(rule) => return format!("That happened in {}, by {}.", rule::place(rule), rule::name(rule)),
        Note::NoRuleAccepted => "No rule accepted it first.",
        Note::NextRule(rule) => {
            return format!("Past that, it could still be dropped in {}, by {}.", rule::place(rule), rule::name(rule));
        }
        Note::Policy(found) => return found.iter().map(firewall::policy_match).collect::<Vec<_>>().join("; ") + ".",
        Note::PoliciesDeny(check) => return super::policy::denies(check),
        Note::PoliciesMayDeny(check) => return super::policy::may_deny(check),
        Note::PoliciesNotEnforced(check) => return super::policy::not_enforced(check),
        Note::PoliciesAllow => "The NetworkPolicies in the API allow it, so the datapath disagrees with them.",
        Note::OnlyIpBlockAllows(check) => return super::policy::only_ip_block_allows(check),
        Note::MeshPort { mesh, port } => return super::policy::mesh_port(*mesh, *port),
        Note::Symptom(note) => return super::symptom::note(note),
        Note::Inbound(note) => return super::inbound::note(finding, note),
        Note::SourceIsOn { source, is_own, device } => {
            return format!("{source} is {} node's address on {device}.", if *is_own { "this" } else { "another" });
        }
        Note::Queued { number, fate: QueueFate::NotTaken } => {
            return format!("No program reads queue {number}, or the queue is full.");
        }
        Note::Queued { number, fate: QueueFate::Judged } => {
            return format!("The program that reads queue {number} did not let it pass.");
        }
        Note::NoTransparentProxy { port } => return format!("No transparent proxy listens on port {port}."),
        Note::Untracked(loses) => firewall::untracked(*loses),
        Note::LocalDnsCacheHasAddress(address) => {
            return format!("NodeLocal DNSCache holds {address} on this node, so the queries go nowhere else.");
        }
        Note::CalicoGuard(guard) => return firewall::calico_guard(guard),
        Note::CiliumReason(code) => return format!("Cilium's reason is {code}: {}.", super::cilium::reason(*code)),
        Note::MayBeNetworkPolicy => "That is how eBPF CNIs and policy agents enforce network policy.",
        Note::WhyInvalid => {
            "Conntrack does that to a packet outside the TCP window, or of a connection that it has not seen both ways."
        }
        Note::ResetMayEndConnection => "The reset that answers it can end the connection.",
        Note::ClashCauses => "Either the SNAT ports are used up, or two packets raced for one.",
        Note::RulesNowGive(backends) if backends.is_empty() => "The rules now give no backend.",
        Note::RulesNowGive(backends) => return format!("The rules now give {}.", joined(backends, " or ")),
        Note::EntryNeverExpires => "The entry never expires while the sender keeps using the same source port.",

        Note::MacChangedAfterPinning => {
            "The CNI writes that entry once, so it does not follow a later change of the MAC."
        }
        Note::SourceCheck { is_vpc: true } => "The VPC discards a packet whose source address belongs to another ENI.",
        Note::SourceCheck { is_vpc: false } => {
            "A network that checks sources, as an AWS VPC does, discards such a packet."
        }
        Note::SynLeftBy(device) => {
            return format!("Only the SYN left by {device} and was answered, so connections open and then stall.");
        }
        Note::SentBackBy(address) => {
            return format!(
                "It is a hairpin: the packet went to {address}, which sent it back with its source unchanged, as a load \
                 balancer with client address preservation does."
            );
        }
        Note::Otherwise(otherwise) => {
            return format!(
                "Without that it would go by {}.",
                otherwise.winner().map(super::table_tried).unwrap_or_default()
            );
        }
        Note::UnusedFdbEntry { mac, remote } => {
            return format!("The FDB does not have that MAC, and nothing uses its entry of {mac} for {remote}.");
        }
        Note::MarkedBy(rule) => return format!("The mark is set in {}, by {}.", rule::place(rule), rule::name(rule)),
        Note::There(culprit) => return super::culprit::clause(finding, culprit).unwrap_or_default() + ".",
        Note::StillKnownBy { node } => return format!("{node} still knows it by that address."),
        Note::GatewayNeedsProxyArp => "Calico's pods resolve their gateway by proxy ARP.",
        Note::InstalledBy(Some(Program::Calico)) => "calico-node installs that route, from BGP or from its VXLAN data.",
        Note::InstalledBy(cni) => return format!("The route should come from {}.", super::cni_agent(*cni)),
        Note::NothingJumpsTo(chain) => {
            return format!("The rule that was needed is in the chain {chain}, which the packet did not reach.");
        }
        Note::RouteTried(tried) => return format!("The lookup went: {}.", route(tried)),
        Note::RouteBack { source, route: back } => return format!("The way back to {source} is: {}.", route(back)),
        Note::AdvertisementsIgnored => {
            "With forwarding on and accept_ra=1, router advertisements are ignored, so a default route learnt from them \
             expires."
        }
        Note::SmallPacketsPass => "Small packets still pass, so connections open and then stall.",
        Note::FirstTtl(ttl) => return format!("It had a TTL of {ttl} when podpath first saw it."),

        Note::UnreadyPods(pods) => {
            let describe = |(name, waiting): &(ObjectName, Option<String>)| {
                format!("{} ({})", name.name, waiting.as_deref().unwrap_or("its readiness probe fails"))
            };
            return format!("It selects {}: {}.", counted(pods.len() as u32, "pod"), listed(pods.iter().map(describe)));
        }
        Note::Endpoints(addresses) if addresses.is_empty() => "Its EndpointSlices are empty.",
        Note::Endpoints(addresses) => return format!("Its EndpointSlices have {}.", listed(addresses.iter())),
        Note::ServicePorts(ports) => {
            return format!("It has {}.", listed(ports.iter().map(|(protocol, port)| format!("{protocol} {port}"))));
        }
        Note::NearClusterIp(known) => return format!("The address looks like a ClusterIP, being close to {known}."),
        Note::IpvsMayBeLocal => {
            "Its Service has no ready endpoints, or has `internalTrafficPolicy: Local` or `externalTrafficPolicy: Local` \
             and none on this node."
        }
        Note::IpvsForgets => {
            "IPVS forgets an idle connection after 15 minutes by default, and one whose backend is gone."
        }
        Note::ListensOn(ports) if ports.is_empty() => {
            return format!("It listens on no {} port at all.", finding.protocol);
        }
        Note::ListensOn(ports) => return format!("It listens on {}.", joined(ports, ", ")),
        Note::WaitingConnections(count) => return format!("The queue holds {}.", counted(*count, "connection")),
        Note::UnreadBytes(bytes) => return format!("Its unread packets take up {bytes} bytes."),
        Note::ProxyNotListening => {
            "Nothing listens there, so the connection was refused before the application could see it."
        }

        Note::NothingCameBack(device) => {
            return format!("The {packet} left {} by {device}, and nothing came back.", finding.node);
        }
        Note::NeverReached { node, device } => {
            return format!("The {packet} left {} by {device} and never reached {node}.", finding.node);
        }
        Note::Encapsulated { device, outer, node } => {
            let device = device.as_ref().map_or("The tunnel", |device| &device.name);
            let node = node.as_ref().map(|node| format!(" ({node})")).unwrap_or_default();
            let (peer, traffic) = (outer.dst.address, super::tunnel::outer_traffic(*outer));
            let how = match outer.port() {
                Some(_) => format!("on {traffic} ({}{})", outer.encapsulation, super::vni(*outer)),
                None => format!("as {traffic}"),
            };
            return format!("{device} {} the packet for {peer}{node} {how}.", super::tunnel::entered(*outer));
        }
        Note::OrFarHost(address) => return format!("The next suspect is {address} itself."),
        Note::OrSecurityGroup => "The next suspect is a security group.",
        Note::CameInTheClear => "It came in the clear, and a policy there takes only encrypted packets.",
        Note::OrSourceCheck => "The next suspect is the cloud's source/destination check.",
        Note::AllowanceRose { device, counter, packets } => {
            return format!(
                "Meanwhile {counter} of {device} rose by {packets}, which also counts packets that were only delayed."
            );
        }
        Note::OtherPacketsArrive => "Other packets between the two nodes arrive.",
        Note::Sizes { largest_passed, smallest_lost } => {
            return format!(
                "The largest that passed had {largest_passed} bytes, and the smallest lost {smallest_lost}."
            );
        }
        Note::MayBeCut => "No smaller packet has arrived since, so check that a new connection still opens.",
        Note::OwnTunnels(tunnels) if tunnels.is_empty() => "It has no tunnel device that is up.",
        Note::OwnTunnels(tunnels) => {
            let describe = |(name, kind): &(String, LinkKind)| match super::tunnel::settings(*kind) {
                Some(settings) => format!("{name} has {settings}"),
                None => format!("{name} is an IPIP tunnel"),
            };
            return format!("There, {}.", joined(tunnels.iter().map(describe), ", and "));
        }
        Note::ChecksumSuspects => {
            "The first suspect is checksum offload on that node's tunnel; the next is a device on the way that rewrites \
             packets."
        }
        Note::NoHandshake(device) => {
            return format!(
                "The {packet} entered {device} and was not seen to leave it, as happens while WireGuard's handshake gets \
                 no answer."
            );
        }
        Note::AllowedIps { peers } => {
            return format!(
                "The device has {}. WireGuard sends nothing to any other address, and silently discards what comes from one.",
                super::counted(*peers as u32, "peer")
            );
        }
        Note::WantedByPolicy { src, dst } => return format!("The policy from {src} to {dst} needs that state."),
        Note::DroppedCiphertext { encapsulation, from, to } => {
            return format!(
                "That packet went from {from} to {to}, in the {encapsulation} tunnel that carries this flow."
            );
        }
        Note::TunnelRefusalCauses => {
            "A firewall rejects it, the node is not there, or its tunnel is down or on another port."
        }

        Note::NeitherAnsweredNorDropped => "It had arrived, and was neither answered nor dropped.",
        Note::CannotFollow => {
            "podpath cannot follow packets through that device, so it cannot tell whether this one left."
        }
        Note::DummyDiscards(device) => return format!("{device} is a dummy device, which discards every packet."),
        Note::LaterFragment => {
            "Only a packet's first fragment has its ports, so a filter by port cannot match the others. Smaller packets pass."
        }
        Note::LossMeasured { loss, nodes } => return super::loss::measured(loss, nodes),
        Note::NoDropFollowed => "No drop followed.",
        Note::AwaitsNeighbour => {
            "The packet was routed there and never sent. The kernel holds it until it gives up on that neighbour."
        }
        Note::NoPacketSeen => "No answer came, and podpath saw none of the connection's packets.",
        Note::UdpMayNeverReply => "No UDP reply came. Some UDP services never reply.",
        Note::NotFollowed => "No answer and no drop was seen. podpath was only counting, so it saw no later hop.",
        Note::LostEvents(count) => {
            return format!(
                "No answer was seen, but {count} events were lost, so podpath may have missed one, or a drop."
            );
        }
        Note::MissingProbe(probe) => {
            let unseen = evidence::probe_shows(*probe);
            return format!(
                "No answer was seen, but podpath cannot see {unseen} here, so it may have missed one, or a drop."
            );
        }
        Note::NamesTried(names) => return format!("The resolver tried {}.", names.join(", ")),
        Note::PodEvent(event) => return format!("Its events say \"{}\".", end_of(event)),
        Note::CniGaveNoAddress => "Unless the pod has finished, the CNI failed to give it an address.",
        Note::PodGone => {
            return format!("{} is gone: it or its veth was deleted before an answer came.", finding.source);
        }
        Note::OwnNetworkStack(address) => {
            return format!(
                "The CNI gave {} the address {address}, and its interface has none. A pod with a network stack of its \
                 own, as under gVisor, looks like that, and `why` cannot connect from inside that stack.",
                finding.source
            );
        }
        Note::SocketSaid(error) => return format!("The call failed with \"{error}\"."),
        Note::MayHaveNoBackend => {
            "An eBPF balancer such as Cilium's does that for a Service without a backend, and podpath has no \
             EndpointSlices for this address from the API server."
        }
        Note::NestedMss => "A container behind it announces too large an MSS, so connections open and then stall.",
        Note::MayBeLocal => "It may instead have `internalTrafficPolicy: Local`, and no endpoint on this node.",
        Note::HasAddressAndRoute => "It has an address and a route.",
    };
    fixed.to_owned()
}

/// People search for the error that their application prints.
fn sender_got(finding: &Finding) -> String {
    let reported = match finding.packet.and_then(|packet| packet.answer) {
        _ if finding.verdict != Verdict::Refused => return format!("The sender got {}.", error_reply(finding)),
        Some(ErrorReply::Icmp(error)) if !error.is_port_unreachable() && error.reporter.is_ipv4() => "No route to host",
        Some(ErrorReply::Icmp(error)) if !error.is_port_unreachable() => "Permission denied",
        _ => "Connection refused",
    };
    format!("The client got {}, which it reports as \"{reported}\".", error_reply(finding))
}

/// As one sentence. In a long event, the CNI's own words come last.
fn end_of(event: &str) -> String {
    const MAX_CHARACTERS: usize = 300;
    let skipped = event.chars().count().saturating_sub(MAX_CHARACTERS);
    let end = event.chars().skip(skipped).collect::<String>().trim_end_matches('.').replace(". ", "; ");
    if skipped > 0 { format!("...{end}") } else { end }
}
