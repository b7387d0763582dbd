//! `-l`: pods by their labels.

use std::{collections::BTreeSet, str::FromStr};

use super::{NamePattern, Scope, SpecError, suggest::did_you_mean, tidy};
use crate::{ApiPod, Kind, NodeState, ObjectName, PodSelector, Requirement, Selector};

const FORMS: &str = "give labels as kubectl takes them, such as app=cart,tier!=db or 'app in (cart,web)'";

/// As `kubectl get -l` takes it.
impl FromStr for Selector {
    type Err = SpecError;

    fn from_str(text: &str) -> Result<Self, SpecError> {
        let mut is_in_list = false;
        let parts = tidy(text)?.split(|character| {
            is_in_list = character == '(' || is_in_list && character != ')';
            character == ',' && !is_in_list
        });
        parts.map(|part| requirement(part.trim())).collect::<Option<_>>().map(Self).ok_or(SpecError(FORMS.to_owned()))
    }
}

fn requirement(text: &str) -> Option<Requirement> {
    let (key, values, negated) = if let Some((head, list)) = text.split_once('(') {
        let (key, operator) = head.trim().split_once(char::is_whitespace)?;
        let negated = ["in", "notin"].iter().position(|word| *word == operator.trim())? == 1;
        (key, Some(list.strip_suffix(')')?.split(',').collect()), negated)
    } else if let Some((key, value)) = text.split_once("!=") {
        (key, Some(vec![value]), true)
    } else if let Some((key, value)) = text.split_once("==").or_else(|| text.split_once('=')) {
        (key, Some(vec![value]), false)
    } else {
        (text.strip_prefix('!').unwrap_or(text), None, text.starts_with('!'))
    };
    let word = |text: &str| {
        let is_plain = text.trim().chars().all(|letter| letter.is_ascii_alphanumeric() || "-_./".contains(letter));
        is_plain.then(|| text.trim().to_owned())
    };
    let values = match values {
        Some(values) => Some(values.into_iter().map(word).collect::<Option<_>>()?),
        None => None,
    };
    Some(Requirement { key: word(key).filter(|key| !key.is_empty())?, values, negated })
}

/// The pods with these labels in these namespaces, or in any if none is given. There is at least one.
pub fn labelled_pods<'a>(
    selector: &Selector,
    namespaces: &[String],
    state: &'a NodeState,
    scope: Scope,
) -> Result<Vec<(&'a ObjectName, &'a ApiPod)>, SpecError> {
    let api = &state.api_cache;
    let is_inside = |name: &ObjectName| namespaces.is_empty() || namespaces.iter().any(|one| **one == *name.namespace);
    let candidates = || api.pods(None).filter(|(name, _)| is_inside(name));
    let found: Vec<_> = candidates().filter(|(_, pod)| selector.matches(&pod.labels)).collect();
    if !found.is_empty() {
        return Ok(found);
    }
    if scope == Scope::Node && api.all(Kind::Pod, None).next().is_none() {
        return Err(SpecError("only the API server knows labels, and it has listed no pod. Name the pod".to_owned()));
    }
    let labels = candidates().flat_map(|(_, pod)| &pod.labels).map(|(key, value)| format!("{key}={value}"));
    let labels: BTreeSet<_> = labels.collect();
    let hint = did_you_mean(&selector.to_string(), labels.iter().map(String::as_str));
    let hint = hint.unwrap_or("Check the namespace (-n), and `kubectl get pods --show-labels`".to_owned());
    Err(scope.not_found(&format!("pod with the labels {selector}"), &hint))
}

/// Of several pods that would do, one that has an address and is not ready is the likeliest to show the fault.
pub fn likeliest_to_fail<'a>(pods: impl Iterator<Item = (&'a ObjectName, &'a ApiPod)>) -> Option<&'a ObjectName> {
    pods.min_by_key(|(_, pod)| (pod.addresses.is_empty(), pod.is_ready)).map(|(name, _)| name)
}

/// Selects the pod with its replicas and successors, by the shortest start of its name that only such pods have.
pub(super) fn with_successors(name: &ObjectName, pod: &ApiPod, selector: &Selector, state: &NodeState) -> PodSelector {
    // A Deployment adds two parts to its own name, and a StatefulSet or DaemonSet one.
    let added_parts = if pod.labels.contains_key("pod-template-hash") {
        2
    } else {
        usize::from(pod.labels.contains_key("controller-revision-hash"))
    };
    let hyphens: Vec<_> = name.name.rmatch_indices('-').take(added_parts).map(|(at, _)| at).collect();
    let starts = hyphens.into_iter().rev().map(|at| &name.name[..=at]).chain([&*name.name]);
    let mut patterns = starts.map(|start| NamePattern::from(&ObjectName::new(name.namespace.clone(), start)));
    let takes_no_other = |pattern: &NamePattern| {
        let mut neighbours = state.api_cache.pods(Some(&name.namespace));
        neighbours.all(|(other, pod)| !pattern.matches(other) || selector.matches(&pod.labels))
    };
    match patterns.find(takes_no_other) {
        Some(pattern) => PodSelector::by_name(pattern, state),
        None => PodSelector::Addresses(pod.addresses.clone()),
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::{ApiChange, Object, Time, spec::FilterSpec, testing::ip};

    #[test]
    fn reads_what_kubectl_does() {
        let selector: Selector = "app==Cart, tier!=db,x in (a, b),y notin (c),z,!example.com/old,e=".parse().unwrap();
        assert_eq!(selector.to_string(), "app=Cart,tier notin (db),x in (a,b),y notin (c),z,!example.com/old,e=");
        for bad in ["", "=x", "a=b=c", "a in b", "a on (b)", "a in (b", "app: cart"] {
            assert!(bad.parse::<Selector>().is_err(), "{bad}");
        }
    }

    #[test]
    fn a_filter_takes_the_successors_of_the_pods_and_no_others() {
        let mut state = NodeState::default();
        let pods = [
            ("web-7d9f-x2k4p", "app=web pod-template-hash=7d9f"),
            ("web-7d9f-b5c6d", "app=web pod-template-hash=7d9f"),
            ("cart-5b8c-x2k4p", "app=cart pod-template-hash=5b8c"),
            ("cart-db-0", "app=db controller-revision-hash=1"),
            ("cart", "app=trial"),
        ];
        for (name, labels) in pods {
            let pairs = labels.split(' ').filter_map(|pair| pair.split_once('='));
            let labels = pairs.map(|(key, value)| (key.to_owned(), value.to_owned())).collect();
            let pod = Object::Pod(ApiPod { labels, addresses: vec![ip("10.0.0.1")], ..ApiPod::default() });
            state.api_cache.apply(&ApiChange::Put(ObjectName::new("shop", name), pod.into()), Time(0));
        }
        let filter = |text: &str| {
            let spec = FilterSpec { labels: text.parse().ok(), ..FilterSpec::default() };
            spec.resolve(Vec::new(), &state, Scope::Cluster).map_or_else(|error| error.0, |filter| filter.to_string())
        };
        assert_eq!(filter("app=web"), "--pod shop/web-");
        assert_eq!(filter("app in (cart,db)"), "--pod shop/cart-");
        assert_eq!(filter("app=cart"), "--pod shop/cart-5b8c-");
        assert_eq!(filter("app=trial"), "--pod 10.0.0.1");
        assert_eq!(filter("app=crat"), "the cluster has no pod with the labels app=crat. Did you mean app=cart?");
    }

    proptest! {
        #![proptest_config(crate::seeded!())]

        #[test]
        fn what_parses_reads_back_the_same(text in "(a|b|=|!|,| in | notin |\\(|\\)| |é){0,9}") {
            if let Ok(selector) = text.parse::<Selector>() {
                prop_assert_eq!(selector.to_string().parse(), Ok(selector));
            }
        }
    }
}
