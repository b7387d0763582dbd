//! The kernel's drop reasons and places in plain words.

pub struct Meaning {
    pub what: &'static str,
    pub advice: &'static str,
}

pub fn meaning(reason: Option<&str>, function: Option<&str>) -> Meaning {
    let (what, advice) = match reason.or(function).unwrap_or_default() {
        "NETFILTER_DROP" => (
            "netfilter discarded it",
            "Find the rule or policy whose counter rises (`iptables-save -c`, `nft list ruleset`); check that conntrack is not full (`conntrack -S`).",
        ),
        "NO_SOCKET" => (
            "no socket there takes it",
            "Check what the pod listens on (`ss -lntu`), and that the Service's targetPort is that port.",
        ),
        "NEIGH_FAILED" | "NEIGH_QUEUEFULL" | "NEIGH_DEAD" => (
            "the next hop does not answer ARP or neighbour discovery",
            "Check that the next hop's address is in use and on that link (`ip neigh`). A Service may still list a pod that is gone.",
        ),
        "NEIGH_CREATEFAIL" => {
            ("the neighbour table is full", "Raise net.ipv4.neigh.default.gc_thresh3, or its IPv6 twin.")
        }
        "IP_INNOROUTES" | "IP_OUTNOROUTES" => {
            ("there is no route to its destination", "Restore the route (`ip route show table all`).")
        }
        "IP_INADDRERRORS" => (
            "it is not for this host, and forwarding is off",
            "Turn forwarding on: net.ipv4.ip_forward, net.ipv6.conf.all.forwarding and the device's own.",
        ),
        "ip_error" | "ip6_pkt_drop" | "dst_discard" | "dst_discard_out" => (
            "routing rejected it",
            "Look for a missing, blackhole, unreachable or prohibit route (`ip route show table all`), and check that forwarding is on.",
        ),
        "IP_RPFILTER" | "ip_rcv_finish_core" => (
            "it failed the check of its source address",
            "Make the route back to its source use the device it came in by, or set that device's rp_filter to 2.",
        ),
        "PKT_TOO_BIG" | "ip_fragment" => (
            "it is larger than the MTU of its way out",
            "Make the pod's MTU fit that of the devices after it (`ip link`).",
        ),
        "IP_INHDR" | "ip_forward" | "ip6_forward" => (
            "it cannot be forwarded: its TTL ran out, or it is too large",
            "Look for a routing loop (`ip route get` on each hop), and compare the MTUs.",
        ),
        "TC_INGRESS" | "TC_EGRESS" => (
            "a tc program or filter discarded it, as network policies do",
            "Check the network policies that select the pod; `bpftool net` and `tc filter show` list the programs.",
        ),
        "SOCKET_RCVBUFF" | "PROTO_MEM" => (
            "the socket's receive buffer is full",
            "The receiver reads too slowly: give it more CPU, or a larger buffer.",
        ),
        "CPU_BACKLOG" => {
            ("the CPU's receive queue is full", "Raise net.core.netdev_max_backlog, or spread the load over more CPUs.")
        }
        "UDP_CSUM" | "TCP_CSUM" | "IP_CSUM" | "ICMP_CSUM" => {
            ("its checksum is wrong", "Suspect checksum offload on the sender (`ethtool -k`).")
        }
        "VXLAN_VNI_NOT_FOUND" | "VXLAN_INVALID_HDR" | "vxlan_rcv" => {
            ("no VXLAN device here takes it", "Compare the VNI and port on both nodes (`ip -d link`).")
        }
        "NO_TX_TARGET" | "vxlan_xmit" | "vxlan_xmit_one" => (
            "the tunnel has no way to the other node",
            "Check the tunnel's forwarding entries (`bridge fdb`) and the route to the peer; restarting the CNI's agent rewrites them.",
        ),
        "__dev_forward_skb" | "__dev_forward_skb2" | "veth_xmit" => {
            ("the veth's other end is down, or its MTU is too small", "Check both ends (`ip link`).")
        }
        name if name.starts_with("QDISC_") => {
            ("the device's queue discarded it", "Look at the queue and any bandwidth limit (`tc -s qdisc`).")
        }
        _ => (
            "the kernel discarded it",
            "Check the settings of the last device and route in the path. The kernel's source explains the reason and the function.",
        ),
    };
    Meaning { what, advice }
}
