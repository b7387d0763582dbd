//! The kernel's and Cilium's drop reasons in plain words.

use podpath_analysis::flow::DropKind;

/// "NETFILTER_DROP in nft_do_chain", or as much of that as the kernel gave.
pub fn site(reason: Option<&str>, function: Option<&str>) -> String {
    match (reason, function) {
        (Some(reason), Some(function)) => format!("{reason} in {function}"),
        (Some(reason), None) => reason.to_owned(),
        (None, Some(function)) => format!("in {function}, with no reason given"),
        (None, None) => "no reason or function given".to_owned(),
    }
}

pub fn meaning(kind: DropKind) -> &'static str {
    explain(kind).0
}

pub fn remedy(kind: DropKind) -> &'static str {
    explain(kind).1
}

fn explain(kind: DropKind) -> (&'static str, &'static str) {
    match kind {
        DropKind::Netfilter => (
            "netfilter discarded it",
            "Find the rule or policy whose counter rises (`iptables-save -c`, `nft list ruleset`), and check that \
             conntrack is not full (`conntrack -S`).",
        ),
        DropKind::NoSocket | DropKind::TcpLookup => (
            "no socket there takes it",
            "Check what the pod listens on (`ss -lntu`), and that the Service's targetPort is that port.",
        ),
        DropKind::NeighbourUnresolved => (
            "the next hop does not answer ARP or neighbour discovery",
            "Check that the next hop's address is in use and on that link (`ip neigh`). A Service may still list a pod \
             that is gone.",
        ),
        DropKind::NeighbourTableFull => {
            ("the neighbour table is full", "Raise net.ipv4.neigh.default.gc_thresh3, or the same setting for IPv6.")
        }
        DropKind::NoRoute => ("there is no route to its destination", "Restore the route (`ip route show table all`)."),
        DropKind::NotForwarding => (
            "it is not for this host, and forwarding is off",
            "Turn forwarding on: net.ipv4.ip_forward, net.ipv6.conf.all.forwarding and the device's own setting.",
        ),
        DropKind::RejectingRoute => (
            "routing rejected it",
            "Look for a missing, blackhole, unreachable or prohibit route (`ip route show table all`), and check that \
             forwarding is on.",
        ),
        DropKind::ReversePath | DropKind::InputRouting => (
            "it failed the check of its source address",
            "Make the route back to its source use the device it came in by, or set that device's rp_filter to 2.",
        ),
        DropKind::TooBig => (
            "it is larger than the MTU of the device that it had to leave by",
            "Make the pod's MTU fit that of the devices after it (`ip link`).",
        ),
        DropKind::Forwarding => (
            "it cannot be forwarded, because its TTL ran out or it is too large",
            "Look for a routing loop (`ip route get` on each hop), and compare the MTUs.",
        ),
        DropKind::TcIngress | DropKind::TcEgress => (
            "a tc program or filter discarded it, as network policies do",
            "Check the network policies that select the pod. `bpftool net` and `tc filter show` list the programs.",
        ),
        DropKind::ReceiveBufferFull => (
            "the socket's receive buffer is full",
            "The receiver reads too slowly: give it more CPU, or a larger buffer.",
        ),
        DropKind::CpuBacklog => {
            ("the CPU's receive queue is full", "Raise net.core.netdev_max_backlog, or spread the load over more CPUs.")
        }
        DropKind::Checksum | DropKind::UdpChecksum => {
            ("its checksum is wrong", "Check checksum offload on the sender (`ethtool -k`).")
        }
        DropKind::TunnelReceive => {
            ("no VXLAN device here takes it", "Compare the VNI and port on both nodes (`ip -d link`).")
        }
        DropKind::NoTransmitTarget => (
            "the tunnel or bridge has nowhere to send it",
            "Check the forwarding entries (`bridge fdb`) and the route to the other node. Restarting the CNI's agent \
             rewrites them.",
        ),
        DropKind::VethPeer => ("the veth's other end is down, or its MTU is too small", "Check both ends (`ip link`)."),
        DropKind::Qdisc => {
            ("the device's queue discarded it", "Look at the queue and any bandwidth limit (`tc -s qdisc`).")
        }
        _ => (
            "the kernel discarded it",
            "Check the settings of the last device and route in the path, and search for the reason and the function.",
        ),
    }
}

pub fn cilium_reason(code: u8) -> &'static str {
    match code {
        132 => "the source address is not the pod's",
        133 => "no network policy allows it",
        136 => "it is too large, and may not be fragmented",
        140 => "a part of its datapath is not loaded",
        151 => "the destination cannot be routed to",
        155 => "its own conntrack table took no new entry",
        158 => "the Service has no backend",
        160 => "it knows no node for the destination",
        167 => "it has no NAT entry for the packet",
        169 => "the route lookup failed",
        177 => "the source is outside the Service's source ranges",
        181 => "a network policy denies it",
        196 => "the TTL ran out",
        203 => "the pod's endpoint is not ready",
        _ => "`cilium-dbg monitor --type drop` spells it out",
    }
}
