//! Reads the rules of nftables and legacy iptables.

mod attributes;
mod backend_maps;
mod expressions;
mod extensions;
mod ipset;
mod nftables;
mod xtables;

use std::{io, sync::Arc};

use podpath_model::{FirewallTable, Ruleset};

pub use self::ipset::with_ipsets;
use self::nftables::Nftables;
use super::error::{cannot_read, changed_while_read, retry_on_change};

const NFTABLES: &str = "the nftables rules";
const LEGACY: &str = "the iptables-legacy rules";

/// A cheap value that changes when the rules do. For legacy iptables, it changes only when their number or size does.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Revision {
    /// `None` if nftables is not loaded.
    generation: Option<u32>,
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

/// The firewall of the calling thread's namespace.
pub struct Firewall {
    nftables: Option<Nftables>,
    revision: Revision,
}

impl Firewall {
    pub fn open() -> io::Result<Self> {
        let nftables = Nftables::open_if_loaded().map_err(cannot_read(NFTABLES))?;
        let generation = nftables.as_ref().map(Nftables::generation).transpose().map_err(cannot_read(NFTABLES))?;
        let legacy = xtables::existing_tables().map_err(cannot_read(LEGACY))?;
        Ok(Self { nftables, revision: Revision { generation, legacy } })
    }

    /// The revision at the time of [`Self::open`].
    pub fn revision(&self) -> &Revision {
        &self.revision
    }

    /// Reads at least the excerpt, or everything if there is none. All that it returns is from one revision.
    /// Ipsets change without a new revision, so they are left to [`with_ipsets`].
    pub fn read(self, excerpt: Option<Excerpt>) -> io::Result<Ruleset> {
        let mut first_attempt = Some(self);
        retry_on_change(|| first_attempt.take().map_or_else(Self::open, Ok)?.read_once(excerpt))
    }

    /// Brings rules of this revision up to date, by reading their volatile sets again.
    pub fn refresh(&self, mut ruleset: Arc<Ruleset>) -> io::Result<Arc<Ruleset>> {
        let is_volatile = ruleset.tables.iter().flat_map(|table| &table.sets).any(|set| set.is_volatile);
        if let Some(nftables) = self.nftables.as_ref().filter(|_| is_volatile) {
            let mut tables = Arc::make_mut(&mut ruleset).tables.iter_mut();
            tables.try_for_each(|table| nftables.refresh(table)).map_err(cannot_read(NFTABLES))?;
        }
        Ok(ruleset)
    }

    fn read_once(self, excerpt: Option<Excerpt>) -> io::Result<Ruleset> {
        let ruleset = self.ruleset(excerpt);
        // Chains, rules and sets come in separate dumps, and a change between two of them interrupts neither.
        if Self::open()?.revision != self.revision || ruleset.as_ref().is_ok_and(lists_a_table_twice) {
            return Err(changed_while_read()).map_err(cannot_read("the firewall rules"));
        }
        ruleset
    }

    fn ruleset(&self, excerpt: Option<Excerpt>) -> io::Result<Ruleset> {
        let mut tables = match &self.nftables {
            Some(nftables) => nftables.tables(excerpt).map_err(cannot_read(NFTABLES))?,
            None => Vec::new(),
        };
        for table in &self.revision.legacy {
            tables.push(table.read().map_err(cannot_read(LEGACY))?);
        }
        for table in &mut tables {
            table.chains.sort_unstable_by(|a, b| a.name.cmp(&b.name));
        }
        Ok(Ruleset { tables })
    }
}

/// A commit raises the generation just before it takes effect. A dump in between can list a replaced table and its
/// replacement under one generation.
fn lists_a_table_twice(ruleset: &Ruleset) -> bool {
    let tables = &ruleset.tables;
    let is_same = |one: &FirewallTable, other: &FirewallTable| {
        (one.backend, one.family, &one.name) == (other.backend, other.family, &other.name)
    };
    tables.iter().enumerate().any(|(position, table)| tables[..position].iter().any(|earlier| is_same(earlier, table)))
}
