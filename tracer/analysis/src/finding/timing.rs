//! Where the time of a flow's first exchange went.

use std::time::Duration;

use podpath_model::Protocol;

use crate::flow::{Crossing, Flow};

/// Each part is a difference on one node's clock, so the nodes need no common one.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Timing {
    /// `None` if the client is on no traced node.
    pub round_trip: Option<Duration>,
    /// The first traced node, there and back.
    pub node: Dwell,
    /// `None` if the packets crossed none. It includes the server's host, unless that was traced.
    pub network: Option<Duration>,
    /// The other traced nodes.
    pub far_node: Option<Dwell>,
    pub is_server_traced: bool,
    /// From the request's arrival to the response's first byte.
    pub application: Option<Duration>,
    pub first_byte: Option<Duration>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Dwell {
    /// In the kernel, outside its qdiscs.
    pub stack: Duration,
    pub queue: Duration,
}

impl Dwell {
    fn of<'a>(crossings: impl Iterator<Item = &'a Crossing>) -> Self {
        crossings.fold(Self::default(), |sum, crossing| Self {
            stack: sum.stack + crossing.duration().saturating_sub(crossing.queued()),
            queue: sum.queue + crossing.queued(),
        })
    }

    fn total(self) -> Duration {
        self.stack + self.queue
    }
}

impl Timing {
    /// `flows` are one connection's, from the client's node to the server's.
    pub fn of(flows: &[&Flow]) -> Option<Self> {
        let exchanges: Vec<_> = flows.iter().map_while(|flow| flow.first_exchange()).collect();
        let (first, last, [request, reply]) =
            (flows.first()?, flows.get(exchanges.len().checked_sub(1)?)?, exchanges.last()?);
        let (mut node, mut far_node) = (Dwell::of(exchanges[0].iter()), Dwell::of(exchanges[1..].iter().flatten()));
        let (total, is_server_traced) = (first.round_trip()?, request.has_arrived);
        let at_server = if is_server_traced { reply.start.since(request.end) } else { Duration::ZERO };
        let network = total.saturating_sub(node.total() + far_node.total() + at_server);
        // The kernel answers a SYN or a ping by itself.
        let application = if first.tuple.protocol == Protocol::Udp {
            is_server_traced.then_some(at_server)
        } else {
            (if exchanges.len() > 1 { &mut far_node } else { &mut node }).stack += at_server;
            last.think_time()
        };
        Some(Self {
            round_trip: exchanges[0][1].has_arrived.then_some(total),
            node,
            network: (exchanges.len() > 1 || !is_server_traced).then_some(network),
            far_node: (exchanges.len() > 1).then_some(far_node),
            is_server_traced,
            application,
            first_byte: first.first_byte(),
        })
    }

    /// For `why`, whose own socket has timed the response.
    pub(crate) fn with_first_byte(self, first_byte: Duration) -> Self {
        let application = Some(first_byte.saturating_sub(self.round_trip.unwrap_or_default()));
        Self { first_byte: Some(first_byte), application, ..self }
    }
}
