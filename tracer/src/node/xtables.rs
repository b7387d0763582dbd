//! Reads legacy iptables. Asking for a table creates it, so only those that the kernel already lists are read.

use std::{fs, os::fd::AsRawFd};

use nix::libc;
use socket2::{Domain, Socket, Type};

use super::{FirewallRule, firewall, netlink::c_text};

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
        target_offset: 88,
        matches: 112,
    },
    Family {
        listing: "/proc/thread-self/net/ip6_tables_names",
        domain: libc::AF_INET6,
        level: libc::IPPROTO_IPV6,
        address_length: 16,
        protocol: 128,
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
    /// Rules of built-in chains have an empty chain name.
    pub fn rules(&self) -> Vec<FirewallRule> {
        let size = &self.info[INFO_LENGTH - 4..];
        let length = ENTRIES_START + u32::from_ne_bytes(size.try_into().expect("four bytes")) as usize;
        let answer = self.family.ask(GET_ENTRIES, &[&self.info[..NAME_LENGTH], size].concat(), length);
        answer.map_or_else(Vec::new, |answer| self.family.parse(&answer[ENTRIES_START..]))
    }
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

    fn parse(&self, mut entries: &[u8]) -> Vec<FirewallRule> {
        let (mut rules, mut chain) = (Vec::new(), String::new());
        while let Some(entry) = number_at(entries, self.target_offset + 2)
            .filter(|&length| length >= self.matches)
            .and_then(|length| entries.split_off(..length))
        {
            let Some((matches, target)) =
                number_at(entry, self.target_offset).and_then(|at| entry.split_at_checked(at))
            else {
                break;
            };
            // A user chain begins with an entry whose ERROR target holds its name.
            if let Some((_, name)) = extensions(target).next().filter(|(name, _)| name == "ERROR") {
                chain = c_text(name);
                continue;
            }
            let field = |index: usize| &entry[index * self.address_length..][..self.address_length];
            let mut rule = FirewallRule {
                chain: chain.clone(),
                dst: firewall::address(field(1)).filter(|_| field(3).iter().all(|&mask| mask == 0xff)),
                protocol: number_at(entry, self.protocol)
                    .and_then(|protocol| protocol.try_into().ok())
                    .filter(|&protocol| protocol != 0),
                ..FirewallRule::default()
            };
            for (name, data) in extensions(matches.get(self.matches..).unwrap_or_default()) {
                rule.add_match(&name, data);
            }
            rules.push(rule);
        }
        rules
    }
}

fn number_at(bytes: &[u8], offset: usize) -> Option<usize> {
    Some(u16::from_ne_bytes(*bytes.get(offset..)?.first_chunk()?).into())
}

/// Each match's or target's name and data.
fn extensions(mut bytes: &[u8]) -> impl Iterator<Item = (String, &[u8])> {
    std::iter::from_fn(move || {
        let (header, data) = bytes.split_off(..number_at(bytes, 0)?)?.split_at_checked(EXTENSION_HEADER)?;
        Some((c_text(&header[2..EXTENSION_HEADER - 1]), data))
    })
}

#[cfg(test)]
mod tests {
    use proptest::{collection::vec, prelude::*};

    use super::*;

    proptest! {
        #![proptest_config(crate::testing::seeded())]

        /// Small bytes make lengths that fit, so the walk goes deep.
        #[test]
        fn any_bytes_give_a_bounded_number_of_rules(bytes in vec(prop_oneof![Just(0), 0..=255u8], 0..2000)) {
            for family in &FAMILIES {
                prop_assert!(family.parse(&bytes).len() <= bytes.len() / family.matches);
            }
        }
    }
}
