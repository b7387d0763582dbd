//! How to change a firewall: through the program that owns a rule, or else with a command.

use podpath_analysis::{CalicoGuard, NamedRule, PolicyMatch, RuleOwner, Traffic, UntrackedLoses};
use podpath_model::{FirewallBackend, Protocol, TableFamily};

use super::command::shell_word;

pub fn owner(owner: RuleOwner) -> &'static str {
    match owner {
        RuleOwner::KubeProxy => "kube-proxy",
        RuleOwner::Calico => "Calico",
        RuleOwner::KubeRouter => "kube-router",
        RuleOwner::Flannel => "flannel",
        RuleOwner::AwsCni => "The AWS CNI",
        RuleOwner::Cilium => "Cilium",
        RuleOwner::Firewalld => "firewalld",
        RuleOwner::Ufw => "ufw",
        RuleOwner::Docker => "Docker",
        RuleOwner::PolicyAgent => "A network policy agent",
    }
}

/// For a rule that podpath has no command for.
pub fn how_to_change(rule: &NamedRule, node: &str) -> String {
    let Some(program) = rule.owner else {
        return format!("If this traffic should pass, have the chain's author exempt it (`{}`).", listing(rule));
    };
    let settings = match program {
        RuleOwner::KubeProxy => "the Service, and kube-proxy's configuration",
        RuleOwner::Calico => "Calico's policies, host endpoints and FelixConfiguration",
        RuleOwner::KubeRouter => "the NetworkPolicies, and kube-router's flags",
        RuleOwner::PolicyAgent => "the NetworkPolicies",
        RuleOwner::Flannel => "flannel's configuration",
        RuleOwner::AwsCni => "the environment variables of the aws-node DaemonSet",
        RuleOwner::Cilium => "Cilium's policies and configuration",
        RuleOwner::Firewalld => "its zones and policies (`firewall-cmd --list-all-zones`, `--list-all-policies`)",
        RuleOwner::Ufw => "its rules (`ufw status numbered`, and /etc/ufw/before.rules)",
        RuleOwner::Docker => "Docker's networks and published ports (`docker network inspect`)",
    };
    format!(
        "{} manages this chain on {node}, and would undo an edit. If this traffic should pass, change {settings}.",
        owner(program)
    )
}

pub fn policy_match(found: &PolicyMatch) -> String {
    match found {
        PolicyMatch::NotInSet { policy, set, address } => {
            format!("{policy} would allow it if {address} were in the set {set}")
        }
        PolicyMatch::OtherPorts { policy, allowed, denied } if allowed.is_empty() => {
            format!("{policy} allows it only on other ports than {denied}")
        }
        PolicyMatch::OtherPorts { policy, allowed, denied } => {
            let ports = super::listed(allowed.iter().map(super::policy::port_range));
            format!("{policy} allows it only on port {ports}, not on {denied}")
        }
        PolicyMatch::InSet { set, address } => format!("{address} is in the rule's set {set}"),
    }
}

pub fn untracked(loses: UntrackedLoses) -> &'static str {
    match loses {
        UntrackedLoses::Dnat => "Without conntrack there is no NAT, so its destination was not translated.",
        UntrackedLoses::Snat => "Without conntrack there is no NAT, so it was not masqueraded.",
        UntrackedLoses::WayBack => "Without conntrack, the request's NAT was not undone for the reply.",
        UntrackedLoses::Acceptance => "The firewall accepts by connection state, so it dropped the packet.",
    }
}

pub fn calico_guard(guard: &CalicoGuard) -> String {
    match guard {
        CalicoGuard::UnknownHost { source } => {
            format!("Calico takes tunnel packets only from its set of node addresses, and {source} is not in it.")
        }
        CalicoGuard::UnknownInterface { device, pod: Some(pod) } => {
            format!("Felix has not programmed {device}, the device of {pod}.")
        }
        CalicoGuard::UnknownInterface { device, pod: None } => format!("Felix has not programmed {device}."),
        CalicoGuard::SpoofedSource { source, device } => {
            format!("That is its anti-spoofing rule, and {source} is not the address of the pod behind {device}.")
        }
        CalicoGuard::NoRouteBack { source, device } => {
            format!("That is its anti-spoofing rule, and the node does not route {source} back through {device}.")
        }
        CalicoGuard::NoProfile => "No NetworkPolicy denied it.".to_owned(),
        CalicoGuard::TunnelFromPod => "Calico does not let pods send VXLAN or IPIP packets of their own.".to_owned(),
    }
}

pub fn satisfy_calico(guard: &CalicoGuard, node: &str) -> String {
    match guard {
        CalicoGuard::UnknownHost { source } => format!(
            "If {source} is a node, make Calico detect that address for it (IP_AUTODETECTION_METHOD), and check for NAT \
             between the nodes. Other hosts belong in Felix's externalNodesList."
        ),
        CalicoGuard::UnknownInterface { .. } | CalicoGuard::NoRouteBack { .. } | CalicoGuard::NoProfile => format!(
            "Check that calico-node on {node} is ready and reaches the API server, and read Felix's log there. If Felix \
             is healthy, recreate the pod."
        ),
        CalicoGuard::SpoofedSource { source, .. } => format!(
            "Make the pod send from its own address, or masquerade {source} inside it. To allow it, use the pod annotation \
             cni.projectcalico.org/allowedSourcePrefixes with Felix's workloadSourceSpoofing."
        ),
        CalicoGuard::TunnelFromPod => {
            "Use another port, or set Felix's allowVXLANPacketsFromWorkloads or allowIPIPPacketsFromWorkloads."
                .to_owned()
        }
    }
}

/// The command that lists its chain with the rules' numbers.
pub fn listing(rule: &NamedRule) -> String {
    match rule.backend {
        FirewallBackend::Nftables => format!("nft -a list chain {}", nft_chain(rule)),
        _ => format!("{} -nvL {} --line-numbers", iptables(rule), shell_word(rule.chain())),
    }
}

pub fn delete(rule: &NamedRule) -> String {
    match nft_handle(rule) {
        Some(handle) => format!("nft delete rule {} handle {handle}", nft_chain(rule)),
        None => format!("{} -D {} {}", iptables(rule), shell_word(rule.chain()), rule.position().unwrap_or_default()),
    }
}

pub fn accept_ahead(rule: &NamedRule, traffic: &Traffic) -> String {
    let &Traffic { protocol, from, to, port, is_reply } = traffic;
    let protocol = if protocol == Protocol::Icmp && to.is_ipv6() { "ipv6-icmp" } else { keyword(protocol) };
    let port_name = if is_reply { "sport" } else { "dport" };
    if rule.backend == FirewallBackend::Nftables {
        let place = match nft_handle(rule) {
            Some(handle) => format!("insert rule {} position {handle}", nft_chain(rule)),
            None => format!("add rule {}", nft_chain(rule)),
        };
        let ip = if to.is_ipv4() { "ip" } else { "ip6" };
        let transport =
            port.map_or(format!("meta l4proto {protocol}"), |port| format!("{protocol} {port_name} {port}"));
        return format!("nft {place} {ip} saddr {from} {ip} daddr {to} {transport} accept");
    }
    let chain = shell_word(rule.chain());
    let place = rule.position().map_or(format!("-A {chain}"), |position| format!("-I {chain} {position}"));
    let port = port.map(|port| format!(" --{port_name} {port}")).unwrap_or_default();
    format!("{} {place} -s {from} -d {to} -p {protocol}{port} -j ACCEPT", iptables(rule))
}

/// As the firewall tools spell it.
pub fn keyword(protocol: Protocol) -> &'static str {
    match protocol {
        Protocol::Tcp => "tcp",
        Protocol::Udp => "udp",
        Protocol::Icmp => "icmp",
        // In /etc/protocols, "ipip" is another protocol.
        Protocol::Ipip => "4",
        Protocol::Ipv6InIp => "41",
        Protocol::Esp => "esp",
    }
}

/// "ip6tables-nft -t filter".
fn iptables(rule: &NamedRule) -> String {
    let program = rule.backend.to_string();
    let program = if rule.family == TableFamily::Ip6 { program.replace("ip", "ip6") } else { program };
    format!("{program} -t {}", shell_word(&rule.table))
}

/// "inet filter forward".
fn nft_chain(rule: &NamedRule) -> String {
    format!("{} {} {}", rule.family.name(), shell_word(&rule.table), shell_word(rule.chain()))
}

fn nft_handle(named: &NamedRule) -> Option<u64> {
    let (_, rule) = named.rule.as_ref().filter(|_| named.backend == FirewallBackend::Nftables)?;
    rule.handle
}
