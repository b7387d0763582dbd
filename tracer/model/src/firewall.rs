//! A namespace's netfilter rules, in one form for nftables and both kinds of iptables.

use std::{fmt, net::IpAddr, sync::Arc};

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Ruleset {
    pub tables: Vec<FirewallTable>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum FirewallBackend {
    Nftables,
    IptablesNft,
    IptablesLegacy,
}

impl fmt::Display for FirewallBackend {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(match self {
            Self::Nftables => "nftables",
            Self::IptablesNft => "iptables-nft",
            Self::IptablesLegacy => "iptables-legacy",
        })
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum TableFamily {
    Ip,
    Ip6,
    Inet,
    Bridge,
    Netdev,
}

impl TableFamily {
    /// As nft spells it.
    pub fn name(self) -> &'static str {
        match self {
            Self::Ip => "ip",
            Self::Ip6 => "ip6",
            Self::Inet => "inet",
            Self::Bridge => "bridge",
            Self::Netdev => "netdev",
        }
    }

    /// Whether such a table sees packets with this address.
    pub fn has(self, address: IpAddr) -> bool {
        self != if address.is_ipv4() { Self::Ip6 } else { Self::Ip }
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct FirewallTable {
    pub backend: FirewallBackend,
    pub family: TableFamily,
    pub name: String,
    /// Sorted by name. Successive rulesets share the chains and sets that did not change.
    pub chains: Vec<Arc<Chain>>,
    pub sets: Vec<Arc<NamedSet>>,
}

impl FirewallTable {
    pub fn chain(&self, name: &str) -> Option<&Chain> {
        self.chains.binary_search_by(|chain| (*chain.name).cmp(name)).ok().map(|index| &*self.chains[index])
    }

    pub fn set(&self, name: &str) -> Option<&NamedSet> {
        self.sets.iter().find(|set| set.name == name).map(|set| &**set)
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Chain {
    pub name: String,
    pub base: Option<BaseChain>,
    pub rules: Vec<FirewallRule>,
    /// Those that a base chain in the ingress or egress hook is attached to. A name that ends in `*` is a prefix.
    pub devices: Vec<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct BaseChain {
    pub hook: u8,
    pub priority: i32,
    pub is_nat: bool,
    pub policy_drops: bool,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct FirewallRule {
    /// nftables' number for it.
    pub handle: Option<u64>,
    pub conditions: Vec<Condition>,
    pub actions: Vec<Action>,
    pub comment: Option<String>,
}

impl FirewallRule {
    pub fn tests(&self, field: &Field) -> bool {
        self.conditions.iter().any(|condition| match condition {
            Condition::Compare { field: tested, .. } => tested == field,
            Condition::InSet { fields, .. } => fields.contains(field),
            Condition::Unknown(_) => false,
        })
    }

    pub fn accepts_by(&self, field: &Field) -> bool {
        self.actions == [Action::Accept] && self.tests(field)
    }

    /// The one value that it requires a field to have.
    pub fn exact(&self, field: &Field) -> Option<&[u8]> {
        self.conditions.iter().find_map(|condition| match condition {
            Condition::Compare { field: found, mask: None, ranges, negated: false } if found == field => {
                match &ranges[..] {
                    [(from, to)] if from == to => Some(&from[..]),
                    _ => None,
                }
            }
            _ => None,
        })
    }
}

/// Values have the bytes that nftables would have in a register.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Field {
    Network {
        offset: usize,
        length: usize,
    },
    Transport {
        offset: usize,
        length: usize,
    },
    Protocol,
    Family,
    Mark,
    InName,
    OutName,
    InIndex,
    OutIndex,
    ConnectionState,
    ConnectionMark,
    /// Whether the source or the destination is local, as an `RTN_` number.
    AddressType {
        of_source: bool,
    },
    /// The same for the destination, which is local only if the device that the packet came in by has it.
    IngressAddressType,
    EtherType,
    /// The bridge port that the packet came in by, for iptables' physdev match.
    InPortName,
    OutPortName,
    /// 1 if a bridge forwards the packet, and 0 if it is routed.
    IsBridged,
    /// Bits of [`connection_status`].
    ConnectionStatus,
    /// iptables' `--ctstate` where it names more than the plain states. It has bits of [`iptables_state`].
    IptablesState,
    /// The ids of the process that opened the socket. No probe reads them.
    SocketUser,
    SocketGroup,
    /// A field that podpath cannot work out for a packet.
    Other(String),
}

impl Field {
    pub const SRC_PORT: Self = Self::Transport { offset: 0, length: 2 };
    pub const DST_PORT: Self = Self::Transport { offset: 2, length: 2 };
    pub const TCP_FLAGS: Self = Self::Transport { offset: 13, length: 1 };

    pub const fn src(is_ipv6: bool) -> Self {
        if is_ipv6 { Self::Network { offset: 8, length: 16 } } else { Self::Network { offset: 12, length: 4 } }
    }

    pub const fn dst(is_ipv6: bool) -> Self {
        if is_ipv6 { Self::Network { offset: 24, length: 16 } } else { Self::Network { offset: 16, length: 4 } }
    }
}

/// Bits of [`Field::ConnectionState`].
pub mod connection_state {
    pub const INVALID: u32 = 1;
    pub const ESTABLISHED: u32 = 2;
    pub const RELATED: u32 = 4;
    pub const NEW: u32 = 8;
    pub const UNTRACKED: u32 = 64;
}

/// The bits of [`Field::ConnectionStatus`] that podpath knows.
pub mod connection_status {
    pub const SNAT: u32 = 1 << 4;
    pub const DNAT: u32 = 1 << 5;
}

/// The bits of [`Field::IptablesState`] beside the plain states, which are as in [`connection_state`].
pub mod iptables_state {
    pub const PLAIN: u32 = 0xf;
    pub const SNAT: u32 = 1 << 6;
    pub const DNAT: u32 = 1 << 7;
    pub const UNTRACKED: u32 = 1 << 8;
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Condition {
    /// The start of the masked field lies in one of the inclusive ranges.
    Compare {
        field: Field,
        mask: Option<Vec<u8>>,
        ranges: Vec<(Vec<u8>, Vec<u8>)>,
        negated: bool,
    },
    InSet {
        fields: Vec<Field>,
        set: String,
        negated: bool,
    },
    /// A match that podpath cannot work out, such as a rate limit.
    Unknown(String),
}

impl Condition {
    pub fn equals(field: Field, value: &[u8], mask: Option<&[u8]>, negated: bool) -> Self {
        let mask = mask.filter(|mask| mask.iter().any(|&byte| byte != 0xff)).map(<[u8]>::to_vec);
        Self::Compare { field, mask, ranges: vec![(value.to_vec(), value.to_vec())], negated }
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Action {
    Accept,
    Drop,
    Reject,
    Return,
    Jump(String),
    Goto(String),
    VerdictMap {
        fields: Vec<Field>,
        set: String,
    },
    /// The mark becomes `mark & keep ^ flip`.
    SetMark {
        keep: u32,
        flip: u32,
    },
    /// The same for the connection's mark.
    SetConnectionMark {
        keep: u32,
        flip: u32,
    },
    /// The connection's mark is copied to the packet.
    RestoreMark,
    /// Each part is `None` unless the rule has one fixed value for it.
    Dnat {
        address: Option<IpAddr>,
        port: Option<u16>,
    },
    /// It ends the chain in some other way without dropping, as NETMAP does.
    Final(String),
    /// NAT to a socket in the same namespace, as a sidecar proxy sets up. `port` is `None` unless the rule names one port.
    Redirect {
        port: Option<u16>,
    },
    /// `address` is `None` for MASQUERADE, and for any SNAT in formats 1 and 2. SNAT to a pool is a [`Self::Final`].
    Snat {
        address: Option<IpAddr>,
    },
    /// A program in user space decides. With `bypass`, the packet passes while no program reads the queue.
    Queue {
        number: u16,
        bypass: bool,
    },
    /// iptables' TPROXY, which drops the packet unless a transparent socket listens on the port.
    Tproxy {
        port: u16,
    },
    /// NOTRACK.
    Untrack,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct NamedSet {
    pub name: String,
    pub has_intervals: bool,
    pub elements: Vec<SetElement>,
    /// Its elements expire or are added by packets, so they change while the rules do not.
    pub is_volatile: bool,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct SetElement {
    /// The fields one after the other, each padded to four bytes if there are several. Empty for the catch-all, `*`.
    pub key: Vec<u8>,
    /// For ranges of several fields.
    pub key_end: Option<Vec<u8>>,
    /// It is the first value past an interval.
    pub ends_interval: bool,
    pub verdict: Option<Action>,
    pub comment: Option<String>,
}

pub fn octets(address: IpAddr) -> Vec<u8> {
    match address {
        IpAddr::V4(v4) => v4.octets().into(),
        IpAddr::V6(v6) => v6.octets().into(),
    }
}

/// An address of either family, from its bytes.
#[inline]
pub fn address_from(bytes: &[u8]) -> Option<IpAddr> {
    <[u8; 4]>::try_from(bytes).map(IpAddr::from).or_else(|_| <[u8; 16]>::try_from(bytes).map(IpAddr::from)).ok()
}
