//! Where the running kernel keeps the fields that the programs read. User space fills this in from BTF.

use bytemuck::{Pod, Zeroable};

/// The offset of a field that this kernel lacks.
pub const ABSENT: u32 = u32::MAX;
/// aya cannot link a kernel function. The programs call this helper number, which the loader makes `bpf_rdonly_cast`.
pub const CAST_PLACEHOLDER: u32 = 0x7070_6361;

macro_rules! layout {
    ($($name:ident: $need:ident $path:literal,)*) => {
        /// Byte offsets.
        #[repr(C)]
        #[derive(Clone, Copy, Debug, Pod, Zeroable)]
        pub struct Layout {
            $(pub $name: u32,)*
            /// The position of `pkt_type` within its byte.
            pub skb_pkt_type_shift: u32,
            /// Whether the `kfree_skb` tracepoint has a third argument.
            pub has_drop_reasons: u32,
            /// The id of the struct that the programs cast addresses to, or 0 if they cannot.
            pub cast_type: u32,
        }

        impl Layout {
            /// Fills in the offsets from a function that gives them in bits, or returns the path of a missing required field.
            pub fn resolve(bit_offset: impl Fn(&str) -> Option<u32>, has_drop_reasons: bool) -> Result<Self, &'static str> {
                let optional = |path| Ok::<_, &str>(bit_offset(path).map_or(ABSENT, |bits| bits / 8));
                let required = |path| bit_offset(path).map(|bits| bits / 8).ok_or(path);
                let need = Need { optional, required };
                Ok(Self {
                    $($name: (need.$need)($path)?,)*
                    skb_pkt_type_shift: bit_offset("sk_buff.pkt_type").unwrap_or(0) % 8,
                    has_drop_reasons: has_drop_reasons.into(),
                    cast_type: 0,
                })
            }
        }
    };
}

/// Lets each line of `layout!` name the function that resolves it.
struct Need<O, R> {
    optional: O,
    required: R,
}

layout! {
    skb_dev: required "sk_buff.dev",
    skb_sk: required "sk_buff.sk",
    skb_dst: required "sk_buff._skb_refdst",
    skb_control: required "sk_buff.cb",
    control_tc_data: required "qdisc_skb_cb.data",
    skb_len: required "sk_buff.len",
    skb_mark: required "sk_buff.mark",
    skb_iif: required "sk_buff.skb_iif",
    skb_pkt_type: required "sk_buff.pkt_type",
    skb_protocol: required "sk_buff.protocol",
    skb_network_header: required "sk_buff.network_header",
    skb_mac_header: required "sk_buff.mac_header",
    skb_tail: required "sk_buff.tail",
    skb_end: required "sk_buff.end",
    shared_segment_size: required "skb_shared_info.gso_size",
    skb_head: required "sk_buff.head",
    skb_data: required "sk_buff.data",
    skb_nfct: optional "sk_buff._nfct",
    skb_extensions: optional "sk_buff.active_extensions",
    device_ifindex: required "net_device.ifindex",
    device_net: required "net_device.nd_net.net",
    device_address: required "net_device.dev_addr",
    net_inode: required "net.ns.inum",
    sock_net: required "sock.__sk_common.skc_net.net",
    sock_state: required "sock.__sk_common.skc_state",
    sock_listener: required "sock.__sk_common.skc_listener",
    sock_cgroup: optional "sock.sk_cgrp_data",
    cgroup_file: optional "cgroup.kn",
    file_id: optional "kernfs_node.id",
    dst_device: required "dst_entry.dev",
    conntrack_original: optional "nf_conn.tuplehash.0.tuple",
    conntrack_reply: optional "nf_conn.tuplehash.1.tuple",
    hook_state_hook: optional "nf_hook_state.hook",
    hook_state_family: optional "nf_hook_state.pf",
    hook_state_net: optional "nf_hook_state.net",
    flow_iif: required "flowi_common.flowic_iif",
    flow_mark: required "flowi_common.flowic_mark",
    flow_protocol: required "flowi_common.flowic_proto",
    flow4_src: required "flowi4.saddr",
    flow4_dst: required "flowi4.daddr",
    flow6_src: required "flowi6.saddr",
    flow6_dst: required "flowi6.daddr",
    next_hop_device: required "fib_nh_common.nhc_dev",
    next_hop_family: required "fib_nh_common.nhc_gw_family",
    next_hop_gateway: required "fib_nh_common.nhc_gw",
    rule_priority: optional "fib_rule.pref",
    rule_table: optional "fib_rule.table",
    rule_net: optional "fib_rule.fr_net",
    result6_next_hop: optional "fib6_result.nh",
    result6_route: optional "fib6_result.f6i",
    result6_type: optional "fib6_result.fib6_type",
    table6_id: optional "fib6_table.tb6_id",
    net_null_route6: optional "net.ipv6.fib6_null_entry",
}
