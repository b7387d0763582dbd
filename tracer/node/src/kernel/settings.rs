//! The sysctls of the calling thread's namespace that decide whether packets get through.

use std::{collections::BTreeMap, fs};

const GENERAL: [&str; 7] = [
    "ipv4/ip_forward",
    "ipv6/conf/all/forwarding",
    "bridge/bridge-nf-call-iptables",
    "bridge/bridge-nf-call-ip6tables",
    "netfilter/nf_conntrack_count",
    "netfilter/nf_conntrack_max",
    "netfilter/nf_conntrack_tcp_be_liberal",
];
const OF_EACH_DEVICE: [(&str, &str); 3] = [("ipv4", "forwarding"), ("ipv4", "rp_filter"), ("ipv6", "accept_ra")];

/// By their paths under `/proc/sys/net`. Those that do not exist are left out.
pub fn sysctls() -> BTreeMap<String, i64> {
    let of_devices = |(family, name)| {
        let devices = fs::read_dir(format!("/proc/sys/net/{family}/conf")).into_iter().flatten().flatten();
        devices.map(move |device| format!("{family}/conf/{}/{name}", device.file_name().display()))
    };
    let paths = GENERAL.into_iter().map(str::to_owned).chain(OF_EACH_DEVICE.into_iter().flat_map(of_devices));
    paths
        .filter_map(|path| {
            fs::read_to_string(format!("/proc/sys/net/{path}")).ok()?.trim().parse().ok().map(|value| (path, value))
        })
        .collect()
}
