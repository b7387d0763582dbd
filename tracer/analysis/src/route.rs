//! Route decisions: filled in from the node's state where they were observed, and worked out from it where not.

use std::net::IpAddr;

use podpath_model::*;
use serde::Serialize;

use super::{Basis, words::table_label};
use crate::flow::Decision;

#[derive(Clone, Debug, Serialize)]
pub struct RouteDecision {
    pub mark: u32,
    /// The priority of the rule that won.
    pub rule: Option<u32>,
    pub tables: Vec<TableTried>,
    /// The destination of the route that won.
    pub route: Option<String>,
    pub next_hop: Option<IpAddr>,
    pub device: Option<String>,
    #[serde(skip)]
    pub basis: Basis,
}

#[derive(Clone, Debug, Serialize)]
pub struct TableTried {
    pub rule: Option<u32>,
    pub rule_basis: Basis,
    /// `None` for a rule that rejects by itself.
    #[serde(serialize_with = "table_name")]
    pub table: Option<TableId>,
    /// "no route", or the route as `ip route` prints it.
    pub result: String,
    #[serde(skip)]
    pub missed: bool,
}

fn table_name<S: serde::Serializer>(table: &Option<TableId>, serializer: S) -> Result<S::Ok, S::Error> {
    table.map(|table| table.to_string()).serialize(serializer)
}

impl TableTried {
    pub fn describe(&self) -> String {
        let rule = self.rule.map(|priority| format!("rule {priority}"));
        let way: Vec<_> = rule.into_iter().chain(self.table.map(table_label)).collect();
        format!("{}: {}", way.join(" -> "), self.result)
    }
}

impl RouteDecision {
    /// All that was tried, less the miss in the local table that every forwarded packet has.
    pub fn notable(&self) -> impl Iterator<Item = &TableTried> {
        self.tables.iter().filter(|tried| !(tried.missed && tried.table == Some(TableId::LOCAL)))
    }

    pub fn winner(&self) -> Option<&TableTried> {
        self.tables.last().filter(|tried| !tried.missed)
    }

    /// On one line.
    pub fn describe(&self) -> String {
        let tried: Vec<_> = self.notable().map(TableTried::describe).collect();
        match &self.device {
            Some(device) if tried.is_empty() => {
                format!("mark {:#x}, to {device}, which the routes as read do not explain", self.mark)
            }
            _ => format!("mark {:#x}, {}", self.mark, tried.join("; ")),
        }
    }
}

/// What rules can select a packet by.
#[derive(Clone, Copy)]
pub struct Query {
    pub key: RouteKey,
    pub protocol: Protocol,
    pub ports: (u16, u16),
}

/// One rule's turn.
#[derive(Clone, Copy)]
struct Turn {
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
        let mut turns: Vec<Turn> = Vec::new();
        let mut actions = decision.actions.iter().peekable();
        while let Some(&action) = actions.next() {
            match action {
                RouteAction::Rule { priority } => {
                    let rule = self.netns.rules.iter().find(|rule| rule.priority == priority && self.matches(rule));
                    let mut turn =
                        rule.map_or(Turn { rule: None, table: None, result: LookupResult::Miss }, unanswered_turn);
                    // A table that does not exist is skipped without a lookup.
                    if let Some(&RouteAction::Lookup { table, result }) =
                        actions.next_if(|next| matches!(next, RouteAction::Lookup { .. }))
                    {
                        (turn.table, turn.result) = (Some(table), result);
                    }
                    turns.push(Turn { rule: Some((priority, Basis::Observed)), ..turn });
                }
                RouteAction::Lookup { table, result } => {
                    // Until a rule is added, IPv4 keeps the local routes in main and consults no rule.
                    let is_local =
                        table == TableId::MAIN && turns.is_empty() && self.best_route(TableId::LOCAL).is_some();
                    let table = if is_local { TableId::LOCAL } else { table };
                    let position = expected.as_slice().iter().position(|rule| rule.action == RuleAction::Lookup(table));
                    turns.extend(expected.by_ref().take(position.unwrap_or(0)).map(unanswered_turn));
                    let rule = position.and_then(|_| expected.next()).map(|rule| (rule.priority, Basis::Inferred));
                    turns.push(Turn { rule, table: Some(table), result });
                }
            }
        }
        // A rule that rejects does no lookup, so without kprobes it leaves no trace.
        if turns.iter().all(|turn| {
            turn.result == LookupResult::Miss && turn.rule.is_none_or(|(_, basis)| basis == Basis::Inferred)
        }) {
            turns.extend(expected.find(|rule| matches!(rule.action, RuleAction::Reject(_))).map(unanswered_turn));
        }
        self.conclude(&turns, Basis::Observed)
    }

    pub fn inferred(&self) -> RouteDecision {
        let mut turns = Vec::new();
        for rule in self.matching_rules() {
            let mut turn = unanswered_turn(rule);
            let route = turn.table.and_then(|table| self.best_route(table));
            if let Some(route) =
                route.filter(|route| rule.suppress_prefix.is_none_or(|limit| route.dst.prefix_len() > limit))
            {
                let hop = route.next_hops.iter().find(|hop| Some(hop.device) == self.exit).or(route.next_hops.first());
                turn.result = match (route.kind, hop) {
                    (RouteKind::Reject(rejection), _) => LookupResult::Rejected(rejection),
                    (RouteKind::Throw, _) | (_, None) => LookupResult::Miss,
                    (_, Some(hop)) => LookupResult::Found(*hop),
                };
            }
            turns.push(turn);
            if turn.result != LookupResult::Miss {
                break;
            }
        }
        let agrees = |exit| match turns.last() {
            Some(Turn { table: Some(TableId::LOCAL), result: LookupResult::Found(_), .. }) => exit == IfIndex::LOOPBACK,
            Some(Turn { result: LookupResult::Found(hop), .. }) => hop.device == exit,
            // Rejected packets are routed to the loopback device.
            _ => exit == IfIndex::LOOPBACK,
        };
        match self.exit {
            // A cached route, a redirect or a change since: the state is no witness.
            Some(exit) if !agrees(exit) => {
                RouteDecision { device: Some(self.name(exit)), ..self.conclude(&[], Basis::Inferred) }
            }
            _ => self.conclude(&turns, Basis::Inferred),
        }
    }

    fn matches(&self, rule: &Rule) -> bool {
        let Query { key, protocol, ports } = self.query;
        let selects = rule.src.contains(&key.src)
            && rule.dst.is_none_or(|dst| dst.contains(&key.dst))
            && rule.mark.is_none_or(|(value, mask)| (key.mark ^ value) & mask == 0)
            && rule.ingress.as_ref().is_none_or(|name| *name == self.name(key.ingress))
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

    fn best_route(&self, table: TableId) -> Option<&Route> {
        let routes =
            self.netns.routes.iter().filter(|route| route.table == table && route.dst.contains(&self.query.key.dst));
        routes.min_by_key(|route| (std::cmp::Reverse(route.dst.prefix_len()), route.metric))
    }

    fn name(&self, device: IfIndex) -> String {
        self.netns.link(device).map_or_else(|| format!("if{}", device.0), |link| link.name.clone())
    }

    /// The route's destination, which no probe gives. The state is believed only if it has the same outcome.
    fn destination(&self, turn: &Turn) -> Option<String> {
        let route = self.best_route(turn.table?).filter(|route| match turn.result {
            LookupResult::Found(hop) => route.kind == RouteKind::Local || route.next_hops.contains(&hop),
            LookupResult::Rejected(rejection) => route.kind == RouteKind::Reject(rejection),
            LookupResult::Miss => false,
        })?;
        Some(route.destination())
    }

    fn conclude(&self, turns: &[Turn], basis: Basis) -> RouteDecision {
        let describe = |turn: &Turn| {
            let destination = self.destination(turn);
            let words = match turn.result {
                LookupResult::Miss => vec![Some("no route".to_owned())],
                LookupResult::Rejected(rejection) => vec![Some(rejection.to_string()), destination],
                LookupResult::Found(_) if turn.table == Some(TableId::LOCAL) => {
                    vec![destination, Some("is local".to_owned())]
                }
                LookupResult::Found(hop) => {
                    vec![
                        destination,
                        hop.gateway.map(|gateway| format!("via {gateway}")),
                        Some(format!("dev {}", self.name(hop.device))),
                    ]
                }
            };
            TableTried {
                rule: turn.rule.map(|(priority, _)| priority),
                rule_basis: turn.rule.map_or(Basis::Inferred, |(_, basis)| basis),
                table: turn.table,
                result: words.into_iter().flatten().collect::<Vec<_>>().join(" "),
                missed: turn.result == LookupResult::Miss,
            }
        };
        let winner = turns.last().filter(|turn| turn.result != LookupResult::Miss);
        let hop = winner.and_then(|turn| if let LookupResult::Found(hop) = turn.result { Some(hop) } else { None });
        RouteDecision {
            mark: self.query.key.mark,
            rule: winner.and_then(|turn| turn.rule).map(|(priority, _)| priority),
            tables: turns.iter().map(describe).collect(),
            route: winner.and_then(|turn| self.destination(turn)),
            next_hop: hop.and_then(|hop| hop.gateway),
            device: hop.map(|hop| self.name(hop.device)),
            basis,
        }
    }
}

/// What a rule does by itself, before any table is asked.
fn unanswered_turn(rule: &Rule) -> Turn {
    let (table, result) = match rule.action {
        RuleAction::Lookup(table) => (Some(table), LookupResult::Miss),
        RuleAction::Reject(rejection) => (None, LookupResult::Rejected(rejection)),
        RuleAction::Goto(_) | RuleAction::Continue => (None, LookupResult::Miss),
    };
    Turn { rule: Some((rule.priority, Basis::Inferred)), table, result }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::*;

    const ANY: &str = "0.0.0.0/0";

    fn decide(rules: Vec<Rule>, mark: u32, exit: Option<u32>) -> String {
        let routes = vec![
            route(254, ANY, 2, Some("10.0.1.1")),
            route(254, "10.0.2.0/24", 2, None),
            route(7, ANY, 3, Some("10.0.3.1")),
        ];
        let rules = [rules, vec![rule(32766, ANY, 254)]].concat();
        let netns = Netns { links: vec![veth(2, "eth0", 0), veth(3, "eth1", 1)], rules, routes, ..Netns::default() };
        let key = RouteKey { src: ip("10.0.1.21"), dst: ip("8.8.8.8"), mark, ingress: IfIndex(3) };
        Router {
            netns: &netns,
            query: Query { key, protocol: Protocol::Tcp, ports: (4000, 443) },
            exit: exit.map(IfIndex),
        }
        .inferred()
        .describe()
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
            assert_eq!(
                decide(vec![rule], 0x4080, None),
                "mark 0x4080, rule 10 -> table 7: default via 10.0.3.1 dev eth1"
            );
        }
        let passed_over = [
            vec![Rule { mark: Some((0x80, u32::MAX)), ..to_7() }],
            vec![Rule { inverted: true, ..rule(10, "fd00::/8", 7) }],
            vec![Rule { action: RuleAction::Goto(32766), ..rule(5, ANY, 0) }, to_7()],
        ];
        for rules in passed_over {
            assert_eq!(decide(rules, 0x4080, None), "mark 0x4080, rule 32766 -> main: default via 10.0.1.1 dev eth0");
        }
    }

    #[test]
    fn a_suppressed_route_is_a_miss_and_a_rule_can_reject() {
        let rules = vec![
            Rule { suppress_prefix: Some(0), ..rule(5, ANY, 254) },
            Rule { action: RuleAction::Reject(Rejection::Prohibit), ..rule(6, ANY, 0) },
        ];
        assert_eq!(decide(rules, 0, None), "mark 0x0, rule 5 -> main: no route; rule 6: prohibit");
    }

    #[test]
    fn state_that_contradicts_the_packet_is_not_shown() {
        assert_eq!(decide(Vec::new(), 0, Some(3)), "mark 0x0, to eth1, which the routes as read do not explain");
    }
}
