//! Redacts a ruleset so that each rule matches the redacted packets that it matched before.

use std::net::IpAddr;

use ipnet::{IpNet, IpSubnets, Ipv4Subnets, Ipv6Subnets};
use podpath_model::*;

use super::{Redactor, words::DEVICE_STARTS};

type Range = (Vec<u8>, Vec<u8>);

/// A range that is no prefix falls into at most this many.
const MAX_PIECES: usize = 256;

enum Kind {
    /// With the length of a whole one.
    Address(usize),
    DeviceName,
    /// It says nothing about the cluster, and has this many bytes.
    Plain(usize),
    /// podpath has no value for it, and it can hold anything.
    Opaque,
}

fn kind(field: &Field, family: TableFamily) -> Kind {
    match *field {
        Field::Network { offset: 12 | 16, length: ..=4 } if family != TableFamily::Ip6 => Kind::Address(4),
        Field::Network { offset: 8 | 24, length: ..=16 } if family != TableFamily::Ip => Kind::Address(16),
        Field::Network { offset: 6 | 9, length: 1 } | Field::Protocol | Field::Family => Kind::Plain(1),
        Field::Transport { offset: offset @ ..14, length: length @ ..14 }
            if offset + length <= 14 && !(8..13).contains(&offset) =>
        {
            Kind::Plain(length)
        }
        Field::Network { .. } | Field::Transport { .. } | Field::Other(_) => Kind::Opaque,
        Field::InName | Field::OutName => Kind::DeviceName,
        _ => Kind::Plain(4),
    }
}

fn octets(address: IpAddr) -> Vec<u8> {
    match address {
        IpAddr::V4(v4) => v4.octets().into(),
        IpAddr::V6(v6) => v6.octets().into(),
    }
}

fn padded(bytes: &[u8], length: usize, filler: u8) -> Vec<u8> {
    bytes.iter().copied().chain(std::iter::repeat(filler)).take(length).collect()
}

impl Redactor {
    pub(super) fn ruleset(&mut self, ruleset: &Ruleset) -> Ruleset {
        Ruleset { tables: ruleset.tables.iter().map(|table| self.table(table)).collect() }
    }

    fn table(&mut self, table: &FirewallTable) -> FirewallTable {
        // A set's elements are bytes. Only the rules that use it say what they stand for.
        let rules = || table.chains.iter().flat_map(|chain| &chain.rules);
        let tested = rules().flat_map(|rule| &rule.conditions).filter_map(|condition| match condition {
            Condition::InSet { fields, set, .. } => Some((set, fields)),
            _ => None,
        });
        let mapped = rules().flat_map(|rule| &rule.actions).filter_map(|action| match action {
            Action::VerdictMap { fields, set } => Some((set, fields)),
            _ => None,
        });
        let layouts: foldhash::HashMap<_, _> = tested.chain(mapped).collect();
        let sets = table
            .sets
            .iter()
            .filter_map(|set| Some(self.set(set, layouts.get(&set.name)?, table.family).into()))
            .collect();
        let mut chain = |chain: &Chain| Chain {
            name: self.text(&chain.name),
            base: chain.base,
            rules: chain.rules.iter().map(|rule| self.firewall_rule(rule, table.family)).collect(),
        };
        let mut chains: Vec<_> = table.chains.iter().map(|old| std::sync::Arc::new(chain(old))).collect();
        chains.sort_unstable_by(|a, b| a.name.cmp(&b.name));
        FirewallTable { backend: table.backend, family: table.family, name: self.text(&table.name), chains, sets }
    }

    fn firewall_rule(
        &mut self,
        FirewallRule { handle, conditions, actions, comment }: &FirewallRule,
        family: TableFamily,
    ) -> FirewallRule {
        FirewallRule {
            handle: *handle,
            conditions: conditions.iter().map(|condition| self.condition(condition, family)).collect(),
            actions: actions.iter().map(|action| self.action(action)).collect(),
            comment: comment.as_deref().map(|comment| self.text(comment)),
        }
    }

    fn condition(&mut self, condition: &Condition, family: TableFamily) -> Condition {
        let (field, mask, ranges, negated) = match condition {
            Condition::Compare { field, mask, ranges, negated } => (field.clone(), mask.as_deref(), ranges, *negated),
            Condition::InSet { fields, set, negated } => {
                return Condition::InSet { fields: fields.clone(), set: self.text(set), negated: *negated };
            }
            Condition::Unknown(_) => return condition.clone(),
        };
        let (mask, ranges) = match (kind(&field, family), &ranges[..]) {
            (Kind::Plain(_), _) => return condition.clone(),
            (Kind::Address(size), [(from, to)]) if from == to => {
                let is_prefix = |mask: &[u8]| {
                    address_from(&padded(mask, size, 0)).is_some_and(|mask| ipnet::ip_mask_to_prefix(mask).is_ok())
                };
                let Some(address) = address_from(&padded(from, size, 0)).filter(|_| mask.is_none_or(is_prefix)) else {
                    return hidden(&field);
                };
                let masks = padded(mask.unwrap_or_default(), from.len(), 0xff);
                let value: Vec<_> =
                    octets(self.addresses.ip(address)).into_iter().zip(masks).map(|(byte, mask)| byte & mask).collect();
                (mask.map(<[u8]>::to_vec), vec![(value.clone(), value)])
            }
            (Kind::Address(_), _) if mask.is_none() => {
                (None, ranges.iter().flat_map(|range| self.address_ranges(range)).collect())
            }
            (Kind::DeviceName, _) if mask.is_none() => (
                None,
                ranges.iter().flat_map(|(name, _)| self.device_names(name)).map(|name| (name.clone(), name)).collect(),
            ),
            _ => return hidden(&field),
        };
        Condition::Compare { field, mask, ranges, negated }
    }

    fn address_ranges(&mut self, (from, to): &Range) -> Vec<Range> {
        let prefixes: IpSubnets = match (address_from(from), address_from(to)) {
            (Some(IpAddr::V4(from)), Some(IpAddr::V4(to))) => Ipv4Subnets::new(from, to, 0).into(),
            (Some(IpAddr::V6(from)), Some(IpAddr::V6(to))) => Ipv6Subnets::new(from, to, 0).into(),
            _ => return Vec::new(),
        };
        let ends = |range: IpNet| (octets(range.network()), octets(range.broadcast()));
        prefixes.take(MAX_PIECES).map(|prefix| ends(self.addresses.range(prefix))).collect()
    }

    /// A name ends with a zero. Without one it is a start, and becomes the devices that have it.
    fn device_names(&mut self, name: &[u8]) -> Vec<Vec<u8>> {
        let text = String::from_utf8_lossy(name);
        let whole = match text.split_once('\0') {
            Some((whole, _)) => vec![whole.to_owned()],
            None if DEVICE_STARTS.contains(&&*text) => return vec![name.to_vec()],
            None => self.devices.iter().filter(|device| device.starts_with(&*text)).cloned().collect(),
        };
        whole.iter().map(|name| self.device(name).into_bytes()).map(|name| padded(&name, name.len() + 1, 0)).collect()
    }

    fn action(&mut self, action: &Action) -> Action {
        match action {
            Action::Jump(chain) => Action::Jump(self.text(chain)),
            Action::Goto(chain) => Action::Goto(self.text(chain)),
            Action::VerdictMap { fields, set } => Action::VerdictMap { fields: fields.clone(), set: self.text(set) },
            &Action::Dnat { address, port } => {
                Action::Dnat { address: address.map(|address| self.addresses.ip(address)), port }
            }
            Action::Accept
            | Action::Drop
            | Action::Reject
            | Action::Return
            | Action::RestoreMark
            | Action::Final(_)
            | Action::Redirect { .. }
            | Action::SetMark { .. }
            | Action::SetConnectionMark { .. } => action.clone(),
        }
    }

    /// Intervals become ranges with two ends, since their order does not survive.
    fn set(&mut self, set: &NamedSet, fields: &[Field], family: TableFamily) -> NamedSet {
        let mut elements: Vec<_> = set.elements.iter().collect();
        let is_chained = set.has_intervals && fields.len() == 1;
        if is_chained {
            elements.sort_by_key(|element| (&element.key, !element.ends_interval));
        }
        let mut new = Vec::new();
        for (index, element) in elements.iter().enumerate().filter(|(_, element)| !element.ends_interval) {
            let last = match elements.get(index + 1) {
                Some(next) if is_chained => one_less(&next.key),
                None if is_chained => vec![0xff; element.key.len()],
                _ => element.key_end.clone().unwrap_or_else(|| element.key.clone()),
            };
            let verdict = element.verdict.as_ref().map(|verdict| self.action(verdict));
            let comment = element.comment.as_deref().map(|comment| self.text(comment));
            new.extend(self.keys((&element.key, &last), fields, family).into_iter().map(|(key, last)| SetElement {
                key_end: (last != key).then_some(last),
                key,
                ends_interval: false,
                verdict: verdict.clone(),
                comment: comment.clone(),
            }));
        }
        NamedSet { name: self.text(&set.name), has_intervals: false, elements: new }
    }

    fn keys(&mut self, (mut from, mut to): (&[u8], &[u8]), fields: &[Field], family: TableFamily) -> Vec<Range> {
        let mut keys = vec![Range::default()];
        for field in fields {
            let (kind, align) = (kind(field, family), if fields.len() > 1 { 4 } else { 1 });
            let length = match kind {
                Kind::Address(length) | Kind::Plain(length) => length.next_multiple_of(align),
                Kind::DeviceName => 16,
                // The element can then be any packet's, so only its verdict matters.
                Kind::Opaque => return vec![Range::default()],
            };
            let Some((from, to)) = from.split_off(..length).zip(to.split_off(..length)) else { return Vec::new() };
            let parts = match kind {
                Kind::Address(_) => self.address_ranges(&(from.to_vec(), to.to_vec())),
                Kind::DeviceName => {
                    let shared = from.iter().zip(to).take_while(|(from, to)| from == to).count();
                    let ends = |name: Vec<u8>| {
                        (padded(&name, 16, 0), padded(&name, 16, if name.ends_with(&[0]) { 0 } else { 0xff }))
                    };
                    self.device_names(&from[..shared]).into_iter().map(ends).collect()
                }
                _ => vec![(from.to_vec(), to.to_vec())],
            };
            let joined = keys.iter().flat_map(|(from, to)| {
                parts.iter().map(move |part| ([&from[..], &part.0].concat(), [&to[..], &part.1].concat()))
            });
            keys = joined.take(MAX_PIECES).collect();
        }
        keys
    }
}

fn hidden(field: &Field) -> Condition {
    Condition::Unknown(if let Field::Other(name) = field { name.clone() } else { "payload".to_owned() })
}

fn one_less(number: &[u8]) -> Vec<u8> {
    let mut less = number.to_vec();
    for byte in less.iter_mut().rev() {
        *byte = byte.wrapping_sub(1);
        if *byte != 0xff {
            break;
        }
    }
    less
}
