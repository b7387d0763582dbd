//! Reads nftables, which also holds the rules of iptables-nft.
//!
//! The attribute numbers are those of `linux/netfilter/nf_tables.h`. In every request, 1 is the table and 2 the object.

use std::{path::Path, sync::LazyLock};

use foldhash::HashMap;
use netlink_sys::protocols::NETLINK_NETFILTER;
use nix::libc;
use podpath_model::{
    BaseChain, Chain, FirewallBackend, FirewallRule, FirewallTable, NamedSet, SetElement, TableFamily,
};

use super::{Excerpt, expressions};
use crate::kernel::{
    Symbols,
    netlink::{Attributes, Netlink, attribute, c_text},
};

/// Family, version and resource id.
const HEADER_LENGTH: usize = 4;
const IPTABLES_TABLES: [&str; 5] = ["filter", "nat", "mangle", "raw", "security"];

pub struct Nftables(Netlink);

impl Nftables {
    /// Any request would load the module, so none is made unless it is there.
    pub fn open_if_loaded() -> Option<Self> {
        static BUILT_IN: LazyLock<bool> = LazyLock::new(|| Symbols::get().has_function("nft_do_chain"));
        (Path::new("/sys/module/nf_tables").exists() || *BUILT_IN)
            .then(|| Netlink::open(NETLINK_NETFILTER).ok().map(Self))?
    }

    pub fn generation(&self) -> Option<u32> {
        self.0.get(message(libc::NFT_MSG_GETGEN), &[0; HEADER_LENGTH], |payload| body(payload).number(1)).ok()?
    }

    /// Those that see IP packets.
    pub fn tables(&self, excerpt: Option<Excerpt>) -> Vec<FirewallTable> {
        const DORMANT: u32 = 1;
        let awake = |payload: &[u8]| {
            Some((*payload.first()?, body(payload).text(1)?))
                .filter(|_| body(payload).number(2).unwrap_or(0) & DORMANT == 0)
        };
        let tables = self.0.dump(message(libc::NFT_MSG_GETTABLE), &[0; HEADER_LENGTH], awake).unwrap_or_default();
        tables.into_iter().filter_map(|(family, name)| Table { netlink: &self.0, family, name }.read(excerpt)).collect()
    }
}

struct Table<'a> {
    netlink: &'a Netlink,
    family: u8,
    name: String,
}

impl Table<'_> {
    fn read(self, excerpt: Option<Excerpt>) -> Option<FirewallTable> {
        let family = match i32::from(self.family) {
            libc::NFPROTO_IPV4 => TableFamily::Ip,
            libc::NFPROTO_IPV6 => TableFamily::Ip6,
            libc::NFPROTO_INET => TableFamily::Inet,
            _ => return None,
        };
        let (chains, mut sets) = match excerpt {
            None => (self.all_chains(), self.dump(libc::NFT_MSG_GETSET, None, set)),
            Some(Excerpt { chains, sets }) => {
                let chain = |&name: &&str| Chain {
                    name: name.to_owned(),
                    base: None,
                    rules: self.dump(libc::NFT_MSG_GETRULE, Some(name), |found| Some(rule(found))),
                };
                (
                    chains.iter().map(chain).collect(),
                    sets.iter().map(|&name| NamedSet { name: name.to_owned(), ..NamedSet::default() }).collect(),
                )
            }
        };
        for set in &mut sets {
            let elements = |list: Attributes| Some(list.nested(3).iter().filter_map(element).collect::<Vec<_>>());
            set.elements = self.dump(libc::NFT_MSG_GETSETELEM, Some(&set.name), elements).concat();
        }
        let has_iptables_names = IPTABLES_TABLES.contains(&&*self.name)
            && chains
                .iter()
                .filter(|chain: &&Chain| chain.base.is_some())
                .all(|chain| chain.name.chars().all(|letter| letter.is_ascii_uppercase()));
        let backend = if has_iptables_names && family != TableFamily::Inet {
            FirewallBackend::IptablesNft
        } else {
            FirewallBackend::Nftables
        };
        let chains = chains.into_iter().map(Into::into).collect();
        let sets = sets.into_iter().map(Into::into).collect();
        Some(FirewallTable { backend, family, name: self.name, chains, sets })
    }

    fn all_chains(&self) -> Vec<Chain> {
        let mut rules: HashMap<String, Vec<FirewallRule>> = HashMap::default();
        for (chain, rule) in self.dump(libc::NFT_MSG_GETRULE, None, |found| Some((found.text(2)?, rule(found)))) {
            rules.entry(chain).or_default().push(rule);
        }
        let mut chains = self.dump(libc::NFT_MSG_GETCHAIN, None, chain);
        chains.iter_mut().for_each(|chain| chain.rules = rules.remove(&chain.name).unwrap_or_default());
        chains
    }

    /// An object that does not exist is empty. Chains come from every table, whatever is asked.
    fn dump<T>(&self, kind: i32, object: Option<&str>, parse: impl Fn(Attributes) -> Option<T>) -> Vec<T> {
        let text = |kind, text: &str| attribute(kind, format!("{text}\0").as_bytes());
        let request =
            [vec![self.family, 0, 0, 0], text(1, &self.name), object.map(|name| text(2, name)).unwrap_or_default()]
                .concat();
        let parse_own = |payload: &[u8]| {
            Some(body(payload)).filter(|found| found.text(1).as_ref() == Some(&self.name)).and_then(&parse)
        };
        self.netlink.dump(message(kind), &request, parse_own).unwrap_or_default()
    }
}

fn message(kind: i32) -> u16 {
    (libc::NFNL_SUBSYS_NFTABLES << 8 | kind) as u16
}

fn body(payload: &[u8]) -> Attributes<'_> {
    Attributes(payload.get(HEADER_LENGTH..).unwrap_or_default())
}

fn chain(attributes: Attributes) -> Option<Chain> {
    let (hook, policy, kind) = (attributes.nested(4), attributes.number(5), attributes.text(7));
    let base = hook.number(1).zip(hook.number(2)).map(|(hook, priority)| BaseChain {
        hook: hook as u8,
        priority: priority as i32,
        is_nat: kind.as_deref() == Some("nat"),
        policy_drops: policy == Some(libc::NF_DROP as u32),
    });
    Some(Chain { name: attributes.text(3)?, base, rules: Vec::new() })
}

fn rule(attributes: Attributes) -> FirewallRule {
    let (handle, comment) = (attributes.array(3).map(u64::from_be_bytes), attributes.bytes(7).and_then(comment));
    let mut rule = FirewallRule { handle, comment, ..FirewallRule::default() };
    expressions::decompile(attributes.nested(4), &mut rule);
    rule
}

fn set(attributes: Attributes) -> Option<NamedSet> {
    let has_intervals = attributes.number(3).unwrap_or(0) & libc::NFT_SET_INTERVAL as u32 != 0;
    Some(NamedSet { name: attributes.text(2)?, has_intervals, elements: Vec::new() })
}

fn element((_, attributes): (u16, &[u8])) -> Option<SetElement> {
    let attributes = Attributes(attributes);
    let key = |kind| attributes.nested(kind).bytes(1).map(<[u8]>::to_vec);
    Some(SetElement {
        key: key(1)?,
        key_end: key(10),
        ends_interval: attributes.number(3).unwrap_or(0) & libc::NFT_SET_ELEM_INTERVAL_END as u32 != 0,
        verdict: expressions::verdict(attributes.nested(2)),
        comment: attributes.bytes(6).and_then(comment),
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
