//! The node has no route to the destination.

use std::net::IpAddr;

use podpath_model::{NetnsSnapshot, TableId};

use super::{Cause, Class};
use crate::{
    AddressFamily, Culprit, Device, Diagnosis, Edit, Effect, Note, Task, Verdict,
    case::{Case, RoutingDrop},
    datapaths::aws,
    expected::{RemoteLeg, lacks_local_route},
};

pub static CAUSE: Cause = Cause {
    on_failure: Some(explain),
    on_remote_leg: Some(of_way_out),
    ..Cause::new("node-has-no-route", Class::Root)
};

fn explain(case: &Case) -> Option<Diagnosis> {
    not_taken_as_own(case).or_else(|| unrouted(case))
}

/// The packet is for an address of the node, which tried to send it on.
fn not_taken_as_own(case: &Case) -> Option<Diagnosis> {
    let (node, (_, address)) = (&case.state.node, case.last().packet.wire_ends());
    let was_routed = case.ended_in_node() && case.route().is_some();
    let holder = node.holder_of(address).filter(|_| was_routed && lacks_local_route(node, address))?;
    let (culprit, edit) = missing_local_route(case.place(), address, Device::of(case.state, node.id, holder));
    Some(
        Diagnosis::from_state(Verdict::Dropped, culprit).so(Effect::CannotReach { address }).quick_fix(case.here(edit)),
    )
}

fn missing_local_route(place: String, address: IpAddr, device: Device) -> (Culprit, Edit) {
    let culprit = Culprit::MissingRoute { place, destination: address, device: Some(device.clone()) };
    (culprit, Edit::AddLocalRoute { address, device })
}

fn unrouted(case: &Case) -> Option<Diagnosis> {
    let drop = RoutingDrop::of(case).filter(|drop| drop.onward.winner().is_none())?;
    let destination = drop.key.dst;
    let culprit = Culprit::MissingRoute { place: case.place(), destination, device: None };
    let diagnosis =
        Diagnosis::from_state(Verdict::Dropped, culprit).so(case.dropped()).note(Note::RouteTried(drop.onward));
    Some(if destination.is_ipv6() && ignores_advertisements(drop.snapshot) {
        diagnosis.note(Note::AdvertisementsIgnored).quick_fix(Task::AcceptRouterAdvertisements)
    } else {
        diagnosis.quick_fix(Task::RestoreNodeRoute(AddressFamily::of(destination)))
    })
}

fn of_way_out(leg: &RemoteLeg) -> Option<Diagnosis> {
    onward(leg).or_else(|| to_own_address(leg))
}

/// Nothing can come back to an uplink whose first address the node does not take for its own.
fn to_own_address(leg: &RemoteLeg) -> Option<Diagnosis> {
    let device = leg.wire_route().device?;
    let address = leg.namespaces.subnets(device.index, leg.wire_query().key.dst).next()?.addr();
    lacks_local_route(leg.node(), address).then(|| {
        let (culprit, edit) = missing_local_route(leg.node_name(), address, device);
        leg.blame(culprit).so(Effect::CannotReach { address }).quick_fix(leg.on_node(edit))
    })
}

fn onward(leg: &RemoteLeg) -> Option<Diagnosis> {
    let (destination, route) = (leg.wire_query().key.dst, leg.wire_route());
    let culprit = |device| Culprit::MissingRoute { place: leg.node_name(), destination, device };
    // A neighbour on an uplink's own subnet is reached directly. The AWS CNI removes that route from secondary ENIs.
    let is_direct =
        route.prefix().is_some_and(|prefix| prefix.prefix_len() > 0) || aws::is_in_use(leg.namespaces.state);
    for uplink in leg.namespaces.uplinks().filter(|_| !is_direct && leg.outer_query().is_some()) {
        if let Some(subnet) =
            leg.namespaces.subnets(uplink.index, destination).find(|subnet| subnet.contains(&destination))
        {
            let edit =
                Edit::AddRoute { prefix: subnet.trunc(), gateway: None, device: uplink.into(), table: TableId::MAIN };
            return Some(leg.blame(culprit(Some(uplink.into()))).quick_fix(leg.on_node(edit)));
        }
    }
    let restore = Task::RestoreNodeRoute(AddressFamily::of(destination));
    route.winner().is_none().then(|| leg.blame(culprit(None)).quick_fix(restore))
}

/// A node that forwards takes router advertisements only where `accept_ra` is 2.
fn ignores_advertisements(snapshot: &NetnsSnapshot) -> bool {
    let mut sysctls = snapshot.sysctls.value().into_iter().flatten();
    let wants_them = sysctls.any(|(path, &value)| path.ends_with("/accept_ra") && !path.contains("/lo/") && value == 1);
    wants_them && snapshot.sysctl("ipv6/conf/all/forwarding") == Some(1)
}
