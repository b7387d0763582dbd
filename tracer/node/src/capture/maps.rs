//! Tells the running programs what to look at.

use std::collections::BTreeSet;

use aya::{
    Ebpf,
    maps::{Array, HashMap, LpmTrie, Map, MapData, MapError, lpm_trie::Key},
};
use bytemuck::Zeroable;
use ipnet::IpNet;
use podpath_ebpf::{
    headers::Address,
    settings::{MAX_FILTER_PORTS, Settings},
};
use podpath_model::{NetnsId, Selection};

/// IANA's port and Linux's. They are always taken for VXLAN, so that a packet sent to the wrong one is understood.
const USUAL_TUNNEL_PORTS: [u16; 2] = [4789, 8472];

/// Lets aya copy a shared type to and from the kernel.
#[repr(transparent)]
#[derive(Clone, Copy)]
pub struct Plain<T>(pub T);

// SAFETY: bytemuck's `Pod` promises all that aya's does.
unsafe impl<T: bytemuck::Pod> aya::Pod for Plain<T> {}

pub fn take<T: TryFrom<Map, Error = MapError>>(programs: &mut Ebpf, name: &str) -> T {
    programs.take_map(name).expect("the map is built in").try_into().expect("both sides share the map's types")
}

/// For updates that fail only when a map is full, which costs some detail and nothing else.
pub fn log_failure(result: Result<(), MapError>) {
    if let Err(error) = result {
        log::debug!("map update: {error}");
    }
}

/// A map that only has keys.
pub struct Set {
    members: BTreeSet<u32>,
    map: HashMap<MapData, u32, u8>,
}

impl Set {
    pub fn new(programs: &mut Ebpf, name: &str) -> Self {
        Self { members: BTreeSet::new(), map: take(programs, name) }
    }

    pub fn replace(&mut self, wanted: BTreeSet<u32>) {
        self.members.difference(&wanted).for_each(|gone| log_failure(self.map.remove(gone)));
        wanted.difference(&self.members).for_each(|added| log_failure(self.map.insert(added, 1, 0)));
        self.members = wanted;
    }
}

pub struct Controls {
    settings: Settings,
    settings_map: Array<MapData, Plain<Settings>>,
    pods: Set,
    addresses: BTreeSet<IpNet>,
    address_map: LpmTrie<MapData, Plain<Address>, u32>,
}

impl Controls {
    pub fn new(programs: &mut Ebpf) -> Self {
        let mut settings = Settings::zeroed();
        [settings.parse.digest_secret, settings.key_secret] =
            [(); 2].map(|()| getrandom::u64().expect("Linux has getrandom"));
        Self {
            settings,
            settings_map: take(programs, "SETTINGS"),
            pods: Set::new(programs, "PODS"),
            addresses: BTreeSet::new(),
            address_map: take(programs, "ADDRESSES"),
        }
    }

    pub fn change(&mut self, change: impl FnOnce(&mut Settings)) {
        change(&mut self.settings);
        log_failure(self.settings_map.set(0, Plain(self.settings), 0));
    }

    pub fn select(&mut self, selection: &Selection) {
        let addresses = selection.addresses.clone().unwrap_or_default();
        for added in addresses.difference(&self.addresses) {
            log_failure(self.address_map.insert(&prefix_key(added), 1, 0));
        }
        for removed in self.addresses.difference(&addresses) {
            log_failure(self.address_map.remove(&prefix_key(removed)));
        }
        self.addresses = addresses;
        self.change(|settings| {
            settings.filter_version += 1;
            settings.by_address = selection.addresses.is_some().into();
            settings.follow_all = selection.follow_all.into();
            let numbers = selection.protocols.iter().flat_map(|protocol| protocol.numbers());
            settings.protocols = numbers.fold(0, |bits, number| bits | 1 << number);
            // With more ports than fit, the kernel admits all and user space does the filtering.
            let ports = if selection.ports.len() <= MAX_FILTER_PORTS { &selection.ports[..] } else { &[] };
            settings.ports = std::array::from_fn(|index| *ports.get(index).or(ports.first()).unwrap_or(&0));
        });
    }

    pub fn set_tunnel_ports(&mut self, in_use: impl Iterator<Item = u16>) {
        let unusual: BTreeSet<_> = in_use.filter(|port| !USUAL_TUNNEL_PORTS.contains(port)).collect();
        let mut ports = USUAL_TUNNEL_PORTS.into_iter().chain(unusual);
        self.change(|settings| settings.parse.tunnel_ports = std::array::from_fn(|_| ports.next().unwrap_or(0)));
    }

    /// Nothing is reported until this has been called.
    pub fn set_namespaces(&mut self, node: NetnsId, pods: impl Iterator<Item = NetnsId>) {
        self.pods.replace(pods.map(|pod| pod.0).collect());
        self.change(|settings| settings.node = node.0);
    }
}

fn prefix_key(prefix: &IpNet) -> Key<Plain<Address>> {
    let mapped_bits = 128 - prefix.max_prefix_len();
    Key::new((mapped_bits + prefix.prefix_len()).into(), Plain(prefix.network().into()))
}
