//! Chains that no rule leads to any more.

use std::net::IpAddr;

use foldhash::HashSet;
use podpath_model::{Action, Chain, FirewallTable, Ruleset, TableFamily};

/// A chain that nothing jumps to, and that leads to a rule with such an action.
pub fn unreached_chain(ruleset: &Ruleset, family_of: IpAddr, is_sought: fn(&Action) -> bool) -> Option<String> {
    let other_family = if family_of.is_ipv4() { TableFamily::Ip6 } else { TableFamily::Ip };
    let mut tables = ruleset.tables.iter().filter(|table| table.family != other_family);
    tables.find_map(|table| {
        let in_maps = table.sets.iter().flat_map(|set| &set.elements).filter_map(|element| element.verdict.as_ref());
        let in_rules = table.chains.iter().flat_map(|chain| actions(chain));
        let reached: HashSet<_> = in_rules.chain(in_maps).filter_map(target).collect();
        let mut unreached = table.chains.iter().filter(|chain| chain.base.is_none() && !reached.contains(&*chain.name));
        unreached.find(|chain| leads_to(table, chain, is_sought)).map(|chain| chain.name.clone())
    })
}

/// Whether some hook leads to a rule with such an action.
pub fn is_reachable(ruleset: &Ruleset, is_sought: fn(&Action) -> bool) -> bool {
    let is_in = |table: &FirewallTable| {
        table.chains.iter().any(|chain| chain.base.is_some() && leads_to(table, chain, is_sought))
    };
    ruleset.tables.iter().any(is_in)
}

fn leads_to(table: &FirewallTable, start: &Chain, is_sought: fn(&Action) -> bool) -> bool {
    let (mut pending, mut seen) = (vec![start], HashSet::default());
    while let Some(chain) = pending.pop() {
        if actions(chain).any(is_sought) {
            return true;
        }
        pending.extend(
            actions(chain).filter_map(target).filter(|&name| seen.insert(name)).filter_map(|name| table.chain(name)),
        );
    }
    false
}

fn actions(chain: &Chain) -> impl Iterator<Item = &Action> {
    chain.rules.iter().flat_map(|rule| &rule.actions)
}

pub(super) fn target(action: &Action) -> Option<&str> {
    if let Action::Jump(name) | Action::Goto(name) = action { Some(name) } else { None }
}
