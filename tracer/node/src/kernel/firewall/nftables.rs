//! Reads nftables, which also holds the rules of iptables-nft.

use std::{
    io,
    path::Path,
    sync::{Arc, LazyLock},
};

use foldhash::HashMap;
use netlink_sys::protocols::NETLINK_NETFILTER;
use nix::libc;
use podpath_model::{
    BaseChain, Chain, FirewallBackend, FirewallRule, FirewallTable, NamedSet, SetElement, TableFamily,
};

use super::{Excerpt, attributes::*, backend_maps, expressions};
use crate::kernel::{
    Symbols,
    error::if_exists,
    netlink::{Attributes, Netlink, attribute, c_text},
};

/// The size of `struct nfgenmsg`: the family, version and resource id.
const HEADER_LENGTH: usize = 4;
/// Every message about a chain, rule, set or set element names its table in the attribute of this number.
const OWNING_TABLE: u16 = 1;
const NFT_TABLE_F_DORMANT: u32 = 1;
const NFT_SET_ELEM_CATCHALL: u32 = 2;
const IPTABLES_TABLES: [&str; 5] = ["filter", "nat", "mangle", "raw", "security"];
const FAMILIES: [TableFamily; 5] =
    [TableFamily::Ip, TableFamily::Ip6, TableFamily::Inet, TableFamily::Bridge, TableFamily::Netdev];

pub struct Nftables(Netlink);

impl Nftables {
    /// Any request would load the module, so none is made unless it is already loaded.
    pub fn open_if_loaded() -> io::Result<Option<Self>> {
        static BUILT_IN: LazyLock<bool> = LazyLock::new(|| Symbols::get().has_function("nft_do_chain"));
        if Path::new("/sys/module/nf_tables").exists() || *BUILT_IN {
            Ok(Some(Self(Netlink::open(NETLINK_NETFILTER)?)))
        } else if Symbols::get().is_empty() {
            Err(io::Error::other("without /proc/kallsyms, podpath cannot tell whether nftables is loaded"))
        } else {
            Ok(None)
        }
    }

    /// A number that changes with every change to the namespace's nftables.
    pub fn generation(&self) -> io::Result<u32> {
        self.0.get(message(libc::NFT_MSG_GETGEN), &[0; HEADER_LENGTH], |payload| body(payload).number(NFTA_GEN_ID))
    }

    /// The tables that see IP packets. After an error, the socket cannot be used again.
    pub fn tables(&self, excerpt: Option<Excerpt>) -> io::Result<Vec<FirewallTable>> {
        let active_table = |payload: &[u8]| {
            let family = FAMILIES.into_iter().find(|&family| Some(&family_number(family)) == payload.first())?;
            if body(payload).number(NFTA_TABLE_FLAGS).unwrap_or(0) & NFT_TABLE_F_DORMANT != 0 {
                return None;
            }
            Some(Table { netlink: &self.0, family, name: body(payload).text(NFTA_TABLE_NAME)? })
        };
        let tables = self.0.dump_once(message(libc::NFT_MSG_GETTABLE), &[0; HEADER_LENGTH], active_table)?;
        tables.into_iter().map(|table| table.read(excerpt)).collect()
    }

    /// Reads the elements of the table's volatile sets again.
    pub fn refresh(&self, table: &mut FirewallTable) -> io::Result<()> {
        let source = Table { netlink: &self.0, family: table.family, name: table.name.clone() };
        for set in table.sets.iter_mut().filter(|set| set.is_volatile) {
            let elements = source.elements(&set.name)?;
            if elements != set.elements {
                Arc::make_mut(set).elements = elements;
            }
        }
        Ok(())
    }
}

fn family_number(family: TableFamily) -> u8 {
    (match family {
        TableFamily::Ip => libc::NFPROTO_IPV4,
        TableFamily::Ip6 => libc::NFPROTO_IPV6,
        TableFamily::Inet => libc::NFPROTO_INET,
        TableFamily::Bridge => libc::NFPROTO_BRIDGE,
        TableFamily::Netdev => libc::NFPROTO_NETDEV,
    }) as u8
}

struct Table<'a> {
    netlink: &'a Netlink,
    family: TableFamily,
    name: String,
}

impl Table<'_> {
    fn read(self, excerpt: Option<Excerpt>) -> io::Result<FirewallTable> {
        let chains = match excerpt {
            None => self.all_chains()?,
            Some(excerpt) => excerpt.chains.iter().map(|name| self.one_chain(name)).collect::<io::Result<_>>()?,
        };
        let named = |&name: &&str| (NamedSet { name: name.to_owned(), ..NamedSet::default() }, None);
        let mut sets = match excerpt {
            None => self.dump(libc::NFT_MSG_GETSET, &[], |found| Some((set(found)?, set_size(found))))?,
            Some(excerpt) => excerpt.sets.iter().map(named).collect(),
        };
        let mut inferred =
            if sets.len() < backend_maps::MANY_SETS { HashMap::default() } else { backend_maps::infer(&chains) };
        for (set, size) in &mut sets {
            set.elements = match inferred.remove(set.name.as_str()) {
                Some(elements) if Some(elements.len()) == *size => elements,
                _ => self.elements(&set.name)?,
            };
        }
        drop(inferred);
        let has_iptables_names = IPTABLES_TABLES.contains(&&*self.name)
            && chains
                .iter()
                .filter(|chain| chain.base.is_some())
                .all(|chain| chain.name.chars().all(|letter| letter.is_ascii_uppercase()));
        let backend = if has_iptables_names && matches!(self.family, TableFamily::Ip | TableFamily::Ip6) {
            FirewallBackend::IptablesNft
        } else {
            FirewallBackend::Nftables
        };
        let chains = chains.into_iter().map(Into::into).collect();
        let sets = sets.into_iter().map(|(set, _)| set.into()).collect();
        Ok(FirewallTable { backend, family: self.family, name: self.name, chains, sets })
    }

    fn all_chains(&self) -> io::Result<Vec<Chain>> {
        let mut rules: HashMap<String, Vec<FirewallRule>> = HashMap::default();
        let with_chain = |found: Attributes| Some((found.text(NFTA_RULE_CHAIN)?, rule(found)));
        for (chain, rule) in self.dump(libc::NFT_MSG_GETRULE, &[], with_chain)? {
            rules.entry(chain).or_default().push(rule);
        }
        let mut chains = self.dump(libc::NFT_MSG_GETCHAIN, &[], chain)?;
        for chain in &mut chains {
            chain.rules = rules.remove(&chain.name).unwrap_or_default();
        }
        Ok(chains)
    }

    /// A chain that the table does not have is empty.
    fn one_chain(&self, name: &str) -> io::Result<Chain> {
        let selector = text_attribute(NFTA_RULE_CHAIN, name);
        let rules = if_exists(self.dump(libc::NFT_MSG_GETRULE, &selector, |found| Some(rule(found))))?;
        Ok(Chain { name: name.to_owned(), rules: rules.unwrap_or_default(), ..Chain::default() })
    }

    /// A set that the table does not have is empty.
    fn elements(&self, set: &str) -> io::Result<Vec<SetElement>> {
        let batch = |message: Attributes| {
            let list = message.nested(NFTA_SET_ELEM_LIST_ELEMENTS).iter();
            Some(list.filter_map(|(_, item)| element(Attributes(item))).collect::<Vec<_>>())
        };
        let selector = text_attribute(NFTA_SET_ELEM_LIST_SET, set);
        let batches = if_exists(self.dump(libc::NFT_MSG_GETSETELEM, &selector, batch))?;
        Ok(batches.into_iter().flatten().flatten().collect())
    }

    /// The kernel dumps every table's chains, whichever table is asked for, so those of other tables are left out here.
    fn dump<T>(&self, kind: i32, selector: &[u8], parse: impl Fn(Attributes) -> Option<T>) -> io::Result<Vec<T>> {
        let header = [family_number(self.family), 0, 0, 0];
        let request = [&header, &text_attribute(OWNING_TABLE, &self.name)[..], selector].concat();
        self.netlink.dump_once(message(kind), &request, |payload| {
            let found = body(payload);
            if found.text(OWNING_TABLE)? == self.name { parse(found) } else { None }
        })
    }
}

pub fn text_attribute(kind: u16, text: &str) -> Vec<u8> {
    attribute(kind, format!("{text}\0").as_bytes())
}

fn message(kind: i32) -> u16 {
    (libc::NFNL_SUBSYS_NFTABLES << 8 | kind) as u16
}

pub fn body(payload: &[u8]) -> Attributes<'_> {
    Attributes(payload.get(HEADER_LENGTH..).unwrap_or_default())
}

fn chain(attributes: Attributes) -> Option<Chain> {
    let hook = attributes.nested(NFTA_CHAIN_HOOK);
    let base = hook.number(NFTA_HOOK_HOOKNUM).zip(hook.number(NFTA_HOOK_PRIORITY)).map(|(hook, priority)| BaseChain {
        hook: hook as u8,
        priority: priority as i32,
        is_nat: attributes.text(NFTA_CHAIN_TYPE).as_deref() == Some("nat"),
        policy_drops: attributes.number(NFTA_CHAIN_POLICY) == Some(libc::NF_DROP as u32),
    });
    let listed = |(kind, name)| c_text(name) + if kind == NFTA_DEVICE_PREFIX { "*" } else { "" };
    let mut devices: Vec<_> = hook.nested(NFTA_HOOK_DEVS).iter().map(listed).collect();
    devices.extend(hook.text(NFTA_HOOK_DEV).filter(|only| !devices.contains(only)));
    Some(Chain { name: attributes.text(NFTA_CHAIN_NAME)?, base, rules: Vec::new(), devices })
}

fn rule(attributes: Attributes) -> FirewallRule {
    let mut rule = FirewallRule {
        handle: attributes.array(NFTA_RULE_HANDLE).map(u64::from_be_bytes),
        comment: attributes.bytes(NFTA_RULE_USERDATA).and_then(comment),
        ..FirewallRule::default()
    };
    expressions::decompile(attributes.nested(NFTA_RULE_EXPRESSIONS), &mut rule);
    rule
}

fn set(attributes: Attributes) -> Option<NamedSet> {
    let has = |flags: i32| attributes.number(NFTA_SET_FLAGS).unwrap_or(0) & flags as u32 != 0;
    Some(NamedSet {
        name: attributes.text(NFTA_SET_NAME)?,
        has_intervals: has(libc::NFT_SET_INTERVAL),
        elements: Vec::new(),
        is_volatile: has(libc::NFT_SET_TIMEOUT | libc::NFT_SET_EVAL),
    })
}

/// The most elements that it may have. An inline set has just that many.
fn set_size(attributes: Attributes) -> Option<usize> {
    attributes.nested(NFTA_SET_DESC).number(NFTA_SET_DESC_SIZE).map(|size| size as usize)
}

fn element(attributes: Attributes) -> Option<SetElement> {
    let key = |kind| attributes.nested(kind).bytes(NFTA_DATA_VALUE).map(<[u8]>::to_vec);
    let flags = attributes.number(NFTA_SET_ELEM_FLAGS).unwrap_or(0);
    Some(SetElement {
        key: key(NFTA_SET_ELEM_KEY).or((flags & NFT_SET_ELEM_CATCHALL != 0).then(Vec::new))?,
        key_end: key(NFTA_SET_ELEM_KEY_END),
        ends_interval: flags & libc::NFT_SET_ELEM_INTERVAL_END as u32 != 0,
        verdict: expressions::verdict(attributes.nested(NFTA_SET_ELEM_DATA)),
        comment: attributes.bytes(NFTA_SET_ELEM_USERDATA).and_then(comment),
    })
}

/// User data is a list of type, length and value, in which type 0 is the comment.
fn comment(mut user_data: &[u8]) -> Option<String> {
    while let Some((&[kind, length], rest)) = user_data.split_first_chunk() {
        let (value, rest) = rest.split_at_checked(length.into())?;
        if kind == 0 {
            return Some(c_text(value));
        }
        user_data = rest;
    }
    None
}
