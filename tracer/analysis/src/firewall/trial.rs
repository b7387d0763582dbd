//! Changes a copy of the rules, to try a fix before it is advised.

use std::sync::Arc;

use podpath_model::{
    Action, Chain, Condition, Field, FirewallBackend, FirewallRule, FirewallTable, Ruleset, TableFamily, octets,
};

use crate::{NamedRule, Traffic};

/// The rules without this one. A policy becomes ACCEPT.
pub fn without(ruleset: &Ruleset, named: &NamedRule) -> Ruleset {
    edited(ruleset, (named.backend, named.family, &named.table), named.chain(), |chain| match index_in(chain, named) {
        Some(index) => drop(chain.rules.remove(index)),
        None => chain.base.iter_mut().for_each(|base| base.policy_drops = false),
    })
}

/// The rules with an accept for the traffic just ahead of this rule, or for a policy at the end of its chain.
pub fn with_accept(ruleset: &Ruleset, named: &NamedRule, traffic: &Traffic) -> Ruleset {
    edited(ruleset, (named.backend, named.family, &named.table), named.chain(), |chain| {
        chain.rules.insert(index_in(chain, named).unwrap_or(chain.rules.len()), accept(traffic))
    })
}

/// The rules with this one at the end of a chain. A jump goes to the start of a built-in chain, where programs put it.
pub fn with_added(ruleset: &Ruleset, table: &FirewallTable, chain: &str, rule: &FirewallRule) -> Ruleset {
    edited(ruleset, (table.backend, table.family, &table.name), chain, |chain| {
        let goes_first = chain.base.is_some() && super::owner::target(rule).is_some();
        chain.rules.insert(if goes_first { 0 } else { chain.rules.len() }, rule.clone())
    })
}

fn index_in(chain: &Chain, named: &NamedRule) -> Option<usize> {
    named.position().map(|position| position - 1).filter(|&index| index < chain.rules.len())
}

fn edited(
    ruleset: &Ruleset,
    table: (FirewallBackend, TableFamily, &str),
    chain: &str,
    edit: impl Fn(&mut Chain),
) -> Ruleset {
    let mut ruleset = ruleset.clone();
    let tables = ruleset.tables.iter_mut().filter(|own| (own.backend, own.family, &*own.name) == table);
    tables.flat_map(|table| &mut table.chains).filter(|own| own.name == chain).map(Arc::make_mut).for_each(edit);
    ruleset
}

fn accept(traffic: &Traffic) -> FirewallRule {
    let is_ipv6 = traffic.to.is_ipv6();
    let port_field = if traffic.is_reply { Field::SRC_PORT } else { Field::DST_PORT };
    let mut values = vec![(Field::src(is_ipv6), octets(traffic.from)), (Field::dst(is_ipv6), octets(traffic.to))];
    values.extend(traffic.port.map(|port| (port_field, port.to_be_bytes().to_vec())));
    let conditions = values.into_iter().map(|(field, value)| Condition::equals(field, &value, None, false));
    FirewallRule { conditions: conditions.collect(), actions: vec![Action::Accept], ..FirewallRule::default() }
}
