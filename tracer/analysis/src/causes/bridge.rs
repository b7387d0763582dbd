//! Service traffic that stays on one bridge.

use std::net::IpAddr;

use podpath_model::{Link, LinkKind, NetnsSnapshot, NodeState};

use crate::{
    Cause, Verdict,
    case::Case,
    finding::Explanation,
    words::{backend_label, destination_label, shell_word, sysctl_name},
};

pub const BRIDGE_NETFILTER_OFF: Cause = Cause("bridge-netfilter-off");
const HAIRPIN_OFF: Cause = Cause("hairpin-off");

pub fn explain(case: &Case) -> Option<Explanation> {
    let (state, flow) = (case.state, case.flow);
    let (client, server) = (port_of(state, flow.tuple.src.address)?, port_of(state, flow.backend?.address)?);
    if client.master != server.master || case.drop_site().is_none() {
        return None;
    }
    let (bridge, service, backend) =
        (state.device_name(state.node.id, client.master?), destination_label(flow), backend_label(flow));
    let is_untranslated_reply = case.last().packet.tuple.src == flow.destination();
    if let Some(sysctl) =
        netfilter_switch(state.snapshot(state.node.id)?, flow.tuple.src.address).filter(|_| is_untranslated_reply)
    {
        let summary = format!(
            "The reply from {backend} crossed {bridge} without being translated back to {service}, so the client did not \
             know it. {sysctl} is off, and bridged packets skip netfilter."
        );
        return Some(netfilter_fix(Explanation::new(Verdict::Dropped, BRIDGE_NETFILTER_OFF, summary), &sysctl));
    }
    let died_in_bridge =
        case.last().netns == Some(state.node.id) && case.reason().is_none_or(|reason| reason.name == "NO_TX_TARGET");
    (client.index == server.index && !client.hairpin && died_in_bridge).then(|| {
        let port = &client.name;
        let summary = format!("{service} picked the caller itself, {backend}. {bridge} will not send a frame back by the port it came from, because hairpin mode is off on {port}.");
        Explanation::new(Verdict::Dropped, HAIRPIN_OFF, summary)
            .now(format!("bridge link set dev {} hairpin on", shell_word(port)))
            .for_good("Set hairpinMode to true in the bridge plugin's configuration.")
            .inferred(format!("hairpin mode is off on {port}"))
    })
}

/// The bridge port of the pod that has this address.
pub fn port_of(state: &NodeState, address: IpAddr) -> Option<&Link> {
    let port = state.node.link(*state.pod_at(address)?.devices.first()?)?;
    (state.node.link(port.master?)?.kind == LinkKind::Bridge).then_some(port)
}

/// The sysctl, if it is 0 or its module is not loaded.
pub fn netfilter_switch(snapshot: &NetnsSnapshot, family_of: IpAddr) -> Option<String> {
    let path = if family_of.is_ipv4() { "bridge/bridge-nf-call-iptables" } else { "bridge/bridge-nf-call-ip6tables" };
    (snapshot.sysctl(path).unwrap_or(0) == 0 && snapshot.sysctls.value().is_some_and(|all| !all.is_empty()))
        .then(|| sysctl_name(path))
}

pub fn netfilter_fix(explanation: Explanation, sysctl: &str) -> Explanation {
    explanation
        .now(format!("sysctl -w {sysctl}=1"))
        .for_good("Load br_netfilter at boot (/etc/modules-load.d), without which that sysctl does not exist, and set it in /etc/sysctl.d.")
        .inferred(format!("{sysctl} is 0 or absent"))
}
