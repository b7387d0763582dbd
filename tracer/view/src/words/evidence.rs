//! What supports a finding, and what podpath could not see.

use podpath_analysis::{
    Basis, Checked, ClockSync, CoverageGap, Fact, FailedRead, Finding, Hop, HopStep, Outcome, RecentChange, RuledOut,
    flow::{BackendCounts, Direction},
};
use podpath_model::{
    Change, Exemption, HookResult, KernelProbe, LinkChange, MissingProbe, Observer, RouteKind, RoutingEntry, StatePart,
};

use super::{applied_by, culprit, error_reply, joined, listed, route_result, rule, side, table};

pub fn basis(basis: Basis) -> &'static str {
    if basis == Basis::Observed { "observed" } else { "inferred" }
}

/// All of it: what the hops show, what the cause adds, and what changed.
pub fn evidence(finding: &Finding) -> Vec<(Basis, String)> {
    let changes = finding.changes.iter().map(|change| (Basis::Observed, recent_change(change)));
    let seen = finding.hops.iter().filter(|_| finding.outcome != Outcome::DryRun);
    seen.flat_map(at_hop).chain(facts(finding)).chain(changes).collect()
}

/// What the cause adds to the hops.
pub fn facts(finding: &Finding) -> impl Iterator<Item = (Basis, String)> {
    finding.evidence.iter().map(|evidence| (evidence.basis, fact(finding, &evidence.fact)))
}

fn fact(finding: &Finding, fact: &Fact) -> String {
    match fact {
        Fact::DryRun => "podpath took a made-up packet through the rules and routes as they were read".to_owned(),
        Fact::CulpritInState => {
            format!("from the state as read: {}", culprit::clause(finding, &finding.culprit).unwrap_or_default())
        }
        Fact::Resolved { server, name, address } => format!("DNS server {server} resolved {name} to {address}"),
        Fact::TriedDirectly(asked) => format!("podpath connected straight to this backend of {asked}"),
        Fact::PastProxy(exemption) => {
            let socket = match exemption {
                Exemption::User(id) => format!("of user {id}"),
                Exemption::Group(id) => format!("of group {id}"),
                Exemption::Mark(mark) => format!("with mark {mark:#x}"),
            };
            format!("podpath used a socket {socket}, which the pod's rules do not redirect")
        }
        Fact::BalancedAtSocket { asked, used } => {
            format!("the socket asked for {asked}, and its packets went to {used}: it is balanced at the socket")
        }
        Fact::SocketError(error) => format!("the call failed with \"{error}\""),
        Fact::PodEvent(event) => format!("the pod's latest warning is {event}"),
        Fact::SentOn { device, packet } => format!("the packet was handed to {device} as {packet}"),
        Fact::OuterPacket(outer) => format!("the outer packet left as {} {}", outer.protocol(), outer.tuple()),
        Fact::ErrorReplyFrom(sender) => format!("{} came back from {sender}", error_reply(finding)),
        Fact::RepliesThroughTunnel { peer } => format!("other replies have come from {peer} since"),
        Fact::OthersAnswered(count) => {
            format!(
                "{} between the same two ends worked, the last one since this failed",
                super::counted(*count, "connection")
            )
        }
        Fact::FrameAddressedTo { sent_to, device, device_mac } => {
            format!("the frame was addressed to {sent_to}, and {device} had {device_mac}")
        }
        Fact::NeighbourEntry(entry) => {
            let kind = if entry.is_permanent { "permanent" } else { "cached" };
            format!("{} has a {kind} neighbour entry from {} to {}", entry.place, entry.address, entry.mac)
        }
        Fact::CniResult { pod, eni, table: id } => {
            format!("the CNI's result puts {pod} on ENI number {eni}, which uses {}", table(*id))
        }
        Fact::TableOfRule { source, table: id } => {
            format!("a rule sends packets from {source} to {}, which is taken to be the table of its ENI", table(*id))
        }
        Fact::LastRuleToAct(rule) => format!("the last rule to act was in {}: {}", rule::place(rule), rule::name(rule)),
        Fact::NoRuleActed(rule) => format!("no rule gave the verdict, so it was the policy of {}", rule::place(rule)),
        Fact::RuleMatches(rule) => format!("the packet matches {}: {}", rule::place(rule), rule::name(rule)),
        Fact::NoRuleMatches => "no rule or policy of the remaining hooks matches the packet".to_owned(),
        Fact::SeveralBackends { in_use, matched } => {
            format!("there are rules in {}, and it was {matched}'s that matched", joined(in_use, " and "))
        }
        Fact::NoConntrackEntry => "the packet passed conntrack and got no entry".to_owned(),
        Fact::ConntrackExpectsReply(reply) => format!("conntrack's entry expects the replies as {reply}"),
        Fact::CiliumReason(code) => format!("the program left the reason {code} in the packet's control block"),
        Fact::QdiscDrops(count) => format!("that qdisc has dropped {count} packets"),
        Fact::ListenOverflows(count) => format!("that network namespace has counted {count} listen overflows"),
        Fact::CounterRose(count) => format!("the counter rose by {count} between its last two readings"),
        Fact::PodHasOwnFault(pod) => format!("{pod} is in the Service's namespace, and has a fault of its own"),
        Fact::SelectedByPolicies(selection) => {
            let policies = listed(selection.policies.iter());
            format!("{} is selected for {} by the NetworkPolicies {policies}", selection.pod, side(selection.side))
        }
        Fact::LargestArrival { node, bytes } => {
            format!("{node} received a packet of {bytes} bytes from {}", finding.node)
        }
        Fact::NeverArrived { node, clocks } => {
            let clocks = match clocks {
                ClockSync::Packets => "packets that both nodes saw line the recordings up".to_owned(),
                ClockSync::SameKernel => "the nodes share a kernel, and so a clock".to_owned(),
                ClockSync::Synchronised(error) => format!("their clocks are known to agree to within {error:.0?}"),
            };
            format!("{node} was recording this traffic then, lost no events and saw no such packet; {clocks}")
        }
        Fact::ArrivalUnknown { node, gap } => {
            let gap = match gap {
                CoverageGap::ClocksUnrelated => {
                    "it shares no packet with this one, and the nodes' clocks are not known to agree"
                }
                CoverageGap::FilteredOut => "its filter leaves this traffic out",
                CoverageGap::NotTracingThen => "it does not cover that time",
                CoverageGap::LostEvents => "it lost events then",
                CoverageGap::Summed => "it has only the totals of connections that ended cleanly there",
                CoverageGap::NoDeviceProbes => "it could not see its devices",
            };
            format!("the recording of {node} has no such packet, which proves nothing: {gap}")
        }
    }
}

fn at_hop(hop: &Hop) -> Vec<(Basis, String)> {
    let name = &hop.name;
    let packet = if hop.direction == Direction::Request { "request" } else { "reply" };
    let call = |function| if hop.seen_by == Some(Observer::Kprobe) { format!(" ({function})") } else { String::new() };
    let mut facts = Vec::new();
    match &hop.step {
        _ if hop.is_minor => {}
        HopStep::Dnat { from, to, at_socket: false } => {
            facts.push((hop.basis, format!("{name} changed the {packet}'s destination from {from} to {to}")));
        }
        HopStep::Snat { from, to } => {
            facts.push((hop.basis, format!("{name} changed the {packet}'s source from {from} to {to}")));
        }
        HopStep::Route(route) if !route.tables.is_empty() => {
            let tables = route.notable().map(|tried| {
                format!("{}: {}", tried.table.map_or("no table".to_owned(), table), route_result(&tried.result))
            });
            let tables = Some(joined(tables, "; ")).filter(|text| !text.is_empty()).unwrap_or("no route".to_owned());
            facts.push((hop.basis, format!("{name} routed the {packet} with mark {:#x}; {tables}", route.mark)));
            if let Some(winner) = route.winner()
                && let Some(priority) = winner.rule
            {
                facts.push((winner.rule_basis, format!("routing rule {priority} won for the {packet}")));
            }
        }
        HopStep::Netfilter { hook, verdict: Some(HookResult::Drop) } => {
            facts.push((hop.basis, format!("netfilter's {hook} hook in {name} returned drop for the {packet}")));
        }
        HopStep::Encapsulate { device, tunnel: Some(outer) } => {
            let (to, vni, call) = (outer.dst_label(), super::vni(*outer), call("vxlan_xmit"));
            let verb = super::tunnel::entered(*outer);
            let device = if device.name.is_empty() { name } else { &device.name };
            facts.push((hop.basis, format!("{device} {verb} the {packet} for {to}{vni}{call}")));
        }
        HopStep::Decapsulate { tunnel: Some(outer) } => {
            let (from, vni, call) = (outer.src.address, super::vni(*outer), call("vxlan_rcv"));
            let verb = super::tunnel::exited(*outer);
            facts.push((hop.basis, format!("{name} {verb} the {packet} from {from}{vni}{call}")));
        }
        HopStep::Drop { details, .. } => {
            let function = details.function.as_ref().map(|function| format!(", in {function}")).unwrap_or_default();
            facts.push((Basis::Observed, format!("the kernel freed the {packet} in {name}{function}")));
            if let Some(reason) = &details.reason {
                facts.push((details.reason_basis, format!("the drop's reason is {reason}")));
            }
        }
        _ => {}
    }
    facts.extend(hop.by.iter().map(|by| (by.basis(), applied_by(by))));
    facts
}

pub fn ruled_out(ruled_out: &RuledOut) -> String {
    match ruled_out {
        RuledOut::Wiring { pod } => format!("the links, address, gateway and routes of {pod}"),
        RuledOut::WayOut { node, to, has_tunnel: true } => {
            format!("the routes, tunnel entries and uplink from {node} to {to}")
        }
        RuledOut::WayOut { node, to, .. } => format!("the routes and uplink from {node} to {to}"),
        RuledOut::Drop { node } => format!("a drop on {node}"),
    }
}

/// What `doctor` has looked at.
pub fn checked(checked: &Checked) -> String {
    const TABLES: &str = "the size of the conntrack and neighbour tables, and the tunnels' MTUs";
    if checked.pods == 0 {
        return format!("This node has no pods, so podpath checked only {TABLES}.");
    }
    let pods = super::counted(checked.pods as u32, "pod");
    let peers = match checked.peer_blocks {
        0 => String::new(),
        count => format!(" and to {} of other nodes' pods", super::counted(count as u32, "address block")),
    };
    let dry_runs = match checked.connections {
        0 => String::new(),
        count => format!(" Took {} through the firewall in a dry run.", super::counted(count as u32, "connection")),
    };
    format!(
        "Checked the links, addresses, gateways, routes and MTUs of {pods}; the way out{peers}; forwarding; {TABLES}.{dry_runs}"
    )
}

pub fn backend_counts(counts: &BackendCounts) -> String {
    format!("{}: {} failed, {} answered", counts.address, counts.failed, counts.answered)
}

pub fn recent_change(recent: &RecentChange) -> String {
    let by = recent.by.as_ref().map(|process| format!(", by {process}")).unwrap_or_default();
    format!("in {}, {} {:.1} s before{by}", recent.place, change(&recent.change), recent.before.as_secs_f64())
}

pub fn change(change: &Change) -> String {
    match change {
        Change::Link { name, what, .. } => match what {
            LinkChange::Deleted => format!("{name} was deleted"),
            LinkChange::SetUp => format!("{name} was set up"),
            LinkChange::SetDown => format!("{name} was set down"),
            LinkChange::Mac { from, to } => format!("{name} changed its MAC from {from} to {to}"),
            LinkChange::Mtu { from, to } => format!("{name} changed its MTU from {from} to {to}"),
        },
        Change::Routing { entry, device, was_added } => {
            let verb = if *was_added { "added" } else { "deleted" };
            let route = match entry {
                RoutingEntry::Rule(rule) => return format!("rule {rule} was {verb}"),
                RoutingEntry::Route(route) => route,
            };
            let way = match (route.kind, device) {
                (RouteKind::Reject(rejection), _) => format!(" ({rejection})"),
                (_, Some(device)) => format!(" dev {device}"),
                _ => String::new(),
            };
            format!("route {}{way} in table {} was {verb}", route.destination(), route.table)
        }
        Change::Neighbour { entry, device, new_mac } => {
            let what = new_mac.map_or("was deleted".to_owned(), |mac| format!("changed from {} to {mac}", entry.mac));
            format!("the neighbour entry for {} on {device} {what}", entry.address)
        }
    }
}

/// What podpath could not see, a line for each reason.
pub fn coverage_notes(missing: &[MissingProbe], lost_events: u64) -> Vec<String> {
    let note = |alike: &[MissingProbe]| {
        let unseen = joined(alike.iter().map(|missing| probe_shows(missing.probe)), ", ");
        format!("not observed: {unseen} ({})", alike[0].why)
    };
    let lost = (lost_events > 0).then(|| format!("{lost_events} events were lost"));
    lost.into_iter().chain(missing.chunk_by(|a, b| a.why == b.why).map(note)).collect()
}

pub(super) fn probe_shows(probe: KernelProbe) -> &'static str {
    match probe {
        KernelProbe::Devices => "packets at devices",
        KernelProbe::Drops => "drops",
        KernelProbe::DropReasons => "drop reasons",
        KernelProbe::DropPlaces => "the functions that drop",
        KernelProbe::RouteTables => "route lookups",
        KernelProbe::RouteRules => "routing rules",
        KernelProbe::Netfilter => "netfilter verdicts",
        KernelProbe::Vxlan => "VXLAN calls",
        KernelProbe::Queues => "waits in qdiscs",
    }
}

pub fn failed_read(read: &FailedRead) -> String {
    let part = match read.part {
        StatePart::FirewallRules => "firewall rules",
        StatePart::Sysctls => "sysctls",
        StatePart::Listeners => "listening sockets",
        StatePart::ListenOverflows => "listen overflow counter",
        StatePart::NeighbourTables => "neighbour table sizes",
        StatePart::TcPrograms => "tc programs",
        StatePart::Ipsec => "IPsec policies",
        StatePart::Qdiscs => "qdiscs",
        StatePart::IpvsServices => "IPVS services",
    };
    format!("could not read the {part} of {} ({})", read.place, read.error)
}
