//! Reads the ipsets that iptables rules test. The numbers are those of the kernel's `ip_set.h` and `xt_set.h`.

use std::{collections::BTreeMap, io, sync::Arc};

use foldhash::HashMap;
use ipnet::IpNet;
use netlink_packet_core::NLA_F_NET_BYTEORDER;
use netlink_sys::protocols::NETLINK_NETFILTER;
use nix::libc;
use podpath_model::{Chain, Condition, Field, NamedSet, Ruleset, SetElement, TableFamily, address_from, octets};

use super::{
    extensions::is_zero,
    nftables::{body, text_attribute},
};
use crate::kernel::{
    error::unknown_format,
    netlink::{Attributes, Netlink, attribute},
};

/// A set that would take one read past this many members is left unread.
const MAX_MEMBERS: usize = 100_000;

const MATCH_NAME: &str = "set";
const PROTOCOL_VERSION: u8 = 7;
const CMD_LIST: u16 = 7;
const CMD_GET_BYINDEX: u16 = 15;
const FLAG_LIST_HEADER: u32 = 1 << 2;
const FLAG_NOMATCH: u32 = 1 << 2;

// The attributes of a message.
const ATTR_PROTOCOL: u16 = 1;
const ATTR_SETNAME: u16 = 2;
const ATTR_TYPENAME: u16 = 3;
const ATTR_FAMILY: u16 = 5;
const ATTR_FLAGS: u16 = 6;
const ATTR_DATA: u16 = 7;
const ATTR_ADT: u16 = 8;
const ATTR_INDEX: u16 = 11;
// Those of a set's header.
const ATTR_BITMASK: u16 = 12;
const ATTR_NETMASK: u16 = 20;
const ATTR_ELEMENTS: u16 = 24;
// Those of a member.
const ATTR_IP: u16 = 1;
const ATTR_CIDR: u16 = 3;
const ATTR_PORT: u16 = 4;
const ATTR_PROTO: u16 = 7;
const ATTR_CADT_FLAGS: u16 = 8;
const ATTR_IP2: u16 = 20;
const ATTR_CIDR2: u16 = 21;

/// `struct xt_set_info`. A rule knows its set only by index, and the set's type says which fields are looked up.
struct SetMatch {
    index: u16,
    dimensions: usize,
    /// Bit 0 negates the match. Bit N makes dimension N use the source instead of the destination.
    flags: u8,
}

/// Holds a `set` match until [`with_ipsets`] replaces it. `None` if it also tests counters or has `--return-nomatch`.
pub fn pending_match(data: &[u8]) -> Option<Condition> {
    const RETURN_NOMATCH: u8 = 1 << 7;
    let (info @ [.., flags], options) = data.split_first_chunk::<4>()?;
    let is_plain = flags & RETURN_NOMATCH == 0 && is_zero(options);
    is_plain.then(|| Condition::equals(Field::Other(MATCH_NAME.to_owned()), info, None, false))
}

impl SetMatch {
    fn pending_in(condition: &Condition) -> Option<Self> {
        let Condition::Compare { field: Field::Other(name), ranges, .. } = condition else { return None };
        let &[first, second, dimensions, flags] = &ranges.first()?.0[..] else { return None };
        let index = u16::from_ne_bytes([first, second]);
        (name == MATCH_NAME).then_some(Self { index, dimensions: dimensions.into(), flags })
    }

    fn condition(&self, set: &Ipset) -> Condition {
        let is_ipv6 = set.family == TableFamily::Ip6;
        let mut fields = Vec::new();
        for (position, dimension) in set.dimensions.iter().enumerate() {
            let of_source = self.flags & (2 << position) != 0;
            match dimension {
                Dimension::Address => fields.push(if of_source { Field::src(is_ipv6) } else { Field::dst(is_ipv6) }),
                Dimension::Port => {
                    fields.extend([Field::Protocol, if of_source { Field::SRC_PORT } else { Field::DST_PORT }]);
                }
            }
        }
        Condition::InSet { fields, set: set.members.name.clone(), negated: self.flags & 1 != 0 }
    }
}

/// Gives the rules' `set` matches the ipsets of the calling thread's namespace, as they are now. A match whose set cannot
/// be read becomes unknown. Only such a match causes a request, and it needs the ipset module, so none is ever loaded.
pub fn with_ipsets(mut ruleset: Arc<Ruleset>) -> Arc<Ruleset> {
    let has_match = |chain: &Chain| {
        chain.rules.iter().flat_map(|rule| &rule.conditions).any(|condition| SetMatch::pending_in(condition).is_some())
    };
    if !ruleset.tables.iter().flat_map(|table| &table.chains).any(|chain| has_match(chain)) {
        return ruleset;
    }
    let mut sets: HashMap<u16, Option<Ipset>> = HashMap::default();
    let mut allowance = MAX_MEMBERS;
    for table in &mut Arc::make_mut(&mut ruleset).tables {
        let mut used = BTreeMap::new();
        let chains = table.chains.iter_mut().filter(|chain| has_match(chain));
        for condition in chains.flat_map(|chain| &mut Arc::make_mut(chain).rules).flat_map(|rule| &mut rule.conditions)
        {
            let Some(pending) = SetMatch::pending_in(condition) else { continue };
            let set = sets.entry(pending.index).or_insert_with(|| {
                let set = Ipset::read(pending.index, &mut allowance);
                set.inspect_err(|error| log::debug!("skipping ipset {}: {error}", pending.index)).ok()
            });
            *condition = match set {
                Some(set) if set.family == table.family && set.dimensions.len() <= pending.dimensions => {
                    used.insert(pending.index, set.members.clone());
                    pending.condition(set)
                }
                _ => Condition::Unknown(MATCH_NAME.to_owned()),
            };
        }
        table.sets.extend(used.into_values());
    }
    ruleset
}

#[derive(Clone, Copy, PartialEq)]
enum Dimension {
    /// An address or a prefix.
    Address,
    /// A protocol and a port.
    Port,
}

struct Ipset {
    family: TableFamily,
    dimensions: Vec<Dimension>,
    members: Arc<NamedSet>,
}

impl Ipset {
    /// Takes its members off `allowance`.
    fn read(index: u16, allowance: &mut usize) -> io::Result<Self> {
        let netlink = Netlink::open(NETLINK_NETFILTER)?;
        let by_index = request(&attribute(ATTR_INDEX | NLA_F_NET_BYTEORDER, &index.to_be_bytes()));
        let name = netlink.get(message(CMD_GET_BYINDEX), &by_index, |payload| body(payload).text(ATTR_SETNAME))?;
        let by_name = request(&text_attribute(ATTR_SETNAME, &name));
        let header_only = attribute(ATTR_FLAGS | NLA_F_NET_BYTEORDER, &FLAG_LIST_HEADER.to_be_bytes());
        let headers = netlink.dump(message(CMD_LIST), &[&by_name[..], &header_only].concat(), Header::parse)?;
        let header = headers.into_iter().next().ok_or_else(|| io::Error::other("podpath does not know its type"))?;
        *allowance = allowance.checked_sub(header.size).ok_or_else(|| io::Error::other("it has too many members"))?;

        let batch = |payload: &[u8]| {
            let members = body(payload).nested(ATTR_ADT).iter();
            Some(Vec::from_iter(members.map(|(_, member)| header.member(Attributes(member)))))
        };
        let batches = netlink.dump(message(CMD_LIST), &by_name, batch)?;
        let mut members: Vec<_> = batches.into_iter().flatten().collect::<Option<_>>().ok_or_else(unknown_format)?;
        // The kernel lists them in hash order, which would make equal sets differ.
        members.sort_unstable();
        let elements = if header.dimensions == [Dimension::Address] {
            without_exceptions(&members)
        } else if members.iter().any(|member| member.is_exception) {
            return Err(io::Error::other("it has nomatch members of several fields"));
        } else {
            members.into_iter().map(|member| element(member.first, member.last)).collect()
        };
        let members = Arc::new(NamedSet { name, elements, ..NamedSet::default() });
        Ok(Self { family: header.family, dimensions: header.dimensions, members })
    }
}

fn message(command: u16) -> u16 {
    (libc::NFNL_SUBSYS_IPSET as u16) << 8 | command
}

fn request(selector: &[u8]) -> Vec<u8> {
    [&[libc::AF_INET as u8, 0, 0, 0], &attribute(ATTR_PROTOCOL, &[PROTOCOL_VERSION])[..], selector].concat()
}

struct Header {
    family: TableFamily,
    dimensions: Vec<Dimension>,
    /// The length of the prefix that each member's address stands for.
    netmask: Option<u8>,
    size: usize,
}

/// The keys from `first` to `last`, in the layout of [`SetElement::key`].
#[derive(Default, PartialEq, Eq, PartialOrd, Ord)]
struct Member {
    first: Vec<u8>,
    last: Vec<u8>,
    /// It is marked `nomatch`.
    is_exception: bool,
}

impl Header {
    /// `None` unless it is a hash of addresses, prefixes and ports.
    fn parse(payload: &[u8]) -> Option<Self> {
        let dimension = |name| match name {
            "ip" | "net" => Some(Dimension::Address),
            "port" => Some(Dimension::Port),
            _ => None,
        };
        let message = body(payload);
        let settings = message.nested(ATTR_DATA);
        if settings.bytes(ATTR_BITMASK).is_some() {
            return None;
        }
        let type_name = message.text(ATTR_TYPENAME)?;
        let is_ipv6 = message.array(ATTR_FAMILY)? == [libc::NFPROTO_IPV6 as u8];
        Some(Self {
            family: if is_ipv6 { TableFamily::Ip6 } else { TableFamily::Ip },
            dimensions: type_name.strip_prefix("hash:")?.split(',').map(dimension).collect::<Option<_>>()?,
            netmask: settings.array(ATTR_NETMASK).map(u8::from_be_bytes),
            size: settings.number(ATTR_ELEMENTS)? as usize,
        })
    }

    fn member(&self, attributes: Attributes) -> Option<Member> {
        let is_exception = attributes.number(ATTR_CADT_FLAGS).unwrap_or(0) & FLAG_NOMATCH != 0;
        let mut member = Member { is_exception, ..Member::default() };
        let mut address_attributes = [(ATTR_IP, ATTR_CIDR), (ATTR_IP2, ATTR_CIDR2)].into_iter();
        for dimension in &self.dimensions {
            match dimension {
                Dimension::Address => {
                    let (address, length) = address_attributes.next()?;
                    let address = address_from(attributes.nested(address).iter().next()?.1)?;
                    let range = match attributes.array(length).map(u8::from_be_bytes).or(self.netmask) {
                        Some(length) => IpNet::new(address, length).ok()?,
                        None => IpNet::from(address),
                    };
                    member.first.extend(octets(range.network()));
                    member.last.extend(octets(range.broadcast()));
                }
                Dimension::Port => {
                    let [protocol] = attributes.array(ATTR_PROTO)?;
                    let [high, low] = attributes.array(ATTR_PORT)?;
                    let padded = [protocol, 0, 0, 0, high, low, 0, 0];
                    member.first.extend(padded);
                    member.last.extend(padded);
                }
            }
        }
        Some(member)
    }
}

fn element(first: Vec<u8>, last: Vec<u8>) -> SetElement {
    SetElement { key_end: (last != first).then_some(last), key: first, ..SetElement::default() }
}

/// The longest prefix that has an address decides, so each prefix loses the `nomatch` prefixes inside it.
fn without_exceptions(sorted: &[Member]) -> Vec<SetElement> {
    let number = |bytes: &[u8]| bytes.iter().fold(0, |number, &byte| number << 8 | u128::from(byte));
    let exceptions: Vec<_> = sorted.iter().filter(|member| member.is_exception).collect();
    let mut elements = Vec::new();
    for member in sorted.iter().filter(|member| !member.is_exception) {
        let bytes = |number: u128| number.to_be_bytes()[16 - member.first.len()..].to_vec();
        let start = exceptions.partition_point(|exception| exception.first < member.first);
        let end = exceptions.partition_point(|exception| exception.first <= member.last);
        // `None` once an exception has reached the very last address.
        let mut next = Some(number(&member.first));
        for exception in exceptions[start..end].iter().filter(|exception| exception.last <= member.last) {
            let Some(from) = next else { break };
            if from < number(&exception.first) {
                elements.push(element(bytes(from), bytes(number(&exception.first) - 1)));
            }
            next = number(&exception.last).checked_add(1).map(|after| after.max(from));
        }
        if let Some(from) = next.filter(|&from| from <= number(&member.last)) {
            elements.push(element(bytes(from), member.last.clone()));
        }
    }
    elements
}

#[cfg(test)]
mod tests {
    use proptest::{collection::btree_map, prelude::*};

    use super::*;

    fn prefix() -> impl Strategy<Value = (u8, u8)> {
        (any::<u8>(), 0..=8u8).prop_map(|(address, length)| {
            let host_bits = (0xff_u16 >> length) as u8;
            (address & !host_bits, address | host_bits)
        })
    }

    proptest! {
        #![proptest_config(podpath_model::seeded!())]

        #[test]
        fn the_longest_prefix_decides(prefixes in btree_map(prefix(), any::<bool>(), 0..12)) {
            let member = |(&(first, last), &is_exception)| Member { first: vec![first], last: vec![last], is_exception };
            let elements = without_exceptions(&Vec::from_iter(prefixes.iter().map(member)));
            for address in 0..=u8::MAX {
                let around = prefixes.iter().filter(|((first, last), _)| (first..=last).contains(&&address));
                let longest = around.min_by_key(|((first, last), _)| last - first);
                let has_it = |element: &SetElement| {
                    (element.key[0]..=element.key_end.as_ref().unwrap_or(&element.key)[0]).contains(&address)
                };
                prop_assert_eq!(elements.iter().any(has_it), longest.is_some_and(|(_, is_exception)| !is_exception));
            }
        }
    }
}
