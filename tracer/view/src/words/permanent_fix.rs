//! What keeps a fault from coming back.

use podpath_analysis::{Finding, PermanentFix, Program};

use super::traffic;

pub fn permanent_fix(finding: &Finding) -> Option<String> {
    let text = match finding.advice.permanent.as_ref()? {
        PermanentFix::Restrain(author) => return Some(super::author::restrain(author)),
        PermanentFix::KeepCniAgentRunning { may_use_bgp: true } => {
            "Find out why the CNI's agent did not keep that up to date: it may be down on either node, or its BGP session blocked (TCP 179)."
        }
        PermanentFix::KeepCniAgentRunning { may_use_bgp: false } => {
            "Find out why the CNI's agent did not keep that up to date: it may be down on either node, or cut off from the API server."
        }
        PermanentFix::FindWhatFlushesRules => {
            "Find what changed the CNI's rules. A restart of firewalld or nftables.service, or an iptables-restore, can flush them."
        }
        PermanentFix::KeepPodSysctl => {
            "A new pod copies that setting from the node, unless its own spec sets it. Change it there."
        }
        PermanentFix::OneOwnerForEachAddress => {
            "Find what handed the address out twice: two nodes with one pod range, lost IPAM state (/var/lib/cni/networks), \
             or a network manager that puts pods' addresses on the node."
        }
        PermanentFix::UniqueMachineIds => {
            "udev derives the MAC from /etc/machine-id. Give each node its own, or set MACAddressPolicy=none for the tunnel."
        }
        PermanentFix::FitCniMtu => {
            "Set the CNI's MTU to that of the uplink, less 50 for VXLAN or Geneve, 20 for IPIP or 60 for WireGuard, and recreate the pods."
        }
        PermanentFix::SameMtuEverywhere => {
            "Give every link between the nodes the same MTU, and let ICMP \"packet too big\" through."
        }
        PermanentFix::EnableHairpinInCni => "Set hairpinMode to true in the bridge plugin's configuration.",
        PermanentFix::LoadBridgeNetfilter => {
            "Load br_netfilter at boot (/etc/modules-load.d), without which that sysctl does not exist, and set it in \
             /etc/sysctl.d."
        }
        PermanentFix::FindHardeningFile => {
            "Look in /etc/sysctl.d for a hardening file that sets it to 0. Each `sysctl --system` applies it again."
        }
        PermanentFix::KeepLooseReversePath => {
            "Keep that setting in the node image, or make the route back use the same device."
        }
        PermanentFix::FindRuleAuthor => {
            "podpath knows no owner of this chain. Find the script or service that loads it, such as /etc/nftables.conf \
             or /etc/iptables, and make the change there."
        }
        PermanentFix::KeepInFirewalld => {
            "Run it again with --permanent. On every node, firewalld has to trust the cluster's pod range, and to take \
             the CNI's tunnel from the other nodes."
        }
        PermanentFix::KeepInUfw => {
            "ufw saves the rule. On every node, it has to route the cluster's pod range, and to take the CNI's tunnel \
             from the other nodes."
        }
        PermanentFix::KeepInUfwFile => {
            "ufw's commands cannot name IPIP, and it does not save this rule. On every node, add `-A ufw-before-input -p 4 \
             -s NODES -j ACCEPT` to /etc/ufw/before.rules, with the nodes' subnet for NODES."
        }
        PermanentFix::AcceptPodsBesideDocker => {
            "Docker sets that policy when it starts. Have the CNI or a boot script accept the cluster's pod range at the \
             end of FORWARD, or take Docker off the node."
        }
        PermanentFix::UpgradeKubeProxy => {
            "kube-proxy deletes these entries when endpoints change: read its log, and upgrade it if it missed one."
        }
        PermanentFix::SymmetricPath => {
            "Make both directions of the connection cross this node. If they already do, keep the sysctl."
        }
        PermanentFix::RaiseConntrackLimit { has_kube_proxy: false } => {
            "Raise the limit in /etc/sysctl.d of the node image, or find what opens so many connections (`conntrack -L`)."
        }
        PermanentFix::RaiseConntrackLimit { has_kube_proxy: true } => {
            "Raise kube-proxy's conntrack.maxPerCore, which sets this limit, or find what opens so many connections \
             (`conntrack -L`)."
        }
        PermanentFix::RaiseNeighbourLimit => {
            "Raise gc_thresh3, and gc_thresh2 with it, in /etc/sysctl.d of the node image."
        }
        PermanentFix::RaiseIpvsTimeout => {
            "Raise kube-proxy's ipvs.tcpTimeout above the pods' net.ipv4.tcp_keepalive_time."
        }
        PermanentFix::ReuseConnections => {
            "Have the client reuse its connections, and close those that it is done with."
        }
        PermanentFix::RaiseBacklog => "If it only meets bursts, raise its listen backlog and net.core.somaxconn.",
        PermanentFix::RaiseReceiveBuffer => {
            "If it only meets bursts, enlarge its buffer: SO_RCVBUF with net.core.rmem_max, or net.core.rmem_default."
        }
        PermanentFix::OpenTunnel(protocol, port) => {
            return Some(format!(
                "Allow {} between all nodes in the security group or firewall rules that new nodes get.",
                traffic(*protocol, *port)
            ));
        }
        PermanentFix::SameCniEverywhere => "Give every node the same CNI version and configuration.",
        PermanentFix::UpgradeDriver => {
            "Upgrade that node's kernel and network driver, or keep the setting in a udev rule."
        }
        PermanentFix::CniDisablesSourceCheck(Some(Program::Calico)) => {
            "Have the CNI do that (Calico's awsSrcDstCheck: Disable), or have it encapsulate pod traffic."
        }
        PermanentFix::CniDisablesSourceCheck(_) => {
            "Turn the check off for new nodes too, or have the CNI encapsulate pod traffic."
        }
        PermanentFix::AwsCniPermissions => {
            "On AWS, give the CNI's role the permissions to create ENIs and assign addresses (AmazonEKS_CNI_Policy), and \
             check the address limits: free addresses in the subnet, and ENIs and addresses for the instance type."
        }
    };
    Some(text.to_owned())
}
