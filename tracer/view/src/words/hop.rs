//! Hops, as the rows of a path.

use podpath_analysis::{AppliedBy, Basis, Hop, HopStep, flow::Direction};
use podpath_model::{DeviceKind, HookResult};

use super::{route, rule, table_tried, tunnel, vni};

/// A label, and at least one line of text.
pub fn describe_hop(hop: &Hop) -> (String, Vec<String>) {
    let (label, mut lines) = describe_step(hop);
    match &hop.by {
        None => {}
        Some(by @ AppliedBy::MarkRule { .. }) => lines.push(format!("the mark was set in {}", applied_by_name(by))),
        Some(by) => lines[0] += &format!(", by {}", applied_by_name(by)),
    }
    (label, lines)
}

fn describe_step(hop: &Hop) -> (String, Vec<String>) {
    let is_reply = hop.direction == Direction::Reply;
    let (label, text) = match &hop.step {
        HopStep::In { device, .. } => (&*device.name, "in".to_owned()),
        HopStep::Out { device, .. } => (&*device.name, "out".to_owned()),
        // In a reply, each undoes the other kind of the request.
        HopStep::Dnat { to, .. } if is_reply => ("un-SNAT", format!("to {to}")),
        HopStep::Snat { to, .. } if is_reply => ("un-DNAT", format!("from {to}")),
        HopStep::Dnat { to, at_socket: true, .. } => ("DNAT", format!("to {to}, at the socket")),
        HopStep::Dnat { to, .. } => ("DNAT", format!("to {to}")),
        HopStep::Snat { to, .. } => ("SNAT", format!("from {to}")),
        HopStep::Network { to, arrived: true, .. } => ("crossed", format!("to {to}")),
        HopStep::Network { to, .. } => ("LOST", format!("never reached {to}")),
        HopStep::Redirect { device } => ("tc", format!("redirected to {device}")),
        HopStep::Bridge { device } => (&*device.name, "bridged, not routed".to_owned()),
        HopStep::Route(decision) => {
            let mut lines: Vec<_> = decision.notable().map(table_tried).collect();
            let inferred = if hop.basis == Basis::Inferred { ", inferred" } else { "" };
            match lines.last_mut() {
                Some(last) => *last += &format!(" (mark {:#x}{inferred})", decision.mark),
                None => lines.push(route(decision)),
            }
            return ("route".to_owned(), lines);
        }
        HopStep::Netfilter { hook, verdict } => ("netfilter", format!("{hook}: {}", hook_verdict(*verdict))),
        HopStep::Encapsulate { tunnel: Some(outer), .. } => (
            outer.encapsulation.name(),
            format!("{} for {}{}", tunnel::entered(*outer), outer.dst_label(), vni(*outer)),
        ),
        HopStep::Decapsulate { tunnel: Some(outer) } => (
            outer.encapsulation.name(),
            format!("{} from {}{}", tunnel::exited(*outer), outer.src.address, vni(*outer)),
        ),
        HopStep::Encapsulate { tunnel: None, .. } => ("VXLAN", "encapsulating".to_owned()),
        HopStep::Decapsulate { tunnel: None } => ("VXLAN", "decapsulating".to_owned()),
        HopStep::Drop { details, .. } => {
            let reason = details.reason.as_deref().unwrap_or("no reason given,");
            let inferred = if details.reason_basis == Basis::Inferred { " (inferred)" } else { "" };
            let function = details.function.as_ref().map(|function| format!(" in {function}")).unwrap_or_default();
            ("DROP", format!("{reason}{inferred}{function}"))
        }
    };
    (label.to_owned(), vec![text])
}

/// The chain, or the programs.
pub fn applied_by_name(by: &AppliedBy) -> String {
    match by {
        AppliedBy::NatRule { rule, .. } | AppliedBy::MarkRule { rule, .. } => rule.chain().to_owned(),
        AppliedBy::Ipvs { .. } => "IPVS".to_owned(),
        AppliedBy::TcPrograms { programs, .. } => programs.join(", "),
    }
}

/// What the rule or program did, in full.
pub fn applied_by(by: &AppliedBy) -> String {
    let share = |backends: usize| if backends > 1 { format!(", to 1 of {backends} backends") } else { String::new() };
    match by {
        AppliedBy::NatRule { rule, backends, .. } => {
            format!("it was translated in {}, by {}{}", rule::place(rule), rule::name(rule), share(*backends))
        }
        AppliedBy::MarkRule { rule, mark, .. } => {
            format!("mark {mark:#x} was set in {}, by {}", rule::place(rule), rule::name(rule))
        }
        AppliedBy::Ipvs { protocol, service, backends } => {
            format!("it was translated by the IPVS virtual service {protocol} {service}{}", share(*backends))
        }
        AppliedBy::TcPrograms { device, programs } => {
            format!("it was redirected at tc ingress of {device}, which has {}", programs.join(", "))
        }
    }
}

pub fn hook_verdict(verdict: Option<HookResult>) -> &'static str {
    match verdict {
        Some(HookResult::Accept) => "accept",
        Some(HookResult::Drop) => "drop",
        Some(HookResult::Taken) => "taken over",
        None => "verdict not seen",
    }
}

/// These are also the JSON's `device_kind` values.
pub fn device_kind(kind: DeviceKind) -> &'static str {
    match kind {
        DeviceKind::Loopback => "loopback",
        DeviceKind::Veth => "veth",
        DeviceKind::Bridge => "bridge",
        DeviceKind::Tunnel(encapsulation) => encapsulation.name(),
        DeviceKind::Eni => "ENI",
        DeviceKind::Uplink => "uplink",
        DeviceKind::Bond => "bond",
        DeviceKind::Vlan => "VLAN",
        DeviceKind::Macvlan => "macvlan",
        DeviceKind::Ipvlan => "ipvlan",
        DeviceKind::Netkit => "netkit",
        DeviceKind::OpenVswitch => "OVS",
        DeviceKind::Dummy => "dummy",
        DeviceKind::Unknown => "device",
    }
}
