//! Faults picked at random, in labs whose names and addresses are random too.

use anyhow::{Context, Result};
use serde_json::json;

use super::expect;
use crate::{
    lab::{self, Lab},
    namespace::Namespace,
    podpath,
    traffic::Traffic,
};

const SEEDS: std::ops::Range<u64> = 0..16;

/// A namespace, the command to run in it, and where the packet is then dropped. Each fault breaks only the pod on the
/// secondary ENI.
const FAULTS: [(&str, &str, &str); 8] = [
    ("n1", "ip rule add from 10.0.1.21 prohibit pref 100", "n1"),
    ("n1", "ip route replace unreachable default table 2", "n1"),
    ("n1", "iptables-legacy -t raw -A PREROUTING -i eni3f1c9a2b7d0 -j DROP", "n1"),
    ("n1", "iptables-nft -t mangle -A PREROUTING -s 10.0.1.21 -m u32 --u32 0=0:0xffffffff -j DROP", "n1"),
    ("n1", "tc qdisc add dev eth1 root pfifo limit 0", "n1"),
    (
        "n1",
        "nft 'add table netdev t; add chain netdev t c { type filter hook ingress device eth1 priority 0; }; add rule netdev t c ip protocol tcp drop'",
        "n1",
    ),
    ("cart", "sysctl -w net.ipv4.ip_default_ttl=1", "n1"),
    ("cart", "iptables-nft -A INPUT -s 172.20.0.10 -j DROP", "shop/cart"),
];

pub fn faults() -> Result<()> {
    SEEDS.into_iter().try_for_each(|seed| lab::isolated(|| one_fault(seed)).with_context(|| format!("seed {seed}")))
}

fn one_fault(seed: u64) -> Result<()> {
    let mut random = fastrand::Rng::with_seed(seed);
    let mut word = |length| std::iter::repeat_with(|| random.lowercase()).take(length).collect::<String>();
    let names = [("eni3f1c9a2b7d0", format!("eni{}", word(11))), ("eth1", word(6)), ("shop/", format!("{}/", word(5)))];
    let ranges = [("10.0.", format!("10.{}.", random.u8(1..))), ("172.20.", format!("172.{}.", random.u8(21..32)))];
    let disguise =
        |text: &str| names.iter().chain(&ranges).fold(text.to_owned(), |text, (from, to)| text.replace(from, to));
    let (namespace, fault, place) = FAULTS[seed as usize % FAULTS.len()];

    let _lab = Lab::build_edited("eni", disguise)?;
    let traffic = |pod: &str| disguise(&format!("{pod} tcp 172.20.0.10:80")).parse::<Traffic>();
    traffic("cart")?.must_work()?;
    Namespace(namespace).shell(&disguise(fault))?;
    traffic("cart")?.must_fail()?;

    let finding = podpath::why("n1", &disguise("shop/cart shop/orders"))?;
    expect(&finding, json!({"verdict": "dropped", "hops": [{"step": "drop", "name": disguise(place)}]}))
        .context(fault)?;
    expect(&podpath::why("n1", &disguise("shop/web shop/orders"))?, json!({"verdict": "delivered"})).context(fault)
}
