//! Routing rules and routes, and the steps of a decision as the kernel made them.

use std::{fmt, net::IpAddr, ops::RangeInclusive};

use ipnet::IpNet;

use super::{BufferId, IfIndex, NetnsId};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct TableId(pub u32);

impl TableId {
    pub const DEFAULT: Self = Self(253);
    pub const MAIN: Self = Self(254);
    pub const LOCAL: Self = Self(255);
}

/// As `ip route` spells it.
impl fmt::Display for TableId {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match *self {
            Self::DEFAULT => f.write_str("default"),
            Self::MAIN => f.write_str("main"),
            Self::LOCAL => f.write_str("local"),
            Self(number) => write!(f, "{number}"),
        }
    }
}

/// An `ip rule`. A selector that is `None` matches everything.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Rule {
    pub priority: u32,
    /// The zero-length prefix of the rule's family when it names no source.
    pub src: IpNet,
    pub dst: Option<IpNet>,
    /// The value and the mask.
    pub mark: Option<(u32, u32)>,
    pub ingress: Option<String>,
    pub protocol: Option<u8>,
    pub src_ports: Option<RangeInclusive<u16>>,
    pub dst_ports: Option<RangeInclusive<u16>>,
    /// It also selects by something that a packet does not show, such as a user or a bound device.
    pub has_other_selectors: bool,
    pub inverted: bool,
    /// Routes with a prefix this short or shorter are passed over.
    pub suppress_prefix: Option<u8>,
    pub action: RuleAction,
}

impl Rule {
    /// One that selects by source alone.
    pub fn new(priority: u32, src: IpNet, action: RuleAction) -> Self {
        Self {
            priority,
            src,
            dst: None,
            mark: None,
            ingress: None,
            protocol: None,
            src_ports: None,
            dst_ports: None,
            has_other_selectors: false,
            inverted: false,
            suppress_prefix: None,
            action,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum RuleAction {
    Lookup(TableId),
    Goto(u32),
    Continue,
    Reject(Rejection),
}

/// The kinds of rule and route that discard packets.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Rejection {
    Blackhole,
    Unreachable,
    Prohibit,
}

impl fmt::Display for Rejection {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(match self {
            Self::Blackhole => "blackhole",
            Self::Unreachable => "unreachable",
            Self::Prohibit => "prohibit",
        })
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Route {
    pub table: TableId,
    pub dst: IpNet,
    pub metric: u32,
    pub kind: RouteKind,
    /// Several for a multipath route.
    pub next_hops: Vec<NextHop>,
    /// What installed it, as an `RTPROT_` number. 0 if that is not known.
    pub protocol: u8,
    /// Its gateway is taken to be on the link, whatever the device's addresses are.
    pub is_onlink: bool,
}

/// Its priority, main selectors and action.
impl fmt::Display for Rule {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(
            f,
            "{} ({}from {}",
            self.priority,
            if self.inverted { "not " } else { "" },
            spell_prefix(self.src, "all")
        )?;
        self.dst.iter().try_for_each(|&dst| write!(f, " to {}", spell_prefix(dst, "all")))?;
        self.mark.iter().try_for_each(|(value, mask)| write!(f, " fwmark {value:#x}/{mask:#x}"))?;
        match self.action {
            RuleAction::Lookup(table) => write!(f, " lookup {table})"),
            RuleAction::Goto(target) => write!(f, " goto {target})"),
            RuleAction::Continue => f.write_str(" nop)"),
            RuleAction::Reject(rejection) => write!(f, " {rejection})"),
        }
    }
}

/// A range as `ip` spells it.
pub fn spell_prefix(range: IpNet, everything: &str) -> String {
    match range.prefix_len() {
        0 => everything.to_owned(),
        length if length == range.max_prefix_len() => range.addr().to_string(),
        _ => range.to_string(),
    }
}

impl Route {
    pub fn destination(&self) -> String {
        spell_prefix(self.dst, "default")
    }

    pub fn is_default(&self) -> bool {
        self.dst.prefix_len() == 0 && self.kind == RouteKind::Unicast
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum RouteKind {
    Unicast,
    Local,
    Throw,
    Reject(Rejection),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct NextHop {
    pub device: IfIndex,
    pub gateway: Option<IpAddr>,
}

/// What a route lookup was asked.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct RouteKey {
    pub src: IpAddr,
    pub dst: IpAddr,
    pub mark: u32,
    /// Loopback for a locally made packet.
    pub ingress: IfIndex,
}

#[derive(Clone, Debug)]
pub struct RouteStep {
    /// `None` when a socket looked the route up before it had a packet.
    pub buffer: Option<BufferId>,
    pub netns: Option<NetnsId>,
    pub key: RouteKey,
    pub action: RouteAction,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum RouteAction {
    /// A rule matched.
    Rule {
        priority: u32,
    },
    Lookup {
        table: TableId,
        result: LookupResult,
    },
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum LookupResult {
    Miss,
    Found(NextHop),
    Rejected(Rejection),
}
