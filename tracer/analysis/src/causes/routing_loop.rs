//! The packet came back to the node again and again, until its TTL ran out.

use super::{Cause, Class, ttl_expired};
use crate::{Confidence, Culprit, Diagnosis, Hop, Note, Task, case::Case};

pub static CAUSE: Cause = Cause { on_failure: Some(explain), ..Cause::new("routing-loop", Class::Root) };

/// A packet can pass a route twice for a good reason, as on its way to a load balancer and back.
const MIN_LAPS: usize = 3;

fn explain(case: &Case) -> Option<Diagnosis> {
    // Many routers say nothing when a TTL runs out.
    if ttl_expired::expiry(case).is_none() && !case.vanished() {
        return None;
    }
    let routed = || case.hops.iter().filter_map(|hop| Some((hop, hop.route()?)));
    let laps = |hop: &Hop| {
        let way = |hop: &Hop| hop.route().map(|route| (route.device.clone(), route.next_hop()));
        routed().filter(|(other, _)| other.name == hop.name && way(other) == way(hop)).count()
    };
    let (hop, route) = routed().find(|(hop, _)| laps(hop) >= MIN_LAPS)?;
    let (destination, gateway) = (case.last().packet.tuple.dst.address, route.next_hop());
    let culprit = Culprit::RoutingLoop { place: hop.name.clone(), destination, device: route.device.clone()?, gateway };
    let diagnosis = Diagnosis::new(case.verdict(), Confidence::Inferred, culprit)
        .note(Note::RouteTried(route.clone()))
        .quick_fix(Task::BreakLoop { destination, next_hop: gateway });
    Some(diagnosis)
}
