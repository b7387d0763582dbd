//! Service meshes, which redirect a pod's TCP connections to a proxy in the pod, or to one that listens there.

use podpath_model::{
    Action, Condition, Endpoint, Exemption, Field, FirewallRule, Kind, NetfilterHook, NetnsId, NodeState, PacketEvent,
    Point, Protocol, Ruleset, Tuple,
};

use crate::{
    Address, Culprit, Mesh, dry_run,
    firewall::{self, CandidateRule, PacketFields},
    flow::{End, Flow},
    names::netns_name,
};

/// A proxy dials these ports of a server in the mesh, and not the application's: Linkerd's, and that of Istio's tunnel.
pub const INBOUND_PORTS: [(u16, Mesh); 2] = [(4143, Mesh::Linkerd), (15008, Mesh::Istio)];

/// By the chains that its init container or CNI plugin makes.
pub fn recognise(ruleset: &Ruleset) -> Option<Mesh> {
    let mut chains = ruleset.tables.iter().flat_map(|table| table.chains.iter());
    chains.find_map(|chain| match &chain.name {
        name if name.starts_with("ISTIO_") || name.starts_with("istio-") => Some(Mesh::Istio),
        name if name.starts_with("PROXY_INIT_") => Some(Mesh::Linkerd),
        _ => None,
    })
}

fn rules(ruleset: &Ruleset) -> impl Iterator<Item = &FirewallRule> {
    ruleset.tables.iter().flat_map(|table| table.chains.iter()).flat_map(|chain| &chain.rules)
}

fn rules_of_pod(state: &NodeState, netns: NetnsId) -> Option<&Ruleset> {
    state.snapshot(netns).filter(|_| netns != state.node.id)?.ruleset.value().map(|ruleset| &**ruleset)
}

fn is_redirect(action: &Action) -> bool {
    matches!(action, Action::Redirect { .. })
}

/// Whether any of the pod's rules redirects.
pub fn has_proxy(state: &NodeState, netns: NetnsId) -> bool {
    rules_of_pod(state, netns).into_iter().flat_map(rules).flat_map(|rule| &rule.actions).any(is_redirect)
}

pub fn culprit(state: &NodeState, netns: NetnsId, proxy: Option<Endpoint>, is_inbound: bool) -> Culprit {
    Culprit::Proxy {
        place: netns_name(state, netns),
        address: proxy.map(|proxy| Address::of(proxy, Protocol::Tcp)),
        mesh: rules_of_pod(state, netns).and_then(recognise),
        is_inbound,
    }
}

/// Whether the pod's rules can hand such a connection of its own to a proxy.
pub fn redirects(state: &NodeState, netns: NetnsId, tuple: Tuple) -> bool {
    let Some((ruleset, inside)) = rules_of_pod(state, netns).zip(state.netns(netns)) else { return false };
    let mut event = dry_run::first_event(netns, tuple);
    event.routed_to = inside.holder_of(tuple.src.address);
    let hook = NetfilterHook::ip(NetfilterHook::OUTPUT);
    !inside.owns(tuple.dst.address)
        && firewall::translators(ruleset, hook, &PacketFields::of(&event, inside))
            .iter()
            .any(|rule| is_redirect(rule.action))
}

/// What the proxy has that keeps its own connections from being redirected.
pub fn exemption(state: &NodeState, netns: NetnsId) -> Option<Exemption> {
    let of_rule = |rule: &FirewallRule| {
        let lets_pass = matches!(rule.actions[..], [Action::Return | Action::Accept]);
        let is_for_all = |condition: &Condition| {
            matches!(
                condition,
                Condition::Compare { field: Field::Protocol | Field::Family | Field::Network { length: 1, .. }, .. }
            )
        };
        // It is either all that a rule needs to let a packet pass, or what a redirect must not find.
        let decisive: Vec<_> = rule.conditions.iter().filter(|condition| !is_for_all(condition)).collect();
        let is_exempting = |negated: bool| {
            if negated { rule.actions.iter().any(is_redirect) } else { lets_pass && decisive.len() == 1 }
        };
        decisive.iter().find_map(|condition| {
            let Condition::Compare { field, ranges, negated, .. } = condition else { return None };
            let value = u32::from_ne_bytes(ranges.first()?.0.as_slice().try_into().ok()?);
            match field {
                _ if !is_exempting(*negated) => None,
                Field::SocketUser => Some(Exemption::User(value)),
                Field::SocketGroup => Some(Exemption::Group(value)),
                Field::Mark => Some(Exemption::Mark(value)),
                _ => None,
            }
        })
    };
    let tables = &rules_of_pod(state, netns)?.tables;
    let with_redirect = tables.iter().filter(|table| {
        table.chains.iter().flat_map(|chain| &chain.rules).any(|rule| rule.actions.iter().any(is_redirect))
    });
    with_redirect.flat_map(|table| table.chains.iter()).flat_map(|chain| &chain.rules).find_map(of_rule)
}

/// The proxy in the client's own pod, if a TCP connection to elsewhere was turned back to it.
pub fn clients_proxy(state: &NodeState, flow: &Flow) -> Option<Culprit> {
    let proxy = flow.backend.filter(|_| flow.tuple.protocol == Protocol::Tcp)?;
    let request = flow.request.path.as_ref()?;
    let netns = state.netns(request.first().netns?)?;
    // A Service that picks its own caller comes back too, but by way of the node.
    let never_left = request.events().all(|event| event.netns.is_none_or(|id| id == netns.id));
    let was_for_elsewhere = netns.owns(flow.tuple.src.address) && !netns.owns(flow.tuple.dst.address);
    // On the node, any other address of its own is a hostNetwork backend.
    let is_proxy = proxy.address.is_loopback() || netns.id != state.node.id && netns.owns(proxy.address);
    (never_left && was_for_elsewhere && is_proxy).then(|| culprit(state, netns.id, Some(proxy), false))
}

/// The proxy that the rules of the server's pod give the connection to. A rule for a port only moves a listener.
pub fn servers_proxy(state: &NodeState, flow: &Flow) -> Option<Culprit> {
    let request = flow.request.path.as_ref().filter(|_| flow.tuple.protocol == Protocol::Tcp)?;
    let is_at_server = |event: &&PacketEvent| {
        let inside = event.netns.filter(|&netns| netns != state.node.id).and_then(|netns| state.netns(netns));
        matches!(event.point, Point::Receive(_))
            && inside.is_some_and(|inside| inside.owns(event.packet.tuple.dst.address))
    };
    // A tc program or a netkit device takes a packet into its pod unseen.
    let tuple = request.events().find(is_at_server).unwrap_or(request.last()).packet.tuple;
    let netns = state.pod_at(tuple.dst.address)?.netns?;
    let (ruleset, inside) = (rules_of_pod(state, netns)?, state.netns(netns)?);
    if request.events().all(|event| event.netns == Some(netns)) || request.end == End::Left {
        return None;
    }
    let mut event = dry_run::first_event(netns, tuple);
    event.ingress = inside.holder_of(tuple.dst.address);
    let (hook, fields) = (NetfilterHook::ip(NetfilterHook::PREROUTING), PacketFields::of(&event, inside));
    let mut found = firewall::translators(ruleset, hook, &fields);
    found.extend(firewall::rules_that(ruleset, hook, &fields, |action| matches!(action, Action::Tproxy { .. })));
    found.retain(|rule| recognise(ruleset).is_some() || !is_for_chosen_ports(rule));
    let port = found.iter().find_map(|rule| match *rule.action {
        Action::Redirect { port } => port,
        Action::Tproxy { port } => Some(port),
        _ => None,
    })?;
    Some(culprit(state, netns, Some(Endpoint { port, ..tuple.dst }), true))
}

/// The same from the API, for a server on another node. The mesh may leave that port alone.
pub fn listed_proxy(state: &NodeState, flow: &Flow) -> Option<Culprit> {
    let server = Some(flow.destination().address)
        .filter(|&server| !state.hosts(server) && flow.tuple.protocol == Protocol::Tcp)?;
    let name = state.api_cache.holder(Kind::Pod, server)?;
    let mesh = Some(state.api_cache.pod(name)?.mesh?);
    Some(Culprit::Proxy { place: name.to_string(), address: None, mesh, is_inbound: true })
}

fn is_for_chosen_ports(candidate: &CandidateRule) -> bool {
    let rules = candidate.entered.iter().map(|(jump, _)| *jump).chain(candidate.rule.map(|(_, rule)| rule));
    rules.flat_map(|rule| &rule.conditions).any(|condition| match condition {
        Condition::Compare { field, negated, .. } => *field == Field::DST_PORT && !negated,
        Condition::InSet { fields, negated, .. } => fields.contains(&Field::DST_PORT) && !negated,
        Condition::Unknown(_) => false,
    })
}

/// Whether the connection has left a pod whose mesh lets only the proxy's own connections out.
pub fn is_proxys_own(state: &NodeState, flow: &Flow) -> bool {
    let Some(netns) = state.pod_at(flow.tuple.src.address).and_then(|pod| pod.netns) else { return false };
    let has_left =
        flow.request.path.as_ref().is_some_and(|path| path.events().any(|event| event.netns == Some(state.node.id)));
    has_left
        && flow.tuple.protocol == Protocol::Tcp
        && rules_of_pod(state, netns).and_then(recognise).is_some()
        && redirects(state, netns, flow.tuple)
}
