//! POD, TARGET and FILTER, as people type and paste them. A node and the plugin share this one grammar.

mod expression;
mod filter;
mod labels;
mod object;
mod pattern;
mod pod;
mod suggest;
mod target;
mod trace;
mod web;
mod why;

pub use expression::{parse_port, parse_protocol, parse_range, starts_expression};
pub use filter::FilterSpec;
pub use labels::{labelled_pods, likeliest_to_fail};
pub use object::{ObjectSpec, Surroundings, service_in_dns};
pub use pattern::NamePattern;
pub use pod::{PodSpec, WorkloadKind};
pub use suggest::{did_you_mean, misspelt_namespace};
pub use target::TargetSpec;
pub use trace::{Briefing, Focus, TraceOptions};
pub use web::WebRequest;
pub use why::WhyRequest;

/// Far more than any name, path or URL needs.
const MAX_LENGTH: usize = 8192;

/// An argument that makes no sense, or names nothing. The text says what to give instead.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
#[error("{0}")]
pub struct SpecError(String);

/// Where names are looked up, which decides what to say about a name that is not found.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Scope {
    /// In what one node knows.
    Node,
    /// In the API server, by the plugin.
    Cluster,
}

impl Scope {
    /// `advice_on_node` is for a node, which may know only a part of the cluster.
    fn advice(self, advice_on_node: &str) -> &str {
        match self {
            Self::Node => advice_on_node,
            Self::Cluster => "Check the namespace (-n) and the context",
        }
    }

    fn not_found(self, what: &str, hint: &str) -> SpecError {
        SpecError(match self {
            Self::Node => format!("this node knows no {what}. {hint}"),
            Self::Cluster => format!("the cluster has no {what}. {hint}"),
        })
    }
}

/// Removes the spaces, line ends and quotes that pasting brings along.
fn tidy(text: &str) -> Result<&str, SpecError> {
    if text.len() > MAX_LENGTH {
        return Err(SpecError(format!("it is longer than {MAX_LENGTH} bytes")));
    }
    Ok(text.trim_matches(|c: char| c.is_whitespace() || matches!(c, '"' | '\'' | '`' | ',')))
}

/// Removes the first of these prefixes that the text starts with, ignoring case.
fn strip_any_prefix<'a>(text: &'a str, prefixes: &[&str]) -> Option<&'a str> {
    prefixes.iter().find_map(|prefix| {
        let (head, rest) = text.split_at_checked(prefix.len())?;
        head.eq_ignore_ascii_case(prefix).then_some(rest)
    })
}
