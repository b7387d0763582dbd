//! Tests the expected path on the other traced nodes, and what the nodes have on record about each other.

use std::{net::IpAddr, time::Duration};

use podpath_model::NodeState;

use super::{Cluster, Member};
use crate::{
    Analysis, Confidence, Culprit, Diagnosis, Finding,
    case::Case,
    causes::{Diagnosed, missing_ipsec_policy, mtu_too_small, stale_neighbour_entry},
    doctor,
    expected::{self, End},
    flow::{Failure, Flow},
};

/// The states of two nodes are compared only if they were read about this close together.
const SAME_TIME: Duration = Duration::from_secs(10 * 60);
/// Recordings that are started by hand begin some seconds apart.
const START_LAG: Duration = Duration::from_secs(10);
/// [`former_address`] looks at this many of the other node's failed flows at most, since it runs for every finding.
const MAX_SEARCHED_FLOWS: usize = 256;

impl Cluster {
    /// Before the network or another host is blamed, the expected path must hold on the node at the other end too. A
    /// wrong MAC, a missing route or an IPsec policy's drop may also follow from what the other node has.
    pub(super) fn consult_other_nodes(&self, node: usize, flow: &Flow, failure: &Failure, finding: &mut Finding) {
        let refused_mac = if let Culprit::WrongMac { sent_to, .. } = finding.culprit { Some(sent_to) } else { None };
        let is_off_node = finding.culprit.is_off_node();
        let wants_encryption = matches!(finding.culprit, Culprit::IpsecPolicy { .. });
        let may_follow = wants_encryption || matches!(finding.culprit, Culprit::MissingRoute { .. });
        if !is_off_node && refused_mac.is_none() && !may_follow {
            return;
        }
        let from = &self.members[node];
        let (own, packet) = (&from.analysis.state, &failure.path.last().packet);
        let case = Case::new(own, &from.analysis.flows, flow, failure);
        let [sender, receiver] = case.ends();
        let sent_by = failure.path.last().device.and_then(|device| own.node.link(device));
        let lost_size = packet.wire_length().min(sent_by.map_or(0, |link| link.mtu));
        let ends = [End { mark: 0, ..receiver }, End { lost_size, ..sender }];
        let on_wire = End { nodes: receiver.nodes, ..End::between(packet.tuple.dst.address, packet.sender()) };

        let when = from.offset.common(failure.path.first().time);
        // A recording from another time says nothing of this one.
        let is_comparable = |&(other, member): &(usize, &Member)| {
            let (span, then) = (&member.offset.span, member.offset.own(when));
            other != node
                && from.offset.ties.get(other).is_some_and(Option::is_some)
                && span.start <= then + START_LAG
                && then < span.end
        };
        for (_, Member { analysis, .. }) in self.members.iter().enumerate().filter(is_comparable) {
            let state = &analysis.state;
            let has_receiver = has(state, receiver.address) || has(state, on_wire.address);
            let own_fault = || Some((state, expected::first_fault(state, &ends)?));
            let found = match refused_mac {
                Some(mac) => has(state, on_wire.other)
                    .then(|| expected::first_disagreement(state, own, on_wire))
                    .flatten()
                    .or_else(|| {
                        let fault = stale_neighbour_entry::behind_refusal(state, own, mac)?;
                        Some((state, (&stale_neighbour_entry::CAUSE, fault)))
                    }),
                None if wants_encryption && has(state, sender.address) => missing_ipsec_policy::on_sender(&case, state)
                    .map(|fault| (state, (&missing_ipsec_policy::CAUSE, fault))),
                None if has_receiver => {
                    is_off_node.then(own_fault).flatten().or_else(|| expected::first_disagreement(own, state, on_wire))
                }
                None if is_off_node && own.node.owns(on_wire.other) => match former_address(analysis, own) {
                    Some(fault) => Some((own, fault)),
                    None => continue,
                },
                _ => continue,
            };
            if let Some((culprits_node, (cause, diagnosis))) = found {
                finding.replace_cause(cause, Diagnosis { verdict: finding.verdict, ..diagnosis });
                finding.node.clone_from(&culprits_node.name);
                return finding.ruled_out.clear();
            }
            if !finding.ruled_out.is_empty() {
                finding.ruled_out.extend(expected::ruled_out(state, &ends));
            }
        }
    }

    /// For when nothing has failed: the faults that would keep packets from ever reaching a trace.
    pub(super) fn unseen_faults(&self) -> Vec<Finding> {
        let sees_everything = |member: &&Member| match &member.analysis.probe_run {
            Some(run) => run.is_examination,
            None => member.analysis.filter.is_empty(),
        };
        let states: Vec<_> = self.members.iter().filter(sees_everything).map(|member| &member.analysis.state).collect();
        let mut findings: Vec<_> = states.iter().filter_map(|state| doctor::closed_way_in(state)).collect();
        findings.extend(self.members.iter().filter_map(|member| narrow_way_in(&member.analysis)));
        if !findings.is_empty() {
            return findings;
        }
        // When a node changes, every other disagrees with it, so each node is compared with the next alone.
        for (&near, &far) in states.iter().zip(states.iter().cycle().skip(1)) {
            let (one, other) = (near.clock.wall(near.now), far.clock.wall(far.now));
            let is_comparable =
                near.name != far.name && one.max(other).duration_since(one.min(other)).is_ok_and(|gap| gap < SAME_TIME);
            if let Some((node, fault)) = is_comparable.then(|| disagreement(near, far)).flatten()
                && findings.iter().all(|known| known.cause != fault.0)
            {
                findings.push(doctor::finding(node, node.name.clone(), fault));
            }
        }
        findings
    }
}

/// A NIC discards a frame that is too long for it before any probe sees that frame.
fn narrow_way_in(Analysis { state, flows, .. }: &Analysis) -> Option<Finding> {
    let (uplink, server) = flows.missed_data?;
    let diagnosis = mtu_too_small::behind_missed_data(state, uplink, server)?;
    Some(doctor::finding(state, state.name.clone(), (&mtu_too_small::CAUSE, diagnosis)))
}

/// A packet has left `own` with that node's address, and `other` knows the node by one that it no longer has. The rest
/// of the network may know no better.
fn former_address(Analysis { state: other, flows, .. }: &Analysis, own: &NodeState) -> Option<Diagnosed> {
    // Where a program picks the tunnel's peer, only the packets that it has sent show the address.
    let by_packet = || {
        let is_for_own = |(_, failure): &(&Flow, &Failure)| {
            let packet = &failure.path.last().packet;
            packet.tunnel.is_some() && has(own, packet.tuple.dst.address)
        };
        let failed = flows.failed().take(MAX_SEARCHED_FLOWS).filter_map(|id| flows.get(id));
        let failures = failed.filter_map(|flow| Some((flow, flow.failure.as_ref()?)));
        let (flow, failure) = failures.filter(is_for_own).max_by_key(|(flow, _)| flow.id)?;
        let [_, receiver] = Case::new(other, flows, flow, failure).ends();
        expected::first_disagreement(other, own, receiver)
    };
    let (_, (cause, diagnosis)) = disagreement(other, own).or_else(by_packet)?;
    matches!(diagnosis.culprit, Culprit::MissingAddress { .. })
        .then_some((cause, Diagnosis { confidence: Confidence::Suspected, ..diagnosis }))
}

fn disagreement<'a>(near: &'a NodeState, far: &'a NodeState) -> Option<(&'a NodeState, Diagnosed)> {
    let mut ends = far.pods.iter().find(|pod| !pod.addresses.is_empty()).map(End::of_pod)?.into_iter();
    ends.find_map(|end| expected::first_disagreement(near, far, end))
}

fn has(state: &NodeState, address: IpAddr) -> bool {
    state.node.holder_of(address).is_some() || expected::Namespaces::of(state).pod_with(address).is_some()
}
