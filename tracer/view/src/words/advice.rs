//! What to change now.

use std::net::IpAddr;

use podpath_analysis::{AddressFamily, Allowance, Command, Culprit, Finding, PlaceKind, QuickFix, Site, Task};
use podpath_model::Encapsulation;

use super::{
    command::{self, ip, shell_word},
    drop, family, firewall, listed, server, side, traffic,
};

pub enum AdviceLine {
    /// It stays on one line, so that it can be copied.
    Command(String),
    Sentence(String),
    /// YAML, whose lines stay as they are.
    Manifest(String),
}

impl AdviceLine {
    pub fn text(&self) -> &str {
        let (Self::Command(text) | Self::Sentence(text) | Self::Manifest(text)) = self;
        text
    }
}

pub fn quick_fix(finding: &Finding) -> Vec<AdviceLine> {
    let lines = |step: &QuickFix| match step {
        QuickFix::Run(command) | QuickFix::RunFirst(command) => vec![AdviceLine::Command(with_site(finding, command))],
        QuickFix::Check(check) => vec![AdviceLine::Command(command::next_check(check))],
        QuickFix::Do(todo) => vec![AdviceLine::Sentence(task(finding, todo))],
        QuickFix::Allow(check) => super::policy::allow(check),
    };
    finding.advice.quick.iter().flat_map(lines).collect()
}

/// A shell comment says where to run it, unless only one node is in question.
fn with_site(finding: &Finding, Command { site, edit }: &Command) -> String {
    let crosses_nodes = finding.hops.iter().any(|hop| hop.place == PlaceKind::Network);
    let command = command::command(edit);
    match site {
        Site::Node(node) if *node == finding.node && !crosses_nodes => command,
        Site::Node(node) => format!("{command}  # on {}", crate::clean(node)),
        Site::Pod(pod) => format!("{command}  # in {}", crate::clean(pod)),
    }
}

fn task(finding: &Finding, task: &Task) -> String {
    let (node, destination, server) = (&finding.node, &finding.destination, server(finding));
    match task {
        Task::CorrectNeighbourEntry(entry) => format!(
            "Correct the {} neighbour entry for {} on {} in {}, which still has {}.",
            if entry.is_permanent { "permanent" } else { "cached" },
            entry.address,
            entry.device,
            entry.place,
            entry.mac
        ),
        Task::CorrectSendersNeighbourEntry { sender, sent_to } => {
            format!("Correct the neighbour entry that has {sent_to} on the sender, whose MAC is {sender}.")
        }
        Task::CheckNeighbour(address) => format!("Check that {address} is up and on that link."),
        Task::CheckEndpointsExist => format!(
            "{destination} lists a backend that is not there. Check its endpoints, and that kube-proxy is up to date with them."
        ),
        Task::FitMtu { device, mtu } => format!("Raise the MTU of {device}, or lower the sender's to fit {mtu}."),
        Task::FindPathMtu { device, to, largest_passed, smallest_lost } => format!(
            "Find the path's MTU between {largest_passed} and {smallest_lost} (`ping -M do -s SIZE` to {to}), and set \
             {device} and the CNI's MTU to fit it."
        ),
        Task::RaiseBandwidthLimit => {
            "Raise or remove the pod's kubernetes.io/ingress-bandwidth or egress-bandwidth annotation, if it has one.".into()
        }
        Task::LengthenQueue(device) => {
            format!("Lengthen the queue or send less (`tc -s qdisc show dev {}`).", shell_word(&device.name))
        }

        Task::RestartCniAgent(cni) => format!("Restart {} on {node}, which writes its routes, tunnel entries and rules again, and read its log.", super::cni_agent(*cni)),
        Task::RestartOwner(owner) => format!("{} writes that rule. Restart its pod on {node}, and read its log.", firewall::owner(*owner)),
        Task::RecreateForNewAddress => "Recreate the pod, so that it gets another address, or take the address off that device if it does not belong there.".into(),
        Task::RenewTunnelMac(device) => format!("On each node but one that has this MAC, give {device} another, and restart the CNI's agent there."),
        Task::UseCurrentAddress => "Use the pod's current address or its Service. A pod that is recreated gets a new address.".into(),
        Task::RestoreCarrier(device) => format!("Check what {device} is attached to: its cable or virtual NIC, and for a bond its members (`ip link`)."),
        Task::RestoreUplink(device) => format!("Have the node's network manager or DHCP client configure {device} again, then restart the CNI's agent."),
        Task::RecreateOrRestart => "Recreate the pod, or restart the CNI's agent, so that the CNI sets this up again.".into(),
        Task::ReviewRule(rule) => format!("Find out who added that rule, and remove it or exempt this traffic (`{}`).", firewall::listing(rule)),
        Task::CompareMac { address, device } => format!("Ask for the real MAC on {node} (`{}`), and correct the entry if it differs.", ask_for_mac(*address, &shell_word(&device.name))),
        Task::LookForLoss => "Look for packet loss, a smaller MTU, or a NAT or firewall on the way that has forgotten the connection.".into(),
        Task::LookForSporadicLoss => "Look for packet loss on the way (`mtr`), one bad link among several, or a NAT or firewall whose table is full.".into(),
        Task::CheckWayBack { from, to } => format!(
            "Check the routes from {from} back to {to}, and that network ACLs and other stateless filters let replies through to the client's ephemeral ports."
        ),
        Task::CorrectRouting { source, owner } => format!(
            "Remove or correct that rule or route, so that packets from {source} leave by {} (`{} rule`).",
            owner.as_ref().map_or("their own ENI", |owner| &owner.name),
            ip(AddressFamily::of(*source))
        ),
        Task::DeleteRejectingRoute(family) => format!(
            "Delete that route or rule, or add a more specific route (`{0} route show table all`, `{0} rule`).",
            ip(*family)
        ),
        Task::RestoreNodeRoute(family) => format!(
            "Restore the route (`{} route show table all`). Restarting the CNI's agent rewrites its own routes.",
            ip(*family)
        ),
        Task::RestorePodRoute(family) => format!(
            "Restore the route (`{} route` in {}). For a pod, recreating it makes the CNI do that.",
            ip(*family),
            finding.source
        ),
        Task::AcceptRouterAdvertisements => {
            "Set net.ipv6.conf.UPLINK.accept_ra=2 on the uplink, or add the route by hand.".into()
        }

        Task::RunIfTrafficIsWanted => "If this traffic should pass, run:".into(),
        Task::ChangeRule(rule) => firewall::how_to_change(rule, node),
        Task::SatisfyCalico(guard) => firewall::satisfy_calico(guard, node),
        Task::WatchCounters(rule) => format!("See which rule's counter rises (`{}`).", firewall::listing(rule)),
        Task::ChangeDenyRule(policy) => format!("If it should pass, narrow that rule of {policy}, or put an Allow ahead of it. A NetworkPolicy cannot override a Deny."),
        Task::CheckQueueReader(number) => format!("Check that the program for queue {number} runs, and read its log. `cat /proc/net/netfilter/nfnetlink_queue` lists each queue that is being read, with its drops."),
        Task::RestartLocalDnsCache => format!("Restart the node-local-dns pod on {node}, and read its log."),
        Task::AllowInNetworkPolicy => match &finding.culprit {
            Culprit::NetworkPolicy { pod, side: at, .. } => {
                format!("If it should pass, allow it in a NetworkPolicy that selects {pod} for {}.", side(*at))
            }
            _ => "If it should pass, allow it in a NetworkPolicy.".into(),
        },
        Task::CheckNetworkPolicies { from, to } => {
            format!("If it should pass, check the network policies for egress of {from} and ingress of {to}.")
        }
        Task::AllowInOneOf(selection) => format!(
            "{} is selected for {} by the NetworkPolicies {}; one of them must allow this.",
            selection.pod,
            side(selection.side),
            listed(selection.policies.iter())
        ),
        Task::FindOtherPolicy(engine) => super::policy::find_other_policy(*engine, node),
        Task::ReplaceIpBlock => "Select a pod with `podSelector` and `namespaceSelector`. On Cilium, allow a node by its entity in a CiliumNetworkPolicy.".into(),
        Task::Symptom(task) => super::symptom::task(finding, task),
        Task::Inbound(task) => super::inbound::task(finding, task),
        Task::ReadCiliumLog => super::cilium::advice(finding),
        Task::WidenSnat => {
            "Confirm with insert_failed in `conntrack -S`. Give the SNAT rule more ports or addresses, and --random-fully.".into()
        }

        Task::CheckSelectorAndReadiness => {
            "Check that its selector matches pods, and that they are ready (`kubectl describe service`).".into()
        }
        Task::CorrectSelector => "Correct the selector or the pods' labels, or scale the workload up.".into(),
        Task::RunLocalEndpoint => format!("Run one of the Service's pods on {node}, or set that field to Cluster."),
        Task::UseServicePort => "Use one of the Service's ports, which need not be the pod's, or add this one to its `ports`.".into(),
        Task::ConnectInsteadOfPing => "Connect to one of the Service's ports instead.".into(),
        Task::ResolveServiceAgain => {
            "Use the Service's name. A Service that is deleted and made again gets another ClusterIP (`kubectl get services -A`).".into()
        }
        Task::WidenSourceRanges => {
            "If that client should get in, add it to the Service's `loadBalancerSourceRanges`. Pods can use the ClusterIP.".into()
        }
        Task::NameContainerPort => {
            "Give that name to a port in the containers' `ports`, or set the Service's `targetPort` to the number.".into()
        }
        Task::NameSlicePort => "Give the port the same name in the Service and in its EndpointSlices.".into(),
        Task::RestartKubeProxy => format!(
            "Restart kube-proxy on {node}, and read its log for failed syncs or a lost connection to the API server."
        ),
        Task::CheckServiceAndKubeProxy => format!(
            "Check the Service's address and port, and that kube-proxy runs on {node} and can reach the API server."
        ),
        Task::SendKeepAlives => {
            "Make the client send keep-alives more often than `ipvsadm -L --timeout` says, or reconnect.".into()
        }
        Task::SetTargetPort => format!("Set the targetPort of {destination} to the port that the pod listens on."),
        Task::UseListeningPort => "Use a port that it listens on, or check in its log that the process has started.".into(),
        Task::ListenOnAll(AddressFamily::Ipv4) => "Make the process listen on 0.0.0.0.".into(),
        Task::ListenOnAll(AddressFamily::Ipv6) => "Make the process listen on [::].".into(),
        Task::CheckListener => {
            format!("Check that something listens on {server}, and that the Service's targetPort is that port.")
        }
        Task::CheckProcess => {
            format!("Check the process behind {server}: it may be stuck, or its accept queue full (`ss -ltn` in the pod).")
        }
        Task::RestartOrScale => "The process is stuck or too slow: restart it, or give it more CPU or replicas.".into(),
        Task::TestThroughProxy => format!(
            "Give `podpath why` a URL, or send a real request from {}, and read the proxy's log.",
            finding.source
        ),
        Task::ReadProxyLog => "Read the proxy's log, which says why it did not pass the request on.".into(),
        Task::JoinMesh => format!(
            "If the server has a sidecar that insists on mutual TLS, add {} to the mesh, or let that port take plain traffic.",
            finding.source
        ),
        Task::ReadServerLog => format!("Read the log of {server}."),
        Task::FindWhyItHangs => format!(
            "Read the log of {server}, and check that its process is not stopped, out of workers or waiting for another \
             server. If it is only slow, raise --timeout."
        ),
        Task::UseOtherScheme => "Check the URL's scheme and port, and the Service's targetPort.".into(),
        Task::TryWithOwnClient => "Repeat the request with the application's own client and certificate.".into(),
        Task::RenewCertificate => format!("Renew the certificate, and make {server} load it. If it is new, check both clocks."),
        Task::UseCertifiedName => "Use one of the certificate's names, or add this one to it.".into(),
        Task::FindMiddlebox => "Look for a firewall, proxy or intrusion filter on the way that judges by the server's name or by content.".into(),
        Task::CheckMtuBack => format!("Check the MTUs on the way back from {server}, and that ICMP errors can reach it."),
        Task::FitPathMtu(mtu) => format!("Set the pods' MTU to {mtu} in the CNI's settings, or raise the MTU on the way."),
        Task::AllowEveryPort => "Let pods reach each other on every port there. For a command that opens a single one, run \
                                 `podpath why POD TARGET` with that port."
            .to_owned(),
        Task::RepeatTest => "Add `--count 50` to see how much is lost, and where.".into(),
        Task::CheckDnsUpstream => {
            "Check the servers that it forwards to (its `forward` line, or its node's resolv.conf), and that its pod can reach them.".into()
        }
        Task::EscapeSearchDomain => {
            "End the name with a dot, or set `ndots: 1` in the pod's dnsConfig, or take that domain out of the node's search list.".into()
        }
        Task::StartProxy => "Check that the sidecar container has started, and read its log.".into(),

        Task::AllowInNetwork { from, to, protocol, port } => format!(
            "Check that the security groups and firewalls allow {} from {from} to {to}, and the network ACLs the replies too.",
            traffic(*protocol, *port)
        ),
        Task::AllowTunnel(outer) => format!(
            "Allow {} between {} and {}, both ways, in their security groups and firewalls.",
            super::tunnel::outer_traffic(*outer),
            outer.src.address,
            outer.dst.address
        ),
        Task::DisableSourceCheck => format!(
            "If the security groups already allow the pod range, turn the source/destination check off for {node} and the \
             other nodes."
        ),
        Task::TraceThere(address) => format!("Run podpath on the node that has {address}, to see whether the packet arrives."),
        Task::CheckRefusingHost => {
            format!("Look on that host for a rejecting rule or a missing route, and check that {server} exists and listens.")
        }
        Task::CheckTunnelPeer(outer) => format!(
            "Check that {} is up, that its firewall allows {} from {}, and that it has a tunnel for that which is up \
             (`ip -d link`).",
            outer.dst.address,
            super::tunnel::outer_traffic(*outer),
            outer.src.address
        ),
        Task::MatchTunnels { peer } => format!(
            "Give the tunnels of this node and {peer} the same kind, port and VNI (`ip -d link`, `bridge fdb`). Restarting the \
             CNI's agent rewrites them."
        ),
        Task::SetWireGuardPeer(cni) => format!(
            "Compare `wg show` on both nodes. If the CNI manages the tunnel, restart {} on both, which sets the peers again.",
            super::cni_agent(*cni)
        ),
        Task::CompareKeys(Encapsulation::WireGuard) => {
            "Check that each node has the other's current public key, and the same preshared key (`wg show`).".into()
        }
        Task::CompareKeys(_) => {
            "Compare `ip xfrm state` and `ip xfrm policy` on both nodes, and see which counter in /proc/net/xfrm_stat rises.".into()
        }
        Task::RestoreIpsecState => {
            "Read the log of the IKE daemon or CNI agent that sets the states and policies, on both nodes. IKE needs UDP ports 500 and 4500.".into()
        }
        Task::RebuildBridge(bridge) => format!(
            "Drain {node}, delete {bridge}, and recreate the pods that are left there. The next pod makes the bridge again, \
             with the leased subnet."
        ),
        Task::RestoreOvsPort => {
            "Recreate the pod, so that the CNI adds its port with the id that OVN binds. If other pods lack theirs too, Open \
             vSwitch has lost its database or is not running (`ovs-vsctl show`).".into()
        }
        Task::CheckPeersTunnelName => "That takes the tunnel to have the same name there as here.".into(),
        Task::RelieveAllowance(Allowance::LinkLocal) => {
            "Cache DNS on the node (NodeLocal DNSCache), or spread the DNS pods over more nodes.".into()
        }
        Task::RelieveAllowance(Allowance::Conntrack) => {
            "Use a larger instance. AWS does not track connections that the security group allows from and to anywhere.".into()
        }

        Task::CheckName => {
            "Check the name and its namespace. A headless Service has no address while none of its pods is ready.".into()
        }
        Task::ReadDnsLog => "Read the DNS server's log, and check on its node that it can reach the API server.".into(),
        Task::ReadCniLog => {
            "Read the pod's events (kubectl describe pod) and the CNI's log, and check that the CNI has free addresses.".into()
        }
        Task::ReadAwsCniLog => {
            "Read the pod's events (kubectl describe pod) and the CNI's log, /var/log/aws-routed-eni/ipamd.log.".into()
        }
        Task::ReadPodEvents => "Fix what that event names (kubectl describe pod).".into(),
        Task::AskFromAnotherPod => "Ask again from the pod that replaces it, or from another.".into(),
        Task::RecordOrRecreate => {
            "Trace the pod's own traffic with `podpath --pod`. If it runs in no such sandbox, it has lost its address: recreate it.".into()
        }
        Task::FreeSourcePorts => format!(
            "See what holds the ports (`ss -tuanp` in {}), and restart it or widen net.ipv4.ip_local_port_range there.",
            finding.source
        ),
        Task::UseOtherFamily(missing) => format!("Use the target's other address, or give the pod {} too.", family(*missing)),
        Task::RestoreParent(device) => format!(
            "On {node}, check that the NIC under {device}, its network's `master`, is up and has a carrier (`ip link`)."
        ),
        Task::LowerNestedMtu(mtu) => format!(
            "Give the containers in the pod an MTU of {mtu}: `dockerd --mtu {mtu}`, and com.docker.network.driver.mtu for Docker's other networks."
        ),
        Task::RecreateForBranchEni => "Recreate the pod. The CNI sets up a branch ENI's VLAN, rules and routes when its pod starts.".into(),
        Task::CompareBalancer => format!(
            "Check the Service for `internalTrafficPolicy: Local`, and that the CNI's balancer on {node} has these backends (`cilium-dbg service list`)."
        ),
        Task::LookForSocketFilter => {
            "Look for a cgroup program that refuses the call (`bpftool cgroup tree`), an OUTPUT rule, or an IPsec policy.".into()
        }
        Task::InspectDevice(device) => format!(
            "See what kind of device it is (`ip -d link show {}`), and check the tunnel or the process behind it.",
            super::shell_word(&device.name)
        ),
        Task::RouteAwayFrom(device) => format!(
            "Delete that route or make it narrower. An address on {device} brings a route for its whole prefix, unless \
             it is a /32 or a /128."
        ),
        Task::AvoidFragments => "Have the program track fragments, or keep packets within the MTU: use TCP, or for DNS \
             a smaller EDNS buffer."
            .into(),
        Task::LookForInterceptor => {
            "Look for what can take a packet without dropping it: a tc or XDP program, an NFQUEUE rule, or IPsec.".into()
        }
        Task::CheckEgressPrograms { device, programs } => format!(
            "Check the tc programs at {device}'s egress ({}). They had the packet after podpath saw it, and can take it without dropping it.",
            programs.join(", ")
        ),
        Task::LookForInterceptorInPod => {
            "Look for what can take a packet inside the pod: an unresolved gateway (`ip neigh`), a cgroup program or IPsec.".into()
        }
        Task::CheckReceiver => "Check on the receiving side whether the packet arrived.".into(),
        Task::FollowAlways => "Run `podpath why` for this connection, or trace with --always-follow.".into(),
        Task::TraceLess => "Trace less at once: use a filter, or `podpath why` for this one connection.".into(),
        Task::RestoreAccess => "Run podpath as root, or in a privileged pod with hostNetwork and hostPID.".into(),
        Task::RaiseTtl => {
            "Raise the sender's TTL: net.ipv4.ip_default_ttl, IPv6's hop_limit, or the option that its socket sets.".into()
        }
        Task::FindLoop => format!("Look for a routing loop on the way to {server} (`traceroute`), or a sender with a low TTL."),
        Task::BreakLoop { destination, next_hop } => format!(
            "Compare `ip route get {destination}` on {node} and on {}. One of the two lacks the right route.",
            next_hop.map_or("the next hop".to_owned(), |address| address.to_string())
        ),
        Task::ForDrop(kind) => drop::remedy(*kind).into(),
    }
}

fn ask_for_mac(address: IpAddr, device: &str) -> String {
    if address.is_ipv4() { format!("arping -c 1 -I {device} {address}") } else { format!("ndisc6 {address} {device}") }
}
