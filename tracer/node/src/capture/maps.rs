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
    parse::ParseSettings,
    settings::{MAX_FILTER_ADDRESSES, SPARE_SITE_SLOT_BITS, Settings, slot},
};
use podpath_model::{Encapsulation, Link, LinkKind, NetnsId, Selection};

/// IANA's port and Linux's. Both are always parsed as VXLAN, so that a packet sent to the wrong one is recognised.
const USUAL_VXLAN_PORTS: [u16; 2] = [4789, 8472];
const USUAL_GENEVE_PORTS: [u16; 1] = [6081];

/// Lets aya copy a shared type to and from the kernel.
#[repr(transparent)]
#[derive(Clone, Copy)]
pub struct Plain<T>(pub T);

// SAFETY: bytemuck's `Pod` promises all that aya's does.
unsafe impl<T: bytemuck::Pod> aya::Pod for Plain<T> {}

pub fn take<T: TryFrom<Map, Error = MapError>>(programs: &mut Ebpf, name: &str) -> T {
    programs.take_map(name).expect("the map is built in").try_into().expect("both sides share the map's types")
}

/// Logs a failed update, and returns whether it succeeded.
pub fn succeeded(result: Result<(), MapError>) -> bool {
    result.inspect_err(|error| log::debug!("cannot update a BPF map: {error}")).is_ok()
}

/// A map that only has keys.
pub struct Set<K> {
    /// What the kernel's map holds.
    members: BTreeSet<K>,
    map: HashMap<MapData, K, u8>,
}

impl<K: aya::Pod + Ord> Set<K> {
    pub fn new(programs: &mut Ebpf, name: &str) -> Self {
        Self { members: BTreeSet::new(), map: take(programs, name) }
    }

    /// Returns how many of `wanted` the map has no room for. The next call tries them again.
    pub fn replace(&mut self, wanted: &BTreeSet<K>) -> usize {
        self.members.retain(|member| wanted.contains(member) || !succeeded(self.map.remove(member)));
        for added in wanted - &self.members {
            if !succeeded(self.map.insert(added, 1, 0)) {
                break;
            }
            self.members.insert(added);
        }
        wanted.difference(&self.members).count()
    }
}

pub struct Controls {
    settings: Settings,
    settings_map: Array<MapData, Plain<Settings>>,
    pods: Set<u32>,
    ports: Vec<u16>,
    addresses: BTreeSet<IpNet>,
    address_map: LpmTrie<MapData, Plain<Address>, u32>,
    spare_sites: Array<MapData, [u64; 2]>,
    used_site_slots: BTreeSet<u32>,
}

impl Controls {
    pub fn new(programs: &mut Ebpf, counter_buckets: u32) -> Self {
        let mut settings = Settings { bucket_mask: counter_buckets - 1, ..Settings::zeroed() };
        [settings.parse.digest_secret, settings.key_secret] =
            [(); 2].map(|()| getrandom::u64().expect("Linux has getrandom"));
        Self {
            settings,
            settings_map: take(programs, "SETTINGS"),
            pods: Set::new(programs, "PODS"),
            ports: Vec::new(),
            addresses: BTreeSet::new(),
            address_map: take(programs, "ADDRESSES"),
            spare_sites: take(programs, "SPARE_SITES"),
            used_site_slots: BTreeSet::new(),
        }
    }

    pub fn change(&mut self, change: impl FnOnce(&mut Settings)) {
        change(&mut self.settings);
        succeeded(self.settings_map.set(0, Plain(self.settings), 0));
    }

    pub fn select(&mut self, selection: &Selection) {
        // With more addresses than fit, the kernel admits all and user space does the filtering.
        let by_address = selection.addresses.as_ref().is_some_and(|addresses| self.set_addresses(addresses));
        let old_ports = std::mem::replace(&mut self.ports, selection.ports.clone());
        self.change(|settings| {
            settings.filter_version += 1;
            settings.by_address = by_address.into();
            settings.follow_all = selection.follow_all.into();
            let numbers = selection.protocols.iter().flat_map(|protocol| protocol.numbers());
            settings.protocols = numbers.fold(0, |bits, number| bits | 1 << number);
            settings.by_port = (!selection.ports.is_empty()).into();
            old_ports.iter().for_each(|&port| settings.set_port(port, false));
            selection.ports.iter().for_each(|&port| settings.set_port(port, true));
        });
    }

    /// Returns whether the kernel's map now holds all of `wanted`.
    fn set_addresses(&mut self, wanted: &BTreeSet<IpNet>) -> bool {
        if wanted.len() > MAX_FILTER_ADDRESSES as usize {
            log::debug!("the filter has {} addresses, so it is applied in user space only", wanted.len());
            return false;
        }
        // The map has one key for `10.0.0.1/8` and `10.0.0.2/8`.
        let wanted: &BTreeSet<_> = &wanted.iter().map(IpNet::trunc).collect();
        // Removing comes first, so that the new addresses have room.
        self.addresses.retain(|held| wanted.contains(held) || !succeeded(self.address_map.remove(&prefix_key(held))));
        for added in wanted - &self.addresses {
            if !succeeded(self.address_map.insert(&prefix_key(&added), 1, 0)) {
                return false;
            }
            self.addresses.insert(added);
        }
        true
    }

    /// Stops the reports of what the kernel frees at this address for this reason, unless another site has its slot.
    pub fn ignore_drop_site(&mut self, location: u64, reason: u32) {
        let slot = slot(location, SPARE_SITE_SLOT_BITS);
        if self.used_site_slots.insert(slot) {
            succeeded(self.spare_sites.set(slot, [location, reason.into()], 0));
        }
    }

    pub fn set_tunnels(&mut self, links: &[Link]) {
        let vxlan_ports = tunnel_ports(links, Encapsulation::Vxlan, &USUAL_VXLAN_PORTS);
        let mut geneve_ports = tunnel_ports(links, Encapsulation::Geneve, &USUAL_GENEVE_PORTS);
        // A VXLAN device can be put on Geneve's port.
        geneve_ports
            .iter_mut()
            .filter(|port| vxlan_ports[USUAL_VXLAN_PORTS.len()..].contains(port))
            .for_each(|port| *port = 0);
        let has_wireguard = links.iter().any(|link| link.kind == LinkKind::WireGuard).into();
        self.change(|settings| {
            settings.parse = ParseSettings { vxlan_ports, geneve_ports, has_wireguard, ..settings.parse }
        });
    }

    /// Nothing is reported until this has been called. Returns how many pods the kernel's map has no room for.
    pub fn set_namespaces(&mut self, node: NetnsId, pods: impl Iterator<Item = NetnsId>) -> usize {
        let left_out = self.pods.replace(&pods.map(|pod| pod.0).collect());
        self.change(|settings| settings.node = node.0);
        left_out
    }
}

/// The usual ports and those of the node's devices, as many as fit.
fn tunnel_ports<const N: usize>(links: &[Link], encapsulation: Encapsulation, usual: &[u16]) -> [u16; N] {
    let devices = links.iter().filter(|link| link.kind.encapsulation() == Some(encapsulation));
    let in_use = devices.filter_map(|link| link.kind.port_and_vni()).map(|(port, _)| port);
    let unusual: BTreeSet<_> = in_use.filter(|port| !usual.contains(port)).collect();
    let mut ports = usual.iter().copied().chain(unusual);
    let fitting = std::array::from_fn(|_| ports.next().unwrap_or(0));
    for port in ports {
        log::debug!("too many {encapsulation} ports: packets to port {port} are not decapsulated");
    }
    fitting
}

fn prefix_key(prefix: &IpNet) -> Key<Plain<Address>> {
    let mapped_bits = 128 - prefix.max_prefix_len();
    Key::new((mapped_bits + prefix.prefix_len()).into(), Plain(prefix.network().into()))
}
