//! A path as the few stations that a picture of it needs.

use podpath_analysis::{Finding, Hop, HopStep, Verdict, flow::Direction, table_label};

use super::clean;

/// Its text is clean.
#[derive(Clone, Debug)]
pub struct PathNode {
    pub direction: Direction,
    /// The node or pod that it is in. Empty between them.
    pub place: String,
    /// "veth", "DNAT", "route".
    pub kind: String,
    pub name: String,
    /// The address that the packet starts from or has come to, or its tunnel's far end.
    pub address: Option<String>,
    pub microseconds: Option<u64>,
    /// Its number among the finding's hops.
    pub hop: usize,
    /// The packet got no further.
    pub is_death: bool,
}

pub fn stations(finding: &Finding) -> Vec<PathNode> {
    let (mut stations, mut is_wrapped) = (Vec::<PathNode>::new(), false);
    for (index, hop) in finding.hops.iter().enumerate().filter(|(_, hop)| !hop.is_minor) {
        let (kind, name, address) = label(hop);
        let station = PathNode {
            direction: hop.direction,
            place: clean(&hop.name).into_owned(),
            kind: kind.to_owned(),
            name: clean(&name).into_owned(),
            address,
            microseconds: hop.microseconds,
            hop: index,
            is_death: matches!(hop.step, HopStep::Drop { .. } | HopStep::Network { arrived: false, .. }),
        };
        let last = stations.last_mut().filter(|last| last.direction == hop.direction);
        match (&hop.step, last) {
            // A tunnel is one station, with the outer packet's way out.
            (HopStep::Encapsulate { tunnel, .. }, Some(last)) if last.kind == "VXLAN" => {
                last.address = tunnel.as_ref().map(|outer| format!("to {}", outer.dst))
            }
            (HopStep::Route(route), Some(last)) if last.kind == "VXLAN" && route.device.is_some() && is_wrapped => {}
            (HopStep::In { .. }, Some(last)) if last.kind == "unwrap" => {
                *last = PathNode { address: last.address.take(), ..station }
            }
            // A bridge matters only to packets that it passes from port to port.
            (HopStep::In { .. } | HopStep::Out { .. }, Some(_)) if station.kind == "bridge" => {}
            _ => stations.push(station),
        }
        is_wrapped = matches!(hop.step, HopStep::Encapsulate { .. });
    }
    let is_way_out =
        |hop: &Hop| matches!(hop.step, HopStep::Out { .. }) && matches!(kind_of(hop), "ENI" | "uplink" | "device");
    let next_is_here = |pair: &[PathNode]| pair.get(1).is_some_and(|next| next.direction == pair[0].direction);
    let exit = (0..stations.len())
        .rfind(|&index| is_way_out(&finding.hops[stations[index].hop]) && !next_is_here(&stations[index..]));
    if let Some(exit) = exit {
        let is_death = finding.verdict == Verdict::Lost && exit + 1 == stations.len();
        let name = match (is_death, stations[exit].direction, stations.get(exit + 1)) {
            (true, ..) => "no reply",
            (_, Direction::Request, Some(_)) if finding.verdict == Verdict::Refused => "refused",
            (_, Direction::Request, Some(_)) => "answered",
            _ => "not seen",
        };
        let beyond = PathNode {
            place: String::new(),
            kind: "beyond".to_owned(),
            name: name.to_owned(),
            address: None,
            microseconds: None,
            is_death,
            ..stations[exit].clone()
        };
        stations.insert(exit + 1, beyond);
    }
    // It arrived, and found no socket that would take it.
    if finding.verdict == Verdict::Dropped
        && stations.iter().all(|station| !station.is_death)
        && let Some(last) = stations.last_mut()
    {
        last.is_death = true;
    }
    stations
}

fn kind_of(hop: &Hop) -> &'static str {
    hop.link.as_ref().and_then(|link| link.device_kind).unwrap_or("device")
}

fn label(hop: &Hop) -> (&'static str, String, Option<String>) {
    let is_reply = hop.direction == Direction::Reply;
    // A backend's label has its pod's name too.
    let address = |label: &str| label.split([' ', ',']).next().unwrap_or(label).to_owned();
    let (kind, name) = match &hop.step {
        HopStep::Out { packet, .. } if hop.place == "pod" => return ("pod", hop.name.clone(), Some(address(packet))),
        HopStep::In { packet, .. } if hop.place == "pod" => {
            return ("pod", hop.name.clone(), packet.rsplit(' ').next().map(str::to_owned));
        }
        HopStep::In { device, .. } | HopStep::Out { device, .. } => (kind_of(hop), device.clone()),
        HopStep::Dnat { to, .. } => (if is_reply { "un-SNAT" } else { "DNAT" }, address(to)),
        HopStep::Snat { to, .. } => (if is_reply { "un-DNAT" } else { "SNAT" }, address(to)),
        HopStep::Route(route) => {
            let tables = route.notable().map(|tried| {
                let table = tried.table.map_or_else(|| tried.result.clone(), table_label);
                if tried.missed { format!("{table}: none") } else { table }
            });
            let tables: Vec<_> = tables.collect();
            (
                "route",
                if tables.is_empty() {
                    route.device.clone().unwrap_or_default()
                } else {
                    tables[tables.len().saturating_sub(2)..].join(", ")
                },
            )
        }
        HopStep::Bridge { device } => ("bridge", device.clone()),
        HopStep::Redirect { device } => ("redirect", device.clone()),
        HopStep::Netfilter { hook, .. } => ("netfilter", hook.clone()),
        HopStep::Encapsulate { tunnel, device } => ("wrap", tunnel.as_ref().map_or(device, |outer| &outer.dst).clone()),
        HopStep::Decapsulate { tunnel } => {
            let name = tunnel.as_ref().map(|outer| format!("VNI {}", outer.vni)).unwrap_or_default();
            return ("unwrap", name, tunnel.as_ref().map(|outer| format!("from {}", outer.src)));
        }
        HopStep::Network { to, arrived: true, .. } => ("network", format!("to {to}")),
        HopStep::Network { to, .. } => ("network", format!("never reached {to}")),
        HopStep::Drop { reason, function, .. } => {
            ("dropped", reason.clone().or(function.clone()).unwrap_or_else(|| "no reason given".to_owned()))
        }
    };
    (kind, name, None)
}
