//! Everything that is known about one hop.

use podpath_analysis::{Basis, Finding, Hop, HopStep};
use podpath_model::Observer;
use ratatui::layout::Rect;

use crate::{sheet::Tone, tui::widgets::Page, words};

/// A label and its text.
type Detail = (&'static str, String);

/// `is_death` adds the cause's own evidence, such as the rule that dropped the packet.
pub fn page(finding: &Finding, hop: &Hop, is_death: bool, area: Rect) -> Page {
    let mut details = details(hop);
    if is_death {
        details.extend(words::facts(finding).map(|(basis, text)| (words::basis(basis), text)));
    }
    details.push(("basis", basis(hop).to_owned()));
    let mut page = Page::new(area);
    for (label, text) in details {
        page.entry(Tone::Strong, label, &text);
    }
    page
}

pub fn details(hop: &Hop) -> Vec<Detail> {
    let mut details = step_details(hop);
    if let Some(frame) = hop.link.and_then(|link| link.frame) {
        details.push(("frame", format!("{} -> {}", frame.src, frame.dst)));
        if frame.device != frame.src && frame.device != frame.dst {
            details.push(("own MAC", frame.device.to_string()));
        }
    }
    if let Some(by) = &hop.by {
        details.push((words::basis(by.basis()), words::applied_by(by)));
    }
    details
}

fn step_details(hop: &Hop) -> Vec<Detail> {
    match &hop.step {
        HopStep::In { device, packet } | HopStep::Out { device, packet } => {
            let kind =
                hop.link.and_then(|link| link.device_kind).map(|kind| format!(" ({})", words::device_kind(kind)));
            let size = hop.link.map(|link| format!(", {} bytes, TTL {}", link.length, link.ttl));
            vec![
                ("device", format!("{device}{} in {}", kind.unwrap_or_default(), hop.name)),
                ("packet", format!("{packet}{}", size.unwrap_or_default())),
            ]
        }
        HopStep::Dnat { from, to, .. } => vec![("NAT", format!("the destination {from} became {to}"))],
        HopStep::Snat { from, to } => vec![("NAT", format!("the source {from} became {to}"))],
        HopStep::Route(route) if route.tables.is_empty() => vec![("route", words::route(route))],
        HopStep::Route(route) => {
            let mut details: Vec<_> = route.tables.iter().map(|tried| ("tried", words::table_tried(tried))).collect();
            details.push(("mark", format!("{:#x}", route.mark)));
            details
        }
        HopStep::Encapsulate { tunnel: Some(outer), .. } | HopStep::Decapsulate { tunnel: Some(outer) } => {
            vec![("tunnel", format!("{} -> {}{}", outer.src.address, outer.dst_label(), words::vni(*outer)))]
        }
        step => {
            let label = if matches!(step, HopStep::Drop { .. }) { "dropped" } else { "step" };
            vec![(label, words::describe_hop(hop).1.join("; "))]
        }
    }
}

fn basis(hop: &Hop) -> &'static str {
    match (hop.basis, hop.seen_by) {
        (Basis::Inferred, _) | (_, Some(Observer::Inferred)) => "inferred from the node's state",
        (Basis::Observed, Some(Observer::Tc)) => "observed by a tc program",
        (Basis::Observed, Some(Observer::Tracepoint)) => "observed at a tracepoint",
        (Basis::Observed, Some(Observer::Socket)) => "observed by a packet socket's filter",
        (Basis::Observed, Some(Observer::Kprobe)) => "observed by a kprobe",
        (Basis::Observed, None) => "observed",
    }
}
