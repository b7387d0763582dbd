//! Redacts a ruleset so that each rule matches the redacted packets that it matched before.

use std::{net::IpAddr, sync::Arc};

use ipnet::{IpNet, IpSubnets, Ipv4Subnets, Ipv6Subnets};
use podpath_model::*;

use super::{Redactor, words::DEVICE_PREFIXES};

type Range = (Vec<u8>, Vec<u8>);

/// A range of addresses is split into at most this many prefixes.
const MAX_PREFIXES: usize = 256;

/// What a field's value can reveal.
enum ValueKind {
    /// An address, or a prefix of one. A whole address has this many bytes.
    Address(usize),
    DeviceName,
    /// A port, a mark or the like, which is kept. It has this many bytes.
    Plain(usize),
    /// podpath does not know what it holds, so its value is removed.
    Opaque,
}

fn value_kind(field: &Field, family: TableFamily) -> ValueKind {
    match *field {
        Field::Network { offset: 12 | 16, length: ..=4 } if family != TableFamily::Ip6 => ValueKind::Address(4),
        Field::Network { offset: 8 | 24, length: ..=16 } if family != TableFamily::Ip => ValueKind::Address(16),
        Field::Network { offset: 6 | 9, length: 1 } | Field::Protocol | Field::Family => ValueKind::Plain(1),
        // The ports and TCP's flags. From the ninth byte on, a UDP packet has its payload.
        Field::Transport { offset: offset @ ..8, length: length @ ..=8 } if offset + length <= 8 => {
            ValueKind::Plain(length)
        }
        Field::Transport { offset: 13, length: 1 } => ValueKind::Plain(1),
        Field::Network { .. } | Field::Transport { .. } | Field::Other(_) => ValueKind::Opaque,
        Field::InName | Field::OutName | Field::InPortName | Field::OutPortName => ValueKind::DeviceName,
        Field::EtherType => ValueKind::Plain(2),
        Field::SocketUser | Field::SocketGroup => ValueKind::Plain(4),
        _ => ValueKind::Plain(4),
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
            name: self.identifier(&chain.name),
            base: chain.base,
            devices: chain.devices.iter().flat_map(|name| self.hooked_devices(name)).collect(),
            rules: chain.rules.iter().map(|rule| self.firewall_rule(rule, table.family)).collect(),
        };
        let mut chains: Vec<_> = table.chains.iter().map(|old| Arc::new(chain(old))).collect();
        chains.sort_unstable_by(|a, b| a.name.cmp(&b.name));
        FirewallTable { backend: table.backend, family: table.family, name: self.identifier(&table.name), chains, sets }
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
                return Condition::InSet { fields: self.fields(fields), set: self.identifier(set), negated: *negated };
            }
            Condition::Unknown(name) => return Condition::Unknown(self.identifier(name)),
        };
        let (mask, ranges) = match (value_kind(&field, family), &ranges[..]) {
            (ValueKind::Plain(_), _) => return condition.clone(),
            (ValueKind::Address(size), [(from, to)]) if from == to => {
                let is_prefix = |mask: &[u8]| {
                    address_from(&padded(mask, size, 0)).is_some_and(|mask| ipnet::ip_mask_to_prefix(mask).is_ok())
                };
                let Some(address) = address_from(&padded(from, size, 0)).filter(|_| mask.is_none_or(is_prefix)) else {
                    return self.without_values(&field);
                };
                let masks = padded(mask.unwrap_or_default(), from.len(), 0xff);
                let value: Vec<_> =
                    octets(self.addresses.ip(address)).into_iter().zip(masks).map(|(byte, mask)| byte & mask).collect();
                (mask.map(<[u8]>::to_vec), vec![(value.clone(), value)])
            }
            (ValueKind::Address(_), _) if mask.is_none() => {
                (None, ranges.iter().flat_map(|range| self.address_ranges(range)).collect())
            }
            (ValueKind::DeviceName, _) if mask.is_none() => (
                None,
                ranges.iter().flat_map(|(name, _)| self.device_names(name)).map(|name| (name.clone(), name)).collect(),
            ),
            _ => return self.without_values(&field),
        };
        Condition::Compare { field, mask, ranges, negated }
    }

    /// In place of a comparison whose values may be private and cannot be translated.
    fn without_values(&mut self, field: &Field) -> Condition {
        Condition::Unknown(if let Field::Other(name) = field { self.identifier(name) } else { "payload".to_owned() })
    }

    fn fields(&mut self, fields: &[Field]) -> Vec<Field> {
        let redact = |field: &Field| match field {
            Field::Other(name) => Field::Other(self.identifier(name)),
            _ => field.clone(),
        };
        fields.iter().map(redact).collect()
    }

    /// The order of addresses does not survive redaction, so a range is first split into prefixes.
    fn address_ranges(&mut self, (from, to): &Range) -> Vec<Range> {
        let prefixes: IpSubnets = match (address_from(from), address_from(to)) {
            (Some(IpAddr::V4(from)), Some(IpAddr::V4(to))) => Ipv4Subnets::new(from, to, 0).into(),
            (Some(IpAddr::V6(from)), Some(IpAddr::V6(to))) => Ipv6Subnets::new(from, to, 0).into(),
            _ => return Vec::new(),
        };
        let ends = |range: IpNet| (octets(range.network()), octets(range.broadcast()));
        prefixes.take(MAX_PREFIXES).map(|prefix| ends(self.addresses.range(prefix))).collect()
    }

    /// A whole name ends with a zero byte. A prefix has none, and becomes the names of the devices that have it.
    fn device_names(&mut self, name: &[u8]) -> Vec<Vec<u8>> {
        let text = String::from_utf8_lossy(name);
        let whole = match text.split_once('\0') {
            Some((whole, _)) => vec![whole.to_owned()],
            None if DEVICE_PREFIXES.contains(&&*text) => return vec![name.to_vec()],
            None => self.devices.iter().filter(|device| device.starts_with(&*text)).cloned().collect(),
        };
        whole.iter().map(|name| self.device(name).into_bytes()).map(|name| padded(&name, name.len() + 1, 0)).collect()
    }

    fn hooked_devices(&mut self, name: &str) -> Vec<String> {
        let Some(prefix) = name.strip_suffix('*') else { return vec![self.device(name)] };
        let whole: Vec<_> = self.devices.iter().filter(|device| device.starts_with(prefix)).cloned().collect();
        whole.iter().map(|name| self.device(name)).collect()
    }

    fn action(&mut self, action: &Action) -> Action {
        match action {
            Action::Jump(chain) => Action::Jump(self.identifier(chain)),
            Action::Goto(chain) => Action::Goto(self.identifier(chain)),
            Action::VerdictMap { fields, set } => {
                Action::VerdictMap { fields: self.fields(fields), set: self.identifier(set) }
            }
            &Action::Dnat { address, port } => {
                Action::Dnat { address: address.map(|address| self.addresses.ip(address)), port }
            }
            Action::Snat { address } => Action::Snat { address: address.map(|address| self.addresses.ip(address)) },
            Action::Final(name) => Action::Final(self.identifier(name)),
            Action::Accept
            | Action::Drop
            | Action::Reject
            | Action::Return
            | Action::RestoreMark
            | Action::Queue { .. }
            | Action::Tproxy { .. }
            | Action::Untrack
            | Action::Redirect { .. }
            | Action::SetMark { .. }
            | Action::SetConnectionMark { .. } => action.clone(),
        }
    }

    /// nftables gives an interval as two elements that are neighbours in order. Redaction changes the order, so each
    /// interval becomes elements that hold both their ends.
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
            let is_catch_all = element.key.is_empty();
            let keys =
                if is_catch_all { vec![Range::default()] } else { self.keys((&element.key, &last), fields, family) };
            new.extend(keys.into_iter().map(|(key, last)| SetElement {
                key_end: (last != key).then_some(last),
                key,
                ends_interval: false,
                verdict: verdict.clone(),
                comment: comment.clone(),
            }));
        }
        NamedSet { name: self.identifier(&set.name), has_intervals: false, elements: new, is_volatile: set.is_volatile }
    }

    fn keys(&mut self, (mut from, mut to): (&[u8], &[u8]), fields: &[Field], family: TableFamily) -> Vec<Range> {
        let mut keys = vec![Range::default()];
        for field in fields {
            let kind = value_kind(field, family);
            let align = if fields.len() > 1 { 4 } else { 1 };
            let length = match kind {
                ValueKind::Address(length) | ValueKind::Plain(length) => length.next_multiple_of(align),
                ValueKind::DeviceName => 16,
                // The analysis cannot match such a key anyway, and needs only the element's verdict.
                ValueKind::Opaque => return vec![Range::default()],
            };
            let Some((from, to)) = from.split_off(..length).zip(to.split_off(..length)) else { return Vec::new() };
            let parts = match kind {
                ValueKind::Address(_) => self.address_ranges(&(from.to_vec(), to.to_vec())),
                ValueKind::DeviceName => {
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
            keys = joined.take(MAX_PREFIXES).collect();
        }
        keys
    }
}

/// The big-endian number before this one.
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
