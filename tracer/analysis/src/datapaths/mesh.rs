//! Service meshes, which redirect a pod's TCP connections to a proxy in the pod.

use podpath_model::{Action, Ruleset};

use crate::Mesh;

/// By the chains that its init container or CNI plugin makes.
pub fn recognise(ruleset: &Ruleset) -> Option<Mesh> {
    let mut chains = ruleset.tables.iter().flat_map(|table| table.chains.iter());
    chains.find_map(|chain| match &chain.name {
        name if name.starts_with("ISTIO_") || name.starts_with("istio-") => Some(Mesh::Istio),
        name if name.starts_with("PROXY_INIT_") => Some(Mesh::Linkerd),
        _ => None,
    })
}

pub fn has_redirect(ruleset: &Ruleset) -> bool {
    let rules = ruleset.tables.iter().flat_map(|table| table.chains.iter()).flat_map(|chain| &chain.rules);
    rules.flat_map(|rule| &rule.actions).any(|action| matches!(action, Action::Redirect { .. }))
}
