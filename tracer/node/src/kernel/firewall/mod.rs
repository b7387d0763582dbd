//! Reads the rules of nftables and legacy iptables.

mod expressions;
mod extensions;
mod nftables;
mod xtables;

use podpath_model::Ruleset;

use self::nftables::Nftables;

/// Changes whenever the rules do, and is cheap to read. For legacy iptables, that is when their number or size does.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Revision {
    nftables: Option<u32>,
    legacy: Vec<xtables::Table>,
}

impl Revision {
    /// Whether equal revisions prove equal rules.
    pub fn is_exact(&self) -> bool {
        self.legacy.is_empty()
    }
}

/// The chains and sets to read, where reading all would be slow.
#[derive(Clone, Copy)]
pub struct Excerpt {
    pub chains: &'static [&'static str],
    pub sets: &'static [&'static str],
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

    /// At least the excerpt; without one, everything.
    pub fn read(&self, excerpt: Option<Excerpt>) -> Ruleset {
        let native = self.nftables.iter().flat_map(|nftables| nftables.tables(excerpt));
        let mut tables: Vec<_> = native.chain(self.legacy.iter().filter_map(xtables::Table::read)).collect();
        tables.iter_mut().for_each(|table| table.chains.sort_unstable_by(|a, b| a.name.cmp(&b.name)));
        Ruleset { tables }
    }
}
