//! Lists a namespace's firewall rules and set members, and deletes each.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::Result;
use serde_json::{Value, json};

use super::{
    changes::Changes,
    piece::{Piece, Purpose},
};
use crate::recordings::list;

/// The rules of a table's chains and the elements of its maps, as text, by the chain's or map's name.
#[derive(Default)]
struct Table(BTreeMap<String, Vec<String>>);

impl Table {
    fn add(&mut self, name: &str, text: String) {
        self.0.entry(name.to_owned()).or_default().push(text);
    }

    /// The chains and maps that a rule names.
    fn targets(&self, rule: &str) -> Vec<String> {
        words(rule).filter(|word| self.0.contains_key(*word)).map(str::to_owned).collect()
    }

    /// Follows a rule's jumps to see which translation it leads to.
    fn purpose(&self, rule: &str) -> Purpose {
        let mut reached = rule.to_owned();
        let mut visited = BTreeSet::new();
        while let Some(target) = self.targets(&reached).into_iter().find(|target| !visited.contains(target)) {
            reached = format!("{reached} {}", self.0[&target].join(" "));
            visited.insert(target);
        }
        let reached = reached.to_lowercase();
        if words(&reached).any(|word| word == "dnat") {
            Purpose::Dnat
        } else if words(&reached).any(|word| word == "snat" || word.contains("masq")) {
            Purpose::Snat
        } else {
            Purpose::Other
        }
    }

    fn deleted_rule(&self, table: &str, chain: &str, rule: &str) -> Piece {
        let mut purpose = self.purpose(rule);
        // kube-proxy asks for masquerading with a mark, which only the name of its chain tells.
        if purpose == Purpose::Other && chain.to_lowercase().contains("masq") {
            purpose = Purpose::Snat;
        }
        let targets = self.targets(rule);
        Piece::FirewallRuleDeleted { table: table.into(), chain: chain.into(), targets, purpose, rule: rule.into() }
    }

    /// The purpose of the first rule that uses a set.
    fn purpose_of_set(&self, set: &str) -> Purpose {
        let user = self.0.values().flatten().find(|rule| words(rule).any(|word| word == set));
        user.map_or(Purpose::Other, |rule| self.purpose(rule))
    }
}

fn words(text: &str) -> impl Iterator<Item = &str> {
    text.split([' ', '"', '@'])
}

pub fn delete_each(changes: &mut Changes) -> Result<()> {
    let iptables = of_iptables(changes)?;
    of_ipsets(changes, &iptables)?;
    of_nftables(changes, &iptables)
}

fn of_iptables(changes: &mut Changes) -> Result<BTreeMap<String, Table>> {
    let mut tables = BTreeMap::<String, Table>::new();
    let mut current = "";
    let saved = changes.namespace.shell("iptables-nft-save")?;
    for line in saved.lines() {
        if let Some(name) = line.strip_prefix('*') {
            current = name;
        } else if let Some((chain, rule)) = line.strip_prefix("-A ").and_then(|rest| rest.split_once(' ')) {
            tables.entry(current.to_owned()).or_default().add(chain, rule.to_owned());
        }
    }
    for (name, table) in &tables {
        for (chain, rules) in &table.0 {
            for (position, rule) in (1..).zip(rules) {
                let command = format!("iptables-nft -t {name} -D {chain} {position}");
                changes.add(table.deleted_rule(name, chain, rule), command);
            }
        }
    }
    Ok(tables)
}

fn of_ipsets(changes: &mut Changes, iptables: &BTreeMap<String, Table>) -> Result<()> {
    let saved = changes.namespace.shell("ipset save -sorted")?;
    for (set, member) in saved.lines().filter_map(|line| line.strip_prefix("add ")?.split_once(' ')) {
        let purpose = iptables.get("nat").map_or(Purpose::Other, |table| table.purpose_of_set(set));
        let member = member.split(' ').next().unwrap_or_default();
        changes.add(Piece::SetMemberDeleted { set: set.to_owned(), purpose }, format!("ipset del {set} {member}"));
    }
    Ok(())
}

fn of_nftables(changes: &mut Changes, iptables: &BTreeMap<String, Table>) -> Result<()> {
    let text = |object: &Value, field: &str| object[field].as_str().unwrap_or_default().to_owned();
    let ruleset: Value = changes.read("nft -j list ruleset")?;
    // nft also lists the tables of iptables.
    let objects = |kind: &'static str| {
        let all = list(&ruleset, "nftables").iter().filter_map(move |object| object.get(kind));
        all.filter(|object| !iptables.contains_key(&text(object, "table")))
    };
    let mut tables = BTreeMap::<String, Table>::new();
    for rule in objects("rule") {
        tables.entry(text(rule, "table")).or_default().add(&text(rule, "chain"), rule["expr"].to_string());
    }
    for map in objects("map") {
        tables.entry(text(map, "table")).or_default().add(&text(map, "name"), map["elem"].to_string());
    }
    for rule in objects("rule") {
        let [family, table, chain] = ["family", "table", "chain"].map(|field| text(rule, field));
        let piece = tables[&table].deleted_rule(&table, &chain, &rule["expr"].to_string());
        changes.add(piece, format!("nft delete rule {family} {table} {chain} handle {}", rule["handle"]));
    }
    for set in objects("set").chain(objects("map")) {
        let [family, table, name] = ["family", "table", "name"].map(|field| text(set, field));
        let purpose = tables.get(&table).map_or(Purpose::Other, |table| table.purpose_of_set(&name));
        // A map's element is a pair of a key and a value.
        let mut keys: Vec<_> = list(set, "elem").iter().map(|element| element.get(0).unwrap_or(element)).collect();
        keys.sort_by_key(ToString::to_string);
        for key in keys {
            let element = json!({"family": family, "table": table, "name": name, "elem": [key]});
            let command = format!("nft -j '{}'", json!({"nftables": [{"delete": {"element": element}}]}));
            changes.add(Piece::SetMemberDeleted { set: name.clone(), purpose }, command);
        }
    }
    Ok(())
}
