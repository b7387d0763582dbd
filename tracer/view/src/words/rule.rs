//! Prints a rule in the syntax of the tool that made it.

use podpath_analysis::NamedRule;
use podpath_model::{
    Action, Condition, Endpoint, Field, FirewallBackend, FirewallRule, Protocol, TableFamily, address_from,
};

/// "iptables-nft table filter, chain FORWARD -> KUBE-FORWARD".
pub fn place(rule: &NamedRule) -> String {
    let is_for_ip = !matches!(rule.family, TableFamily::Bridge | TableFamily::Netdev);
    let family = if is_for_ip { String::new() } else { format!("{} ", rule.family.name()) };
    format!("{} table {family}{}, chain {}", rule.backend, rule.table, rule.chains.join(" -> "))
}

/// "rule 3 `-p tcp -j DROP` (comment "x")", or "its policy, DROP".
pub fn name(named: &NamedRule) -> String {
    let Some((position, rule)) = &named.rule else { return "its policy, DROP".to_owned() };
    let comment = named.comment.as_ref().map(|comment| format!(" (comment \"{comment}\")")).unwrap_or_default();
    let is_nft = named.backend == FirewallBackend::Nftables;
    // nft lists and deletes rules by their handles, and iptables by their positions.
    let number = match rule.handle {
        Some(handle) if is_nft => format!("the rule with handle {handle}"),
        _ => format!("rule {position}"),
    };
    format!("{number} `{}`{comment}", Printer { named, is_nft }.rule(rule))
}

struct Printer<'a> {
    named: &'a NamedRule,
    is_nft: bool,
}

impl Printer<'_> {
    fn either(&self, nft: &str, iptables: &str) -> String {
        if self.is_nft { nft } else { iptables }.to_owned()
    }

    fn rule(&self, rule: &FirewallRule) -> String {
        // nft adds the test of the family by itself.
        let conditions = rule.conditions.iter().filter(|condition| {
            !matches!(condition, Condition::Compare { field: Field::Family | Field::EtherType, .. })
                || rule.conditions.len() == 1
        });
        let words: Vec<_> = conditions
            .map(|condition| self.condition(condition))
            .chain(rule.actions.iter().map(|action| self.action(action)))
            .collect();
        words.join(" ")
    }

    fn condition(&self, condition: &Condition) -> String {
        let (name, value, negated) = match condition {
            Condition::Unknown(name) => return self.either(&format!("{name} ..."), &format!("-m {name} ...")),
            Condition::InSet { fields, set, negated } if !self.is_nft => return ipset_match(fields, set, *negated),
            Condition::InSet { fields, set, negated } => (self.fields(fields), self.set(fields, set), *negated),
            Condition::Compare {
                field: field @ (Field::ConnectionState | Field::ConnectionStatus | Field::IptablesState),
                mask: Some(states),
                negated,
                ..
            } => (self.name(field), self.value(field, states, None), !negated),
            Condition::Compare { field: field @ Field::IsBridged, negated, .. } => {
                return format!("{}{}", if *negated { "! " } else { "" }, self.name(field));
            }
            Condition::Compare { field, mask, ranges, negated } => {
                let range = |(from, to): &(Vec<u8>, Vec<u8>)| match self.value(field, from, mask.as_deref()) {
                    first if from == to => first,
                    first => format!("{first}{}{}", self.either("-", ":"), self.value(field, to, None)),
                };
                (self.name(field), ranges.iter().map(range).collect::<Vec<_>>().join(","), *negated)
            }
        };
        if negated {
            self.either(&format!("{name} != {value}"), &format!("! {name} {value}"))
        } else {
            format!("{name} {value}")
        }
    }

    fn fields(&self, fields: &[Field]) -> String {
        fields.iter().map(|field| self.name(field)).collect::<Vec<_>>().join(" . ")
    }

    /// A small anonymous set by its elements, any other by its name.
    fn set(&self, fields: &[Field], name: &str) -> String {
        let anonymous = self.named.inline_sets.iter().find(|set| set.name == name);
        match (anonymous, fields) {
            (Some(set), [field]) => {
                let mut keys: Vec<_> = set.elements.iter().map(|element| &element.key).collect();
                keys.sort();
                format!(
                    "{{ {} }}",
                    keys.into_iter().map(|key| self.value(field, key, None)).collect::<Vec<_>>().join(", ")
                )
            }
            _ => format!("@{name}"),
        }
    }

    fn name(&self, field: &Field) -> String {
        match *field {
            Field::Network { offset: 12, length: ..=4 } => self.either("ip saddr", "-s"),
            Field::Network { offset: 16, length: ..=4 } => self.either("ip daddr", "-d"),
            Field::Network { offset: 8, length: 2.. } => self.either("ip6 saddr", "-s"),
            Field::Network { offset: 24, .. } => self.either("ip6 daddr", "-d"),
            Field::Protocol | Field::Network { offset: 6 | 9, length: 1 } => self.either("meta l4proto", "-p"),
            Field::Transport { offset: 0, length: 2 } => self.either("th sport", "--sport"),
            Field::Transport { offset: 2, length: 2 } => self.either("th dport", "--dport"),
            Field::Transport { offset: 13, length: 1 } => self.either("tcp flags", "--tcp-flags"),
            Field::Network { offset, length } => format!("@nh,{},{}", offset * 8, length * 8),
            Field::Transport { offset, length } => format!("@th,{},{}", offset * 8, length * 8),
            Field::Family => "meta nfproto".to_owned(),
            Field::Mark => self.either("meta mark", "--mark"),
            Field::InName => self.either("iifname", "-i"),
            Field::OutName => self.either("oifname", "-o"),
            Field::InIndex => "iif".to_owned(),
            Field::OutIndex => "oif".to_owned(),
            Field::ConnectionState | Field::IptablesState => self.either("ct state", "--ctstate"),
            Field::ConnectionStatus => "ct status".to_owned(),
            Field::EtherType => "ether type".to_owned(),
            Field::InPortName => "--physdev-in".to_owned(),
            Field::OutPortName => "--physdev-out".to_owned(),
            Field::IsBridged => "--physdev-is-bridged".to_owned(),
            Field::ConnectionMark => self.either("ct mark", "-m connmark --mark"),
            Field::AddressType { of_source: true } => self.either("fib saddr type", "--src-type"),
            Field::AddressType { of_source: false } => self.either("fib daddr type", "--dst-type"),
            Field::IngressAddressType => self.either("fib daddr . iif type", "--limit-iface-in --dst-type"),
            Field::SocketUser => self.either("meta skuid", "--uid-owner"),
            Field::SocketGroup => self.either("meta skgid", "--gid-owner"),
            Field::Other(ref name) => name.clone(),
        }
    }

    fn value(&self, field: &Field, bytes: &[u8], mask: Option<&[u8]>) -> String {
        let word = |bytes: &[u8]| bytes.try_into().map_or(0, u32::from_ne_bytes);
        let hex = |bytes: &[u8]| format!("0x{}", bytes.iter().map(|byte| format!("{byte:02x}")).collect::<String>());
        let cased = |text: String| if self.is_nft { text } else { text.to_uppercase() };
        match (field, bytes) {
            (Field::Protocol | Field::Network { offset: 6 | 9, length: 1 }, &[number]) => {
                Protocol::from_number(number.into())
                    .map_or(number.to_string(), |protocol| protocol.to_string().to_lowercase())
            }
            (Field::Network { offset: 12 | 16, length: ..=4 }, _) => prefix(bytes, mask, 4),
            (Field::Network { offset: 8 | 24, .. }, _) => prefix(bytes, mask, 16),
            (Field::Transport { .. }, &[high, low]) => u16::from_be_bytes([high, low]).to_string(),
            (Field::InName | Field::OutName | Field::InPortName | Field::OutPortName, _) => {
                let name = String::from_utf8_lossy(bytes);
                name.split_once('\0')
                    .map_or_else(|| format!("{name}{}", self.either("*", "+")), |(whole, _)| whole.to_owned())
            }
            (Field::ConnectionState | Field::ConnectionStatus | Field::IptablesState, _) => {
                let set = state_names(field).iter().filter(|(bit, _)| word(bytes) & bit != 0);
                cased(set.map(|&(_, name)| name).collect::<Vec<_>>().join(","))
            }
            (Field::AddressType { .. } | Field::IngressAddressType, _) if word(bytes) == 2 => cased("local".to_owned()),
            (Field::AddressType { .. }, _) if word(bytes) == 3 => cased("broadcast".to_owned()),
            (Field::AddressType { .. }, _) if word(bytes) == 5 => cased("multicast".to_owned()),
            (Field::Mark | Field::ConnectionMark, _) => {
                format!("{:#x}{}", word(bytes), mask.map(|mask| format!("/{:#x}", word(mask))).unwrap_or_default())
            }
            (Field::InIndex | Field::OutIndex | Field::SocketUser | Field::SocketGroup, _) => word(bytes).to_string(),
            _ => format!("{}{}", hex(bytes), mask.map(|mask| format!("/{}", hex(mask))).unwrap_or_default()),
        }
    }

    fn mark(&self, key: &str, target: &str, keep: u32, flip: u32) -> String {
        let value = match keep {
            0 => format!("{flip:#x}"),
            _ if keep == !flip => format!("{key} | {flip:#x}"),
            _ => format!("{key} & {keep:#x} ^ {flip:#x}"),
        };
        self.either(&format!("{key} set {value}"), &format!("-j {target} --set-xmark {flip:#x}/{:#x}", !keep))
    }

    fn action(&self, action: &Action) -> String {
        match action {
            Action::Accept => self.either("accept", "-j ACCEPT"),
            Action::Drop => self.either("drop", "-j DROP"),
            Action::Reject => self.either("reject", "-j REJECT"),
            Action::Return => self.either("return", "-j RETURN"),
            Action::Jump(chain) => format!("{} {chain}", self.either("jump", "-j")),
            Action::Goto(chain) => format!("{} {chain}", self.either("goto", "-g")),
            Action::VerdictMap { fields, set } => format!("{} vmap @{set}", self.fields(fields)),
            &Action::SetMark { keep, flip } => self.mark("meta mark", "MARK", keep, flip),
            &Action::SetConnectionMark { keep, flip } => self.mark("ct mark", "CONNMARK", keep, flip),
            Action::RestoreMark => self.either("meta mark set ct mark", "-j CONNMARK --restore-mark"),
            &Action::Dnat { address, port } => {
                let to = match (address, port) {
                    (Some(address), Some(port)) => Endpoint { address, port }.to_string(),
                    (address, _) => address.map_or("...".to_owned(), |address| address.to_string()),
                };
                format!("{} {to}", self.either("dnat to", "-j DNAT --to-destination"))
            }
            Action::Redirect { port: None } => self.either("redirect", "-j REDIRECT"),
            Action::Redirect { port: Some(port) } => {
                format!("{}{port}", self.either("redirect to :", "-j REDIRECT --to-ports "))
            }
            Action::Snat { address: None } => self.either("masquerade", "-j MASQUERADE"),
            Action::Snat { address: Some(address) } => {
                format!("{} {address}", self.either("snat to", "-j SNAT --to-source"))
            }
            &Action::Queue { number, bypass } => {
                let (flags, option) = if bypass { (" flags bypass", " --queue-bypass") } else { ("", "") };
                self.either(&format!("queue{flags} to {number}"), &format!("-j NFQUEUE --queue-num {number}{option}"))
            }
            Action::Tproxy { port } => format!("-j TPROXY --on-port {port}"),
            Action::Untrack => self.either("notrack", "-j NOTRACK"),
            Action::Final(name) => self.either(name, &format!("-j {name}")),
        }
    }
}

fn state_names(field: &Field) -> &'static [(u32, &'static str)] {
    match field {
        Field::ConnectionStatus => {
            &[(1, "expected"), (2, "seen-reply"), (4, "assured"), (8, "confirmed"), (16, "snat"), (32, "dnat")]
        }
        Field::IptablesState => &[
            (1, "invalid"),
            (8, "new"),
            (4, "related"),
            (2, "established"),
            (256, "untracked"),
            (64, "snat"),
            (128, "dnat"),
        ],
        _ => &[(1, "invalid"), (8, "new"), (4, "related"), (2, "established"), (64, "untracked")],
    }
}

fn ipset_match(fields: &[Field], set: &str, negated: bool) -> String {
    let direction = |field: &Field| match field {
        Field::Protocol => None,
        _ if [Field::src(false), Field::src(true), Field::SRC_PORT].contains(field) => Some("src"),
        _ => Some("dst"),
    };
    let directions: Vec<_> = fields.iter().filter_map(direction).collect();
    format!("-m set {}--match-set {set} {}", if negated { "! " } else { "" }, directions.join(","))
}

/// A prefix of whole bytes is compared without a mask, by loading only those bytes.
fn prefix(bytes: &[u8], mask: Option<&[u8]>, size: usize) -> String {
    let bits = mask.map_or(bytes.len() as u32 * 8, |mask| mask.iter().map(|byte| byte.count_ones()).sum());
    let mut padded = bytes.to_vec();
    padded.resize(size, 0);
    address_from(&padded).map(|address| format!("{address}/{bits}")).unwrap_or_default()
}
