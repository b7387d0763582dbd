//! The causes, one in each file. Every cause runs, and the strongest diagnosis wins.

mod cause;

mod accept_queue_full;
mod application_closes;
mod application_error;
mod application_hangs;
mod arp_ignored;
mod branch_eni_unrouted;
mod bridge_netfilter_off;
mod connect_failed;
mod connection_reset;
mod conntrack_full;
mod conntrack_insert_failed;
mod conntrack_invalid;
mod dns_no_such_name;
mod dns_query_lost;
mod dns_search_captures;
mod dns_server_error;
mod dns_server_silent;
mod dns_upstream_fails;
mod duplicate_address;
mod duplicate_mac;
mod empty_route_table;
mod ena_allowance_exceeded;
mod endpoints_not_ready;
mod firewall_policy;
mod firewall_rule;
pub(crate) mod foreign_dnat;
mod foreign_snat;
mod foreign_source_address;
mod forwarding_off;
mod hairpin_off;
mod icmp_error;
mod idle_timeout;
mod incomplete_trace;
mod ipsec_no_state;
mod ipsec_policy;
mod ipvs_entry_expired;
mod kernel_drop;
mod link_down;
mod load_balancer_source_ranges;
mod local_dns_cache_down;
mod local_source_address;
mod lost_between_nodes;
mod misrouted;
mod missing_address;
mod missing_fdb_entry;
mod missing_firewall_rule;
pub(crate) mod missing_ipsec_policy;
mod missing_neighbour;
mod missing_peer_route;
mod missing_pod_route;
mod missing_routing_rule;
mod missing_snat;
mod missing_source_rule;
mod mtu_black_hole;
pub(crate) mod mtu_too_small;
mod neighbour_does_not_answer;
mod neighbour_table_full;
pub(crate) mod network_policy;
mod nfqueue_drop;
mod no_address_in_family;
mod no_answer;
mod no_reply;
mod no_reply_yet;
mod no_route;
mod no_such_pod;
mod node_address_on_wrong_eni;
mod node_has_no_route;
mod none;
mod not_decrypted;
mod not_observed;
mod nothing_arrived;
pub(crate) mod nothing_listens;
mod notrack_rule;
mod off_bridge;
mod own_network_stack;
pub(crate) mod packet_loss;
mod peer_no_reply;
mod pod_gone;
mod pod_has_no_address;
mod proxy_arp_off;
mod queue_drop;
mod reply_lost;
mod reset_on_the_way;
mod reverse_path_filter;
mod route_rejects;
mod routed_to_dummy;
mod routing_loop;
mod selector_matches_nothing;
mod service_has_no_such_port;
mod service_not_translated;
mod service_without_endpoints;
mod service_without_local_endpoints;
pub(crate) mod sidecar_redirect;
mod slow_application;
mod slow_queue;
mod source_ports_used_up;
mod stale_conntrack_entry;
mod stale_fdb_entry;
mod stale_gateway_mac;
pub(crate) mod stale_neighbour_entry;
mod stale_pod_subnet;
mod stale_service_rules;
mod state_unreadable;
mod syn_retransmitted;
mod target_port_not_found;
pub(crate) mod tc_program_drop;
mod tls_certificate;
mod tls_declined;
mod ttl_expired;
mod tunnel_blocked;
mod tunnel_checksum;
mod tunnel_mismatch;
mod tunnel_no_reply;
mod tunnel_rejected;
mod udp_buffer_full;
mod udp_silence;
mod unallocated_cluster_ip;
mod unknown_device;
mod webhook_certificate;
mod wireguard_no_peer;
mod wrong_eni;
mod wrong_listen_address;
mod wrong_mac;
mod wrong_protocol;
mod zero_window;

use std::cmp::Reverse;

use podpath_model::Pod;

pub use self::{
    cause::{Cause, Class},
    none::delivered,
};
use crate::{
    Confidence, Diagnosis, Effect, Fact, Note,
    case::{Case, CheckCase, FlowCase, NodeCase, ProbeCase, SymptomCase},
    expected::{Leg, NodePair},
};

/// Between two diagnoses that are equally strong, the earlier cause is the more specific. The conditions of a leg
/// are tested in this order too, so a device comes before the addresses and routes that it takes down with it.
pub static ALL: &[&Cause] = &[
    &state_unreadable::CAUSE,
    &branch_eni_unrouted::CAUSE,
    &link_down::CAUSE,
    &off_bridge::CAUSE,
    &missing_address::CAUSE,
    &stale_pod_subnet::CAUSE,
    &duplicate_address::CAUSE,
    &missing_routing_rule::CAUSE,
    &no_route::CAUSE,
    &missing_pod_route::CAUSE,
    &missing_neighbour::CAUSE,
    &proxy_arp_off::CAUSE,
    &misrouted::CAUSE,
    &sidecar_redirect::CAUSE,
    &duplicate_mac::CAUSE,
    &stale_gateway_mac::CAUSE,
    &wrong_mac::CAUSE,
    &stale_neighbour_entry::CAUSE,
    &stale_fdb_entry::CAUSE,
    &tunnel_mismatch::CAUSE,
    &tunnel_checksum::CAUSE,
    &conntrack_full::CAUSE,
    &selector_matches_nothing::CAUSE,
    &endpoints_not_ready::CAUSE,
    &target_port_not_found::CAUSE,
    &service_without_local_endpoints::CAUSE,
    &stale_service_rules::CAUSE,
    &service_without_endpoints::CAUSE,
    &service_has_no_such_port::CAUSE,
    &unallocated_cluster_ip::CAUSE,
    &load_balancer_source_ranges::CAUSE,
    &ipvs_entry_expired::CAUSE,
    &bridge_netfilter_off::CAUSE,
    &notrack_rule::CAUSE,
    &nfqueue_drop::CAUSE,
    &conntrack_invalid::CAUSE,
    &missing_firewall_rule::CAUSE,
    &network_policy::CAUSE,
    &firewall_policy::CAUSE,
    &firewall_rule::CAUSE,
    &conntrack_insert_failed::CAUSE,
    &hairpin_off::CAUSE,
    &stale_conntrack_entry::CAUSE,
    &foreign_dnat::CAUSE,
    &accept_queue_full::CAUSE,
    &udp_buffer_full::CAUSE,
    &local_dns_cache_down::CAUSE,
    &nothing_listens::CAUSE,
    &wrong_listen_address::CAUSE,
    &tc_program_drop::CAUSE,
    &queue_drop::CAUSE,
    &ipsec_no_state::CAUSE,
    &ipsec_policy::CAUSE,
    &missing_ipsec_policy::CAUSE,
    &local_source_address::CAUSE,
    &arp_ignored::CAUSE,
    &neighbour_does_not_answer::CAUSE,
    &neighbour_table_full::CAUSE,
    &forwarding_off::CAUSE,
    &no_such_pod::CAUSE,
    &route_rejects::CAUSE,
    &missing_peer_route::CAUSE,
    &missing_fdb_entry::CAUSE,
    &wireguard_no_peer::CAUSE,
    &node_has_no_route::CAUSE,
    &reverse_path_filter::CAUSE,
    &service_not_translated::CAUSE,
    &foreign_snat::CAUSE,
    &missing_snat::CAUSE,
    &node_address_on_wrong_eni::CAUSE,
    &empty_route_table::CAUSE,
    &missing_source_rule::CAUSE,
    &wrong_eni::CAUSE,
    &routed_to_dummy::CAUSE,
    &routing_loop::CAUSE,
    &ttl_expired::CAUSE,
    &mtu_too_small::CAUSE,
    &tunnel_rejected::CAUSE,
    &mtu_black_hole::CAUSE,
    &tunnel_blocked::CAUSE,
    &not_decrypted::CAUSE,
    &ena_allowance_exceeded::CAUSE,
    &foreign_source_address::CAUSE,
    &dns_no_such_name::CAUSE,
    &dns_server_error::CAUSE,
    &dns_upstream_fails::CAUSE,
    &dns_search_captures::CAUSE,
    &dns_query_lost::CAUSE,
    &dns_server_silent::CAUSE,
    &idle_timeout::CAUSE,
    &reset_on_the_way::CAUSE,
    &reply_lost::CAUSE,
    &tls_certificate::CAUSE,
    &tls_declined::CAUSE,
    &wrong_protocol::CAUSE,
    &application_error::CAUSE,
    &application_closes::CAUSE,
    &application_hangs::CAUSE,
    &slow_queue::CAUSE,
    &zero_window::CAUSE,
    &slow_application::CAUSE,
    &syn_retransmitted::CAUSE,
    &packet_loss::CAUSE,
    &nothing_arrived::CAUSE,
    &webhook_certificate::CAUSE,
    &pod_gone::CAUSE,
    &own_network_stack::CAUSE,
    &pod_has_no_address::CAUSE,
    &no_address_in_family::CAUSE,
    &source_ports_used_up::CAUSE,
    &connect_failed::CAUSE,
    &lost_between_nodes::CAUSE,
    &peer_no_reply::CAUSE,
    &tunnel_no_reply::CAUSE,
    &no_reply::CAUSE,
    &kernel_drop::CAUSE,
    &connection_reset::CAUSE,
    &icmp_error::CAUSE,
    &no_answer::CAUSE,
    &unknown_device::CAUSE,
    &udp_silence::CAUSE,
    &incomplete_trace::CAUSE,
    &none::CAUSE,
    &no_reply_yet::CAUSE,
    &not_observed::CAUSE,
];

pub static NONE: &Cause = &none::CAUSE;

pub type Diagnosed = (&'static Cause, Diagnosis);

pub fn of_failure(case: &Case) -> Diagnosed {
    let (cause, mut diagnosis) = strongest(|cause| cause.on_failure?(case));
    if let Some(count) = case.others_answered().filter(|_| diagnosis.culprit.is_off_node()) {
        diagnosis = diagnosis.observed(Fact::OthersAnswered(count));
    }
    if matches!(diagnosis.effect, Some(Effect::SentElsewhere)) {
        let (met, there) = strongest(|other| other.on_failure.filter(|_| !other.misdirects)?(case));
        diagnosis = diagnosis.note((met.class == Class::Root).then_some(Note::There(there.culprit)));
    }
    (cause, diagnosis.note(ena_allowance_exceeded::shaping_note(case)))
}

pub fn of_flow(case: &FlowCase) -> Diagnosed {
    strongest(|cause| cause.on_flow?(case))
}

/// The first that fits.
pub fn of_symptom(case: &SymptomCase) -> Option<Diagnosed> {
    ALL.iter().find_map(|&cause| Some((cause, cause.on_symptom?(case)?)))
}

pub fn of_probe(case: &ProbeCase) -> Diagnosed {
    strongest(|cause| cause.on_probe?(case))
}

/// The first that fits. `None` if all that was tried has worked.
pub fn of_check(case: &CheckCase) -> Option<Diagnosed> {
    ALL.iter().find_map(|&cause| Some((cause, cause.on_check?(case)?)))
}

/// The first condition that fails.
pub fn of_leg(leg: &Leg) -> Option<Diagnosed> {
    let test = |cause: &Cause| match leg {
        Leg::Pod(leg) => cause.on_pod_leg?(leg),
        Leg::Remote(leg) => cause.on_remote_leg?(leg),
    };
    ALL.iter().find_map(|&cause| Some((cause, test(cause)?)))
}

/// The first thing that the two nodes disagree on.
pub fn of_pair(pair: &NodePair) -> Option<Diagnosed> {
    ALL.iter().find_map(|&cause| Some((cause, cause.on_node_pair?(pair)?)))
}

/// Every fault that the node's state shows, apart from those of its pods.
pub fn of_node(node: NodeCase) -> impl Iterator<Item = Diagnosed> {
    all_found(move |cause| Some(cause.on_node?(node)))
}

pub fn of_pod(node: NodeCase, pod: &Pod) -> impl Iterator<Item = Diagnosed> {
    all_found(move |cause| Some(cause.on_pod?(node, pod)))
}

/// A cause that explains the failure beats one that only describes it, and one that misdirected the packet beats
/// what the packet then met. After that, the surer one wins.
pub fn strength(cause: &Cause, confidence: Confidence) -> impl Ord + use<> {
    (cause.class != Class::Unexplained, cause.misdirects && confidence > Confidence::Suspected, confidence)
}

fn strongest(test: impl Fn(&Cause) -> Option<Diagnosis>) -> Diagnosed {
    let found = ALL.iter().filter_map(|&cause| Some((cause, test(cause)?)));
    let best = found.min_by_key(|(cause, diagnosis)| Reverse(strength(cause, diagnosis.confidence)));
    best.expect("`not-observed` fits any failure or attempt, and `none` or `no-reply-yet` any other flow")
}

fn all_found(test: impl Fn(&Cause) -> Option<Vec<Diagnosis>>) -> impl Iterator<Item = Diagnosed> {
    ALL.iter().flat_map(move |&cause| test(cause).into_iter().flatten().map(move |diagnosis| (cause, diagnosis)))
}
