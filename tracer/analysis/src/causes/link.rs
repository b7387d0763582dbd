//! Packets that a link cannot carry: an unresolved neighbour, or an MTU.

use podpath_model::{Content, Link, NetnsSnapshot, Point, TableUse};

use super::general::way;
use crate::{
    Cause, HopStep, Verdict,
    case::Case,
    finding::Explanation,
    words::{destination_label, sysctl_name},
};

pub const NEIGHBOUR_SILENT: Cause = Cause("neighbour-does-not-answer");
pub const NEIGHBOUR_TABLE_FULL: Cause = Cause("neighbour-table-full");
pub const MTU_TOO_SMALL: Cause = Cause("mtu-too-small");

pub fn explain(case: &Case) -> Option<Explanation> {
    case.drop_site()?;
    match case.reason().map(|reason| reason.name) {
        Some("NEIGH_FAILED" | "NEIGH_QUEUEFULL") => silent_neighbour(case),
        Some("NEIGH_CREATEFAIL") => table_full(case),
        None if is_output_without_room(case) => table_full(case),
        Some("PKT_TOO_BIG") | None => too_big(case),
        _ => None,
    }
}

fn silent_neighbour(case: &Case) -> Option<Explanation> {
    let (last, device) = (case.last(), case.device()?);
    let dst = last.packet.tunnel.map_or(last.packet.tuple.dst, |outer| outer.dst).address;
    let route =
        case.hops.iter().rev().find_map(|hop| if let HopStep::Route(route) = &hop.step { Some(route) } else { None });
    let neighbour = route
        .filter(|route| route.device.as_ref() == Some(&device) && !route.tables.is_empty())?
        .next_hop
        .unwrap_or(dst);
    let asking = if neighbour.is_ipv4() { "ARP" } else { "neighbour discovery" };
    let summary = format!(
        "{} dropped the {} because nobody answers {asking} for {neighbour} on {device}.{}",
        case.place(),
        case.packet(),
        way(case)
    );
    let advice = match case.flow.backend {
        Some(backend) if backend.address == neighbour => {
            format!(
                "{} lists a backend that is not there. Check its endpoints, and that kube-proxy is in step with them.",
                destination_label(case.flow)
            )
        }
        _ => format!("Check that {neighbour} is up and on that link."),
    };
    Some(Explanation::new(Verdict::Dropped, NEIGHBOUR_SILENT, summary).now(advice))
}

/// With the limit's sysctl.
pub fn neighbour_use(snapshot: &NetnsSnapshot, is_ipv6: bool) -> (String, Option<TableUse>) {
    let path = if is_ipv6 { "ipv6/neigh/default/gc_thresh3" } else { "ipv4/neigh/default/gc_thresh3" };
    (sysctl_name(path), snapshot.neighbour_tables.value().and_then(|tables| tables[usize::from(is_ipv6)]))
}

/// What a kernel without drop reasons shows of a full table.
fn is_output_without_room(case: &Case) -> bool {
    let function = case.drop_site().and_then(|site| site.function.as_deref());
    let usage = || neighbour_use(case.state.snapshot(case.state.node.id)?, case.last().packet.sender().is_ipv6()).1;
    matches!(function, Some("ip_finish_output2" | "ip6_finish_output2"))
        && usage().is_some_and(|usage| usage.entries >= usage.limit)
}

fn table_full(case: &Case) -> Option<Explanation> {
    let (sysctl, usage) =
        neighbour_use(case.state.snapshot(case.state.node.id)?, case.last().packet.sender().is_ipv6());
    let TableUse { entries, limit } = usage?;
    let summary = format!(
        "{} dropped the {} because the machine's neighbour table is full: it has {entries} entries, and {sysctl} is {limit}.",
        case.place(),
        case.packet()
    );
    Some(
        Explanation::new(Verdict::Dropped, NEIGHBOUR_TABLE_FULL, summary)
            .now(format!("Raise {sysctl} on the node, and gc_thresh2 with it.")),
    )
}

fn too_big(case: &Case) -> Option<Explanation> {
    /// A veth lets a VLAN tag's worth more through.
    const VETH_SLACK: u32 = 4;
    let (state, last) = (case.state, case.last());
    let function = case.drop_site()?.function.as_deref().unwrap_or_default();
    let (netns, size) = (last.netns?, last.packet.length);
    let was_sent =
        case.failure.path.events().rev().nth(1).is_some_and(|before| matches!(before.point, Point::Transmit(_)));
    let link: &Link = if function.starts_with("__dev_forward_skb")
        || function == "veth_xmit"
        || was_sent && case.reason().is_none()
    {
        state.far_end(netns, last.device?).filter(|peer| size > peer.mtu + VETH_SLACK)?
    } else if case.reason().is_some() || function.contains("forward") || function.contains("fragment") {
        state.link(netns, last.routed_to?).filter(|link| size > link.mtu)?
    } else {
        return None;
    };
    let was_told = case
        .failure
        .answer
        .as_ref()
        .is_some_and(|answer| matches!(answer.last().packet.content, Content::IcmpError(_)));
    let effect = if was_told { "" } else { " Small packets still pass, so connections open and then stall." };
    let summary = format!(
        "{} dropped the {} because its {size} bytes do not fit the MTU of {}, which is {}.{effect}",
        case.place(),
        case.packet(),
        link.name,
        link.mtu
    );
    let explanation = Explanation::new(Verdict::Dropped, MTU_TOO_SMALL, summary)
        .now(format!("Raise the MTU of {}, or lower the sender's to {}.", link.name, link.mtu))
        .for_good("Set the CNI's MTU to that of the uplink, less 50 for VXLAN.");
    Some(explanation.inferred(format!("{} has MTU {}", link.name, link.mtu)))
}
