//! Rules and verdict maps, from whichever of nftables and legacy iptables the node uses.

use std::net::IpAddr;

use super::{nftables::Nftables, xtables};

/// What a rule matches exactly, and its comment.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct FirewallRule {
    pub chain: String,
    pub comment: Option<String>,
    pub dst: Option<IpAddr>,
    pub protocol: Option<u8>,
    pub dst_port: Option<u16>,
}

/// An element of an nftables verdict map.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct MapElement {
    /// The concatenated fields, each padded to four bytes.
    pub key: Vec<u8>,
    /// The chain that it jumps or goes to.
    pub chain: Option<String>,
    pub comment: Option<String>,
}

/// Changes whenever the rules do, and is cheap to read.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Revision {
    nftables: Option<u32>,
    legacy: Vec<xtables::Table>,
}

/// The firewall of the calling thread's namespace, at one moment.
pub struct Firewall {
    nftables: Option<Nftables>,
    legacy: Vec<xtables::Table>,
}

impl Firewall {
    pub fn open() -> Self {
        Self { nftables: Nftables::open_if_loaded(), legacy: xtables::existing_tables() }
    }

    pub fn revision(&self) -> Revision {
        Revision { nftables: self.nftables.as_ref().and_then(Nftables::generation), legacy: self.legacy.clone() }
    }

    /// The rules of every chain with one of these names.
    pub fn rules(&self, chains: &[&str]) -> Vec<FirewallRule> {
        let native = self.nftables.iter().flat_map(|nftables| nftables.rules(chains));
        let legacy = self.legacy.iter().flat_map(xtables::Table::rules).filter(|rule| chains.contains(&&*rule.chain));
        native.chain(legacy).collect()
    }

    /// The elements of every map with this name.
    pub fn elements(&self, map: &str) -> Vec<MapElement> {
        self.nftables.iter().flat_map(|nftables| nftables.elements(map)).collect()
    }
}

impl FirewallRule {
    /// Takes in an iptables match extension, which both back ends store in the same form.
    pub(super) fn add_match(&mut self, name: &str, data: &[u8]) {
        let port = |at: usize| Some(u16::from_ne_bytes(*data.get(at..)?.first_chunk()?));
        match name {
            "comment" => self.comment = Some(super::netlink::c_text(data)),
            "tcp" | "udp" if port(4) == port(6) => self.dst_port = port(4),
            _ => {}
        }
    }
}

/// An address of either family, from its bytes.
pub fn address(bytes: &[u8]) -> Option<IpAddr> {
    <[u8; 4]>::try_from(bytes).map(IpAddr::from).or_else(|_| <[u8; 16]>::try_from(bytes).map(IpAddr::from)).ok()
}
