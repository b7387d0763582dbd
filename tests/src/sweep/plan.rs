//! A lab of the sweep: the files in `topologies/sweep`, with the names and addresses of one seed.

use std::{collections::BTreeMap, fs, iter, net::IpAddr};

use anyhow::{Context, Result};
use fastrand::Rng;
use serde::Deserialize;
use toml::{Table, Value};

use super::flow::Flow;
use crate::{lab::Lab, namespace::Namespace, pods::Pod, settings, topology::Topology};

pub const NODES: [&str; 2] = ["n1", "n2"];
/// The pods whose own state is changed. The others show what is normal.
pub const CHANGED_PODS: [&str; 2] = ["a1", "a2"];

#[derive(Deserialize)]
pub struct Plan {
    pub flows: Vec<Flow>,
    /// Shell commands by namespace, which run once the pods are wired.
    #[serde(default)]
    after: BTreeMap<String, String>,
    #[serde(flatten)]
    topology: Topology,
}

/// What a lab's main file says about the other files.
#[derive(Deserialize)]
struct Header {
    include: Vec<String>,
    /// Replaces the seed's values for these placeholders.
    #[serde(default)]
    names: BTreeMap<String, String>,
}

impl Plan {
    pub fn load(lab: &str, seed: u64) -> Result<Self> {
        let header: Header = toml::from_str(&read(lab)?)?;
        let names = names_of(lab, seed)?;
        let mut whole = Table::new();
        for file in header.include.iter().map(String::as_str).chain([lab]) {
            for (node, peer) in [("1", "2"), ("2", "1")] {
                let text = fill_in(&read(file)?.replace("<N>", node).replace("<PEER>", peer), &names);
                merge(&mut whole, toml::from_str(&text).with_context(|| format!("{file}.toml"))?);
            }
        }
        whole.remove("include");
        whole.remove("names");
        Ok(whole.try_into()?)
    }

    pub fn build(&self) -> Result<Lab> {
        let lab = Lab::from_topology(&self.topology)?;
        for (namespace, script) in &self.after {
            Namespace(namespace).shell(script)?;
        }
        Ok(lab)
    }

    /// The host outside has an address for documentation, as nothing else in a lab does.
    pub fn is_outside(address: IpAddr) -> bool {
        matches!(address, IpAddr::V4(v4) if v4.is_documentation())
    }

    pub fn pods(&self) -> &BTreeMap<String, Pod> {
        &self.topology.pods
    }

    /// The node that a namespace is on. The host outside is on none.
    pub fn node_of<'a>(&'a self, namespace: &'a str) -> Option<&'a str> {
        match self.pods().get(namespace) {
            Some(pod) => Some(&pod.node),
            None => NODES.contains(&namespace).then_some(namespace),
        }
    }

    /// What podpath calls a namespace.
    pub fn place_of<'a>(&'a self, namespace: &'a str) -> &'a str {
        self.pods().get(namespace).map_or(namespace, |pod| &pod.name)
    }

    /// Forgets what ARP has learnt, as a few minutes would. Otherwise the caches hide every fault of ARP.
    pub fn flush_neighbours(&self) -> Result<()> {
        for namespace in self.topology.hosts.keys().chain(self.pods().keys()) {
            Namespace(namespace).feed(&["ip", "-4", "neighbour", "flush", "all"], "")?;
        }
        Ok(())
    }
}

/// The value of each placeholder in this lab.
pub fn names_of(lab: &str, seed: u64) -> Result<Vec<(String, String)>> {
    let header: Header = toml::from_str(&read(lab)?)?;
    Ok(header.names.into_iter().chain(random_names(seed)).collect())
}

pub fn fill_in(text: &str, names: &[(String, String)]) -> String {
    names.iter().fold(text.to_owned(), |text, (name, value)| text.replace(&format!("<{name}>"), value))
}

fn read(file: &str) -> Result<String> {
    let path = settings().data.join(format!("topologies/sweep/{file}.toml"));
    fs::read_to_string(&path).with_context(|| path.display().to_string())
}

/// Scripts are joined and lists extended. What both sides have is kept once.
fn merge(whole: &mut Table, part: Table) {
    for (key, value) in part {
        match (whole.get_mut(&key), value) {
            (Some(Value::Table(old)), Value::Table(new)) => merge(old, new),
            (Some(Value::String(old)), Value::String(new)) if !old.contains(&new) => old.push_str(&new),
            (Some(Value::Array(old)), Value::Array(mut new)) => {
                new.retain(|item| !old.contains(item));
                old.extend(new);
            }
            (Some(_), _) => {}
            (None, value) => drop(whole.insert(key, value)),
        }
    }
}

/// The value of each placeholder. A value may use the placeholders that follow it.
fn random_names(seed: u64) -> Vec<(String, String)> {
    let mut random = Rng::with_seed(seed);
    let nics = [("eth0", "eth1"), ("ens5", "ens6"), ("enp39s0", "enp40s0")];
    let (nic, second_nic) = nics[random.usize(..nics.len())];
    let mut names = Vec::from(
        [
            ("NODE1", format!("<LAN>.{}", random.u8(2..100))),
            ("NODE2", format!("<LAN>.{}", random.u8(100..200))),
            ("LAN", format!("192.168.{}", random.u8(..))),
            ("PODS", format!("10.{}", random.u8(..))),
            ("SERVICES", format!("172.{}", random.u8(16..32))),
            ("OUTSIDE", format!("203.0.113.{}", random.u8(1..255))),
            ("A", random.u8(2..30).to_string()),
            ("B", random.u8(32..60).to_string()),
            ("PORT", random.u16(3000..3276).to_string()),
            ("MAC", format!("{:02x}", random.u8(..))),
            ("NIC", nic.to_owned()),
            ("NIC2", second_nic.to_owned()),
            ("NAMESPACE", word(&mut random)),
        ]
        .map(|(name, value)| (name.to_owned(), value)),
    );
    for pod in ["A1", "B1", "A2", "B2"] {
        names.push((format!("NAME-{pod}"), word(&mut random)));
        names.push((format!("VETH-{pod}"), format!("{:011x}", random.u64(..1 << 44))));
    }
    names
}

fn word(random: &mut Rng) -> String {
    iter::repeat_with(|| random.lowercase()).take(6).collect()
}
