//! iptables' match and target extensions, which both of its back ends store as the same C structs.

use podpath_model::{Action, Condition, Field, FirewallRule, address_from};

use crate::kernel::netlink::c_text;

fn u16_at(data: &[u8], at: usize) -> Option<u16> {
    Some(u16::from_ne_bytes(*data.get(at..)?.first_chunk()?))
}

fn u32_at(data: &[u8], at: usize) -> Option<u32> {
    Some(u32::from_ne_bytes(*data.get(at..)?.first_chunk()?))
}

pub fn add_match(rule: &mut FirewallRule, name: &str, data: &[u8]) {
    match (name, conditions(name, data)) {
        ("comment", _) => {
            // Calico gives each rule its hash, and then its meaning.
            let earlier = rule.comment.take().map(|earlier| earlier + "; ").unwrap_or_default();
            rule.comment = Some(earlier + &c_text(data));
        }
        (_, Some(conditions)) => rule.conditions.extend(conditions),
        (_, None) => rule.conditions.push(Condition::Unknown(name.to_owned())),
    }
}

fn ports(field: Field, ranges: Vec<(u16, u16)>, negated: bool) -> Condition {
    let ranges =
        ranges.into_iter().map(|(from, to)| (from.to_be_bytes().to_vec(), to.to_be_bytes().to_vec())).collect();
    Condition::Compare { field, mask: None, ranges, negated }
}

fn any_state(states: u32, negated: bool) -> Condition {
    Condition::equals(Field::ConnectionState, &[0; 4], Some(&states.to_ne_bytes()), !negated)
}

fn conditions(name: &str, data: &[u8]) -> Option<Vec<Condition>> {
    Some(match name {
        "tcp" | "udp" => {
            let inverted = *data.get(if name == "tcp" { 11 } else { 8 })?;
            let mut conditions = Vec::new();
            for (index, field) in [Field::SRC_PORT, Field::DST_PORT].into_iter().enumerate() {
                let range = (u16_at(data, index * 4)?, u16_at(data, index * 4 + 2)?);
                conditions
                    .extend((range != (0, u16::MAX)).then(|| ports(field, vec![range], inverted & 1 << index != 0)));
            }
            if name == "tcp" && data[9] != 0 {
                conditions.push(Condition::equals(Field::TCP_FLAGS, &[data[10]], Some(&[data[9]]), inverted & 4 != 0));
            }
            conditions
        }
        "multiport" => {
            let field = [Field::SRC_PORT, Field::DST_PORT].into_iter().nth((*data.first()?).into())?;
            let (mut indices, mut ranges) = (0..usize::from(*data.get(1)?), Vec::new());
            while let Some(index) = indices.next() {
                let last = if *data.get(32 + index)? == 0 { index } else { indices.next()? };
                ranges.push((u16_at(data, 2 + index * 2)?, u16_at(data, 2 + last * 2)?));
            }
            vec![ports(field, ranges, *data.get(47)? != 0)]
        }
        "mark" => vec![Condition::equals(Field::Mark, data.get(..4)?, Some(data.get(4..8)?), *data.get(8)? != 0)],
        "state" => vec![any_state(u32_at(data, 0)?, false)],
        "conntrack" => {
            const BY_STATE: u16 = 1;
            const IS_ALIAS: u16 = 1 << 13;
            // Only the four plain states have the same bits as in nftables.
            let states = u16_at(data, 150).filter(|states| states & !0xf == 0)?;
            (u16_at(data, 146)? & !IS_ALIAS == BY_STATE).then_some(())?;
            vec![any_state(states.into(), u16_at(data, 148)? & BY_STATE != 0)]
        }
        "addrtype" => {
            const LOCAL: u16 = 1 << nix::libc::RTN_LOCAL;
            let flags = u32_at(data, 4).filter(|flags| flags & !3 == 0)?;
            let types = [(true, u16_at(data, 0)?, flags & 1), (false, u16_at(data, 2)?, flags & 2)];
            let is_local = |(of_source, wanted, inverted): (bool, u16, u32)| {
                let local = u32::from(nix::libc::RTN_LOCAL).to_ne_bytes();
                (wanted == LOCAL)
                    .then(|| Condition::equals(Field::AddressType { of_source }, &local, None, inverted != 0))
            };
            types.into_iter().filter(|(_, wanted, _)| *wanted != 0).map(is_local).collect::<Option<_>>()?
        }
        _ => return None,
    })
}

/// `None` for targets that let the packet go on unchanged.
pub fn target(name: &str, revision: u8, data: &[u8]) -> Option<Action> {
    match name {
        "REJECT" => Some(Action::Reject),
        "MARK" => Some(Action::SetMark { flip: u32_at(data, 0)?, keep: !u32_at(data, 4)? }),
        "CONNMARK" => match data.get(if revision < 2 { 12 } else { 14 })? {
            0 => Some(Action::SetConnectionMark { flip: u32_at(data, 0)?, keep: !u32_at(data, 4)? }),
            2 => Some(Action::RestoreMark),
            _ => None,
        },
        "DNAT" => dnat(revision, data),
        "REDIRECT" => Some(Action::Redirect { port: redirect_port(data) }),
        "SNAT" | "MASQUERADE" | "NETMAP" | "NFQUEUE" | "TPROXY" => Some(Action::Final(name.to_owned())),
        _ => None,
    }
}

/// Revision 0 has a count and then a range of IPv4 addresses. Later ones have a range with room for IPv6.
fn dnat(revision: u8, data: &[u8]) -> Option<Action> {
    let (start, size) = if revision == 0 { (8, 4) } else { (4, 16) };
    let only = |at: usize, size: usize| {
        let (from, to) = data.get(at..at + 2 * size)?.split_at(size);
        (from == to && from.iter().any(|&byte| byte != 0)).then_some(from)
    };
    let address =
        only(start, size).map(|bytes| if bytes[4..].iter().all(|&byte| byte == 0) { &bytes[..4] } else { bytes });
    let port = only(start + 2 * size, 2).and_then(<[u8]>::first_chunk).copied().map(u16::from_be_bytes);
    Some(Action::Dnat { address: address.and_then(address_from), port })
}

/// REDIRECT has one revision, whose struct is `nf_nat_range` for IPv6 and a shorter one for IPv4.
fn redirect_port(data: &[u8]) -> Option<u16> {
    const NF_NAT_RANGE_SIZE: usize = 40;
    let at = if data.len() >= NF_NAT_RANGE_SIZE { 36 } else { 16 };
    let first = u16_at(data, at)?;
    (first != 0 && u16_at(data, at + 2)? == first).then(|| u16::from_be(first))
}
