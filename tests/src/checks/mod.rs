//! Tests that need more than a scenario file can say.

mod changes;
mod conntrack;
mod harm;
mod identity;
mod limits;
mod messages;
mod output;
mod places;
mod random;
mod services;
mod sockets;

use anyhow::Result;
use serde_json::Value;

use crate::{kubernetes::Mode, pattern};

#[derive(Clone, Copy)]
pub enum Needs {
    Nothing,
    /// It is skipped on the kernels that get only the basic tests.
    Extended,
    /// The same, and on this machine's.
    ExtendedVm,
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
    ("stale-udp-entry", Needs::Extended, conntrack::stale_udp_entry),
    ("invalid-reply", Needs::Extended, conntrack::invalid_reply),
    ("kube-proxy-iptables-nft", Needs::Kubernetes, || services::with_kube_proxy(Mode::IptablesNft)),
    ("kube-proxy-iptables-legacy", Needs::Kubernetes, || services::with_kube_proxy(Mode::IptablesLegacy)),
    ("kube-proxy-nftables", Needs::Kubernetes, || services::with_kube_proxy(Mode::Nftables)),
    ("saved-rules-iptables-nft", Needs::ExtendedVm, || services::with_saved_rules(Mode::IptablesNft)),
    ("saved-rules-nftables", Needs::ExtendedVm, || services::with_saved_rules(Mode::Nftables)),
    ("saved-rules-ipvs", Needs::ExtendedVm, || services::with_saved_rules(Mode::Ipvs)),
    ("socket-load-balancer", Needs::WholeVm, places::socket_load_balancer),
    ("conntrack-table-full", Needs::WholeVm, limits::conntrack_table_full),
    ("neighbour-table-full", Needs::WholeVm, limits::neighbour_table_full),
    ("host-network-pod", Needs::WholeVm, places::host_network_pod),
    ("hidden-symbols", Needs::WholeVm, messages::hidden_symbols),
    ("lockdown", Needs::WholeVm, messages::lockdown),
];

fn expect(finding: &Value, expected: Value) -> Result<()> {
    pattern::check(&expected, finding).map_err(|error| error.context(pattern::show(finding)))
}
