//! Where WireGuard and IPsec send a node's packets. There is no key here, not even a public one.

use std::net::IpAddr;

use ipnet::IpNet;

use super::{Endpoint, IfIndex, Netns, Tuple};

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct WireGuardPeer {
    pub device: IfIndex,
    /// The device's own port, and the mark that it gives its outer packets.
    pub listen_port: u16,
    pub mark: u32,
    /// `None` until it is set, or the peer has sent from somewhere.
    pub endpoint: Option<Endpoint>,
    /// Its AllowedIPs: the destinations that are sent to it, and the only sources that are taken from it.
    pub allowed: Vec<IpNet>,
}

impl Netns {
    /// The peer that this WireGuard device sends to for an address.
    pub fn wireguard_peer(&self, device: IfIndex, address: IpAddr) -> Option<&WireGuardPeer> {
        let peers = self.wireguard_peers.items().filter(|peer| peer.device == device);
        let prefixes = peers.flat_map(|peer| peer.allowed.iter().map(move |prefix| (peer, prefix)));
        let (peer, _) =
            prefixes.filter(|(_, prefix)| prefix.contains(&address)).max_by_key(|(_, prefix)| prefix.prefix_len())?;
        Some(peer)
    }
}

/// A namespace's xfrm policies and states.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Ipsec {
    /// Those for outgoing packets.
    pub policies: Vec<IpsecPolicy>,
    pub states: Vec<IpsecState>,
    /// Those that an incoming packet must meet to be forwarded. `None` in recordings that lack them.
    pub forward_policies: Option<Vec<IpsecPolicy>>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct IpsecPolicy {
    pub src: IpNet,
    pub dst: IpNet,
    /// These three select any packet if they are 0.
    pub protocol: u8,
    pub src_port: u16,
    pub dst_port: u16,
    /// A value and its mask.
    pub mark: (u32, u32),
    /// It is only for packets that are routed into an xfrm device.
    pub is_for_interface: bool,
    /// The lowest wins.
    pub priority: u32,
    /// The state that it needs. `None` if it blocks packets, or lets them pass in the clear.
    pub template: Option<IpsecState>,
    pub blocks: bool,
}

impl IpsecPolicy {
    pub fn selects(&self, tuple: Tuple, mark: u32) -> bool {
        self.src.contains(&tuple.src.address)
            && self.dst.contains(&tuple.dst.address)
            && (self.protocol == 0 || tuple.protocol.numbers().contains(&self.protocol.into()))
            && [0, tuple.src.port].contains(&self.src_port)
            && [0, tuple.dst.port].contains(&self.dst_port)
            && mark & self.mark.1 == self.mark.0
    }
}

/// A security association. In a template, an unspecified address stands for the packet's own.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct IpsecState {
    pub src: IpAddr,
    pub dst: IpAddr,
    pub reqid: u32,
}
