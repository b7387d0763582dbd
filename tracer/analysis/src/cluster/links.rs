//! Pairs the flow that leaves one node with the flow that enters another.
//!
//! Only what is on the wire counts: the tuple after the sender's NAT and inside any tunnel, and the SYN's sequence
//! number, which also survives a NAT between the two.

use foldhash::HashMap;
use podpath_model::{NodeState, Point, Tuple};
use smallvec::SmallVec;

use super::{FlowRef, Member};
use crate::flow::{Direction, End, Flow};

#[derive(Clone, Copy, Default)]
pub struct Partners {
    pub upstream: Option<FlowRef>,
    pub downstream: Option<FlowRef>,
}

#[derive(Default)]
pub struct Links {
    links: HashMap<FlowRef, Partners>,
    /// Flows by their SYN's sequence number, and by whether they leave or enter.
    openings: HashMap<(u32, bool), FlowRef>,
}

/// The request's tuple as it leaves the node.
fn exit(flow: &Flow, state: &NodeState) -> Option<Tuple> {
    match (&flow.request.path, &flow.reply.path) {
        (Some(request), _) if matches!(request.end, End::Left | End::Unfollowed) => Some(request.last().packet.tuple),
        (_, Some(reply)) if matches!(reply.first().point, Point::Receive(_)) && state.is_at_uplink(reply.first()) => {
            Some(reply.first().packet.tuple.reversed())
        }
        _ => None,
    }
}

/// The request's tuple as it enters the node.
fn entry(flow: &Flow, state: &NodeState) -> Option<Tuple> {
    Some(flow.tuple).filter(|tuple| !state.hosts(tuple.src.address))
}

impl Links {
    pub fn of(&self, flow_ref: FlowRef) -> Partners {
        self.links.get(&flow_ref).copied().unwrap_or_default()
    }

    /// Returns the flows that it has newly been paired with.
    pub fn update(&mut self, members: &[Member], flow_ref: FlowRef) -> [Option<FlowRef>; 2] {
        if members.len() == 1 {
            return [None; 2];
        }
        [true, false].map(|leaves| {
            let partner = self.find_partner(members, flow_ref, leaves)?;
            let (upstream, downstream) = if leaves { (flow_ref, partner) } else { (partner, flow_ref) };
            self.links.entry(upstream).or_default().downstream = Some(downstream);
            self.links.entry(downstream).or_default().upstream = Some(upstream);
            Some(partner)
        })
    }

    fn find_partner(&mut self, members: &[Member], flow_ref: FlowRef, leaves: bool) -> Option<FlowRef> {
        // A flow that has no partner on that side yet, and its tuple there.
        let open_end = |links: &Self, flow_ref: FlowRef, leaves: bool| {
            let (analysis, link) = (&members[flow_ref.node].analysis, links.of(flow_ref));
            let flow = analysis
                .flows
                .get(flow_ref.id)
                .filter(|_| if leaves { link.downstream } else { link.upstream }.is_none())?;
            Some((flow, if leaves { exit(flow, &analysis.state) } else { entry(flow, &analysis.state) }?))
        };
        let (flow, tuple) = open_end(self, flow_ref, leaves)?;
        self.openings.extend(flow.first_seq.map(|seq| ((seq, leaves), flow_ref)));
        let by_tuple = members.iter().enumerate().filter_map(|(node, member)| {
            member
                .analysis
                .flows
                .find(tuple)
                .filter(|(_, direction)| *direction == Direction::Request)
                .map(|(id, _)| FlowRef { node, id })
        });
        let by_number = flow.first_seq.and_then(|seq| self.openings.get(&(seq, !leaves)).copied());
        by_tuple.chain(by_number).filter(|other| other.node != flow_ref.node).find(|&other| {
            open_end(self, other, !leaves).is_some_and(|(other, other_tuple)| {
                match flow.first_seq.zip(other.first_seq) {
                    Some((own, others)) => {
                        own == others
                            && (tuple.src == other_tuple.src || tuple.dst == other_tuple.dst || same_syn(flow, other))
                    }
                    None => tuple == other_tuple,
                }
            })
        })
    }

    pub fn forget(&mut self, flow_ref: FlowRef, flow: &Flow) {
        self.links.remove(&flow_ref);
        flow.first_seq
            .iter()
            .flat_map(|&seq| [(seq, true), (seq, false)])
            .for_each(|key| _ = self.openings.remove(&key));
    }

    /// From the client's node to the server's. A connection crosses each of `nodes` once, unless it loops.
    pub fn chain(&self, flow_ref: FlowRef, nodes: usize) -> SmallVec<[FlowRef; 2]> {
        let mut chain: SmallVec<_> =
            std::iter::successors(Some(flow_ref), |&flow_ref| self.of(flow_ref).upstream).take(nodes).collect();
        chain.reverse();
        let onward = std::iter::successors(self.of(flow_ref).downstream, |&flow_ref| self.of(flow_ref).downstream);
        chain.extend(onward.take(nodes - chain.len()));
        chain
    }
}

/// Among many connections, two can have one sequence number by chance.
fn same_syn(one: &Flow, other: &Flow) -> bool {
    let id = |flow: &Flow| Some(flow.request.path.as_ref()?.first().packet.ip_id);
    id(one) == id(other)
}
