//! How findings name things.

use std::{borrow::Cow, net::IpAddr};

use podpath_model::{Kind, NetnsId, NodeState, Protocol, TableId};

use crate::flow::Flow;

/// The pod or node that has this address, or else the address.
pub fn host_label(state: &NodeState, address: IpAddr) -> String {
    match (state.pod_name(address), state.api_cache.holder(Kind::Node, address)) {
        (Some(pod), _) => pod.to_string(),
        _ if state.node.holder_of(address).is_some() => state.name.clone(),
        (_, Some(node)) => node.name.to_string(),
        _ => address.to_string(),
    }
}

/// "192.168.0.2 (n2)", if the API knows that node.
pub fn node_label(state: &NodeState, address: IpAddr) -> String {
    state
        .api_cache
        .holder(Kind::Node, address)
        .map_or_else(|| address.to_string(), |node| format!("{address} ({})", node.name))
}

pub fn source_label(state: &NodeState, flow: &Flow) -> String {
    flow.parties.source.as_ref().map_or_else(|| host_label(state, flow.tuple.src.address), ToString::to_string)
}

pub fn destination_label(flow: &Flow) -> String {
    let pod = flow.parties.backend.as_ref().filter(|_| flow.backend.is_none());
    match (flow.parties.service.as_ref().or(pod), flow.tuple.protocol) {
        (Some(name), Protocol::Icmp) => name.to_string(),
        (Some(name), _) => format!("{name}:{}", flow.tuple.dst.port),
        (None, protocol) => flow.tuple.dst.label(protocol),
    }
}

/// Where the request goes in the end, with the pod's name if it is here.
pub fn backend_label(flow: &Flow) -> String {
    let endpoint = flow.destination().label(flow.tuple.protocol);
    flow.parties.backend.as_ref().map_or_else(|| endpoint.clone(), |pod| format!("{endpoint} ({pod})"))
}

pub fn netns_label(state: &NodeState, netns: NetnsId) -> String {
    match state.pod_in(netns) {
        Some(pod) => pod.label(),
        None if netns == state.node.id => state.name.clone(),
        None => "a pod that is gone".to_owned(),
    }
}

/// "table 2", but just "main".
pub fn table_label(table: TableId) -> String {
    if matches!(table, TableId::MAIN | TableId::LOCAL) { table.to_string() } else { format!("table {table}") }
}

/// `ip`, or `ip -6`.
pub fn ip_command(address: IpAddr) -> &'static str {
    if address.is_ipv4() { "ip" } else { "ip -6" }
}

/// A path under `/proc/sys/net` as `sysctl` spells it, which swaps the dots and slashes.
pub fn sysctl_name(path: &str) -> String {
    let parts: Vec<_> = path.split('/').map(|part| part.replace('.', "/")).collect();
    format!("net.{}", parts.join("."))
}

/// A name from outside as one word of a suggested command.
pub fn shell_word(name: &str) -> Cow<'_, str> {
    shlex::try_quote(name).unwrap_or_default()
}

/// "3 SYNs".
pub fn counted(count: u32, noun: &str) -> String {
    match (count, noun.strip_suffix('y')) {
        (1, _) => format!("1 {noun}"),
        (_, Some(stem)) => format!("{count} {stem}ies"),
        (_, None) => format!("{count} {noun}s"),
    }
}
