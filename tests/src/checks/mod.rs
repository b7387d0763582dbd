//! Tests that need more than a scenario file can say.

mod api;
mod balancer;
pub mod busy;
mod changes;
mod cluster;
mod cluster_enis;
mod coexistence;
mod connectivity;
mod conntrack;
mod daemons;
mod delay;
mod dns;
mod files;
mod harm;
mod host_network;
mod identity;
mod inbound;
mod late_breaks;
mod limits;
mod loss;
mod messages;
mod networks;
mod output;
mod places;
mod plugin;
mod plugin_load;
pub mod plugin_runs;
mod policies;
mod privacy;
mod probes;
mod random;
mod recording;
mod reports;
mod rings;
mod services;
mod sockets;
pub mod stress;
mod terminal;
mod tiers;
mod tunnels;
mod typing;
pub mod why;
mod windows;

use std::time::Duration;

use anyhow::{Result, ensure};
use serde_json::Value;

pub use self::terminal::screenshot;
use crate::{kubernetes::Mode, pattern};

#[derive(Clone, Copy)]
pub enum Needs {
    Nothing,
    /// The check is skipped on the kernels that get only the basic tests.
    Extended,
    /// The check needs a kernel module that only the VMs are sure to have.
    Vm,
    /// The check runs only in the VMs that get the extended tests.
    ExtendedVm,
    /// The check needs tools that the VMs lack.
    Host,
    /// The check needs etcd, the API server and kube-proxy, which only this machine has.
    Kubernetes,
    /// The check floods this machine's kernel, which would make other tests lose events.
    Alone,
    /// The check needs the VM of `cargo xtask dist-test cluster`.
    Kubelets,
    /// The check needs the program that `cargo xtask dist-test windows` builds.
    Wine,
    /// The check needs the VM of `cargo xtask daemons`.
    Daemons,
    /// The check needs a kernel that nothing else has run on.
    FreshVm,
    /// The check changes the whole machine. Such checks run last, in the order of [`ALL`].
    WholeVm,
}

type Check = fn() -> Result<()>;

pub const ALL: &[(&str, Needs, Check)] = &[
    ("pods-and-devices-come-and-go", Needs::Nothing, changes::pods_and_devices_come_and_go),
    ("state-stays-current", Needs::Nothing, changes::state_stays_current),
    ("a-failure-attaches-deep-probes", Needs::Nothing, changes::a_failure_attaches_deep_probes),
    ("kill-leaves-nothing", Needs::Nothing, harm::kill_leaves_nothing),
    ("loads-no-module", Needs::FreshVm, harm::loads_no_module),
    ("other-tc-programs", Needs::Extended, coexistence::other_tc_programs),
    ("a-new-device-takes-an-ifindex", Needs::Extended, coexistence::a_new_device_takes_an_ifindex),
    ("tiers-follow-only-on-trouble", Needs::Nothing, tiers::follows_only_on_trouble),
    ("tiers-one-syn-by-the-wrong-eni", Needs::Alone, tiers::one_syn_by_the_wrong_eni),
    ("tiers-sums-are-exact", Needs::Alone, tiers::sums_are_exact),
    ("tiers-loss-elsewhere-hides-nothing", Needs::Alone, tiers::loss_elsewhere_hides_nothing),
    ("loss-is-measured", Needs::Alone, loss::is_measured_with_its_direction),
    ("loss-has-a-pattern", Needs::Alone, loss::has_a_pattern),
    ("own-connections-are-hidden", Needs::Kubernetes, api::own_connections_are_hidden),
    ("delay-in-a-full-queue", Needs::Alone, delay::a_full_queue_is_named),
    ("delay-is-placed", Needs::Vm, delay::is_placed_without_a_common_clock),
    ("late-breaks", Needs::Host, late_breaks::each_has_its_cause),
    ("dns-by-query", Needs::Host, dns::by_query),
    ("busy-node", Needs::Alone, || busy::stays_clear_for(Duration::from_secs(12), Duration::ZERO)),
    ("loss-is-counted-exactly", Needs::Alone, stress::loss_is_counted_exactly),
    ("drops-are-counted-exactly", Needs::Alone, stress::drops_are_counted_exactly),
    ("a-flood-of-connections", Needs::Alone, stress::a_flood_of_connections),
    ("one-drop-amid-noise", Needs::Alone, stress::one_drop_amid_noise),
    ("scan-and-a-million-flows", Needs::Alone, stress::scan_and_a_million_flows),
    ("stopped-reader", Needs::Alone, stress::stopped_reader),
    ("two-tracers-amid-churn", Needs::Host, stress::two_tracers_amid_churn),
    ("alike-datagrams-stay-apart", Needs::Nothing, identity::alike_datagrams_stay_apart),
    ("one-drop-in-a-stream", Needs::Nothing, identity::one_drop_in_a_stream),
    ("foreign-route-lookups-stay-out", Needs::Host, identity::foreign_route_lookups_stay_out),
    ("bad-input", Needs::Nothing, messages::bad_input),
    ("no-privilege-or-btf", Needs::Nothing, messages::no_privilege_or_btf),
    ("missing-kprobes", Needs::Nothing, messages::missing_kprobes),
    ("text-with-hostile-names", Needs::Nothing, output::text_with_hostile_names),
    ("piped-lines", Needs::Nothing, output::piped_lines),
    ("terminal-live", Needs::Host, terminal::live),
    ("terminal-one-way-flow", Needs::Host, terminal::one_way_flow),
    ("terminal-plain-and-signalled", Needs::Host, terminal::plain_and_signalled),
    ("terminal-stalled", Needs::Host, terminal::stalled),
    ("terminal-replay", Needs::Host, terminal::replay),
    ("recording-is-private", Needs::Nothing, recording::is_private),
    ("recording-outlasts-a-kill-and-a-full-disk", Needs::Host, recording::outlasts_a_kill_and_a_full_disk),
    ("recording-keeps-to-its-limits", Needs::Host, recording::keeps_to_its_limits),
    ("recording-says-why-it-stopped", Needs::Host, rings::says_why_it_stopped),
    ("ring-keeps-a-failure-through-a-flood", Needs::Host, rings::keeps_a_failure_through_a_flood),
    ("terminal-saves-a-failure-after-a-flood", Needs::Alone, rings::terminal_saves_a_failure_after_a_flood),
    ("recording-in-a-time-namespace", Needs::Host, recording::in_a_time_namespace),
    ("report-formats", Needs::Host, reports::formats),
    ("report-tunnels-as-pcapng", Needs::Host, tunnels::wireshark_reads_each_tunnel),
    ("encrypted-keys-stay-out", Needs::ExtendedVm, tunnels::no_key_is_recorded),
    ("report-bad-files", Needs::Host, reports::bad_files),
    ("files-belong-to-the-sudo-user", Needs::Host, files::belong_to_the_sudo_user),
    ("files-sudo-takes-over-nothing", Needs::Host, files::sudo_takes_over_nothing),
    ("files-in-folders", Needs::Host, files::folders),
    ("privacy-bystanders-stay-out", Needs::Kubernetes, privacy::bystanders_stay_out),
    ("privacy-redaction-keeps-only-known-words", Needs::Host, privacy::redaction_keeps_only_known_words),
    ("debug-pod", Needs::Nothing, places::debug_pod),
    ("pods-without-records", Needs::Nothing, places::pods_without_records),
    ("wrong-address-and-full-queue", Needs::Nothing, sockets::wrong_address_and_full_queue),
    ("full-udp-buffer", Needs::Extended, sockets::full_udp_buffer),
    ("source-ports-used-up", Needs::Extended, probes::source_ports_used_up),
    ("pod-deleted-during-why", Needs::Extended, probes::pod_deleted_during_why),
    ("why-gives-the-server-no-byte", Needs::Nothing, why::gives_the_server_no_byte),
    ("why-records-no-secret-of-a-url", Needs::Host, why::records_no_secret_of_a_url),
    ("why-many-backends", Needs::Alone, why::many_backends),
    ("why-a-sidecars-own-connection", Needs::Host, why::a_sidecars_own_connection),
    ("snat-ports-used-up", Needs::Nothing, conntrack::snat_ports_used_up),
    ("random-faults", Needs::Host, random::faults),
    ("sweep-sample", Needs::Alone, crate::sweep::check_sample),
    ("stale-udp-entry", Needs::Extended, conntrack::stale_udp_entry),
    ("invalid-reply", Needs::Extended, conntrack::invalid_reply),
    ("kube-proxy-iptables-nft", Needs::Kubernetes, || services::with_kube_proxy(Mode::IptablesNft)),
    ("kube-proxy-iptables-legacy", Needs::Kubernetes, || services::with_kube_proxy(Mode::IptablesLegacy)),
    ("kube-proxy-nftables", Needs::Kubernetes, || services::with_kube_proxy(Mode::Nftables)),
    ("api-names-and-findings", Needs::Kubernetes, api::names_and_findings),
    ("api-backends", Needs::Kubernetes, api::backends),
    ("api-target-port", Needs::Kubernetes, api::target_port),
    ("policies-in-chains", Needs::Kubernetes, policies::in_chains),
    ("policies-in-cilium", Needs::Kubernetes, policies::in_cilium),
    ("socket-balancer-without-backends", Needs::Kubernetes, balancer::without_backends),
    ("second-network-bridge", Needs::Kubernetes, networks::bridge),
    ("second-network-macvlan", Needs::Kubernetes, networks::macvlan),
    ("api-silent", Needs::Host, api::silent),
    ("plugin-refusals", Needs::Kubernetes, plugin::refusals),
    ("plugin-why", Needs::Host, plugin_runs::why),
    ("plugin-why-way-back", Needs::Host, plugin_runs::why_way_back),
    ("plugin-why-sidecar", Needs::Host, plugin_runs::why_sidecar),
    ("plugin-forms-of-pod", Needs::Host, plugin_runs::forms_of_pod),
    ("as-typed-on-a-node", Needs::Host, typing::on_a_node),
    ("as-typed-in-the-plugin", Needs::Host, typing::in_the_plugin),
    ("plugin-inbound", Needs::Kubernetes, inbound::from_beyond_the_nodes),
    ("plugin-record", Needs::Host, plugin_runs::record),
    ("plugin-asks-for-little", Needs::Kubernetes, plugin_load::asks_for_little),
    ("plugin-doctor", Needs::Host, plugin_runs::doctor),
    ("plugin-heartbeats-while-waiting", Needs::Host, plugin_runs::heartbeats_while_waiting),
    ("plugin-why-on-very-many-nodes", Needs::Host, plugin_runs::why_on_very_many_nodes),
    ("plugin-screen", Needs::Host, plugin_runs::screen),
    ("check-empty-table", Needs::Host, || {
        connectivity::names_the_founding_fault("eni-empty-table", "empty-route-table")
    }),
    ("check-missing-rule", Needs::Host, || {
        connectivity::names_the_founding_fault("eni-missing-rule", "missing-source-rule")
    }),
    ("check-stale-mac", Needs::Host, || connectivity::names_the_founding_fault("eni-stale-mac", "stale-gateway-mac")),
    ("check-blocked-tunnel", Needs::Host, || connectivity::names_the_founding_fault("vxlan-blocked", "tunnel-blocked")),
    ("check-healthy", Needs::Host, connectivity::passes_and_touches_no_application),
    ("check-size-direction-and-loss", Needs::Alone, connectivity::finds_size_direction_and_loss),
    ("check-takes-what-is-meant", Needs::Host, connectivity::takes_what_is_meant),
    ("diff", Needs::Host, connectivity::diff),
    ("plugin-pod-and-binary", Needs::Host, plugin_runs::pod_and_binary),
    ("plugin-lists-again", Needs::Host, plugin_runs::lists_again),
    ("plugin-old-certificate", Needs::Kubernetes, plugin::old_certificate),
    ("findings-have-the-time", Needs::Host, plugin_runs::findings_have_the_time),
    ("retest-leaves-nothing", Needs::Host, plugin_runs::retest_leaves_nothing),
    ("windows", Needs::Wine, windows::runs_the_plugin_and_reads_recordings),
    ("real-kubelets", Needs::Kubelets, cluster::real_kubelets),
    ("kubelets-on-enis", Needs::Kubelets, cluster_enis::check_names_the_founding_faults),
    ("daemon-udevd", Needs::Daemons, daemons::udevd),
    ("daemon-networkd", Needs::Daemons, daemons::networkd),
    ("daemon-firewalld", Needs::Daemons, daemons::firewalld),
    ("daemon-ufw", Needs::Daemons, daemons::ufw),
    ("saved-rules-iptables-nft", Needs::ExtendedVm, || services::with_saved_rules(Mode::IptablesNft)),
    ("saved-rules-nftables", Needs::ExtendedVm, || services::with_saved_rules(Mode::Nftables)),
    ("saved-rules-ipvs", Needs::ExtendedVm, || services::with_saved_rules(Mode::Ipvs)),
    ("socket-load-balancer", Needs::WholeVm, places::socket_load_balancer),
    ("conntrack-table-full", Needs::WholeVm, limits::conntrack_table_full),
    ("neighbour-table-full", Needs::WholeVm, limits::neighbour_table_full),
    ("host-network-pods", Needs::WholeVm, host_network::pods),
    ("names-from-cgroups", Needs::WholeVm, places::names_from_cgroups),
    ("jit-switched-off", Needs::WholeVm, messages::jit_switched_off),
    ("hidden-symbols", Needs::WholeVm, messages::hidden_symbols),
    ("lockdown", Needs::WholeVm, messages::lockdown),
];

/// The checks whose recordings show a cause or a datapath that no scenario does.
pub const WITH_FIXTURES: &[&str] = &[
    "state-stays-current",
    "delay-in-a-full-queue",
    "late-breaks",
    "dns-by-query",
    "wrong-address-and-full-queue",
    "full-udp-buffer",
    "source-ports-used-up",
    "pod-deleted-during-why",
    "snat-ports-used-up",
    "stale-udp-entry",
    "invalid-reply",
    "kube-proxy-iptables-nft",
    "kube-proxy-iptables-legacy",
    "kube-proxy-nftables",
    "api-names-and-findings",
    "api-target-port",
    "plugin-inbound",
    "socket-balancer-without-backends",
    "saved-rules-iptables-nft",
    "saved-rules-nftables",
    "saved-rules-ipvs",
    "socket-load-balancer",
    "conntrack-table-full",
    "neighbour-table-full",
    "host-network-pods",
];

fn expect(finding: &Value, expected: Value) -> Result<()> {
    pattern::check(&expected, finding).map_err(|error| error.context(pattern::show(finding)))
}

fn must_contain(text: &str, parts: &[&str]) -> Result<()> {
    parts.iter().try_for_each(|part| {
        ensure!(text.contains(part), "{part:?} is not in:\n{text}");
        Ok(())
    })
}
