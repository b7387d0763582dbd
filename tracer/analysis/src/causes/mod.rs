//! The causes. A named one adds the culprit and advice; `general` has an answer for any failure.

mod allowance;
pub mod api;
pub mod between;
pub mod bridge;
pub mod conntrack;
pub mod dns;
pub mod eni;
mod general;
pub mod healthy;
pub mod link;
pub mod mac;
pub mod netfilter;
pub mod no_path;
mod reasons;
pub mod routing;
pub mod service;
mod socket;
mod traffic_control;
pub mod tunnel;

pub use general::{GENERAL, UNNAMED, answer_label};

use super::{case::Case, finding::Explanation};

/// The first that applies wins. Doubt comes first, because it overrules any of the others.
const NAMED: [fn(&Case) -> Option<Explanation>; 15] = [
    general::doubt,
    mac::explain,
    tunnel::turned_away,
    service::ipvs,
    netfilter::explain,
    bridge::explain,
    conntrack::explain,
    socket::explain,
    traffic_control::explain,
    link::explain,
    routing::explain,
    service::not_translated,
    eni::explain,
    allowance::explain,
    tunnel::explain,
];

pub fn explain(case: &Case) -> Explanation {
    api::refine(case, NAMED.iter().find_map(|explain| explain(case)).unwrap_or_else(|| general::explain(case)))
}
