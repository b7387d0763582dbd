//! Changes a copy of the rules, to try a fix before it is advised.

use std::{net::IpAddr, sync::Arc};

use podpath_model::{Action, Condition, Field, FirewallRule, Ruleset};

use crate::{NamedRule, Traffic};

/// The rules without this one. A policy becomes ACCEPT.
pub fn without(ruleset: &Ruleset, named: &NamedRule) -> Ruleset {
    edited(ruleset, named, None)
}

/// The rules with an accept for the traffic just ahead of this rule, or for a policy at the end of its chain.
pub fn with_accept(ruleset: &Ruleset, named: &NamedRule, traffic: &Traffic) -> Ruleset {
    edited(ruleset, named, Some(accept(traffic)))
}

fn edited(ruleset: &Ruleset, named: &NamedRule, inserted: Option<FirewallRule>) -> Ruleset {
    let mut ruleset = ruleset.clone();
    let key = (named.backend, named.family, &named.table);
    let tables = ruleset.tables.iter_mut().filter(|table| (table.backend, table.family, &table.name) == key);
    for chain in tables.flat_map(|table| &mut table.chains).filter(|chain| chain.name == named.chain()) {
        let chain = Arc::make_mut(chain);
        let index = named.position().map(|position| position - 1).filter(|&index| index < chain.rules.len());
        match (index, inserted.clone()) {
            (Some(index), Some(rule)) => chain.rules.insert(index, rule),
            (None, Some(rule)) => chain.rules.push(rule),
            (Some(index), None) => drop(chain.rules.remove(index)),
            (None, None) => chain.base.iter_mut().for_each(|base| base.policy_drops = false),
        }
    }
    ruleset
}

fn accept(traffic: &Traffic) -> FirewallRule {
    let is_ipv6 = traffic.to.is_ipv6();
    let octets = |address: IpAddr| match address {
        IpAddr::V4(v4) => v4.octets().to_vec(),
        IpAddr::V6(v6) => v6.octets().to_vec(),
    };
    let port_field = if traffic.is_reply { Field::SRC_PORT } else { Field::DST_PORT };
    let mut values = vec![(Field::src(is_ipv6), octets(traffic.from)), (Field::dst(is_ipv6), octets(traffic.to))];
    values.extend(traffic.port.map(|port| (port_field, port.to_be_bytes().to_vec())));
    let conditions = values.into_iter().map(|(field, value)| Condition::equals(field, &value, None, false));
    FirewallRule { conditions: conditions.collect(), actions: vec![Action::Accept], ..FirewallRule::default() }
}
