//! The files in `topologies`.

use std::{collections::BTreeMap, fs};

use anyhow::{Context, Result};
use serde::{Deserialize, de::DeserializeOwned};

use crate::{datapath::Datapath, pods::Pod, settings};

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Topology {
    /// Veth pairs, each end as `NAMESPACE:DEVICE`.
    pub cables: Vec<[String; 2]>,
    /// Nodes, and the network between them.
    pub hosts: BTreeMap<String, Host>,
    /// The pods, by the name of their network namespace.
    pub pods: BTreeMap<String, Pod>,
}

/// Input for the programs of the same names, applied in this order.
#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Host {
    pub ip: String,
    pub bridge: String,
    /// Paths under `/proc/sys/net`.
    pub sysctl: BTreeMap<String, i64>,
    pub ipset: String,
    pub iptables: String,
    pub ip6tables: String,
    pub nft: String,
    /// The host runs the same echo servers as every pod.
    pub serves: bool,
    /// The tc programs to attach once the pods are wired.
    pub datapath: Option<Datapath>,
}

pub fn load<T: DeserializeOwned>(folder: &str, name: &str, edit: impl Fn(&str) -> String) -> Result<T> {
    let path = settings().data.join(folder).join(name).with_extension("toml");
    fs::read_to_string(&path)
        .map_err(anyhow::Error::from)
        .and_then(|text| Ok(toml::from_str(&edit(&text))?))
        .with_context(|| path.display().to_string())
}
