//! The causes. A named one adds the culprit and advice; `general` has an answer for any failure.

mod eni;
mod general;
pub mod healthy;
mod mac;
pub mod no_path;
mod reasons;
mod tunnel;

pub use general::{GENERAL, answer_label};

use super::{case::Case, finding::Explanation};

/// The first that applies wins. Doubt comes first, because it overrules any of the others.
const NAMED: [fn(&Case) -> Option<Explanation>; 4] = [general::doubt, mac::explain, eni::explain, tunnel::explain];

pub fn explain(case: &Case) -> Explanation {
    NAMED.iter().find_map(|explain| explain(case)).unwrap_or_else(|| general::explain(case))
}
