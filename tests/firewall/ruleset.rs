//! What the random rulesets of all back ends share: where they are hooked, the values they test, and their labels.

use std::{
    collections::BTreeMap,
    net::{IpAddr, Ipv6Addr},
};

use anyhow::Result;
use fastrand::Rng;
use podpath_model::NetfilterHook;

use crate::{
    iptables,
    network::{HOSTS, LOCAL_SUBNET, OUT_DEVICES, REMOTE_SUBNET, run},
    nftables,
    packets::{DESTINATION_PORTS, SOURCE_PORTS},
};

pub const MARKS: [u32; 3] = [0x10, 0x4000, 0x4010];
/// Each table has this many. A chain jumps only to later ones, so there are no loops.
pub const USER_CHAINS: usize = 4;

#[derive(Clone, Copy, PartialEq)]
pub enum Backend {
    IptablesLegacy,
    IptablesNft,
    Nftables,
}

impl Backend {
    pub fn iptables_program(self, site: Site) -> Option<String> {
        let name = if site.is_ipv6 { "ip6tables" } else { "iptables" };
        match self {
            Self::IptablesLegacy => Some(format!("{name}-legacy")),
            Self::IptablesNft => Some(format!("{name}-nft")),
            Self::Nftables => None,
        }
    }
}

#[derive(Clone, Copy)]
pub struct Mix {
    pub backends: &'static [Backend],
    /// Some rules have matches that podpath cannot evaluate. None then sets a mark, since podpath assumes that a rule
    /// which only may have matched left the mark alone.
    pub has_opaque_matches: bool,
}

/// The hook and the address family that a seed tests.
#[derive(Clone, Copy)]
pub struct Site {
    pub hook: u8,
    pub is_ipv6: bool,
}

impl Site {
    pub fn hook_name(self) -> String {
        NetfilterHook::ip(self.hook).to_string()
    }

    pub fn address(self, subnet: u8, host: u8) -> IpAddr {
        if self.is_ipv6 {
            Ipv6Addr::new(0xfd00, 0, 0, 0, 0, 0, 0, u16::from_be_bytes([subnet, host])).into()
        } else {
            [10, 0, subnet, host].into()
        }
    }

    /// The prefix around an address that leaves its last `host_bits` free.
    pub fn prefix(self, subnet: u8, host: u8, host_bits: u32) -> String {
        let [subnet, host] = (u16::from_be_bytes([subnet, host]) >> host_bits << host_bits).to_be_bytes();
        let length = if self.is_ipv6 { 128 } else { 32 } - host_bits;
        format!("{}/{length}", self.address(subnet, host))
    }

    /// A rejection makes a packet of its own, which must not meet the rules under test.
    pub fn can_reject(self) -> bool {
        matches!(self.hook, NetfilterHook::INPUT | NetfilterHook::FORWARD)
    }
}

/// What it means when a rule's counter rises.
#[derive(Clone, Copy)]
pub enum Effect {
    Drops,
    AddsMarkBits(u32),
    ClearsMarkBits,
    /// The rule is the first of a base chain, and matches everything.
    Enters {
        priority: i32,
        policy_drops: bool,
    },
    Other,
}

pub struct RandomRuleset {
    /// The input that was given to nft and iptables-restore.
    pub text: String,
    /// By the comment of the rule or map element.
    pub effects: BTreeMap<String, Effect>,
}

impl RandomRuleset {
    /// Into the calling thread's namespace.
    pub fn load(random: &mut Rng, site: Site, mix: Mix) -> Result<Self> {
        let mut generator = Generator { random, site, mix, ipsets: Vec::new(), effects: BTreeMap::new() };
        let mut text = String::new();
        let mut backends = mix.backends.to_vec();
        // Among chains of equal priority, the order of loading decides which runs first.
        generator.random.shuffle(&mut backends);
        let mut loaded_ipsets = 0;
        for backend in backends {
            let (command, input) = match backend.iptables_program(site) {
                Some(program) => (format!("{program}-restore --wait"), iptables::tables(&mut generator)),
                None => ("nft -f -".to_owned(), nftables::table(&mut generator)),
            };
            let ipsets = generator.ipsets[loaded_ipsets..].concat();
            loaded_ipsets = generator.ipsets.len();
            run(&["ipset", "-exist", "restore"], &ipsets)?;
            run(&command.split(' ').collect::<Vec<_>>(), &input)?;
            text += &format!("# ipset restore\n{ipsets}# {command}\n{input}");
        }
        Ok(Self { text, effects: generator.effects })
    }
}

pub fn pick<T: Copy>(random: &mut Rng, choices: &[T]) -> T {
    choices[random.usize(..choices.len())]
}

/// Draws values that the test's packets often have, and often just miss.
pub struct Generator<'a> {
    pub random: &'a mut Rng,
    pub site: Site,
    pub mix: Mix,
    /// The input for `ipset restore` that makes each set.
    pub ipsets: Vec<String>,
    effects: BTreeMap<String, Effect>,
}

impl Generator<'_> {
    pub fn pick<T: Copy>(&mut self, choices: &[T]) -> T {
        pick(self.random, choices)
    }

    pub fn one_in(&mut self, count: u32) -> bool {
        self.random.u32(..count) == 0
    }

    /// A new comment, for a rule or map element that has this effect.
    pub fn label(&mut self, effect: Effect) -> String {
        let label = format!("rule{}", self.effects.len());
        self.effects.insert(label.clone(), effect);
        label
    }

    pub fn subnet(&mut self, of_source: bool) -> u8 {
        if of_source {
            self.pick(&[REMOTE_SUBNET, LOCAL_SUBNET])
        } else {
            self.pick(&[OUT_DEVICES[0].1, OUT_DEVICES[1].1, LOCAL_SUBNET])
        }
    }

    pub fn prefix(&mut self, of_source: bool) -> String {
        let subnet = self.subnet(of_source);
        let host = self.pick(&HOSTS);
        let host_bits = self.pick(&[0, 3, 7, 8, 9, 10]);
        self.site.prefix(subnet, host, host_bits)
    }

    /// Up to three ranges, in order, that do not overlap. Each is one port, or two with `separator` between them.
    pub fn port_ranges(&mut self, of_source: bool, separator: char) -> Vec<String> {
        let ports: &[u16] = if of_source { &SOURCE_PORTS } else { &DESTINATION_PORTS };
        let mut ranges = Vec::new();
        let mut first = self.random.usize(..ports.len());
        while first < ports.len() && ranges.len() < 3 {
            let last = self.random.usize(first..ports.len().min(first + 3));
            // This takes in some of the packets that start from a source port, and leaves out the later ones.
            let end = ports[last] + if of_source { 7 } else { 0 };
            ranges.push(if end == ports[first] {
                end.to_string()
            } else {
                format!("{}{separator}{end}", ports[first])
            });
            first = last + self.random.usize(1..3);
        }
        ranges
    }

    /// A value and the mask to compare it under.
    pub fn masked_mark(&mut self) -> (u32, u32) {
        let mask = self.pick(&MARKS);
        (self.pick(&[0, MARKS[0], MARKS[1]]) & mask, mask)
    }

    /// `position` is `None` in a base chain. The last user chain has nowhere to jump to.
    pub fn later_chain(&mut self, position: Option<usize>) -> Option<String> {
        let first = position.map_or(0, |position| position + 1);
        (first < USER_CHAINS).then(|| user_chain(self.random.usize(first..USER_CHAINS)))
    }
}

pub fn user_chain(position: usize) -> String {
    format!("user{position}")
}
