//! Suggested commands. Every name from outside is quoted as one shell word.

use std::{borrow::Cow, net::IpAddr};

use podpath_analysis::{AddressFamily, Edit, NextCheck, RoutingRule, RuleSelector, Site, UfwDirection};

use super::firewall;

pub fn command(edit: &Edit) -> String {
    let ip_for = |address: &IpAddr| ip(AddressFamily::of(*address));
    match edit {
        Edit::AddDefaultRoute { gateway, device, table } => {
            format!(
                "{} route add default via {gateway} dev {} onlink table {table}",
                ip_for(gateway),
                shell_word(&device.name)
            )
        }
        Edit::AddHostRoute { address, device } => {
            format!("{} route add {address} dev {}", ip_for(address), shell_word(&device.name))
        }
        Edit::AddRule(rule) => {
            let (RuleSelector::From(address) | RuleSelector::To(address)) = &rule.selector;
            format!("{} rule add {} priority {}", ip_for(address), rule_spec(rule), rule.priority)
        }
        Edit::SetMac { device, mac } => format!("ip link set dev {} address {mac}", shell_word(&device.name)),
        Edit::EnableHairpin { device } => format!("bridge link set dev {} hairpin on", shell_word(&device.name)),
        Edit::SetSysctl { name, value } => format!("sysctl -w {}={value}", shell_word(name)),
        Edit::DeleteFirewallRule(rule) => firewall::delete(rule),
        Edit::AcceptAhead { rule, traffic } => firewall::accept_ahead(rule, traffic),
        Edit::FirewalldTrust { source } => format!("firewall-cmd --zone=trusted --add-source={source}"),
        Edit::FirewalldOpenPort { zone, source, protocol, port } => format!(
            "firewall-cmd --zone={} --add-rich-rule='rule family={} source address={source} port port={port} \
             protocol={} accept'",
            shell_word(zone),
            if source.addr().is_ipv4() { "ipv4" } else { "ipv6" },
            firewall::keyword(*protocol)
        ),
        Edit::UfwRouteFrom { source } => format!("ufw route allow from {source}"),
        Edit::UfwAllow { direction, source, to, protocol, port } => {
            let allow = match direction {
                UfwDirection::In => "allow",
                UfwDirection::Out => "allow out",
                UfwDirection::Routed => "route allow",
            };
            format!("ufw {allow} proto {} from {source} to {to} port {port}", firewall::keyword(*protocol))
        }
        Edit::DeleteUdpConntrackEntries { service, backend } => {
            format!("conntrack -D -p udp --orig-dst {service} --reply-src {backend}")
        }
        Edit::DisableChecksumOffload { device } => {
            format!("ethtool -K {} tx-checksum-ip-generic off", shell_word(device))
        }
    }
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
    match rule.selector {
        RuleSelector::From(address) => format!("from {address} lookup {}", rule.table),
        RuleSelector::To(address) => format!("to {address} lookup {}", rule.table),
    }
}

pub(super) fn ip(family: AddressFamily) -> &'static str {
    if family == AddressFamily::Ipv4 { "ip" } else { "ip -6" }
}

/// A name from outside as one word of a command.
pub fn shell_word(name: &str) -> Cow<'_, str> {
    shlex::try_quote(name).unwrap_or_default()
}
