//! iptables' match and target extensions, which both of its back ends store as the same C structs.
//!
//! Each reader checks the length of its struct once, and then takes the fields in order.

use bytes::Buf;
use nix::libc;
use podpath_model::{Action, Condition, Field, FirewallRule, address_from, iptables_state};

use super::ipset;
use crate::kernel::netlink::c_text;

pub fn add_match(rule: &mut FirewallRule, name: &str, data: &[u8]) {
    if name == "comment" {
        // Calico gives each rule two comments: its hash, and then its meaning.
        let earlier = rule.comment.take().map(|earlier| earlier + "; ").unwrap_or_default();
        rule.comment = Some(earlier + &c_text(data));
        return;
    }
    let conditions = match name {
        "tcp" => tcp(data),
        "udp" => udp(data),
        "multiport" => multiport(data),
        "mark" => mark(data),
        "state" => state(data),
        "conntrack" => conntrack(data),
        "addrtype" => address_type(data),
        "owner" => socket_owner(data),
        "physdev" => bridge_ports(data),
        "set" => ipset::pending_match(data).map(|condition| vec![condition]),
        _ => None,
    };
    rule.conditions.extend(conditions.unwrap_or_else(|| vec![Condition::Unknown(name.to_owned())]));
}

fn in_ports(field: Field, ranges: &[(u16, u16)], negated: bool) -> Condition {
    let ranges = ranges.iter().map(|(from, to)| (from.to_be_bytes().to_vec(), to.to_be_bytes().to_vec())).collect();
    Condition::Compare { field, mask: None, ranges, negated }
}

/// The source and destination port ranges with which `struct xt_tcp` and `struct xt_udp` begin.
fn port_ranges(mut data: &[u8], inversions: u8) -> Vec<Condition> {
    const INVERT_SOURCE: u8 = 1;
    const INVERT_DESTINATION: u8 = 2;
    let mut conditions = Vec::new();
    for (field, inversion) in [(Field::SRC_PORT, INVERT_SOURCE), (Field::DST_PORT, INVERT_DESTINATION)] {
        let range = (data.get_u16_ne(), data.get_u16_ne());
        if range != (0, u16::MAX) {
            conditions.push(in_ports(field, &[range], inversions & inversion != 0));
        }
    }
    conditions
}

fn tcp(data: &[u8]) -> Option<Vec<Condition>> {
    const INVERT_FLAGS: u8 = 4;
    let (ports, rest) = data.split_at_checked(8)?;
    let &[_option, flag_mask, flags, inversions] = rest.first_chunk()?;
    let mut conditions = port_ranges(ports, inversions);
    if flag_mask != 0 {
        conditions.push(Condition::equals(
            Field::TCP_FLAGS,
            &[flags],
            Some(&[flag_mask]),
            inversions & INVERT_FLAGS != 0,
        ));
    }
    Some(conditions)
}

fn udp(data: &[u8]) -> Option<Vec<Condition>> {
    let (ports, rest) = data.split_at_checked(8)?;
    Some(port_ranges(ports, *rest.first()?))
}

/// `struct xt_multiport_v1`.
fn multiport(data: &[u8]) -> Option<Vec<Condition>> {
    const MAX_PORTS: usize = 15;
    let mut data = data.get(..48)?;
    let field = match data.get_u8() {
        0 => Field::SRC_PORT,
        1 => Field::DST_PORT,
        _ => return None,
    };
    let count = usize::from(data.get_u8());
    let ports: [u16; MAX_PORTS] = std::array::from_fn(|_| data.get_u16_ne());
    let starts_range: [bool; MAX_PORTS] = std::array::from_fn(|_| data.get_u8() != 0);
    let negated = data.get_u8() != 0;

    let mut entries = ports.get(..count)?.iter().zip(starts_range);
    let mut ranges = Vec::new();
    while let Some((&first, starts_range)) = entries.next() {
        let last = if starts_range { *entries.next()?.0 } else { first };
        ranges.push((first, last));
    }
    Some(vec![in_ports(field, &ranges, negated)])
}

/// `struct xt_mark_mtinfo1`.
fn mark(data: &[u8]) -> Option<Vec<Condition>> {
    let mut data = data.get(..9)?;
    let value = data.get_u32_ne().to_ne_bytes();
    let mask = data.get_u32_ne().to_ne_bytes();
    Some(vec![Condition::equals(Field::Mark, &value, Some(&mask), data.get_u8() != 0)])
}

/// `struct xt_owner_match_info`. Only single ids are understood.
fn socket_owner(data: &[u8]) -> Option<Vec<Condition>> {
    const USER: u8 = 1;
    const GROUP: u8 = 2;
    let mut data = data.get(..18)?;
    let ranges: [_; 2] = std::array::from_fn(|_| (data.get_u32_ne(), data.get_u32_ne()));
    let (tested, inversions) = (data.get_u8(), data.get_u8());
    if tested & !(USER | GROUP) != 0 {
        return None;
    }
    let ids = [(USER, Field::SocketUser), (GROUP, Field::SocketGroup)].into_iter().zip(ranges);
    ids.filter(|((bit, _), _)| tested & bit != 0)
        .map(|((bit, field), (first, last))| {
            (first == last).then(|| Condition::equals(field, &first.to_ne_bytes(), None, inversions & bit != 0))
        })
        .collect()
}

fn in_states(field: Field, states: u32, negated: bool) -> Condition {
    Condition::equals(field, &[0; 4], Some(&states.to_ne_bytes()), !negated)
}

fn state(mut data: &[u8]) -> Option<Vec<Condition>> {
    Some(vec![in_states(Field::ConnectionState, data.try_get_u32_ne().ok()?, false)])
}

/// `struct xt_conntrack_mtinfo3`. Only a match on the state alone is understood.
fn conntrack(data: &[u8]) -> Option<Vec<Condition>> {
    const MATCH_FLAGS_OFFSET: usize = 146;
    const XT_CONNTRACK_STATE: u16 = 1;
    const XT_CONNTRACK_STATE_ALIAS: u16 = 1 << 13;
    let mut data = data.get(MATCH_FLAGS_OFFSET..MATCH_FLAGS_OFFSET + 6)?;
    let match_flags = data.get_u16_ne();
    let inversions = data.get_u16_ne();
    let states = data.get_u16_ne();
    let is_on_state_alone = match_flags & !XT_CONNTRACK_STATE_ALIAS == XT_CONNTRACK_STATE;
    let field =
        if u32::from(states) & !iptables_state::PLAIN == 0 { Field::ConnectionState } else { Field::IptablesState };
    is_on_state_alone.then(|| vec![in_states(field, states.into(), inversions & XT_CONNTRACK_STATE != 0)])
}

/// `struct xt_physdev_info`.
fn bridge_ports(data: &[u8]) -> Option<Vec<Condition>> {
    const NAME_LENGTH: usize = 16;
    const IS_BRIDGED: u8 = 4;
    let (names, &[inversions, tests]) =
        data.split_at_checked(4 * NAME_LENGTH).and_then(|(names, rest)| Some((names, rest.first_chunk()?)))?;
    let mut conditions = Vec::new();
    let mut test = |bit: u8, field, value: &[u8], is_absence: bool| {
        if tests & bit != 0 {
            conditions.push(Condition::equals(field, value, None, (inversions & bit != 0) != is_absence));
        }
    };
    // Each side has a bit to compare its port's name, and one to ask whether it has a port at all.
    let sides = [(Field::InPortName, 1, 8), (Field::OutPortName, 2, 16)];
    for ((field, by_name, has_port), side) in sides.into_iter().zip(names.chunks(2 * NAME_LENGTH)) {
        let (name, mask) = side.split_at(NAME_LENGTH);
        test(by_name, field.clone(), &name[..mask.iter().take_while(|&&byte| byte != 0).count()], false);
        test(has_port, field, &[0], true);
    }
    test(IS_BRIDGED, Field::IsBridged, &[1], false);
    Some(conditions)
}

/// `struct xt_addrtype_info_v1`. Only a single one of these types is understood.
fn address_type(data: &[u8]) -> Option<Vec<Condition>> {
    const UNDERSTOOD: [u8; 3] = [libc::RTN_LOCAL, libc::RTN_BROADCAST, libc::RTN_MULTICAST];
    const INVERT_SOURCE: u32 = 1;
    const INVERT_DESTINATION: u32 = 2;
    const LIMIT_TO_INGRESS: u32 = 4;
    let mut data = data.get(..8)?;
    let source_types = data.get_u16_ne();
    let destination_types = data.get_u16_ne();
    let flags = data.get_u32_ne();
    let is_limited = flags & LIMIT_TO_INGRESS != 0;
    if flags & !(INVERT_SOURCE | INVERT_DESTINATION | LIMIT_TO_INGRESS) != 0 || is_limited && source_types != 0 {
        return None;
    }
    let mut conditions = Vec::new();
    for (of_source, types, inversion) in
        [(true, source_types, INVERT_SOURCE), (false, destination_types, INVERT_DESTINATION)]
    {
        if types != 0 {
            let kind = UNDERSTOOD.into_iter().find(|kind| types == 1 << kind)?;
            let value = u32::from(kind).to_ne_bytes();
            let field = if is_limited { Field::IngressAddressType } else { Field::AddressType { of_source } };
            conditions.push(Condition::equals(field, &value, None, flags & inversion != 0));
        }
    }
    Some(conditions)
}

/// Returns `None` for targets that let the packet go on unchanged.
pub fn target(name: &str, revision: u8, data: &[u8]) -> Option<Action> {
    const XT_CT_NOTRACK: u16 = 1;
    match name {
        "REJECT" => Some(Action::Reject),
        "MARK" => mark_change(data).map(|(keep, flip)| Action::SetMark { keep, flip }),
        "CONNMARK" => connection_mark(revision, data),
        "DNAT" => {
            let range = NatRange::of_revision(revision, data)?;
            Some(Action::Dnat { address: range.address.and_then(address_from), port: range.port })
        }
        "REDIRECT" => {
            // It has one revision, whose struct depends on the family. The one for IPv4 is too short to pass for the other.
            let range = NatRange::any_family(data).or_else(|| NatRange::ipv4_only(data))?;
            Some(Action::Redirect { port: range.port })
        }
        "SNAT" => Some(snat(NatRange::of_revision(revision, data)?.address, name)),
        "MASQUERADE" => Some(Action::Snat { address: None }),
        "NFQUEUE" => {
            let flags = data.get(4..6).filter(|_| revision >= 2).map_or(0, |mut flags| flags.get_u16_ne());
            Some(Action::Queue { number: data.get(..2)?.get_u16_ne(), bypass: flags & 1 != 0 })
        }
        // The port follows the mark, its mask and an address.
        "TPROXY" => {
            Some(Action::Tproxy { port: data.get(if revision == 0 { 12.. } else { 24.. })?.try_get_u16().ok()? })
        }
        "NOTRACK" => Some(Action::Untrack),
        "CT" => (data.get(..2)?.get_u16_ne() & XT_CT_NOTRACK != 0).then_some(Action::Untrack),
        "NETMAP" => Some(Action::Final(name.to_owned())),
        _ => None,
    }
}

/// SNAT without one fixed address keeps just its name, so that it is not taken for MASQUERADE.
pub fn snat(address: Option<&[u8]>, name: &str) -> Action {
    match address.and_then(address_from) {
        Some(address) => Action::Snat { address: Some(address) },
        None => Action::Final(name.to_owned()),
    }
}

/// The bits that are kept and those that are flipped, from the value and mask with which MARK and CONNMARK begin.
fn mark_change(data: &[u8]) -> Option<(u32, u32)> {
    let mut data = data.get(..8)?;
    let value = data.get_u32_ne();
    let mask = data.get_u32_ne();
    Some((!mask, value))
}

fn connection_mark(revision: u8, data: &[u8]) -> Option<Action> {
    const XT_CONNMARK_SET: u8 = 0;
    const XT_CONNMARK_RESTORE: u8 = 2;
    let mode_offset = if revision < 2 { 12 } else { 14 };
    match *data.get(mode_offset)? {
        XT_CONNMARK_SET => mark_change(data).map(|(keep, flip)| Action::SetConnectionMark { keep, flip }),
        XT_CONNMARK_RESTORE => Some(Action::RestoreMark),
        _ => None,
    }
}

/// Where a NAT target translates to. Each part is `None` unless the rule gives it exactly one value.
struct NatRange<'a> {
    address: Option<&'a [u8]>,
    port: Option<u16>,
}

impl<'a> NatRange<'a> {
    fn of_revision(revision: u8, data: &'a [u8]) -> Option<Self> {
        if revision == 0 { Self::ipv4_only(data) } else { Self::any_family(data) }
    }

    /// `struct nf_nat_ipv4_multi_range_compat`, which begins with a count and flags.
    fn ipv4_only(data: &'a [u8]) -> Option<Self> {
        Self::parse(data.get(8..)?, 4)
    }

    /// `struct nf_nat_range`, which begins with flags. An IPv4 address leaves the rest of its field zero.
    fn any_family(data: &'a [u8]) -> Option<Self> {
        let mut range = Self::parse(data.get(4..)?, 16)?;
        if let Some((ipv4, rest)) = range.address.map(|address| address.split_at(4))
            && is_zero(rest)
        {
            range.address = Some(ipv4);
        }
        Some(range)
    }

    fn parse(mut data: &'a [u8], address_length: usize) -> Option<Self> {
        let first_address = data.split_off(..address_length)?;
        let last_address = data.split_off(..address_length)?;
        let first_port = data.try_get_u16().ok()?;
        let last_port = data.try_get_u16().ok()?;
        Some(Self {
            address: (first_address == last_address && !is_zero(first_address)).then_some(first_address),
            port: (first_port == last_port && first_port != 0).then_some(first_port),
        })
    }
}

pub fn is_zero(bytes: &[u8]) -> bool {
    bytes.iter().all(|&byte| byte == 0)
}

#[cfg(test)]
mod tests {
    use proptest::{collection::vec, prelude::*, sample::select};

    use super::*;

    proptest! {
        #![proptest_config(podpath_model::seeded!())]

        /// `bytes` panics on a short read, so this holds each reader to its length check.
        #[test]
        fn a_match_is_unknown_exactly_until_its_struct_is_whole(
            (name, size) in select(&[("tcp", 12), ("udp", 9), ("multiport", 48), ("mark", 9), ("state", 4), ("addrtype", 8), ("physdev", 66)][..]),
            length in 0..80usize,
        ) {
            let mut rule = FirewallRule::default();
            add_match(&mut rule, name, &vec![0; length]);
            prop_assert_eq!(rule.conditions == [Condition::Unknown(name.to_owned())], length < size);
        }

        #[test]
        fn multiport_keeps_its_ranges_in_order(ranges in vec((any::<u16>(), any::<Option<u16>>()), 1..8), negated: bool) {
            let mut data = [0; 48];
            let mut count = 0;
            for &(first, last) in &ranges {
                data[32 + count] = last.is_some().into();
                for port in [first].into_iter().chain(last) {
                    data[2 + 2 * count..][..2].copy_from_slice(&port.to_ne_bytes());
                    count += 1;
                }
            }
            (data[0], data[1], data[47]) = (1, count as u8, negated.into());
            let expected: Vec<_> = ranges.iter().map(|&(first, last)| (first, last.unwrap_or(first))).collect();
            prop_assert_eq!(multiport(&data), Some(vec![in_ports(Field::DST_PORT, &expected, negated)]));
        }
    }
}
