//! Finds what a mistyped word was meant to be.

use super::{Scope, SpecError};
use crate::{Kind, NodeState};

/// "Did you mean X?", if one of the candidates is only a slip or two away.
pub fn did_you_mean<'a>(typed: &str, candidates: impl IntoIterator<Item = &'a str>) -> Option<String> {
    /// In a shorter word, one slip leaves too little to go by.
    const MIN_LENGTH: usize = 3;
    let length = typed.chars().count();
    let scored = candidates.into_iter().map(|candidate| (strsim::damerau_levenshtein(typed, candidate), candidate));
    let (slips, nearest) = scored.min()?;
    (length >= MIN_LENGTH && slips > 0 && slips <= (length / 3).min(3)).then(|| format!("Did you mean {nearest}?"))
}

/// Every namespace that something is known of. One can come twice.
pub(super) fn namespaces(state: &NodeState) -> impl Iterator<Item = &str> {
    let names = state.all_pods().map(|(name, _)| name).chain(state.all_services().map(|service| &service.name));
    let listed = state.api_cache.all(Kind::Namespace, None).map(|(name, _)| &*name.name);
    names.map(|name| &*name.namespace).chain(listed)
}

/// A better error than "not found", for a name whose namespace is a misspelling of one that exists.
pub fn misspelt_namespace(namespace: Option<&str>, state: &NodeState, scope: Scope) -> Option<SpecError> {
    let namespace = namespace.filter(|_| state.api_cache.is_listed(Kind::Namespace, ""))?;
    let hint = did_you_mean(namespace, namespaces(state))?;
    Some(scope.not_found(&format!("namespace called {namespace}"), &hint))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_near_word_is_offered() {
        let offer = |typed| did_you_mean(typed, ["why", "record", "report"]);
        assert_eq!(offer("wyh").unwrap(), "Did you mean why?");
        assert_eq!(offer("reprot").unwrap(), "Did you mean report?");
        assert_eq!(["why", "wh", "trace"].map(offer), [None, None, None]);
    }
}
