//! Suggested commands. Every name from outside is quoted as one shell word.

use std::{borrow::Cow, net::IpAddr};

use podpath_analysis::{AddressFamily, Edit, NextCheck, RoutingRule, RuleSelector, Site, UfwDirection};
use podpath_model::{Protocol, RouteKind, Rule, RuleAction, TableId};

use super::{firewall, prefix};

pub fn command(edit: &Edit) -> String {
    let ip_for = |address: &IpAddr| ip(AddressFamily::of(*address));
    match edit {
        Edit::SetLinkUp { device } => format!("ip link set dev {} up", shell_word(&device.name)),
        Edit::SetMaster { device, bridge } => {
            format!("ip link set dev {} master {}", shell_word(&device.name), shell_word(&bridge.name))
        }
        Edit::AddAddress { address, device } => {
            // Duplicate address detection would keep it out of use for a second or two.
            let at_once = if address.addr().is_ipv6() { " nodad" } else { "" };
            format!("ip address add {address} dev {}{at_once}", shell_word(&device.name))
        }
        Edit::AddRoute { prefix: to, gateway, device, table } => {
            let device = shell_word(&device.name);
            let way = gateway.map_or(format!("dev {device}"), |gateway| format!("via {gateway} dev {device} onlink"));
            format!("{} route add {} {way}{}", ip_for(&to.addr()), prefix(*to), in_table(*table))
        }
        Edit::AddLocalRoute { address, device } => {
            format!("ip route add local {address} dev {} table local", shell_word(&device.name))
        }
        Edit::DeleteRoute { prefix: to, table, metric, kind, device } => {
            let device = device.as_ref().map(|device| format!(" dev {}", shell_word(&device.name))).unwrap_or_default();
            let kind = if let RouteKind::Reject(rejection) = kind { format!("{rejection} ") } else { String::new() };
            let metric = if *metric == 0 { String::new() } else { format!(" metric {metric}") };
            format!("{} route del {kind}{}{device}{metric}{}", ip_for(&to.addr()), prefix(*to), in_table(*table))
        }
        Edit::AddRule(rule) => format!("{} rule add {} priority {}", ip(rule.family), rule_spec(rule), rule.priority),
        Edit::DeleteRule(rule) => format!("{} rule del {}", ip_for(&rule.src.addr()), existing_rule(rule)),
        Edit::SetNeighbour { address, mac, device } => {
            format!("ip neighbour replace {address} lladdr {mac} dev {} nud permanent", shell_word(&device.name))
        }
        Edit::SetFdbEntry { mac, device, remote } => {
            format!("bridge fdb replace {mac} dev {} dst {remote}", shell_word(&device.name))
        }
        Edit::SendFrom { source, gateway, device } => {
            format!(
                "{} route replace default via {gateway} dev {} onlink src {source}",
                ip_for(source),
                shell_word(&device.name)
            )
        }
        Edit::SetMac { device, mac } => format!("ip link set dev {} address {mac}", shell_word(&device.name)),
        Edit::EnableHairpin { device } => format!("bridge link set dev {} hairpin on", shell_word(&device.name)),
        Edit::SetSysctl { name, value } => format!("sysctl -w {}={value}", shell_word(name)),
        Edit::DeleteFirewallRule(rule) => firewall::delete(rule),
        Edit::AcceptAhead { rule, traffic } => firewall::accept_ahead(rule, traffic),
        Edit::FirewalldTrust { source } => format!("firewall-cmd --zone=trusted --add-source={source}"),
        Edit::FirewalldOpenPort { zone, source, protocol, port } => {
            let (family, protocol) =
                (if source.addr().is_ipv4() { "ipv4" } else { "ipv6" }, firewall::keyword(*protocol));
            let traffic = match port {
                Some(port) => format!("port port={port} protocol={protocol}"),
                None => format!("protocol value={protocol}"),
            };
            let rule = format!("rule family={family} source address={source} {traffic} accept");
            format!("firewall-cmd --zone={} --add-rich-rule='{rule}'", shell_word(zone))
        }
        Edit::UfwRouteFrom { source } => format!("ufw route allow from {source}"),
        Edit::UfwAllow { direction, source, to, protocol, port } => {
            let allow = match direction {
                UfwDirection::In => "allow",
                UfwDirection::Out => "allow out",
                UfwDirection::Routed => "route allow",
            };
            let protocol = if *protocol == Protocol::Ipv6InIp { "ipv6" } else { firewall::keyword(*protocol) };
            let port = port.map(|port| format!(" port {port}")).unwrap_or_default();
            format!("ufw {allow} proto {protocol} from {source} to {to}{port}")
        }
        Edit::DeleteUdpConntrackEntries { service, backend } => {
            format!("conntrack -D -p udp --orig-dst {service} --reply-src {backend}")
        }
        Edit::DisableChecksumOffload { device } => {
            format!("ethtool -K {} tx-checksum-ip-generic off", shell_word(device))
        }
    }
}

fn in_table(table: TableId) -> String {
    if table == TableId::MAIN { String::new() } else { format!(" table {table}") }
}

/// Enough of it to tell it from another rule of the same priority.
fn existing_rule(rule: &Rule) -> String {
    let mut words = vec![format!("priority {}", rule.priority)];
    words.extend(rule.inverted.then(|| "not".to_owned()));
    words.extend((rule.src.prefix_len() > 0).then(|| format!("from {}", prefix(rule.src))));
    words.extend(rule.dst.map(|dst| format!("to {}", prefix(dst))));
    words.extend(rule.mark.map(|(value, mask)| format!("fwmark {value:#x}/{mask:#x}")));
    if let RuleAction::Lookup(table) = rule.action {
        words.push(format!("lookup {table}"));
    }
    words.join(" ")
}

/// As kubectl names it.
pub fn site(site: &Site) -> String {
    match site {
        Site::Node(node) => format!("node/{node}"),
        Site::Pod(pod) => format!("pod/{pod}"),
    }
}

pub(super) fn next_check(check: &NextCheck) -> String {
    match check {
        NextCheck::Why { pod } => format!("podpath why {}", shell_word(pod)),
        NextCheck::PluginWhy { pod } => format!("kubectl podpath why {}", shell_word(&pod.to_string())),
        NextCheck::DescribePod { pod } => {
            format!("kubectl describe pod -n {} {}", shell_word(&pod.namespace), shell_word(&pod.name))
        }
        NextCheck::ListPodLabels { namespace } => {
            format!("kubectl get pods -n {} --show-labels", shell_word(namespace))
        }
    }
}

/// "from 10.0.1.21 lookup 2".
pub(super) fn rule_spec(rule: &RoutingRule) -> String {
    let selector = match rule.selector {
        Some(RuleSelector::From(address)) => format!("from {address}"),
        Some(RuleSelector::To(address)) => format!("to {address}"),
        Some(RuleSelector::Fwmark(bits)) => format!("fwmark {bits:#x}/{bits:#x}"),
        None => "from all".to_owned(),
    };
    format!("{selector} lookup {}", rule.table)
}

pub(super) fn ip(family: AddressFamily) -> &'static str {
    if family == AddressFamily::Ipv4 { "ip" } else { "ip -6" }
}

/// A name from outside as one word of a command.
pub fn shell_word(name: &str) -> Cow<'_, str> {
    shlex::try_quote(name).unwrap_or_default()
}
