//! Packets that the node's routing turns away or sends astray.

use std::net::IpAddr;

use podpath_model::{IfIndex, NetnsSnapshot, NodeState, Pod, RouteKey};

use crate::{
    Cause, Verdict,
    case::Case,
    finding::Explanation,
    route::{RouteDecision, Router},
    words::{ip_command, shell_word, sysctl_name},
};

pub const FORWARDING_OFF: Cause = Cause("forwarding-off");
const REVERSE_PATH_FILTER: Cause = Cause("reverse-path-filter");
const ROUTE_REJECTS: Cause = Cause("route-rejects");
const NODE_HAS_NO_ROUTE: Cause = Cause("node-has-no-route");
pub const MISSING_POD_ROUTE: Cause = Cause("missing-pod-route");

const REASONS: [&str; 3] = ["IP_INADDRERRORS", "IP_INNOROUTES", "IP_RPFILTER"];
/// Where kernels that give no reason free such packets.
const FUNCTIONS: [&str; 9] = [
    "ip_error",
    "ip_rcv_finish_core",
    "ip_rcv_finish",
    "ip_rcv",
    "ip_sublist_rcv",
    "ip6_forward",
    "ip6_pkt_drop",
    "dst_discard",
    "br_nf_pre_routing_finish",
];

pub fn explain(case: &Case) -> Option<Explanation> {
    let (state, last) = (case.state, case.last());
    if last.netns != Some(state.node.id) || last.packet.tunnel.is_some() {
        return None;
    }
    let Some(site) = case.drop_site() else { return local_pod_left(case) };
    let is_routing = match case.reason() {
        Some(reason) => REASONS.contains(&reason.name),
        None => site.function.as_deref().is_some_and(|function| FUNCTIONS.contains(&function)),
    };
    let (snapshot, ingress) = (state.snapshot(state.node.id).filter(|_| is_routing)?, last.ingress?);
    let (src, dst) = (last.packet.sender(), last.packet.tuple.dst.address);
    let decide = |key| Router::for_packet(&state.node, key, last.packet.tuple).inferred();
    let (entry, dropped) =
        (state.device_name(state.node.id, ingress), format!("{} dropped the {}", state.name, case.packet()));
    let onward = decide(RouteKey { src, dst, mark: last.mark, ingress });

    if let Some(sysctl) = forwarding_switch(snapshot, dst, &entry).filter(|_| !state.node.owns(dst)) {
        let summary = format!("{dropped} because forwarding is off: {sysctl} is 0. It came in by {entry}.");
        return Some(forwarding_fix(Explanation::new(Verdict::Dropped, FORWARDING_OFF, summary), &sysctl));
    }
    if onward.device.is_none() {
        return Some(no_way(snapshot, &onward, dst, &dropped));
    }
    // The kernel takes the higher of the two settings, and asks for the way back without the mark.
    let (sysctl, mode) = ["all", &entry]
        .map(|device| format!("ipv4/conf/{device}/rp_filter"))
        .into_iter()
        .filter_map(|path| Some((sysctl_name(&path), snapshot.sysctl(&path)?)))
        .max_by_key(|(_, mode)| *mode)?;
    let back = decide(RouteKey { src: dst, dst: src, mark: 0, ingress: IfIndex::LOOPBACK });
    let fails = src.is_ipv4()
        && if mode == 1 { back.device.as_ref() != Some(&entry) } else { mode == 2 && back.device.is_none() };
    fails.then(|| {
        let summary = format!(
            "{dropped} because {sysctl} is {mode}. It came in by {entry}, and the way back to {src} is {}.",
            back.describe()
        );
        Explanation::new(Verdict::Dropped, REVERSE_PATH_FILTER, summary)
            .now(format!("sysctl -w {}=2", shell_word(&sysctl_name(&format!("ipv4/conf/{entry}/rp_filter")))))
            .for_good("Keep that setting in the node image, or make the route back use the same device.")
            .inferred(format!("{sysctl} is {mode}"))
    })
}

/// The sysctl that turns forwarding off for packets that come in by `device`, if one does.
pub fn forwarding_switch(snapshot: &NetnsSnapshot, family_of: IpAddr, device: &str) -> Option<String> {
    let is_off = |path: &str| snapshot.sysctl(path) == Some(0);
    let own = format!("ipv4/conf/{device}/forwarding");
    let path = match family_of {
        IpAddr::V4(_) if !is_off(&own) => return None,
        IpAddr::V4(_) if is_off("ipv4/ip_forward") => "ipv4/ip_forward",
        IpAddr::V4(_) => &own,
        IpAddr::V6(_) => Some("ipv6/conf/all/forwarding").filter(|path| is_off(path))?,
    };
    Some(sysctl_name(path))
}

pub fn forwarding_fix(explanation: Explanation, sysctl: &str) -> Explanation {
    explanation
        .now(format!("sysctl -w {}=1", shell_word(sysctl)))
        .for_good("Look in /etc/sysctl.d for a hardening file that sets it to 0; it is applied again at each `sysctl --system`.")
        .inferred(format!("{sysctl} is 0"))
}

fn no_way(snapshot: &NetnsSnapshot, route: &RouteDecision, dst: IpAddr, dropped: &str) -> Explanation {
    let ip = ip_command(dst);
    if route.winner().is_some() {
        return Explanation::new(
            Verdict::Dropped,
            ROUTE_REJECTS,
            format!("{dropped} because its route discards it: {}.", route.describe()),
        )
        .now(format!(
            "Delete that route or rule, or add a more specific route (`{ip} route show table all`, `{ip} rule`)."
        ));
    }
    let summary = format!("{dropped} because it has no route to {dst}: {}.", route.describe());
    let mut uplinks = snapshot
        .sysctls
        .value()
        .into_iter()
        .flatten()
        .filter(|(path, value)| path.ends_with("/accept_ra") && **value == 1);
    let takes_advertisements =
        uplinks.any(|(path, _)| !path.contains("/lo/")) && snapshot.sysctl("ipv6/conf/all/forwarding") == Some(1);
    if dst.is_ipv6() && takes_advertisements {
        let summary = summary
            + " With forwarding on and accept_ra=1, router advertisements are ignored, so a default route learnt from them expires.";
        return Explanation::new(Verdict::Dropped, NODE_HAS_NO_ROUTE, summary)
            .now("Set net.ipv6.conf.UPLINK.accept_ra=2 on the uplink, or add the route by hand.");
    }
    Explanation::new(Verdict::Dropped, NODE_HAS_NO_ROUTE, summary)
        .now(format!("Restore the route (`{ip} route show table all`); restarting the CNI's agent rewrites its own."))
}

fn local_pod_left(case: &Case) -> Option<Explanation> {
    let dst = case.last().packet.tuple.dst.address;
    let pod = case.state.pod_at(dst).filter(|_| case.vanished())?;
    let (lack, command) = lack_of_way_in(case.state, pod, dst)?;
    let summary = format!(
        "The {} left by {} although {} is on this node: {lack}. It was routed with {}.",
        case.packet(),
        case.device()?,
        pod.label(),
        case.route()?.describe()
    );
    Some(Explanation::new(Verdict::Lost, MISSING_POD_ROUTE, summary).now(command).inferred(lack))
}

/// What the node lacks to route to one of its pods, and the command that adds it.
pub fn lack_of_way_in(state: &NodeState, pod: &Pod, address: IpAddr) -> Option<(String, String)> {
    let veth = state.node.link(*pod.devices.first()?)?;
    let (device, ip) = (veth.master.unwrap_or(veth.index), ip_command(address));
    let has_route = state
        .node
        .routes
        .iter()
        .any(|route| route.dst.contains(&address) && route.next_hops.iter().any(|hop| hop.device == device));
    let has_rule = state.node.rules.iter().any(|rule| rule.dst == Some(address.into()));
    if !has_route {
        let device = state.device_name(state.node.id, device);
        Some((
            format!("the route to {address} by {device} is missing"),
            format!("{ip} route add {address} dev {}", shell_word(&device)),
        ))
    } else if pod.eni.is_some() && !has_rule {
        Some((
            format!("the rule `to {address} lookup main` (priority 512) is missing"),
            format!("{ip} rule add to {address} lookup main priority 512"),
        ))
    } else {
        None
    }
}
