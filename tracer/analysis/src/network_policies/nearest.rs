//! Of the rules that do not allow a connection, finds the one that was most likely meant to.

use podpath_model::{PolicyPeer, PolicyPort, PolicyRule, PortNumbers};

use super::{Question, matching::Match};
use crate::{Mismatch, NearMiss};

/// The nearest comes first. A rule that names this peer or port says more than one that matches any.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Distance {
    /// How far the nearest of its ports is from the connection's.
    NamesPeer(u16),
    /// It has the port, and names the peer except for one detail.
    AlmostNamesPeer,
    NamesPort,
    AnyPeer(u16),
    AnyPort,
}

impl Question<'_> {
    /// A rule that misses in both its peers and its ports is not near.
    pub(super) fn nearest_miss(&self, rules: &[(&str, &PolicyRule)]) -> Option<NearMiss> {
        let misses = rules.iter().filter_map(|&(policy, rule)| {
            let (distance, mismatch) = self.miss_in_ports(rule).or_else(|| self.miss_in_peers(rule))?;
            let size = rule.peers.len() + rule.ports.len();
            Some(((distance, size), NearMiss { policy: policy.to_owned(), mismatch }))
        });
        misses.min_by_key(|(order, _)| *order).map(|(_, miss)| miss)
    }

    fn miss_in_ports(&self, rule: &PolicyRule) -> Option<(Distance, Mismatch)> {
        if self.match_peers(rule) < Match::ByIpBlock {
            return None;
        }
        let mut ports = rule.ports.clone();
        ports.sort_by_key(|port| self.gap_to(port));
        let gap = self.gap_to(ports.first()?);
        let names_peer = rule.peers.iter().any(|peer| is_specific(peer) && self.match_peer(peer) >= Match::ByIpBlock);
        let with_number = |port: PolicyPort| {
            let number = self.numbers_by_name(&port).next();
            (port, number)
        };
        let distance = if names_peer { Distance::NamesPeer(gap) } else { Distance::AnyPeer(gap) };
        Some((distance, Mismatch::Ports(ports.into_iter().map(with_number).collect())))
    }

    /// The right number under the wrong protocol is no gap at all, and a name that the server lacks is a small one.
    fn gap_to(&self, port: &PolicyPort) -> u16 {
        let number = self.connection.server.port;
        match &port.numbers {
            PortNumbers::All => 0,
            PortNumbers::Range(range) => range.start().saturating_sub(number).max(number.saturating_sub(*range.end())),
            PortNumbers::Named(_) => self.numbers_by_name(port).map(|named| named.abs_diff(number)).min().unwrap_or(1),
        }
    }

    fn miss_in_peers(&self, rule: &PolicyRule) -> Option<(Distance, Mismatch)> {
        if self.match_ports(rule) != Match::Yes {
            return None;
        }
        if let Some(detail) = rule.peers.iter().find_map(|peer| self.only_detail_missed(peer)) {
            return Some((Distance::AlmostNamesPeer, detail));
        }
        let distance = if rule.ports.is_empty() { Distance::AnyPort } else { Distance::NamesPort };
        Some((distance, Mismatch::Peers(rule.peers.clone())))
    }

    /// The peer is known not to match.
    fn only_detail_missed(&self, peer: &PolicyPeer) -> Option<Mismatch> {
        match peer {
            PolicyPeer::IpBlock { except, .. } => {
                except.iter().find(|range| range.contains(&self.peer_address)).map(|&range| Mismatch::Excepted(range))
            }
            PolicyPeer::Pods { pods, .. } => {
                let has_labels = is_specific(peer) && pods.matches(&self.peer?.pod.labels);
                has_labels.then(|| Mismatch::Namespace(peer.clone()))
            }
        }
    }
}

fn is_specific(peer: &PolicyPeer) -> bool {
    match peer {
        PolicyPeer::Pods { pods, .. } => !pods.0.is_empty(),
        PolicyPeer::IpBlock { cidr, .. } => cidr.prefix_len() > 0,
    }
}
