//! Reads legacy iptables. Asking for a table creates it, so only those that the kernel already lists are read.

use std::{fs, os::fd::AsRawFd};

use foldhash::HashMap;
use nix::libc;
use podpath_model::{
    Action, BaseChain, Chain, Condition, Field, FirewallBackend, FirewallRule, FirewallTable, NetfilterHook,
    TableFamily,
};
use socket2::{Domain, Socket, Type};

use super::extensions;
use crate::kernel::netlink::c_text;

const GET_INFO: i32 = 64;
const GET_ENTRIES: i32 = 65;
const NAME_LENGTH: usize = 32;
const INFO_LENGTH: usize = 84;
const ENTRIES_START: usize = 40;
/// A match or target begins with its size, name and revision.
const EXTENSION_HEADER: usize = 32;

/// Where `ipt_entry` and `ip6t_entry` differ.
#[derive(Debug, PartialEq, Eq)]
struct Family {
    listing: &'static str,
    domain: i32,
    level: i32,
    address_length: usize,
    protocol: usize,
    /// The flags, which the inversions follow.
    flags: usize,
    goto_flag: u8,
    target_offset: usize,
    matches: usize,
}

static FAMILIES: [Family; 2] = [
    Family {
        listing: "/proc/thread-self/net/ip_tables_names",
        domain: libc::AF_INET,
        level: libc::IPPROTO_IP,
        address_length: 4,
        protocol: 80,
        flags: 82,
        goto_flag: 2,
        target_offset: 88,
        matches: 112,
    },
    Family {
        listing: "/proc/thread-self/net/ip6_tables_names",
        domain: libc::AF_INET6,
        level: libc::IPPROTO_IPV6,
        address_length: 16,
        protocol: 128,
        flags: 131,
        goto_flag: 4,
        target_offset: 140,
        matches: 168,
    },
];

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Table {
    family: &'static Family,
    /// `ipt_getinfo`: the name, the chains' offsets, the number of rules and their size.
    info: Vec<u8>,
}

pub fn existing_tables() -> Vec<Table> {
    let tables_of = |family: &'static Family| {
        let names = fs::read_to_string(family.listing).unwrap_or_default();
        let table = |name: &str| Some(Table { family, info: family.ask(GET_INFO, name.as_bytes(), INFO_LENGTH)? });
        names.lines().filter_map(table).collect::<Vec<_>>()
    };
    FAMILIES.iter().flat_map(tables_of).collect()
}

impl Table {
    pub fn read(&self) -> Option<FirewallTable> {
        let word = |index: usize| {
            u32::from_ne_bytes(std::array::from_fn(|byte| self.info[NAME_LENGTH + index * 4 + byte])) as usize
        };
        let size = &self.info[INFO_LENGTH - 4..];
        let answer =
            self.family.ask(GET_ENTRIES, &[&self.info[..NAME_LENGTH], size].concat(), ENTRIES_START + word(12))?;
        let name = c_text(&self.info[..NAME_LENGTH]);
        let priority = match &*name {
            "raw" => -300,
            "mangle" => -150,
            "security" => 50,
            _ => 0,
        };
        let base = |hook: usize| {
            (word(1 + hook), BaseChain { hook: hook as u8, priority, is_nat: name == "nat", policy_drops: false })
        };
        let bases: Vec<_> = (0..5).filter(|hook| word(0) & 1 << hook != 0).map(base).collect();
        let family = if self.family.domain == libc::AF_INET { TableFamily::Ip } else { TableFamily::Ip6 };
        let chains = self.family.chains(&answer[ENTRIES_START..], &bases).into_iter().map(Into::into).collect();
        Some(FirewallTable { backend: FirewallBackend::IptablesLegacy, family, name, chains, sets: Vec::new() })
    }
}

struct Entry<'a> {
    offset: usize,
    bytes: &'a [u8],
    matches: &'a [u8],
    target: Extension<'a>,
}

/// A match or a target.
struct Extension<'a> {
    name: String,
    revision: u8,
    data: &'a [u8],
}

impl Family {
    fn ask(&self, option: i32, request: &[u8], length: usize) -> Option<Vec<u8>> {
        let socket = Socket::new(Domain::from(self.domain), Type::DGRAM, None).ok()?;
        let mut buffer = request.to_vec();
        buffer.resize(length, 0);
        let mut length = libc::socklen_t::try_from(length).ok()?;
        // SAFETY: the kernel reads and writes no more than `length` bytes, which the buffer has.
        let status = unsafe {
            libc::getsockopt(socket.as_raw_fd(), self.level, option, buffer.as_mut_ptr().cast(), &raw mut length)
        };
        (status == 0).then_some(buffer)
    }

    fn entries<'a>(&self, table: &'a [u8]) -> impl Iterator<Item = Entry<'a>> {
        let mut next = 0;
        std::iter::from_fn(move || {
            let (offset, rest) = (next, table.get(next..)?);
            let bytes = rest.get(..number_at(rest, self.target_offset + 2)?)?;
            let (head, target) = bytes.split_at_checked(number_at(bytes, self.target_offset)?)?;
            let target = extensions_in(target).next()?;
            next += bytes.len();
            Some(Entry { offset, bytes, matches: head.get(self.matches..)?, target })
        })
    }

    /// `bases` are the built-in chains, with the offsets at which they start.
    fn chains(&self, table: &[u8], bases: &[(usize, BaseChain)]) -> Vec<Chain> {
        // A user chain begins with an entry whose ERROR target holds its name. Jumps lead to the entry after it.
        let heads = self.entries(table).filter(|entry| entry.target.name == "ERROR");
        let names: HashMap<_, _> =
            heads.map(|head| (head.offset + head.bytes.len(), c_text(head.target.data))).collect();
        let mut chains: Vec<Chain> = Vec::new();
        for entry in self.entries(table).filter(|entry| entry.target.name != "ERROR") {
            let base = bases.iter().find(|(start, _)| *start == entry.offset).map(|(_, base)| *base);
            let name =
                base.map(|base| NetfilterHook::ip(base.hook).to_string()).or_else(|| names.get(&entry.offset).cloned());
            chains.extend(name.map(|name| Chain { name, base, rules: Vec::new() }));
            chains.last_mut().into_iter().for_each(|chain| chain.rules.push(self.rule(&entry, &names)));
        }
        // The last entry of a chain is its policy, or its return.
        for chain in &mut chains {
            let drops = chain.rules.pop().is_some_and(|last| last.actions == [Action::Drop]);
            chain.base.iter_mut().for_each(|base| base.policy_drops = drops);
        }
        chains
    }

    fn rule(&self, entry: &Entry, chain_names: &HashMap<usize, String>) -> FirewallRule {
        let (size, is_ipv6) = (self.address_length, self.domain == libc::AF_INET6);
        let address = |index: usize| &entry.bytes[index * size..][..size];
        let device = |index: usize| &entry.bytes[4 * size + index * 16..][..16];
        let name_length = |index: usize| device(index + 2).iter().take_while(|&&mask| mask != 0).count();
        let protocol = &entry.bytes[self.protocol..][..1];
        let (flags, inverted) = (entry.bytes[self.flags], entry.bytes[self.flags + 1]);
        let selectors = [
            (Field::src(is_ipv6), address(0), Some(address(2)), 0x08),
            (Field::dst(is_ipv6), address(1), Some(address(3)), 0x10),
            (Field::InName, &device(0)[..name_length(0)], None, 0x01),
            (Field::OutName, &device(1)[..name_length(1)], None, 0x02),
            (Field::Protocol, protocol, None, 0x40),
        ];
        let mut rule = FirewallRule::default();
        for (field, value, mask, inversion) in selectors {
            if mask.unwrap_or(value).iter().any(|&byte| byte != 0) {
                rule.conditions.push(Condition::equals(field, value, mask, inverted & inversion != 0));
            }
        }
        extensions_in(entry.matches).for_each(|found| extensions::add_match(&mut rule, &found.name, found.data));
        let Extension { name, revision, data } = &entry.target;
        let jump = if flags & self.goto_flag == 0 { Action::Jump } else { Action::Goto };
        rule.actions.extend(match data.first_chunk().map(|verdict| i32::from_ne_bytes(*verdict)) {
            _ if !name.is_empty() => extensions::target(name, *revision, data),
            Some(-1) => Some(Action::Drop),
            Some(-2) => Some(Action::Accept),
            Some(-5) => Some(Action::Return),
            offset => offset.and_then(|offset| chain_names.get(&offset.try_into().ok()?)).cloned().map(jump),
        });
        rule
    }
}

fn number_at(bytes: &[u8], offset: usize) -> Option<usize> {
    Some(u16::from_ne_bytes(*bytes.get(offset..)?.first_chunk()?).into())
}

fn extensions_in(mut bytes: &[u8]) -> impl Iterator<Item = Extension<'_>> {
    std::iter::from_fn(move || {
        let (header, data) = bytes.split_off(..number_at(bytes, 0)?)?.split_at_checked(EXTENSION_HEADER)?;
        Some(Extension { name: c_text(&header[2..EXTENSION_HEADER - 1]), revision: header[EXTENSION_HEADER - 1], data })
    })
}

#[cfg(test)]
mod tests {
    use proptest::{collection::vec, prelude::*};

    use super::*;

    proptest! {
        #![proptest_config(podpath_model::seeded!())]

        /// Small bytes make lengths that fit, so the walk goes deep.
        #[test]
        fn any_bytes_give_a_bounded_number_of_rules(bytes in vec(prop_oneof![Just(0), 0..=255u8], 0..2000)) {
            for family in &FAMILIES {
                let rules: Vec<_> = family.entries(&bytes).map(|entry| family.rule(&entry, &HashMap::default())).collect();
                prop_assert!(rules.len() <= bytes.len() / family.matches);
            }
        }
    }
}
