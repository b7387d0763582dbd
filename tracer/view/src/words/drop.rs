//! The kernel's drop reasons in plain words.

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
            "it could not be forwarded",
            "Check that forwarding is on, that no IPsec policy blocks it (`ip xfrm policy`), and that it fits the MTU.",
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
            ("no tunnel device here takes it", "Compare the tunnels of both nodes (`ip -d link`).")
        }
        DropKind::NoTransmitTarget => (
            "the tunnel or bridge has nowhere to send it",
            "Check the forwarding entries (`bridge fdb`) and the route to the other node. Restarting the CNI's agent \
             rewrites them.",
        ),
        DropKind::IpsecReceive => (
            "IPsec has no state for its SPI, or it does not decrypt",
            "Compare the SPIs in `ip xfrm state` on both nodes, and see which counter in /proc/net/xfrm_stat rises.",
        ),
        DropKind::WireGuardTransmit => (
            "WireGuard has no peer for its destination, or no endpoint for that peer",
            "Check the peers' AllowedIPs and endpoints (`wg show`).",
        ),
        DropKind::Netkit => (
            "a netkit device's program or default policy discarded it",
            "Check the network policies, and that the CNI has attached its programs to the device (`bpftool net`).",
        ),
        DropKind::VethPeer => ("the veth's other end is down, or its MTU is too small", "Check both ends (`ip link`)."),
        DropKind::Qdisc => {
            ("the device's queue discarded it", "Look at the queue and any bandwidth limit (`tc -s qdisc`).")
        }
        DropKind::OtherHost => {
            ("its frame is for another MAC address", "Correct the sender's neighbour entry (`ip neigh`).")
        }
        DropKind::Malformed => (
            "its headers are cut short or invalid",
            "Look for a program or device before this point that rewrites packets, and check the sender's offloads \
             (`ethtool -k`).",
        ),
        DropKind::UnknownProtocol => (
            "nothing here handles its protocol",
            "Check that the tunnel device or kernel module for that protocol is there (`ip -d link`).",
        ),
        DropKind::UnicastInMulticastFrame => (
            "it is a unicast packet in a broadcast or multicast frame",
            "Correct the sender's neighbour entry, which has such a MAC. The device's drop_unicast_in_l2_multicast \
             forbids it.",
        ),
        DropKind::Xdp => (
            "an XDP program discarded it",
            "Find the program (`bpftool net`), and change the settings of the agent that loaded it.",
        ),
        DropKind::CgroupProgram => (
            "a BPF program on the sender's cgroup discarded it",
            "Find the program (`bpftool cgroup tree`). systemd's IPAddressDeny= and some policy agents load them.",
        ),
        DropKind::SecurityModule => {
            ("a security module such as SELinux denied it", "Read the denial in the audit log (`ausearch -m avc`).")
        }
        DropKind::TcMisconfigured => (
            "a tc filter leads to a chain that is missing, or back to itself",
            "Check the device's filters (`tc filter show`), and restart the agent that made them.",
        ),
        DropKind::IpsecPolicy => (
            "an IPsec policy blocks it, or wants it encrypted and it was not",
            "Compare `ip xfrm policy` and `ip xfrm state` on both ends; /proc/net/xfrm_stat counts each kind of \
             error. If the CNI encrypts, check that its agents run and have the same key.",
        ),
        DropKind::Ipv6Disabled => (
            "IPv6 is disabled on the device",
            "If the cluster uses IPv6, set disable_ipv6 to 0 for that device, and restore its addresses and routes.",
        ),
        DropKind::NoMemory => (
            "the kernel had no memory for it",
            "Check the node's free memory, and its log for failed allocations (`dmesg`).",
        ),
        DropKind::ProtocolMemory => (
            "the sockets of its protocol have together used up their memory",
            "Find the sockets with full queues (`ss -m`), and compare /proc/net/sockstat with net.ipv4.udp_mem.",
        ),
        DropKind::Fragments => (
            "its IP fragments could not be put together",
            "Check that the network lets fragments through, or make the packets fit the path's MTU.",
        ),
        DropKind::LocalSource => (
            "its source is one of the receiver's own addresses",
            "If a load balancer sent the packet back to its client, turn its client address preservation off, or \
             use the ClusterIP. Otherwise find the other holder of that address.",
        ),
        DropKind::MartianAddress => (
            "its source or destination is an address that no packet may have",
            "Find the sender or the NAT rule that gave it that address.",
        ),
        DropKind::LoopbackAddress => (
            "it has a loopback address, and is not on the loopback device",
            "Find the NAT rule that gave it that address, and use an address of the node or the pod there.",
        ),
        DropKind::NeighbourOutput => (
            "no neighbour entry could be made for the next hop",
            "Compare the number of entries (`ip neigh`) with net.ipv4.neigh.default.gc_thresh3.",
        ),
        DropKind::Transmit => (
            "the device would not send it",
            "Check that the device is up (`ip link`), and look at its queue and filters (`tc -s qdisc`, `tc filter \
             show`).",
        ),
        DropKind::TunnelEcn => (
            "its outer header has a congestion mark that the inner packet does not support",
            "Look for a device between the nodes that rewrites the ECN bits.",
        ),
        DropKind::TunnelMetadata => (
            "it reached a tunnel without the metadata that names the other node",
            "Check the CNI's agent, whose programs or routes set that metadata.",
        ),
        DropKind::SourceMac => (
            "the bridge or tunnel does not take its source MAC",
            "Check that no two nodes' tunnels have the same MAC, as those of cloned machines can (`ip link`, \
             `bridge fdb`).",
        ),
        DropKind::BridgePortBlocked => (
            "the bridge port is not forwarding",
            "Check the port's state (`bridge link`), and whether STP is on for the bridge.",
        ),
        DropKind::DeviceNotReady => (
            "the device is down, or nothing is attached to it",
            "Check the device (`ip link`), and the process behind it if it is a tun or tap device.",
        ),
        DropKind::DeviceRingFull => (
            "the device's ring is full",
            "The process or driver behind the device is too slow: give it more CPU, or lengthen the device's queue.",
        ),
        DropKind::DeviceLoop => (
            "devices passed it to each other in a circle",
            "Check that the route to a tunnel's other end does not lead into that tunnel (`ip route get`), and \
             check tc redirects.",
        ),
        DropKind::TapFilter => {
            ("a tun or tap device's filter discarded it", "Check the settings of the process behind that device.")
        }
        DropKind::Offload => (
            "it could not be checksummed or cut into segments",
            "Try it with the device's offloads off (`ethtool -K`), and upgrade the kernel if that helps.",
        ),
        DropKind::OpenVswitch => (
            "an Open vSwitch flow discarded it",
            "Check the network policies, and trace the packet through the flows (`ovs-appctl ofproto/trace`).",
        ),
        DropKind::SocketDeclined => (
            "its socket was closed, busy, or has a filter that discarded it",
            "Check the receiving process, and any BPF program on its cgroup (`bpftool cgroup tree`).",
        ),
        DropKind::TcpDiscard => (
            "it does not fit the state of its TCP connection",
            "Look for NAT or a proxy that gives two connections the same addresses and ports.",
        ),
        DropKind::TcpSignature => (
            "its TCP MD5 or TCP-AO signature is wrong, missing or unexpected",
            "Give both ends the same password, as BGP peers need.",
        ),
        DropKind::TcpMinimumTtl => (
            "its TTL is below the minimum that the socket demands",
            "Check the TTL security setting of the receiver, which BGP peers use.",
        ),
        DropKind::ListenOverflow => (
            "the listener's accept queue is full",
            "The process accepts too slowly: give it more CPU or replicas, or a larger backlog.",
        ),
        DropKind::UdpReceive => ("UDP did not deliver it", "See which of UDP's error counters rises (`nstat -az`)."),
        DropKind::Icmp => ("ICMP ignored it", "Check net.ipv4.icmp_echo_ignore_all, or test a TCP port."),
        DropKind::SpareCopy | DropKind::Other | DropKind::Unexplained => (
            "the kernel discarded it",
            "Check the settings of the last device and route in the path, and search for the reason and the function.",
        ),
    }
}
