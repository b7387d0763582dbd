//! Cilium's drop codes in plain words.

use podpath_analysis::{Culprit, Finding};

pub fn reason(code: u8) -> &'static str {
    match code {
        132 => "the source address is not the pod's",
        133 => "no network policy allows it",
        134 | 135 | 156 => "its headers are cut short or invalid",
        136 => "it is too large, and may not be fragmented",
        137 | 142 | 159 | 168 => "its conntrack, Services or NAT do not handle that protocol",
        139 => "that IP version is not enabled",
        140 => "a part of its datapath is not loaded",
        143..=146 | 176 => "it does not handle that kind of ICMP message",
        147 => "the tunnel gave no key for it",
        151 => "the destination cannot be routed to",
        155 => "its own conntrack table took no new entry",
        157 => "it does not track IP fragments",
        158 => "the Service has no backend",
        160 => "it knows no node for the destination",
        162 => "the pod is too far over its bandwidth limit",
        164 => "the host is unreachable",
        167 => "it has no NAT entry for the packet, and could make none",
        169 => "the route lookup failed",
        171 | 183 => "the security identity that came with it is invalid",
        174 => "a ClusterIP cannot be reached from outside the cluster",
        175 => "it did not see the first IP fragment",
        177 => "the source is outside the Service's source ranges",
        178..=180 => "it could not hand the packet to its L7 proxy",
        181 => "a network policy denies it",
        182 => "that VLAN is not allowed on the device",
        189 => "a network policy requires mutual authentication, which is not complete",
        194 => "no egress gateway node fits the policy",
        195 => "strict encryption forbids sending it in the clear",
        196 => "the TTL ran out",
        197 => "it has no node ID to encrypt the packet for",
        198 => "it is over a rate limit",
        202 => "the node's own endpoint is not ready",
        203 => "the pod's endpoint is not ready",
        204 => "the egress gateway has no egress IP for the policy",
        _ => "`cilium-dbg monitor --type drop` spells it out",
    }
}

pub fn advice(finding: &Finding) -> String {
    let general = format!("Read the log of Cilium's agent on {}, and `cilium-dbg status` there.", finding.node);
    match finding.culprit {
        Culprit::TcProgram { cilium_reason: Some(code), .. } => remedy(code).map_or(general, str::to_owned),
        _ => general,
    }
}

fn remedy(code: u8) -> Option<&'static str> {
    Some(match code {
        132 => "Make the pod send from its own address, or masquerade what it forwards.",
        136 => "Compare Cilium's MTU with that of the network.",
        151 => {
            "Check that a pod has that address (`cilium-dbg bpf ipcache list`). A pod that is recreated gets a new one."
        }
        155 | 167 => "Check how full its conntrack and NAT maps are (the metric cilium_bpf_map_pressure).",
        157 | 175 => "Make the packets fit the path's MTU, so that they are not fragmented.",
        158 => "Compare the Service's EndpointSlices and traffic policy with `cilium-dbg service list`.",
        160 | 197 => "Check that the destination's node is in `cilium-dbg node list`.",
        162 => "Raise or remove the pod's kubernetes.io/egress-bandwidth annotation.",
        169 => "Check the node's route to the destination (`ip route get`), and that forwarding is on.",
        174 => "Use a NodePort or a LoadBalancer Service.",
        177 => "If that client should get in, add it to the Service's `loadBalancerSourceRanges`.",
        182 => "If that VLAN should pass, add its id to Cilium's vlan-bpf-bypass.",
        194 | 204 => "Check the CiliumEgressGatewayPolicy's gateway node and its egress IP.",
        _ => return None,
    })
}
