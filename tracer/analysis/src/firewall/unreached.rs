//! Which chains and rules the jumps of a table lead to, whatever the packet.

use std::net::IpAddr;

use foldhash::{HashMap, HashSet};
use podpath_model::{Action, Chain, FirewallTable, NamedSet, Ruleset};

/// A chain that nothing jumps to, and that leads to a rule with such an action.
pub fn unreached_chain(ruleset: &Ruleset, family_of: IpAddr, is_sought: fn(&Action) -> bool) -> Option<String> {
    ruleset.tables.iter().filter(|table| table.family.has(family_of)).find_map(|table| {
        let reach = Reach::of(table);
        unreached_chains(table)
            .find(|chain| reach.actions(chain).into_iter().any(is_sought))
            .map(|chain| chain.name.clone())
    })
}

/// The chains that have rules, and that neither a hook nor a jump calls.
pub fn unreached_chains(table: &FirewallTable) -> impl Iterator<Item = &Chain> {
    let in_maps = table.sets.iter().flat_map(|set| &set.elements).filter_map(|element| element.verdict.as_ref());
    let in_rules = table.chains.iter().flat_map(|chain| &chain.rules).flat_map(|rule| &rule.actions);
    let reached: HashSet<_> = in_rules.chain(in_maps).filter_map(target).collect();
    let chains = table.chains.iter().map(|chain| &**chain);
    chains.filter(move |chain| chain.base.is_none() && !chain.rules.is_empty() && !reached.contains(&*chain.name))
}

/// Whether some hook leads to a rule with such an action.
pub fn is_reachable(ruleset: &Ruleset, is_sought: impl Fn(&Action) -> bool) -> bool {
    ruleset.tables.iter().any(|table| {
        let hooked = table.chains.iter().filter(|chain| chain.base.is_some());
        let reach = Reach::of(table);
        hooked.flat_map(|chain| reach.actions(chain)).any(&is_sought)
    })
}

/// A table with its maps by name. kube-proxy has one for each Service.
pub struct Reach<'a> {
    table: &'a FirewallTable,
    maps: HashMap<&'a str, &'a NamedSet>,
}

impl<'a> Reach<'a> {
    pub fn of(table: &'a FirewallTable) -> Self {
        Self { table, maps: table.sets.iter().map(|set| (&*set.name, &**set)).collect() }
    }

    /// Those of the chain, and of the chains and verdict maps that it leads to.
    pub fn actions(&self, start: &'a Chain) -> Vec<&'a Action> {
        let of_chain = |chain: &'a Chain| chain.rules.iter().flat_map(|rule| &rule.actions);
        let mut actions: Vec<_> = of_chain(start).collect();
        let (mut seen_chains, mut seen_maps) = (HashSet::default(), HashSet::default());
        let mut next = 0;
        while let Some(&action) = actions.get(next) {
            next += 1;
            match action {
                Action::Jump(name) | Action::Goto(name) if seen_chains.insert(name) => {
                    actions.extend(self.table.chain(name).into_iter().flat_map(of_chain))
                }
                Action::VerdictMap { set, .. } if seen_maps.insert(set) => {
                    let elements = self.maps.get(&**set).into_iter().flat_map(|map| &map.elements);
                    actions.extend(elements.filter_map(|element| element.verdict.as_ref()));
                }
                _ => {}
            }
        }
        actions
    }
}

/// The chain that an action jumps or goes to.
pub fn target(action: &Action) -> Option<&str> {
    if let Action::Jump(name) | Action::Goto(name) = action { Some(name) } else { None }
}
