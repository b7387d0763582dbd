//! The JSON form of what the NetworkPolicies say.

use podpath_analysis::{Opening, PolicyCheck, PolicyVerdict, TrafficSide};
use serde::Serialize;

use crate::words;

#[derive(Serialize)]
pub struct PolicyCheckJson<'a> {
    side: TrafficSide,
    pod: String,
    port: u16,
    verdict: &'static str,
    selected_by: &'a [String],
    allowed_by: Option<&'a str>,
    nearest_miss: Option<&'a str>,
    text: String,
    allow_with: Option<String>,
}

impl<'a> From<&'a PolicyCheck> for PolicyCheckJson<'a> {
    fn from(check: &'a PolicyCheck) -> Self {
        let mut json = Self {
            side: check.side,
            pod: check.pod.to_string(),
            port: check.port,
            verdict: "allowed",
            selected_by: &check.selected_by,
            allowed_by: None,
            nearest_miss: None,
            text: words::policy_verdict(check),
            allow_with: None,
        };
        match &check.verdict {
            PolicyVerdict::NotSelected | PolicyVerdict::FromOwnNode => {}
            PolicyVerdict::Allowed { policy, .. } => json.allowed_by = Some(policy),
            PolicyVerdict::Unknown { .. } => json.verdict = "unknown",
            PolicyVerdict::Denied { nearest, opening } => {
                json.verdict = "denied";
                json.nearest_miss = nearest.as_ref().map(|miss| miss.policy.as_str());
                if let Opening::Policy(name, policy) = opening {
                    json.allow_with = Some(words::network_policy(name, policy));
                }
            }
        }
        json
    }
}
