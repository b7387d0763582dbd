//! Replaces addresses so that two share a prefix afterwards exactly if they did before. Routes and rules then still
//! select the same packets.

use std::{
    hash::{BuildHasher, RandomState},
    net::{IpAddr, Ipv4Addr, Ipv6Addr},
    sync::LazyLock,
};

use foldhash::HashMap;
use ipnet::IpNet;
use podpath_model::Mac;

const MAX_REMEMBERED: usize = 100_000;

/// Being in these ranges means something and tells nothing, so the way to them is never flipped.
static SPECIAL: LazyLock<Vec<(bool, u128, u8)>> = LazyLock::new(|| {
    let ranges = [
        "0.0.0.0/32",
        "127.0.0.1/32",
        "169.254.1.1/32",
        "169.254.169.254/32",
        "224.0.0.0/4",
        "255.255.255.255/32",
        "::/128",
        "::1/128",
        "fe80::1/128",
        "ff00::/8",
    ];
    let range = |text: &str| text.parse::<IpNet>().expect("it is a range");
    ranges
        .map(range)
        .iter()
        .map(|range| (range.addr().is_ipv6(), left_aligned(range.addr()), range.prefix_len()))
        .collect()
});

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
        if self.known.len() > MAX_REMEMBERED {
            self.known.clear();
        }
        *self.known.entry(address).or_insert_with(|| {
            let (bits, is_ipv6) = (left_aligned(address), address.is_ipv6());
            // Each bit is flipped or not by a keyed hash of those before it.
            let flip = |length: u8| {
                let prefix = |bits: u128| bits.checked_shr(128 - u32::from(length)).unwrap_or(0);
                let is_special = SPECIAL
                    .iter()
                    .any(|&(family, start, kept)| family == is_ipv6 && length < kept && prefix(start) == prefix(bits));
                u128::from(!is_special && self.key.hash_one((is_ipv6, length, prefix(bits))) & 1 == 1) << (127 - length)
            };
            let new = (0..if is_ipv6 { 128 } else { 32 }).map(flip).fold(bits, |bits, flip| bits ^ flip);
            if is_ipv6 { Ipv6Addr::from_bits(new).into() } else { Ipv4Addr::from_bits((new >> 96) as u32).into() }
        })
    }

    /// An address with its subnet's length.
    pub fn host(&mut self, host: IpNet) -> IpNet {
        IpNet::new_assert(self.ip(host.addr()), host.prefix_len())
    }

    pub fn range(&mut self, range: IpNet) -> IpNet {
        self.host(range).trunc()
    }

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

    proptest! {
        #![proptest_config(podpath_model::seeded!())]

        #[test]
        fn a_range_keeps_its_members_and_gains_none(start: u32, length in 0..=32u8, flipped in 0..32u32) {
            let range = IpNet::new_assert(Ipv4Addr::from_bits(start).into(), length);
            let (other, mut addresses) = (IpAddr::from(Ipv4Addr::from_bits(start ^ 1 << flipped)), Addresses::default());
            prop_assert_eq!(addresses.range(range).contains(&addresses.ip(other)), range.contains(&other));
        }
    }

    #[test]
    fn special_addresses_keep_their_meaning_and_lose_the_mac_in_them() {
        let mut addresses = Addresses::default();
        for kept in ["0.0.0.0", "127.0.0.1", "169.254.1.1", "::", "::1", "fe80::1"].map(ip) {
            assert_eq!(addresses.ip(kept), kept);
        }
        let from_mac = ip("fe80::5054:ff:fe12:3456");
        assert!(matches!(addresses.ip(from_mac), IpAddr::V6(new) if new.is_unicast_link_local() && new != from_mac));
    }
}
