//! Turns an nftables rule, which is a small program over registers, back into conditions and actions.

use bytes::Buf;
use nix::libc;
use podpath_model::{Action, Condition, Field, FirewallRule, address_from};

use super::{attributes::*, extensions};
use crate::kernel::netlink::Attributes;

const VERDICT_REGISTER: u32 = libc::NFT_REG_VERDICT as u32;

/// What the expressions since the last comparison have loaded.
#[derive(Default)]
struct Registers {
    fields: Vec<Field>,
    /// The mask and the exclusive-or applied to the last field.
    bitwise: Option<(Vec<u8>, Vec<u8>)>,
    /// Each constant, with the register that holds it.
    constants: Vec<(u32, Vec<u8>)>,
}

impl Registers {
    fn constant(&self, register: Option<u32>) -> Option<&[u8]> {
        self.constants.iter().rfind(|(held_in, _)| Some(*held_in) == register).map(|(_, value)| &value[..])
    }

    /// The value of a range whose ends are in these two registers, if it is a single value.
    fn single_value(&self, first: Option<u32>, last: Option<u32>) -> Option<&[u8]> {
        self.constant(first).filter(|_| first == last)
    }

    fn single_port(&self, first: Option<u32>, last: Option<u32>) -> Option<u16> {
        self.single_value(first, last)?.try_get_u16().ok()
    }

    /// For a store to `mark`: the bits of it that are kept, and those that are then flipped.
    fn change_of(&self, mark: &Field) -> Option<(u32, u32)> {
        let word = |bytes: &[u8]| Some(u32::from_ne_bytes(bytes.try_into().ok()?));
        match (&self.constants[..], &self.fields[..], &self.bitwise) {
            ([(_, constant)], ..) => Some((0, word(constant)?)),
            (_, [field], Some((keep, flip))) if field == mark => Some((word(keep)?, word(flip)?)),
            _ => None,
        }
    }
}

pub fn decompile(expressions: Attributes, rule: &mut FirewallRule) {
    let mut registers = Registers::default();
    for (_, expression) in expressions.iter() {
        let expression = Attributes(expression);
        let name = expression.text(NFTA_EXPR_NAME).unwrap_or_default();
        if apply(&name, expression.nested(NFTA_EXPR_DATA), &mut registers, rule).is_none() {
            rule.conditions.push(Condition::Unknown(name));
        }
    }
}

/// A verdict, from the attribute that holds it.
pub fn verdict(data: Attributes) -> Option<Action> {
    let verdict = data.nested(NFTA_DATA_VERDICT);
    match verdict.number(NFTA_VERDICT_CODE)? as i32 {
        libc::NF_DROP => Some(Action::Drop),
        libc::NF_ACCEPT => Some(Action::Accept),
        libc::NFT_RETURN => Some(Action::Return),
        libc::NFT_JUMP => verdict.text(NFTA_VERDICT_CHAIN).map(Action::Jump),
        libc::NFT_GOTO => verdict.text(NFTA_VERDICT_CHAIN).map(Action::Goto),
        _ => None,
    }
}

/// Adds one expression's effect to the registers or the rule. Returns `None` if the expression is not understood.
fn apply(name: &str, data: Attributes, registers: &mut Registers, rule: &mut FirewallRule) -> Option<()> {
    match name {
        _ if is_load(name, data) => {
            registers.fields.push(field(name, data).unwrap_or_else(|| Field::Other(name.to_owned())));
        }
        "meta" if data.number(NFTA_META_KEY) == Some(libc::NFT_META_MARK as u32) => {
            let loaded = std::mem::take(registers);
            let restore = loaded.fields.contains(&Field::ConnectionMark).then_some(Action::RestoreMark);
            let set = loaded.change_of(&Field::Mark).map(|(keep, flip)| Action::SetMark { keep, flip });
            rule.actions.extend(set.or(restore));
        }
        "ct" if data.number(NFTA_CT_KEY) == Some(libc::NFT_CT_MARK as u32) => {
            let change = std::mem::take(registers).change_of(&Field::ConnectionMark);
            rule.actions.extend(change.map(|(keep, flip)| Action::SetConnectionMark { keep, flip }));
        }
        "nat" if data.number(NFTA_NAT_TYPE) == Some(libc::NFT_NAT_DNAT as u32) => {
            let address =
                registers.single_value(data.number(NFTA_NAT_REG_ADDR_MIN), data.number(NFTA_NAT_REG_ADDR_MAX));
            let port = registers.single_port(data.number(NFTA_NAT_REG_PROTO_MIN), data.number(NFTA_NAT_REG_PROTO_MAX));
            rule.actions.push(Action::Dnat { address: address.and_then(address_from), port });
        }
        "redir" => {
            let port =
                registers.single_port(data.number(NFTA_REDIR_REG_PROTO_MIN), data.number(NFTA_REDIR_REG_PROTO_MAX));
            rule.actions.push(Action::Redirect { port });
        }
        "bitwise" => match value(data, NFTA_BITWISE_MASK).zip(value(data, NFTA_BITWISE_XOR)) {
            Some(mask_and_flip) => registers.bitwise = Some(mask_and_flip),
            None => registers.fields.push(Field::Other(name.to_owned())),
        },
        "byteorder" => registers.fields.push(Field::Other(name.to_owned())),
        // nft writes a range as one load and two comparisons. This is the second, which has the upper bound.
        "cmp" if registers.fields.is_empty() && data.number(NFTA_CMP_OP) == Some(libc::NFT_CMP_LTE as u32) => {
            let Condition::Compare { ranges, negated: false, .. } = rule.conditions.last_mut()? else { return None };
            let [(_, upper_bound)] = &mut ranges[..] else { return None };
            *upper_bound = value(data, NFTA_CMP_DATA)?.min(upper_bound.clone());
        }
        "cmp" | "range" => {
            let Registers { mut fields, bitwise, .. } = std::mem::take(registers);
            let (range, negated) = if name == "cmp" { cmp_bounds(data)? } else { range_bounds(data)? };
            let mask = match bitwise {
                Some((_, flip)) if flip.iter().any(|&byte| byte != 0) => return None,
                bitwise => bitwise.map(|(mask, _)| mask),
            };
            rule.conditions.push(Condition::Compare { field: fields.pop()?, mask, ranges: vec![range], negated });
        }
        "lookup" => {
            let Registers { fields, bitwise: None, .. } = std::mem::take(registers) else { return None };
            let set = data.text(NFTA_LOOKUP_SET)?;
            if data.number(NFTA_LOOKUP_DREG) == Some(VERDICT_REGISTER) {
                rule.actions.push(Action::VerdictMap { fields, set });
            } else {
                let negated = data.number(NFTA_LOOKUP_FLAGS).unwrap_or(0) & libc::NFT_LOOKUP_F_INV as u32 != 0;
                rule.conditions.push(Condition::InSet { fields, set, negated });
            }
        }
        "immediate" => match data.number(NFTA_IMMEDIATE_DREG)? {
            VERDICT_REGISTER => rule.actions.extend(verdict(data.nested(NFTA_IMMEDIATE_DATA))),
            register => registers.constants.push((register, value(data, NFTA_IMMEDIATE_DATA)?)),
        },
        "reject" => rule.actions.push(Action::Reject),
        "nat" => {
            let address =
                registers.single_value(data.number(NFTA_NAT_REG_ADDR_MIN), data.number(NFTA_NAT_REG_ADDR_MAX));
            rule.actions.push(extensions::snat(address, "snat"));
        }
        "masq" => rule.actions.push(Action::Snat { address: None }),
        "queue" => {
            let short = |kind| data.array(kind).map_or(0, u16::from_be_bytes);
            let bypass = short(NFTA_QUEUE_FLAGS) & libc::NFT_QUEUE_FLAG_BYPASS as u16 != 0;
            rule.actions.push(Action::Queue { number: short(NFTA_QUEUE_NUM), bypass });
        }
        "notrack" => rule.actions.push(Action::Untrack),
        // A meter, or a named limit or quota, lets only some packets on to the rest of the rule.
        "dynset" | "objref" if has_limit(name, data) => {
            *registers = Registers::default();
            rule.conditions.push(Condition::Unknown("limit".to_owned()));
        }
        "match" => extensions::add_match(rule, &data.text(NFTA_MATCH_NAME)?, data.bytes(NFTA_MATCH_INFO)?),
        "target" => {
            let revision = data.number(NFTA_TARGET_REV)? as u8;
            let action = extensions::target(&data.text(NFTA_TARGET_NAME)?, revision, data.bytes(NFTA_TARGET_INFO)?);
            rule.actions.extend(action);
        }
        "counter" | "log" | "objref" | "dynset" | "meta" | "ct" | "payload" => *registers = Registers::default(),
        _ => return None,
    }
    Some(())
}

fn has_limit(name: &str, data: Attributes) -> bool {
    /// A quota, a rate limit and a limit on connections.
    const LIMITING_OBJECTS: [u32; 3] = [2, 4, 5];
    if name == "objref" {
        return data.number(NFTA_OBJREF_IMM_TYPE).is_some_and(|kind| LIMITING_OBJECTS.contains(&kind));
    }
    let listed = data.nested(NFTA_DYNSET_EXPRESSIONS).iter().map(|(_, expression)| Attributes(expression));
    let mut names = listed.chain([data.nested(NFTA_DYNSET_EXPR)]).filter_map(|inner| inner.text(NFTA_EXPR_NAME));
    names.any(|name| name != "counter" && name != "last")
}

/// Whether the expression loads something into a register. Those that can also store have no destination when they do.
fn is_load(name: &str, data: Attributes) -> bool {
    let destination = match name {
        "payload" => NFTA_PAYLOAD_DREG,
        "meta" => NFTA_META_DREG,
        "ct" => NFTA_CT_DREG,
        "exthdr" => NFTA_EXTHDR_DREG,
        _ => return matches!(name, "fib" | "numgen" | "hash" | "rt" | "socket"),
    };
    data.number(destination).is_some()
}

fn value(data: Attributes, kind: u16) -> Option<Vec<u8>> {
    data.nested(kind).bytes(NFTA_DATA_VALUE).map(<[u8]>::to_vec)
}

/// The first and last value of an inclusive range.
type Bounds = (Vec<u8>, Vec<u8>);

/// A comparison as a range, and whether the value must lie outside it.
fn cmp_bounds(data: Attributes) -> Option<(Bounds, bool)> {
    let operation = data.number(NFTA_CMP_OP)? as i32;
    let operand = value(data, NFTA_CMP_DATA)?;
    let length = operand.len();
    Some(match operation {
        libc::NFT_CMP_EQ | libc::NFT_CMP_NEQ => ((operand.clone(), operand), operation == libc::NFT_CMP_NEQ),
        libc::NFT_CMP_LTE | libc::NFT_CMP_GT => ((vec![0; length], operand), operation == libc::NFT_CMP_GT),
        _ => ((operand, vec![0xff; length]), operation == libc::NFT_CMP_LT),
    })
}

fn range_bounds(data: Attributes) -> Option<(Bounds, bool)> {
    let bounds = (value(data, NFTA_RANGE_FROM_DATA)?, value(data, NFTA_RANGE_TO_DATA)?);
    Some((bounds, data.number(NFTA_RANGE_OP)? as i32 != libc::NFT_RANGE_EQ))
}

fn field(name: &str, data: Attributes) -> Option<Field> {
    const NFT_FIB_RESULT_ADDRTYPE: u32 = 3;
    const NFTA_FIB_F_SADDR: u32 = 1;
    const NFTA_FIB_F_DADDR: u32 = 2;
    const NFTA_FIB_F_IIF: u32 = 8;
    Some(match name {
        "payload" => {
            let offset = data.number(NFTA_PAYLOAD_OFFSET)? as usize;
            let length = data.number(NFTA_PAYLOAD_LEN)? as usize;
            match data.number(NFTA_PAYLOAD_BASE)? as i32 {
                libc::NFT_PAYLOAD_NETWORK_HEADER => Field::Network { offset, length },
                libc::NFT_PAYLOAD_TRANSPORT_HEADER => Field::Transport { offset, length },
                libc::NFT_PAYLOAD_LL_HEADER if (offset, length) == (12, 2) => Field::EtherType,
                _ => return None,
            }
        }
        "meta" => match data.number(NFTA_META_KEY)? as i32 {
            libc::NFT_META_L4PROTO => Field::Protocol,
            libc::NFT_META_NFPROTO => Field::Family,
            libc::NFT_META_PROTOCOL => Field::EtherType,
            libc::NFT_META_MARK => Field::Mark,
            libc::NFT_META_IIFNAME => Field::InName,
            libc::NFT_META_OIFNAME => Field::OutName,
            libc::NFT_META_IIF => Field::InIndex,
            libc::NFT_META_SKUID => Field::SocketUser,
            libc::NFT_META_SKGID => Field::SocketGroup,
            libc::NFT_META_OIF => Field::OutIndex,
            _ => return None,
        },
        "ct" => match data.number(NFTA_CT_KEY)? as i32 {
            libc::NFT_CT_STATE => Field::ConnectionState,
            libc::NFT_CT_STATUS => Field::ConnectionStatus,
            libc::NFT_CT_MARK => Field::ConnectionMark,
            _ => return None,
        },
        "fib" if data.number(NFTA_FIB_RESULT)? == NFT_FIB_RESULT_ADDRTYPE => match data.number(NFTA_FIB_FLAGS)? {
            NFTA_FIB_F_SADDR => Field::AddressType { of_source: true },
            NFTA_FIB_F_DADDR => Field::AddressType { of_source: false },
            flags if flags == NFTA_FIB_F_DADDR | NFTA_FIB_F_IIF => Field::IngressAddressType,
            _ => return None,
        },
        _ => return None,
    })
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::kernel::netlink::attribute;

    fn sample(address: [u8; 4], port: u16) -> Vec<u8> {
        let expression = |name: &str, data: &[Vec<u8>]| {
            attribute(
                1,
                &[attribute(NFTA_EXPR_NAME, name.as_bytes()), attribute(NFTA_EXPR_DATA, &data.concat())].concat(),
            )
        };
        let number = |kind, value: u32| attribute(kind, &value.to_be_bytes());
        let load = |base, offset, length| {
            let fields = [
                (NFTA_PAYLOAD_DREG, 1),
                (NFTA_PAYLOAD_BASE, base),
                (NFTA_PAYLOAD_OFFSET, offset),
                (NFTA_PAYLOAD_LEN, length),
            ];
            expression("payload", &fields.map(|(kind, value)| number(kind, value)))
        };
        let equals = |value: &[u8]| {
            expression("cmp", &[number(NFTA_CMP_OP, 0), attribute(NFTA_CMP_DATA, &attribute(NFTA_DATA_VALUE, value))])
        };
        [load(1, 12, 4), equals(&[9; 4]), load(1, 16, 4), equals(&address), load(2, 2, 2), equals(&port.to_be_bytes())]
            .concat()
    }

    fn rule(expressions: &[u8]) -> FirewallRule {
        let mut rule = FirewallRule::default();
        decompile(Attributes(expressions), &mut rule);
        rule
    }

    proptest! {
        #![proptest_config(podpath_model::seeded!())]

        #[test]
        fn each_comparison_gets_its_own_field(address: [u8; 4], port: u16) {
            let (rule, port) = (rule(&sample(address, port)), port.to_be_bytes());
            prop_assert_eq!(rule.exact(&Field::dst(false)), Some(&address[..]));
            prop_assert_eq!(rule.exact(&Field::DST_PORT), Some(&port[..]));
        }

        #[test]
        fn a_damaged_rule_gains_no_verdict(at in 0..sample([0; 4], 0).len(), byte: u8) {
            let mut expressions = sample([1, 2, 3, 4], 80);
            expressions[at] = byte;
            prop_assert_eq!(rule(&expressions).actions, []);
        }
    }
}
