//! Turns an nftables rule, which is a small program over registers, back into conditions and actions.
//!
//! The attribute numbers are those of `linux/netfilter/nf_tables.h`.

use nix::libc;
use podpath_model::{Action, Condition, Field, FirewallRule, address_from};

use super::extensions;
use crate::kernel::netlink::Attributes;

const DATA_VALUE: u16 = 1;
const DATA_VERDICT: u16 = 2;

/// What the expressions since the last comparison have loaded.
#[derive(Default)]
struct Registers {
    fields: Vec<Field>,
    /// The mask and the exclusive-or applied to the last field.
    bitwise: Option<(Vec<u8>, Vec<u8>)>,
    /// By register.
    constants: Vec<(u32, Vec<u8>)>,
}

impl Registers {
    fn constant(&self, register: Option<u32>) -> Option<&[u8]> {
        self.constants.iter().rfind(|(held_in, _)| Some(*held_in) == register).map(|(_, value)| &value[..])
    }

    /// What a store to `mark` keeps of it and flips.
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
        let name = expression.text(1).unwrap_or_default();
        if take(&name, expression.nested(2), &mut registers, rule).is_none() {
            rule.conditions.push(Condition::Unknown(name));
        }
    }
}

/// A verdict, from the attribute that holds it.
pub fn verdict(data: Attributes) -> Option<Action> {
    let verdict = data.nested(DATA_VERDICT);
    match verdict.number(1)? as i32 {
        libc::NF_DROP => Some(Action::Drop),
        libc::NF_ACCEPT => Some(Action::Accept),
        libc::NFT_RETURN => Some(Action::Return),
        libc::NFT_JUMP => verdict.text(2).map(Action::Jump),
        libc::NFT_GOTO => verdict.text(2).map(Action::Goto),
        _ => None,
    }
}

/// `None` if the expression is not understood.
fn take(name: &str, data: Attributes, registers: &mut Registers, rule: &mut FirewallRule) -> Option<()> {
    let value = |kind| data.nested(kind).bytes(DATA_VALUE);
    // An expression that loads has its destination register first. One that stores has none.
    let loads = data.number(1).is_some();
    match name {
        "payload" | "meta" | "ct" | "fib" | "numgen" | "hash" | "rt" | "exthdr" | "socket" if loads => {
            registers.fields.push(field(name, data).unwrap_or_else(|| Field::Other(name.to_owned())));
        }
        "meta" if data.number(2) == Some(libc::NFT_META_MARK as u32) => {
            let loaded = std::mem::take(registers);
            let restore = loaded.fields.contains(&Field::ConnectionMark).then_some(Action::RestoreMark);
            let set = loaded.change_of(&Field::Mark).map(|(keep, flip)| Action::SetMark { keep, flip });
            rule.actions.extend(set.or(restore));
        }
        "ct" if data.number(2) == Some(libc::NFT_CT_MARK as u32) => {
            let change = std::mem::take(registers).change_of(&Field::ConnectionMark);
            rule.actions.extend(change.map(|(keep, flip)| Action::SetConnectionMark { keep, flip }));
        }
        "nat" if data.number(1) == Some(libc::NFT_NAT_DNAT as u32) => {
            // A range has its ends in two registers.
            let only =
                |from, to| registers.constant(data.number(from)).filter(|_| data.number(from) == data.number(to));
            let port = only(5, 6).and_then(<[u8]>::first_chunk).copied().map(u16::from_be_bytes);
            rule.actions.push(Action::Dnat { address: only(3, 4).and_then(address_from), port });
        }
        "bitwise" => match value(4).zip(value(5)) {
            Some((mask, flip)) => registers.bitwise = Some((mask.to_vec(), flip.to_vec())),
            None => registers.fields.push(Field::Other(name.to_owned())),
        },
        "byteorder" => registers.fields.push(Field::Other(name.to_owned())),
        "cmp" | "range" => {
            let Registers { mut fields, bitwise, .. } = std::mem::take(registers);
            let (operation, operand) = (data.number(2)? as i32, value(3)?.to_vec());
            let (lowest, highest) = (vec![0; operand.len()], vec![0xff; operand.len()]);
            let (range, negated) = match operation {
                _ if name == "range" => ((operand, value(4)?.to_vec()), operation != 0),
                libc::NFT_CMP_EQ | libc::NFT_CMP_NEQ => ((operand.clone(), operand), operation == libc::NFT_CMP_NEQ),
                libc::NFT_CMP_LTE | libc::NFT_CMP_GT => ((lowest, operand), operation == libc::NFT_CMP_GT),
                _ => ((operand, highest), operation == libc::NFT_CMP_LT),
            };
            let mask = match bitwise {
                Some((_, flip)) if flip.iter().any(|&byte| byte != 0) => return None,
                bitwise => bitwise.map(|(mask, _)| mask),
            };
            rule.conditions.push(Condition::Compare { field: fields.pop()?, mask, ranges: vec![range], negated });
        }
        "lookup" => {
            let Registers { fields, bitwise: None, .. } = std::mem::take(registers) else { return None };
            let set = data.text(1)?;
            match data.number(3) {
                Some(0) => rule.actions.push(Action::VerdictMap { fields, set }),
                _ => rule.conditions.push(Condition::InSet {
                    fields,
                    set,
                    negated: data.number(5).unwrap_or(0) & 1 != 0,
                }),
            }
        }
        "immediate" if data.number(1) == Some(0) => rule.actions.extend(verdict(data.nested(2))),
        "immediate" => registers.constants.push((data.number(1)?, value(2)?.to_vec())),
        "reject" => rule.actions.push(Action::Reject),
        "redir" => {
            let port = registers.constant(data.number(1)).filter(|_| data.number(1) == data.number(2));
            let port = port.and_then(<[u8]>::first_chunk).copied().map(u16::from_be_bytes);
            rule.actions.push(Action::Redirect { port });
        }
        "nat" | "masq" | "queue" => rule.actions.push(Action::Final(name.to_owned())),
        "match" => extensions::add_match(rule, &data.text(1)?, data.bytes(3)?),
        "target" => rule.actions.extend(extensions::target(&data.text(1)?, data.number(2)? as u8, data.bytes(3)?)),
        "counter" | "log" | "notrack" | "objref" | "dynset" | "meta" | "ct" | "payload" => {
            *registers = Registers::default()
        }
        _ => return None,
    }
    Some(())
}

fn field(name: &str, data: Attributes) -> Option<Field> {
    const FIB_ADDRESS_TYPE: u32 = 3;
    Some(match (name, data.number(2)? as i32) {
        ("payload", base) => match (base, data.number(3)? as usize, data.number(4)? as usize) {
            (libc::NFT_PAYLOAD_NETWORK_HEADER, offset, length) => Field::Network { offset, length },
            (libc::NFT_PAYLOAD_TRANSPORT_HEADER, offset, length) => Field::Transport { offset, length },
            _ => return None,
        },
        ("meta", libc::NFT_META_L4PROTO) => Field::Protocol,
        ("meta", libc::NFT_META_NFPROTO) => Field::Family,
        ("meta", libc::NFT_META_MARK) => Field::Mark,
        ("meta", libc::NFT_META_IIFNAME) => Field::InName,
        ("meta", libc::NFT_META_OIFNAME) => Field::OutName,
        ("meta", libc::NFT_META_IIF) => Field::InIndex,
        ("meta", libc::NFT_META_OIF) => Field::OutIndex,
        ("ct", libc::NFT_CT_STATE) => Field::ConnectionState,
        ("ct", libc::NFT_CT_MARK) => Field::ConnectionMark,
        ("fib", result) if result as u32 == FIB_ADDRESS_TYPE => {
            Field::AddressType { of_source: data.number(3).filter(|flags| matches!(flags, 1 | 2))? == 1 }
        }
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
            attribute(1, &[attribute(1, name.as_bytes()), attribute(2, &data.concat())].concat())
        };
        let number = |kind, value: u32| attribute(kind, &value.to_be_bytes());
        let load = |base, offset, length| {
            expression("payload", &[number(1, 1), number(2, base), number(3, offset), number(4, length)])
        };
        let equals = |value: &[u8]| expression("cmp", &[number(2, 0), attribute(3, &attribute(DATA_VALUE, value))]);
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
