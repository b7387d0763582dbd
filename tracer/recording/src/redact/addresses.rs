//! Replaces addresses so that two share a prefix afterwards exactly if they did before. Routes and rules then still
//! select the same packets.
//!
//! Each bit is flipped, or not, by a keyed hash of the bits before it. No bit is flipped on the way to a fixed range, so
//! an address stays inside such a range or outside it: private addresses stay private, and public ones public.

use std::{
    hash::{BuildHasher, RandomState},
    net::{IpAddr, Ipv4Addr, Ipv6Addr},
    sync::LazyLock,
};

use foldhash::HashMap;
use ipnet::IpNet;
use podpath_model::Mac;

const MAX_REMEMBERED: usize = 100_000;

/// An address always changes within this many bits after those that a fixed range holds in place.
const CHANGES_WITHIN_BITS: u8 = 8;

const FIXED_RANGES: [&str; 27] = [
    // Private, carrier-grade NAT, benchmarking and reserved. Clusters take their ranges from all of these.
    "10.0.0.0/8",
    "172.16.0.0/12",
    "192.168.0.0/16",
    "100.64.0.0/10",
    "198.18.0.0/15",
    "240.0.0.0/4",
    "fc00::/8",
    "fd00::/8",
    // Global IPv6, NAT64 and multicast.
    "2000::/3",
    "64:ff9b::/96",
    "224.0.0.0/4",
    "ff00::/8",
    // Unspecified, broadcast and loopback, with the addresses of Istio's sidecar and systemd-resolved.
    "0.0.0.0/32",
    "255.255.255.255/32",
    "127.0.0.1/32",
    "127.0.0.6/32",
    "127.0.0.53/32",
    "::/128",
    "::1/128",
    "::ffff:0:0/96",
    // Link-local: pods' gateways, NodeLocal DNSCache, Istio's probes, and the clouds' DNS and metadata services.
    "169.254.1.1/32",
    "169.254.20.10/32",
    "169.254.7.127/32",
    "169.254.169.253/32",
    "169.254.169.254/32",
    "fe80::1/128",
    "fec0::/10",
];

static FIXED: LazyLock<[IpNet; FIXED_RANGES.len()]> =
    LazyLock::new(|| FIXED_RANGES.map(|range| range.parse().expect("it is a range")));

/// How many of its first bits must stay, for it to stay inside or outside each fixed range.
fn fixed_bits(address: IpAddr) -> u8 {
    let of_family = FIXED.iter().filter(|range| range.addr().is_ipv6() == address.is_ipv6());
    let to_keep = |range: &IpNet| {
        let shared = (left_aligned(range.addr()) ^ left_aligned(address)).leading_zeros() as u8;
        range.prefix_len().min(shared + 1)
    };
    of_family.map(to_keep).max().unwrap_or(0)
}

fn left_aligned(address: IpAddr) -> u128 {
    match address {
        IpAddr::V4(v4) => u128::from(v4.to_bits()) << 96,
        IpAddr::V6(v6) => v6.to_bits(),
    }
}

#[derive(Default)]
pub struct Addresses {
    /// Random, and never stored.
    key: RandomState,
    known: HashMap<IpAddr, IpAddr>,
    macs: HashMap<Mac, Mac>,
}

impl Addresses {
    pub fn ip(&mut self, address: IpAddr) -> IpAddr {
        if let Some(&new) = self.known.get(&address) {
            return new;
        }
        if self.known.len() > MAX_REMEMBERED {
            self.known.clear();
        }
        let new = match address {
            IpAddr::V4(v4) => self.scramble_v4(v4).into(),
            // A dual-stack socket shows an IPv4 address in this form.
            IpAddr::V6(v6) if let Some(v4) = v6.to_ipv4_mapped() => self.scramble_v4(v4).to_ipv6_mapped().into(),
            IpAddr::V6(_) => Ipv6Addr::from_bits(self.scramble(address)).into(),
        };
        self.known.insert(address, new);
        new
    }

    fn scramble_v4(&self, address: Ipv4Addr) -> Ipv4Addr {
        Ipv4Addr::from_bits((self.scramble(address.into()) >> 96) as u32)
    }

    /// Gives the new address left-aligned.
    fn scramble(&self, address: IpAddr) -> u128 {
        let bits = left_aligned(address);
        let fixed = fixed_bits(address);
        let mut flips = 0;
        for position in fixed..IpNet::from(address).prefix_len() {
            let prefix = bits.checked_shr(128 - u32::from(position)).unwrap_or(0);
            let must_flip = flips == 0 && position - fixed == CHANGES_WITHIN_BITS - 1;
            if must_flip || self.key.hash_one((address.is_ipv6(), position, prefix)) & 1 == 1 {
                flips |= 1 << (127 - position);
            }
        }
        bits ^ flips
    }

    /// Nodes that share a kernel still have the same.
    pub fn boot_id(&self, id: u64) -> u64 {
        // It stays within the numbers that every JSON reader takes exactly.
        self.key.hash_one(id) >> 11
    }

    /// An address with the length of its subnet's prefix.
    pub fn host(&mut self, host: IpNet) -> IpNet {
        IpNet::new_assert(self.ip(host.addr()), host.prefix_len())
    }

    pub fn range(&mut self, range: IpNet) -> IpNet {
        self.host(range).trunc()
    }

    /// A serial number, which is multicast if the MAC was.
    pub fn mac(&mut self, mac: Mac) -> Mac {
        if [[0; 6], [0xff; 6]].contains(&mac.0) {
            return mac;
        }
        let [.., a, b, c, d] = (self.macs.len() as u64 + 1).to_be_bytes();
        *self.macs.entry(mac).or_insert(Mac([0x0a | mac.0[0] & 1, 0xed, a, b, c, d]))
    }
}

#[cfg(test)]
mod tests {
    use podpath_model::testing::ip;
    use proptest::prelude::*;

    use super::*;

    /// Most are close to a fixed range, where the rules differ.
    fn addresses() -> impl Strategy<Value = IpAddr> {
        (proptest::sample::select(FIXED.to_vec()), any::<u128>(), 0..128u32).prop_map(
            |(range, noise, kept)| match range.addr() {
                IpAddr::V4(v4) => Ipv4Addr::from_bits(v4.to_bits() ^ noise as u32 >> (kept % 32)).into(),
                IpAddr::V6(v6) => Ipv6Addr::from_bits(v6.to_bits() ^ noise >> kept).into(),
            },
        )
    }

    fn class(address: IpAddr) -> [bool; 5] {
        match address {
            IpAddr::V4(v4) => {
                let is_shared = "100.64.0.0/10".parse::<IpNet>().unwrap().contains(&address);
                [v4.is_private(), is_shared, v4.is_link_local(), v4.is_loopback(), v4.is_multicast()]
            }
            IpAddr::V6(v6) => {
                let is_global = v6.segments()[0] >> 13 == 1;
                [v6.is_unique_local(), is_global, v6.is_unicast_link_local(), v6.is_loopback(), v6.is_multicast()]
            }
        }
    }

    proptest! {
        #![proptest_config(podpath_model::seeded!())]

        #[test]
        fn two_addresses_share_as_many_bits_as_before(one in addresses(), flipped in 0..128u32) {
            let other = match one {
                IpAddr::V4(v4) => IpAddr::from(Ipv4Addr::from_bits(v4.to_bits() ^ 1 << (flipped % 32))),
                IpAddr::V6(v6) => IpAddr::from(Ipv6Addr::from_bits(v6.to_bits() ^ 1 << flipped)),
            };
            let shared = |one, other| (left_aligned(one) ^ left_aligned(other)).leading_zeros();
            let mut addresses = Addresses::default();
            prop_assert_eq!(shared(addresses.ip(one), addresses.ip(other)), shared(one, other));
        }

        #[test]
        fn a_private_address_stays_private_and_a_public_one_public(address in addresses()) {
            prop_assert_eq!(class(Addresses::default().ip(address)), class(address));
        }

        #[test]
        fn a_private_subnet_never_stays_what_it_was(subnet: u8) {
            let range = IpNet::new_assert(Ipv4Addr::new(192, 168, subnet, 0).into(), 24);
            prop_assert_ne!(Addresses::default().range(range), range);
        }
    }

    #[test]
    fn well_known_addresses_stay_and_a_link_local_one_loses_its_mac() {
        let mut addresses = Addresses::default();
        for kept in ["0.0.0.0", "127.0.0.1", "169.254.1.1", "::", "::1", "fe80::1"].map(ip) {
            assert_eq!(addresses.ip(kept), kept);
        }
        let from_mac = ip("fe80::5054:ff:fe12:3456");
        assert!(matches!(addresses.ip(from_mac), IpAddr::V6(new) if new.is_unicast_link_local() && new != from_mac));
    }
}
