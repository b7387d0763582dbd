//! Route decisions: filled in from the node's state where they were observed, and worked out from it where not.

use ipnet::IpNet;
use podpath_model::*;

use crate::{Basis, Device, RouteDecision, RouteResult, TableTried, flow::Decision};

/// What rules can select a packet by.
#[derive(Clone, Copy)]
pub struct Query {
    pub key: RouteKey,
    pub protocol: Protocol,
    pub ports: (u16, u16),
}

/// What came of one routing rule.
#[derive(Clone, Copy)]
struct RuleOutcome {
    rule: Option<(u32, Basis)>,
    table: Option<TableId>,
    result: LookupResult,
}

pub struct Router<'a> {
    pub netns: &'a Netns,
    pub query: Query,
    /// The device that the packet was seen to take.
    pub exit: Option<IfIndex>,
}

impl<'a> Router<'a> {
    /// For a packet whose way out is not known.
    pub fn for_packet(netns: &'a Netns, key: RouteKey, tuple: Tuple) -> Self {
        Self {
            netns,
            query: Query { key, protocol: tuple.protocol, ports: (tuple.src.port, tuple.dst.port) },
            exit: None,
        }
    }

    pub fn observed(&self, decision: &Decision) -> RouteDecision {
        let mut expected = self.matching_rules().into_iter();
        let mut outcomes: Vec<RuleOutcome> = Vec::new();
        let mut actions = decision.actions.iter().peekable();
        while let Some(&action) = actions.next() {
            match action {
                RouteAction::Rule { priority } => {
                    let rule = self.netns.rules.iter().find(|rule| rule.priority == priority && self.matches(rule));
                    let mut outcome =
                        rule.map_or(RuleOutcome { rule: None, table: None, result: LookupResult::Miss }, before_lookup);
                    // A table that does not exist is skipped without a lookup.
                    if let Some(&RouteAction::Lookup { table, result }) =
                        actions.next_if(|next| matches!(next, RouteAction::Lookup { .. }))
                    {
                        (outcome.table, outcome.result) = (Some(table), result);
                    }
                    outcomes.push(RuleOutcome { rule: Some((priority, Basis::Observed)), ..outcome });
                }
                RouteAction::Lookup { table, result } => {
                    // Until a rule is added, IPv4 keeps the local routes in main and consults no rule.
                    let is_local =
                        table == TableId::MAIN && outcomes.is_empty() && self.best_route(TableId::LOCAL).is_some();
                    let table = if is_local { TableId::LOCAL } else { table };
                    let position = expected.as_slice().iter().position(|rule| rule.action == RuleAction::Lookup(table));
                    outcomes.extend(expected.by_ref().take(position.unwrap_or(0)).map(before_lookup));
                    let rule = position.and_then(|_| expected.next()).map(|rule| (rule.priority, Basis::Inferred));
                    outcomes.push(RuleOutcome { rule, table: Some(table), result });
                }
            }
        }
        // A rule that rejects does no lookup, so without kprobes it leaves no trace.
        if outcomes.iter().all(|outcome| {
            outcome.result == LookupResult::Miss && outcome.rule.is_none_or(|(_, basis)| basis == Basis::Inferred)
        }) {
            outcomes.extend(expected.find(|rule| matches!(rule.action, RuleAction::Reject(_))).map(before_lookup));
        }
        self.conclude(&outcomes, Basis::Observed)
    }

    pub fn inferred(&self) -> RouteDecision {
        let mut outcomes = Vec::new();
        for rule in self.matching_rules() {
            let mut outcome = before_lookup(rule);
            let route = outcome.table.and_then(|table| self.best_route(table));
            if let Some(route) =
                route.filter(|route| rule.suppress_prefix.is_none_or(|limit| route.dst.prefix_len() > limit))
            {
                let hop = route.next_hops.iter().find(|hop| Some(hop.device) == self.exit).or(route.next_hops.first());
                outcome.result = match (route.kind, hop) {
                    (RouteKind::Reject(rejection), _) => LookupResult::Rejected(rejection),
                    (RouteKind::Throw, _) | (_, None) => LookupResult::Miss,
                    (_, Some(hop)) => LookupResult::Found(*hop),
                };
            }
            outcomes.push(outcome);
            if outcome.result != LookupResult::Miss {
                break;
            }
        }
        let agrees = |exit| match outcomes.last() {
            Some(RuleOutcome { table: Some(TableId::LOCAL), result: LookupResult::Found(_), .. }) => {
                exit == IfIndex::LOOPBACK
            }
            Some(RuleOutcome { result: LookupResult::Found(hop), .. }) => hop.device == exit,
            // Rejected packets are routed to the loopback device.
            _ => exit == IfIndex::LOOPBACK,
        };
        match self.exit {
            // A cached route, a redirect or a change since: the routes as read do not explain the exit.
            Some(exit) if !agrees(exit) => {
                RouteDecision { device: Some(self.device(exit)), ..self.conclude(&[], Basis::Inferred) }
            }
            _ => self.conclude(&outcomes, Basis::Inferred),
        }
    }

    pub fn matches(&self, rule: &Rule) -> bool {
        let Query { key, protocol, ports } = self.query;
        let selects = rule.src.contains(&key.src)
            && rule.dst.is_none_or(|dst| dst.contains(&key.dst))
            && rule.mark.is_none_or(|(value, mask)| (key.mark ^ value) & mask == 0)
            && rule.ingress.as_ref().is_none_or(|name| *name == self.device(key.ingress).name)
            && rule.protocol.is_none_or(|number| protocol.numbers().contains(&number.into()))
            && rule.src_ports.as_ref().is_none_or(|range| range.contains(&ports.0))
            && rule.dst_ports.as_ref().is_none_or(|range| range.contains(&ports.1))
            && !rule.has_other_selectors;
        rule.src.addr().is_ipv4() == key.dst.is_ipv4() && selects != rule.inverted
    }

    /// The rules that would look up or reject, if every table missed.
    fn matching_rules(&self) -> Vec<&Rule> {
        let mut skip_below = 0;
        let mut acts = |rule: &&Rule| match rule.action {
            _ if rule.priority < skip_below || !self.matches(rule) => false,
            RuleAction::Goto(target) => {
                skip_below = target;
                false
            }
            action => action != RuleAction::Continue,
        };
        self.netns.rules.iter().filter(&mut acts).collect()
    }

    pub fn best_route(&self, table: TableId) -> Option<&'a Route> {
        let routes =
            self.netns.routes.iter().filter(|route| route.table == table && route.dst.contains(&self.query.key.dst));
        routes.min_by_key(|route| (std::cmp::Reverse(route.dst.prefix_len()), route.metric))
    }

    fn device(&self, index: IfIndex) -> Device {
        self.netns.link(index).map_or_else(|| Device { index, name: format!("if{}", index.0) }, Device::from)
    }

    /// The route's destination, which no probe gives. The state is believed only if it has the same outcome.
    fn prefix(&self, outcome: &RuleOutcome) -> Option<IpNet> {
        let route = self.best_route(outcome.table?).filter(|route| match outcome.result {
            LookupResult::Found(hop) => route.kind == RouteKind::Local || route.next_hops.contains(&hop),
            LookupResult::Rejected(rejection) => route.kind == RouteKind::Reject(rejection),
            LookupResult::Miss => false,
        })?;
        Some(route.dst)
    }

    fn conclude(&self, outcomes: &[RuleOutcome], basis: Basis) -> RouteDecision {
        let tried = |outcome: &RuleOutcome| {
            let prefix = self.prefix(outcome);
            let result = match outcome.result {
                LookupResult::Miss => RouteResult::NoRoute,
                LookupResult::Rejected(rejection) => RouteResult::Reject { rejection, prefix },
                LookupResult::Found(_) if outcome.table == Some(TableId::LOCAL) => RouteResult::Local { prefix },
                LookupResult::Found(hop) => {
                    RouteResult::Forward { prefix, gateway: hop.gateway, device: self.device(hop.device) }
                }
            };
            TableTried {
                rule: outcome.rule.map(|(priority, _)| priority),
                rule_basis: outcome.rule.map_or(Basis::Inferred, |(_, basis)| basis),
                table: outcome.table,
                result,
            }
        };
        let device = match outcomes.last() {
            Some(RuleOutcome { result: LookupResult::Found(hop), .. }) => Some(self.device(hop.device)),
            _ => None,
        };
        RouteDecision { mark: self.query.key.mark, tables: outcomes.iter().map(tried).collect(), device, basis }
    }
}

/// The `rp_filter` setting that turns a received packet away.
pub struct FailedReversePath {
    /// Under `/proc/sys/net`.
    pub path: String,
    pub value: i64,
    pub way_back: RouteDecision,
}

pub const STRICT_REVERSE_PATH: i64 = 1;
pub const LOOSE_REVERSE_PATH: i64 = 2;

pub fn failed_reverse_path(
    netns: &Netns,
    snapshot: &NetnsSnapshot,
    key: RouteKey,
    tuple: Tuple,
) -> Option<FailedReversePath> {
    let device = &netns.link(key.ingress).filter(|_| key.src.is_ipv4())?.name;
    let (path, value) = snapshot.higher_sysctl(device, "rp_filter")?;
    let uses_mark = snapshot.higher_sysctl(device, "src_valid_mark").is_some_and(|(_, value)| value != 0);
    let way_back = way_back(netns, RouteKey { mark: if uses_mark { key.mark } else { 0 }, ..key }, tuple);
    let fails = match value {
        STRICT_REVERSE_PATH => !way_back.leaves_by(key.ingress),
        LOOSE_REVERSE_PATH if !can_be_loose(netns, key.ingress) => !way_back.leaves_by(key.ingress),
        LOOSE_REVERSE_PATH => way_back.device.is_none(),
        _ => false,
    };
    fails.then_some(FailedReversePath { path, value, way_back })
}

/// On a device without an IPv4 address, the kernel's loose filter is as strict as the strict one.
pub fn can_be_loose(netns: &Netns, device: IfIndex) -> bool {
    netns.addresses.iter().any(|held| held.device == device && held.address.addr().is_ipv4())
}

/// The lookup for an answer to a packet with this key.
pub fn way_back(netns: &Netns, key: RouteKey, tuple: Tuple) -> RouteDecision {
    let key = RouteKey { src: key.dst, dst: key.src, ingress: IfIndex::LOOPBACK, ..key };
    Router::for_packet(netns, key, tuple.reversed()).inferred()
}

/// What a rule does by itself, before any table is asked.
fn before_lookup(rule: &Rule) -> RuleOutcome {
    let (table, result) = match rule.action {
        RuleAction::Lookup(table) => (Some(table), LookupResult::Miss),
        RuleAction::Reject(rejection) => (None, LookupResult::Rejected(rejection)),
        RuleAction::Goto(_) | RuleAction::Continue => (None, LookupResult::Miss),
    };
    RuleOutcome { rule: Some((rule.priority, Basis::Inferred)), table, result }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::*;

    const ANY: &str = "0.0.0.0/0";

    /// Each rule that was tried, with whether it missed; and the way out.
    fn decide(rules: Vec<Rule>, mark: u32, exit: Option<u32>) -> (Vec<(u32, bool)>, Option<String>) {
        let routes = vec![
            route(254, ANY, 2, Some("10.0.1.1")),
            route(254, "10.0.2.0/24", 2, None),
            route(7, ANY, 3, Some("10.0.3.1")),
        ];
        let rules = [rules, vec![rule(32766, ANY, 254)]].concat();
        let netns = Netns { links: vec![veth(2, "eth0", 0), veth(3, "eth1", 1)], rules, routes, ..Netns::default() };
        let key = RouteKey { src: ip("10.0.1.21"), dst: ip("8.8.8.8"), mark, ingress: IfIndex(3) };
        let decision = Router {
            netns: &netns,
            query: Query { key, protocol: Protocol::Tcp, ports: (4000, 443) },
            exit: exit.map(IfIndex),
        }
        .inferred();
        let tried = decision.tables.iter().map(|tried| (tried.rule.unwrap(), tried.missed())).collect();
        (tried, decision.device.map(|device| device.name))
    }

    #[test]
    fn rules_select_as_the_kernel_does() {
        let to_7 = || rule(10, ANY, 7);
        let selected = [
            rule(10, "10.0.1.0/24", 7),
            Rule { mark: Some((0x80, 0x80)), ..to_7() },
            Rule { ingress: Some("eth1".to_owned()), dst_ports: Some(443..=443), protocol: Some(6), ..to_7() },
            Rule { inverted: true, ..rule(10, "10.9.0.0/16", 7) },
        ];
        for rule in selected {
            assert_eq!(decide(vec![rule], 0x4080, None), (vec![(10, false)], Some("eth1".into())));
        }
        let passed_over = [
            vec![Rule { mark: Some((0x80, u32::MAX)), ..to_7() }],
            vec![Rule { inverted: true, ..rule(10, "fd00::/8", 7) }],
            vec![Rule { action: RuleAction::Goto(32766), ..rule(5, ANY, 0) }, to_7()],
        ];
        for rules in passed_over {
            assert_eq!(decide(rules, 0x4080, None), (vec![(32766, false)], Some("eth0".into())));
        }
    }

    #[test]
    fn a_suppressed_route_is_a_miss_and_a_rule_can_reject() {
        let rules = vec![
            Rule { suppress_prefix: Some(0), ..rule(5, ANY, 254) },
            Rule { action: RuleAction::Reject(Rejection::Prohibit), ..rule(6, ANY, 0) },
        ];
        assert_eq!(decide(rules, 0, None), (vec![(5, true), (6, false)], None));
    }

    #[test]
    fn state_that_contradicts_the_packet_is_not_shown() {
        assert_eq!(decide(Vec::new(), 0, Some(3)), (vec![], Some("eth1".into())));
    }
}
