//! Reads nftables, which also holds the rules of iptables-nft.

use std::{path::Path, sync::LazyLock};

use netlink_sys::protocols::NETLINK_NETFILTER;
use nix::libc;

use super::{
    FirewallRule, MapElement, Symbols, firewall,
    netlink::{Attributes, Netlink, attribute, c_text},
};

/// Attribute numbers, from `linux/netfilter/nf_tables.h`.
mod nfta {
    pub const TABLE_NAME: u16 = 1;
    pub const GEN_ID: u16 = 1;
    pub const RULE_TABLE: u16 = 1;
    pub const RULE_CHAIN: u16 = 2;
    pub const RULE_EXPRESSIONS: u16 = 4;
    pub const RULE_USERDATA: u16 = 7;
    pub const EXPR_NAME: u16 = 1;
    pub const EXPR_DATA: u16 = 2;
    pub const PAYLOAD_BASE: u16 = 2;
    pub const PAYLOAD_OFFSET: u16 = 3;
    pub const META_KEY: u16 = 2;
    pub const CMP_OP: u16 = 2;
    pub const CMP_DATA: u16 = 3;
    pub const MATCH_NAME: u16 = 1;
    pub const MATCH_INFO: u16 = 3;
    pub const DATA_VALUE: u16 = 1;
    pub const DATA_VERDICT: u16 = 2;
    pub const VERDICT_CHAIN: u16 = 2;
    pub const ELEM_LIST_TABLE: u16 = 1;
    pub const ELEM_LIST_SET: u16 = 2;
    pub const ELEM_LIST_ELEMENTS: u16 = 3;
    pub const ELEM_KEY: u16 = 1;
    pub const ELEM_DATA: u16 = 2;
    pub const ELEM_USERDATA: u16 = 6;
}

/// Family, version and resource id.
const HEADER_LENGTH: usize = 4;

pub struct Nftables(Netlink);

impl Nftables {
    /// Any request would load the module, so none is made unless it is there.
    pub fn open_if_loaded() -> Option<Self> {
        static BUILT_IN: LazyLock<bool> = LazyLock::new(|| Symbols::get().has_function("nft_do_chain"));
        (Path::new("/sys/module/nf_tables").exists() || *BUILT_IN)
            .then(|| Netlink::open(NETLINK_NETFILTER).ok().map(Self))?
    }

    pub fn generation(&self) -> Option<u32> {
        let parse = |payload: &[u8]| body(payload).array(nfta::GEN_ID).map(u32::from_be_bytes);
        self.0.get(message(libc::NFT_MSG_GETGEN), &[0; HEADER_LENGTH], parse).ok()?
    }

    pub fn rules(&self, chains: &[&str]) -> Vec<FirewallRule> {
        let in_chain =
            |chain| self.in_each_table(libc::NFT_MSG_GETRULE, nfta::RULE_TABLE, (nfta::RULE_CHAIN, chain), rule);
        chains.iter().copied().flat_map(in_chain).collect()
    }

    pub fn elements(&self, map: &str) -> Vec<MapElement> {
        let parse = |list: Attributes| {
            Some(list.nested(nfta::ELEM_LIST_ELEMENTS).iter().filter_map(element).collect::<Vec<_>>())
        };
        self.in_each_table(libc::NFT_MSG_GETSETELEM, nfta::ELEM_LIST_TABLE, (nfta::ELEM_LIST_SET, map), parse).concat()
    }

    /// Dumps the contents of a named object, from every table that has one.
    fn in_each_table<T>(
        &self,
        kind: i32,
        table_attribute: u16,
        (name_attribute, name): (u16, &str),
        parse: impl Fn(Attributes) -> Option<T>,
    ) -> Vec<T> {
        let table = |payload: &[u8]| Some((*payload.first()?, body(payload).bytes(nfta::TABLE_NAME)?.to_vec()));
        let tables = self.0.dump(message(libc::NFT_MSG_GETTABLE), &[0; HEADER_LENGTH], table).unwrap_or_default();
        let name = attribute(name_attribute, format!("{name}\0").as_bytes());
        let contents = |(family, table): (u8, Vec<u8>)| {
            let request = [&[family, 0, 0, 0], &attribute(table_attribute, &table)[..], &name].concat();
            self.0.dump(message(kind), &request, |payload| parse(body(payload))).unwrap_or_default()
        };
        tables.into_iter().flat_map(contents).collect()
    }
}

fn message(kind: i32) -> u16 {
    (libc::NFNL_SUBSYS_NFTABLES << 8 | kind) as u16
}

fn body(payload: &[u8]) -> Attributes<'_> {
    Attributes(payload.get(HEADER_LENGTH..).unwrap_or_default())
}

/// What the expression before a comparison put in the register.
#[derive(Clone, Copy)]
enum Loaded {
    /// At this offset of the IP header.
    Network(i32),
    Protocol,
    DstPort,
    Other,
}

fn rule(attributes: Attributes) -> Option<FirewallRule> {
    let comment = attributes.bytes(nfta::RULE_USERDATA).and_then(comment);
    let mut rule = FirewallRule { chain: attributes.text(nfta::RULE_CHAIN)?, comment, ..FirewallRule::default() };
    let mut loaded = Loaded::Other;
    for (_, expression) in attributes.nested(nfta::RULE_EXPRESSIONS).iter() {
        let expression = Attributes(expression);
        let data = expression.nested(nfta::EXPR_DATA);
        let number = |kind| data.array(kind).map(i32::from_be_bytes);
        let previous = std::mem::replace(&mut loaded, Loaded::Other);
        match expression.text(nfta::EXPR_NAME)?.as_str() {
            "payload" => match (number(nfta::PAYLOAD_BASE)?, number(nfta::PAYLOAD_OFFSET)?) {
                (libc::NFT_PAYLOAD_NETWORK_HEADER, offset) => loaded = Loaded::Network(offset),
                (libc::NFT_PAYLOAD_TRANSPORT_HEADER, 2) => loaded = Loaded::DstPort,
                _ => {}
            },
            "meta" if number(nfta::META_KEY) == Some(libc::NFT_META_L4PROTO) => loaded = Loaded::Protocol,
            "cmp" if number(nfta::CMP_OP) == Some(libc::NFT_CMP_EQ) => {
                let value = data.nested(nfta::CMP_DATA).bytes(nfta::DATA_VALUE)?;
                match (previous, value) {
                    (Loaded::Network(16), [_, _, _, _]) | (Loaded::Network(24), _) => {
                        rule.dst = firewall::address(value)
                    }
                    (Loaded::Protocol | Loaded::Network(6 | 9), &[protocol]) => rule.protocol = Some(protocol),
                    (Loaded::DstPort, &[high, low]) => rule.dst_port = Some(u16::from_be_bytes([high, low])),
                    _ => {}
                }
            }
            "match" => rule.add_match(&data.text(nfta::MATCH_NAME)?, data.bytes(nfta::MATCH_INFO)?),
            _ => {}
        }
    }
    Some(rule)
}

fn element((_, attributes): (u16, &[u8])) -> Option<MapElement> {
    let attributes = Attributes(attributes);
    Some(MapElement {
        key: attributes.nested(nfta::ELEM_KEY).bytes(nfta::DATA_VALUE)?.to_vec(),
        chain: attributes.nested(nfta::ELEM_DATA).nested(nfta::DATA_VERDICT).text(nfta::VERDICT_CHAIN),
        comment: attributes.bytes(nfta::ELEM_USERDATA).and_then(comment),
    })
}

/// User data is a list of type, length and value, in which type 0 is the comment.
fn comment(mut user_data: &[u8]) -> Option<String> {
    while let Some((&[kind, length], rest)) = user_data.split_first_chunk() {
        let (value, rest) = rest.split_at_checked(length.into())?;
        if kind == 0 {
            return Some(c_text(value));
        }
        user_data = rest;
    }
    None
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn sample(address: [u8; 4], port: u16) -> Vec<u8> {
        let expression = |name: &str, data: &[Vec<u8>]| {
            attribute(
                1,
                &[attribute(nfta::EXPR_NAME, name.as_bytes()), attribute(nfta::EXPR_DATA, &data.concat())].concat(),
            )
        };
        let number = |kind, value: i32| attribute(kind, &value.to_be_bytes());
        let load = |base, offset| {
            expression("payload", &[number(nfta::PAYLOAD_BASE, base), number(nfta::PAYLOAD_OFFSET, offset)])
        };
        let equals = |value: &[u8]| {
            expression(
                "cmp",
                &[number(nfta::CMP_OP, 0), attribute(nfta::CMP_DATA, &attribute(nfta::DATA_VALUE, value))],
            )
        };
        let expressions =
            [load(1, 12), equals(&[9; 4]), load(1, 16), equals(&address), load(2, 2), equals(&port.to_be_bytes())];
        [
            attribute(nfta::RULE_CHAIN, b"c\0"),
            attribute(nfta::RULE_EXPRESSIONS, &expressions.concat()),
            attribute(nfta::RULE_USERDATA, b"\x01\x01x\x00\x03hi\0"),
        ]
        .concat()
    }

    proptest! {
        #![proptest_config(crate::testing::seeded())]

        #[test]
        fn reads_the_destination_and_not_the_source(address: [u8; 4], port: u16) {
            let rule = rule(Attributes(&sample(address, port))).unwrap();
            prop_assert_eq!((rule.dst, rule.dst_port), (Some(address.into()), Some(port)));
            prop_assert_eq!(rule.comment.as_deref(), Some("hi"));
        }

        #[test]
        fn a_cut_rule_gives_no_wrong_field(length in 0..sample([0; 4], 0).len()) {
            let rule = rule(Attributes(&sample([1, 2, 3, 4], 80)[..length])).unwrap_or_default();
            prop_assert!(rule.dst.is_none_or(|dst| dst == std::net::IpAddr::from([1, 2, 3, 4])));
        }
    }
}
