//! Tests that need more than a scenario file can say.

mod changes;
mod conntrack;
mod harm;
mod identity;
mod kubernetes;
mod messages;
mod output;
mod places;
mod random;
mod sockets;

use anyhow::Result;
use serde_json::Value;

use crate::pattern;

#[derive(Clone, Copy)]
pub enum Needs {
    Nothing,
    /// Tools that the VMs lack.
    Host,
    /// The same, and Kubernetes' own programs.
    Kubernetes,
    /// It changes the whole machine. These run last, in this order.
    WholeVm,
}

type Check = fn() -> Result<()>;

pub const ALL: &[(&str, Needs, Check)] = &[
    ("pods-and-devices-come-and-go", Needs::Nothing, changes::pods_and_devices_come_and_go),
    ("state-stays-current", Needs::Nothing, changes::state_stays_current),
    ("a-failure-attaches-deep-probes", Needs::Nothing, changes::a_failure_attaches_deep_probes),
    ("kill-leaves-nothing", Needs::Nothing, harm::kill_leaves_nothing),
    ("alike-datagrams-stay-apart", Needs::Nothing, identity::alike_datagrams_stay_apart),
    ("one-drop-in-a-stream", Needs::Nothing, identity::one_drop_in_a_stream),
    ("bad-input", Needs::Nothing, messages::bad_input),
    ("no-privilege-or-btf", Needs::Nothing, messages::no_privilege_or_btf),
    ("missing-kprobes", Needs::Nothing, messages::missing_kprobes),
    ("text-with-hostile-names", Needs::Nothing, output::text_with_hostile_names),
    ("piped-lines", Needs::Nothing, output::piped_lines),
    ("terminal", Needs::Host, output::terminal),
    ("debug-pod", Needs::Nothing, places::debug_pod),
    ("pods-without-records", Needs::Nothing, places::pods_without_records),
    ("wrong-address-and-full-queue", Needs::Nothing, sockets::wrong_address_and_full_queue),
    ("snat-ports-used-up", Needs::Nothing, conntrack::snat_ports_used_up),
    ("random-faults", Needs::Host, random::faults),
    ("kube-proxy-iptables-nft", Needs::Kubernetes, kubernetes::iptables_nft),
    ("kube-proxy-iptables-legacy", Needs::Kubernetes, kubernetes::iptables_legacy),
    ("kube-proxy-nftables", Needs::Kubernetes, kubernetes::nftables),
    ("socket-load-balancer", Needs::WholeVm, places::socket_load_balancer),
    ("conntrack-table-full", Needs::WholeVm, conntrack::table_full),
    ("host-network-pod", Needs::WholeVm, places::host_network_pod),
    ("hidden-symbols", Needs::WholeVm, messages::hidden_symbols),
    ("lockdown", Needs::WholeVm, messages::lockdown),
];

fn expect(finding: &Value, expected: Value) -> Result<()> {
    pattern::check(&expected, finding).map_err(|error| error.context(pattern::show(finding)))
}
