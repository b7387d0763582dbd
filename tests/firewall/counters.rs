//! Reads the rules' packet counters with nft and iptables-save, so that none of podpath's code is involved.

use std::collections::BTreeMap;

use anyhow::{Context, Result};
use serde_json::Value;

use crate::{
    network::run,
    ruleset::{Mix, Site},
};

/// Packets, by the comment of the rule or map element that counted them.
pub type Counters = BTreeMap<String, u64>;

pub fn read(site: Site, mix: Mix) -> Result<Counters> {
    let mut counters = Counters::new();
    collect_nftables(&serde_json::from_str(&run(&["nft", "--json", "list", "ruleset", "inet"], "")?)?, &mut counters);
    for program in mix.backends.iter().filter_map(|backend| backend.iptables_program(site)) {
        let saved = run(&[&format!("{program}-save"), "--counters"], "")?;
        for line in saved.lines().filter(|line| line.starts_with('[')) {
            let (comment, packets) = parse_iptables(line).with_context(|| format!("{program}-save printed {line}"))?;
            counters.insert(comment.to_owned(), packets);
        }
    }
    Ok(counters)
}

/// Only the counters that rose.
pub fn increase(before: &Counters, after: &Counters) -> Counters {
    let rises = after.iter().map(|(comment, packets)| (comment.clone(), packets - before[comment]));
    rises.filter(|&(_, packets)| packets > 0).collect()
}

/// A line looks like `[3:180] -A INPUT -m comment --comment rule7 -j DROP`.
fn parse_iptables(line: &str) -> Option<(&str, u64)> {
    let packets = line.strip_prefix('[')?.split_once(':')?.0.parse().ok()?;
    let comment = line.split_once("--comment ")?.1.split(' ').next()?;
    Some((comment.trim_matches('"'), packets))
}

/// A map element has its counter as a field, and a rule has it among its expressions.
fn collect_nftables(value: &Value, counters: &mut Counters) {
    match value {
        Value::Array(items) => items.iter().for_each(|item| collect_nftables(item, counters)),
        Value::Object(fields) => {
            let holders = value["expr"].as_array().map_or(std::slice::from_ref(value), Vec::as_slice);
            let packets = holders.iter().find_map(|holder| holder["counter"]["packets"].as_u64());
            if let (Some(comment), Some(packets)) = (value["comment"].as_str(), packets) {
                counters.insert(comment.to_owned(), packets);
            }
            fields.values().for_each(|field| collect_nftables(field, counters));
        }
        _ => {}
    }
}
