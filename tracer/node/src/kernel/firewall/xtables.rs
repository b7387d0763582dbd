//! Reads legacy iptables. Asking for a table would create it, so only those that the kernel already lists are read.

use std::{fs, io, os::fd::AsRawFd};

use bytes::Buf;
use foldhash::HashMap;
use nix::{errno::Errno, libc};
use podpath_model::{
    Action, BaseChain, Chain, Condition, Field, FirewallBackend, FirewallRule, FirewallTable, NetfilterHook,
    TableFamily,
};
use socket2::{Domain, Socket, Type};

use super::extensions::{self, is_zero};
use crate::kernel::{
    error::{changed_while_read, if_exists, unknown_format},
    netlink::c_text,
};

const GET_INFO: i32 = 64;
const GET_ENTRIES: i32 = 65;
const NAME_LENGTH: usize = 32;
const HOOKS: usize = 5;
/// The size of `struct ipt_getinfo`.
const INFO_LENGTH: usize = 84;
/// The offset of the entries in `struct ipt_get_entries`.
const ENTRIES_START: usize = 40;
/// A match or target begins with its size, name and revision.
const EXTENSION_HEADER: usize = 32;
const VERDICT_DROP: i32 = -libc::NF_DROP - 1;
const VERDICT_ACCEPT: i32 = -libc::NF_ACCEPT - 1;
const VERDICT_RETURN: i32 = -libc::NF_REPEAT - 1;

/// What differs between IPv4 and IPv6, including the offsets of fields in `struct ipt_entry` and `struct ip6t_entry`.
#[derive(Debug, PartialEq, Eq)]
struct Family {
    listing: &'static str,
    domain: i32,
    level: i32,
    address_length: usize,
    protocol: usize,
    /// The byte of flags, which is followed by the byte that says which selectors are negated.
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

/// What `struct ipt_getinfo` says about a table.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Table {
    family: &'static Family,
    name: String,
    /// The offset of each hook's built-in chain, if the table has one.
    chain_offsets: [Option<usize>; HOOKS],
    /// The offset of each built-in chain's policy, and the number of entries. They are kept only to notice changes.
    policy_offsets: [u32; HOOKS],
    entry_count: u32,
    size: u32,
}

pub fn existing_tables() -> io::Result<Vec<Table>> {
    let mut tables = Vec::new();
    for family in &FAMILIES {
        for name in if_exists(fs::read_to_string(family.listing))?.unwrap_or_default().lines() {
            match family.get_option(GET_INFO, name.as_bytes(), INFO_LENGTH) {
                Ok(info) => tables.push(Table::from_info(family, &info)),
                // IPv6 is disabled, so its tables see no packets.
                Err(error) if error.raw_os_error() == Some(libc::EAFNOSUPPORT) => {}
                Err(error) => return Err(error),
            }
        }
    }
    Ok(tables)
}

impl Table {
    fn from_info(family: &'static Family, info: &[u8]) -> Self {
        let (name, mut info) = info.split_at(NAME_LENGTH);
        let valid_hooks = info.get_u32_ne();
        let chain_offsets = std::array::from_fn(|hook| {
            let offset = info.get_u32_ne() as usize;
            (valid_hooks & 1 << hook != 0).then_some(offset)
        });
        let policy_offsets = std::array::from_fn(|_| info.get_u32_ne());
        let entry_count = info.get_u32_ne();
        let size = info.get_u32_ne();
        Self { family, name: c_text(name), chain_offsets, policy_offsets, entry_count, size }
    }

    pub fn read(&self) -> io::Result<FirewallTable> {
        let mut request = self.name.clone().into_bytes();
        request.resize(NAME_LENGTH, 0);
        request.extend(self.size.to_ne_bytes());
        let answer = match self.family.get_option(GET_ENTRIES, &request, ENTRIES_START + self.size as usize) {
            // The table no longer has that size.
            Err(error) if error.raw_os_error() == Some(libc::EAGAIN) => return Err(changed_while_read()),
            answer => answer?,
        };
        let entries = self.family.entries(&answer[ENTRIES_START..]).ok_or_else(unknown_format)?;
        Ok(FirewallTable {
            backend: FirewallBackend::IptablesLegacy,
            family: if self.family.domain == libc::AF_INET { TableFamily::Ip } else { TableFamily::Ip6 },
            name: self.name.clone(),
            chains: self.chains(&entries).into_iter().map(Into::into).collect(),
            sets: Vec::new(),
        })
    }

    /// The built-in chain that starts at this offset.
    fn base_chain_at(&self, offset: usize) -> Option<BaseChain> {
        let hook = self.chain_offsets.iter().position(|start| *start == Some(offset))?;
        let priority = match &*self.name {
            "raw" => -300,
            "mangle" => -150,
            "security" => 50,
            _ => 0,
        };
        Some(BaseChain { hook: hook as u8, priority, is_nat: self.name == "nat", policy_drops: false })
    }

    fn chains(&self, entries: &[Entry]) -> Vec<Chain> {
        // A user chain begins with an entry whose ERROR target holds its name. Jumps lead to the entry after it.
        let heads = entries.iter().filter(|entry| entry.target.name == "ERROR");
        let names: HashMap<_, _> =
            heads.map(|head| (head.offset + head.bytes.len(), c_text(head.target.data))).collect();
        let mut chains: Vec<Chain> = Vec::new();
        for entry in entries.iter().filter(|entry| entry.target.name != "ERROR") {
            let base = self.base_chain_at(entry.offset);
            let name =
                base.map(|base| NetfilterHook::ip(base.hook).to_string()).or_else(|| names.get(&entry.offset).cloned());
            if let Some(name) = name {
                chains.push(Chain { name, base, ..Chain::default() });
            }
            if let Some(chain) = chains.last_mut() {
                chain.rules.push(self.family.rule(entry, &names));
            }
        }
        // The last entry of a built-in chain is its policy, and that of a user chain is a RETURN.
        for chain in &mut chains {
            let drops = chain.rules.pop().is_some_and(|last| last.actions == [Action::Drop]);
            if let Some(base) = &mut chain.base {
                base.policy_drops = drops;
            }
        }
        chains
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
    /// Calls `getsockopt`, which writes an answer of `length` bytes over the request.
    fn get_option(&self, option: i32, request: &[u8], length: usize) -> io::Result<Vec<u8>> {
        let socket = Socket::new(Domain::from(self.domain), Type::DGRAM, None)?;
        let mut buffer = request.to_vec();
        buffer.resize(length, 0);
        let mut length = libc::socklen_t::try_from(length).map_err(|_| unknown_format())?;
        // SAFETY: the kernel reads and writes no more than `length` bytes, which the buffer has.
        let status = unsafe {
            libc::getsockopt(socket.as_raw_fd(), self.level, option, buffer.as_mut_ptr().cast(), &raw mut length)
        };
        Errno::result(status)?;
        Ok(buffer)
    }

    /// Returns `None` unless the whole table is well-formed entries.
    fn entries<'a>(&self, table: &'a [u8]) -> Option<Vec<Entry<'a>>> {
        let mut entries = Vec::new();
        let mut offset = 0;
        while offset < table.len() {
            let entry = self.entry_at(table, offset)?;
            offset += entry.bytes.len();
            entries.push(entry);
        }
        Some(entries)
    }

    fn entry_at<'a>(&self, table: &'a [u8], offset: usize) -> Option<Entry<'a>> {
        let mut lengths = table.get(offset + self.target_offset..)?;
        let target_start = lengths.try_get_u16_ne().ok()?;
        let length = lengths.try_get_u16_ne().ok()?;
        let bytes = table[offset..].get(..length.into())?;
        let (head, target) = bytes.split_at_checked(target_start.into())?;
        Some(Entry { offset, bytes, matches: head.get(self.matches..)?, target: extensions_in(target).next()? })
    }

    fn rule(&self, entry: &Entry, chain_names: &HashMap<usize, String>) -> FirewallRule {
        let size = self.address_length;
        let is_ipv6 = self.domain == libc::AF_INET6;
        // An entry begins with two addresses and their masks, and then two device names and their masks.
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
            if !is_zero(mask.unwrap_or(value)) {
                rule.conditions.push(Condition::equals(field, value, mask, inverted & inversion != 0));
            }
        }
        extensions_in(entry.matches).for_each(|found| extensions::add_match(&mut rule, &found.name, found.data));
        let Extension { name, revision, data } = &entry.target;
        let jump = if flags & self.goto_flag == 0 { Action::Jump } else { Action::Goto };
        // The standard target has no name. It holds a verdict, or the offset that it jumps to.
        rule.actions.extend(match (&data[..]).try_get_i32_ne().ok() {
            _ if !name.is_empty() => extensions::target(name, *revision, data),
            Some(VERDICT_DROP) => Some(Action::Drop),
            Some(VERDICT_ACCEPT) => Some(Action::Accept),
            Some(VERDICT_RETURN) => Some(Action::Return),
            offset => offset.and_then(|offset| chain_names.get(&offset.try_into().ok()?)).cloned().map(jump),
        });
        rule
    }
}

fn extensions_in(mut bytes: &[u8]) -> impl Iterator<Item = Extension<'_>> {
    std::iter::from_fn(move || {
        let length = bytes.get(..2)?.get_u16_ne();
        let (header, data) = bytes.split_off(..length.into())?.split_at_checked(EXTENSION_HEADER)?;
        Some(Extension { name: c_text(&header[2..EXTENSION_HEADER - 1]), revision: header[EXTENSION_HEADER - 1], data })
    })
}

#[cfg(test)]
mod tests {
    use proptest::{collection::vec, prelude::*};

    use super::*;

    proptest! {
        #![proptest_config(podpath_model::seeded!())]

        /// Zero bytes are frequent so that some lengths fit, and parsing gets past the first check.
        #[test]
        fn any_entry_that_parses_can_be_read_as_a_rule(bytes in vec(prop_oneof![Just(0), 0..=255u8], 0..2000)) {
            for family in &FAMILIES {
                let entries = (0..bytes.len()).filter_map(|offset| family.entry_at(&bytes, offset));
                for entry in entries {
                    let rule = family.rule(&entry, &HashMap::default());
                    prop_assert!(entry.bytes.len() >= family.matches + EXTENSION_HEADER && rule.actions.len() <= 1);
                }
            }
        }

        #[test]
        fn a_table_that_ends_inside_an_entry_is_refused(length in 0..=3 * 152usize) {
            let family = &FAMILIES[0];
            let mut entry = [0; 152];
            entry[family.target_offset..][..4].copy_from_slice(bytemuck::cast_slice(&[112u16, 152]));
            entry[family.matches..][..2].copy_from_slice(&40u16.to_ne_bytes());
            let count = family.entries(&entry.repeat(3)[..length]).map(|entries| entries.len());
            prop_assert_eq!(count, (length % 152 == 0).then_some(length / 152));
        }
    }
}
