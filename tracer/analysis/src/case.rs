//! A failure with all that is known about it, as the causes look at it, and the finding made from it.

use podpath_model::{DropSite, HookResult, NetnsId, NodeState, Observer, PacketEvent, Point};

use super::{
    Basis, Finding, Hop, HopStep, Verdict, causes, changes,
    finding::{Evidence, Explanation},
    hops::hops_with_actors,
    route::RouteDecision,
    words::{backend_label, counted, destination_label, netns_label, source_label},
};
use crate::{
    flow,
    flow::{Direction, End, Failure, FailureKind, Flow, Flows, Reason},
};

pub struct Case<'a> {
    pub state: &'a NodeState,
    pub flows: &'a Flows,
    pub flow: &'a Flow,
    pub failure: &'a Failure,
    /// Those of the packet that failed.
    pub hops: Vec<Hop>,
}

impl<'a> Case<'a> {
    pub fn new(state: &'a NodeState, flows: &'a Flows, flow: &'a Flow, failure: &'a Failure) -> Self {
        Self { state, flows, flow, failure, hops: hops_with_actors(state, flow, failure.direction, &failure.path) }
    }

    pub fn finding(self) -> Finding {
        let explanation = causes::explain(&self);
        let Self { state, flows, flow, failure, hops: own } = self;
        let noun = failure.path.first().packet.noun();
        let headline = match (&failure.answer, failure.kind) {
            (Some(answer), _) if explanation.verdict == Verdict::Refused => {
                format!("{noun} answered by {}", causes::answer_label(answer))
            }
            (_, FailureKind::Unanswered) => format!("{}, no reply", counted(flow.tries(failure.direction), noun)),
            _ => format!("{noun} dropped in {}", own.last().map_or(&state.name, |hop| &hop.name)),
        };
        let request = flow.request.path.iter().filter(|_| failure.direction == Direction::Reply);
        let before = request.flat_map(|path| hops_with_actors(state, flow, Direction::Request, path));
        // An answer made on the spot has no way worth showing.
        let answer = failure.answer.iter().filter(|_| failure.kind == FailureKind::Refused);
        let after = answer.flat_map(|path| hops_with_actors(state, flow, Direction::Reply, path));
        let mut finding = finding(state, flow, headline, explanation, before.chain(own).chain(after).collect());
        finding.time = failure.path.last().time;
        finding.backends = flows.scores(flow);
        finding.changes = changes::behind(state, flow, &failure.path);
        finding
            .evidence
            .extend(finding.changes.iter().map(|text| Evidence { basis: Basis::Observed, text: text.clone() }));
        finding
    }

    /// Where the packet was last seen.
    pub fn last(&self) -> &'a PacketEvent {
        self.failure.path.last()
    }

    pub fn drop_site(&self) -> Option<&'a DropSite> {
        if let Point::Drop(site) = &self.last().point { Some(site) } else { None }
    }

    pub fn reason(&self) -> Option<Reason<'a>> {
        flow::reason(self.drop_site()?)
    }

    /// It went out by an uplink, and nothing came back.
    pub fn vanished(&self) -> bool {
        self.failure.kind == FailureKind::Unanswered && self.failure.path.end == End::Left
    }

    /// The pod or node that it was last seen in.
    pub fn place(&self) -> String {
        netns_label(self.state, self.netns())
    }

    pub fn netns(&self) -> NetnsId {
        self.failure.path.last_netns().unwrap_or(self.state.node.id)
    }

    /// The device that it was last seen at.
    pub fn device(&self) -> Option<String> {
        Some(self.state.device_name(self.last().netns?, self.last().device?))
    }

    /// The node's decision for the packet itself, not for a tunnel around it.
    pub fn route(&self) -> Option<&RouteDecision> {
        self.hops
            .iter()
            .filter(|hop| !hop.is_minor)
            .find_map(|hop| if let HopStep::Route(route) = &hop.step { Some(route) } else { None })
    }

    /// "SYN to shop/orders:80 (backend 10.0.2.20:8080)", or the like for a reply.
    pub fn packet(&self) -> String {
        let noun = self.last().packet.noun();
        let target = destination_label(self.flow);
        match (self.failure.direction, self.flow.backend) {
            (Direction::Request, None) => format!("{noun} to {target}"),
            (Direction::Request, Some(_)) => format!("{noun} to {target}, translated to {},", backend_label(self.flow)),
            (Direction::Reply, _) => {
                format!("reply ({noun}) from {} to {}", backend_label(self.flow), source_label(self.state, self.flow))
            }
        }
    }
}

/// Adds what the hops show to the cause's own evidence.
pub fn finding(
    state: &NodeState,
    flow: &Flow,
    headline: String,
    mut explanation: Explanation,
    hops: Vec<Hop>,
) -> Finding {
    explanation.evidence.splice(..0, hops.iter().flat_map(evidence_at));
    Finding {
        backend: flow.backend.map(|_| backend_label(flow)),
        hops,
        ..bare_finding(
            state,
            (source_label(state, flow), destination_label(flow)),
            flow.tuple.protocol,
            headline,
            explanation,
        )
    }
}

/// For when there is no packet to show.
pub fn bare_finding(
    state: &NodeState,
    (source, destination): (String, String),
    protocol: podpath_model::Protocol,
    headline: String,
    Explanation { verdict, cause, summary, fix, evidence }: Explanation,
) -> Finding {
    Finding {
        verdict,
        cause,
        source,
        destination,
        backend: None,
        backends: Vec::new(),
        protocol,
        node: state.name.clone(),
        time: state.now,
        headline,
        summary,
        fix,
        evidence,
        hops: Vec::new(),
        changes: Vec::new(),
        missing_probes: state.coverage.missing.clone(),
        lost_events: state.lost_events,
    }
}

pub fn evidence_at(hop: &Hop) -> Vec<Evidence> {
    let Hop { name, direction, .. } = hop;
    let packet = if *direction == Direction::Request { "request" } else { "reply" };
    let call = |function| if hop.seen_by == Some(Observer::Kprobe) { format!(" ({function})") } else { String::new() };
    let facts = match &hop.step {
        _ if hop.is_minor => Vec::new(),
        HopStep::Dnat { from, to } => {
            vec![(hop.basis, format!("{name} changed the {packet}'s destination from {from} to {to}"))]
        }
        HopStep::Snat { from, to } => {
            vec![(hop.basis, format!("{name} changed the {packet}'s source from {from} to {to}"))]
        }
        HopStep::Route(route) => {
            let tables = route.notable().map(|tried| {
                format!("{}: {}", tried.table.map_or("no table".to_owned(), super::words::table_label), tried.result)
            });
            let tables = (
                hop.basis,
                format!(
                    "{name} routed the {packet} with mark {:#x}; {}",
                    route.mark,
                    tables.collect::<Vec<_>>().join("; ")
                ),
            );
            let rule = route
                .winner()
                .and_then(|won| Some((won.rule_basis, format!("routing rule {} won for the {packet}", won.rule?))));
            [tables].into_iter().filter(|_| !route.tables.is_empty()).chain(rule).collect()
        }
        HopStep::Netfilter { hook, verdict: Some(HookResult::Drop) } => {
            vec![(hop.basis, format!("netfilter's {hook} hook in {name} returned drop for the {packet}"))]
        }
        HopStep::Encapsulate { device, tunnel: Some(outer) } => {
            vec![(
                hop.basis,
                format!("{device} wrapped the {packet} for {}, VNI {}{}", outer.dst, outer.vni, call("vxlan_xmit")),
            )]
        }
        HopStep::Decapsulate { tunnel: Some(outer) } => {
            vec![(
                hop.basis,
                format!("{name} unwrapped the {packet} from {}, VNI {}{}", outer.src, outer.vni, call("vxlan_rcv")),
            )]
        }
        HopStep::Drop { reason, reason_basis, function, .. } => {
            let place = function.as_ref().map(|function| format!(" in {function}")).unwrap_or_default();
            let reason = reason.as_ref().map(|reason| (*reason_basis, format!("the drop's reason is {reason}")));
            [(Basis::Observed, format!("the kernel freed the {packet} in {name}{place}"))]
                .into_iter()
                .chain(reason)
                .collect()
        }
        _ => Vec::new(),
    };
    let actor = hop.by.iter().map(|actor| (actor.basis, actor.text.clone()));
    facts.into_iter().chain(actor).map(|(basis, text)| Evidence { basis, text }).collect()
}
