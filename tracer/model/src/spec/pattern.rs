//! A name of a pod or Service, and how it is found among those that exist.

use std::{collections::BTreeSet, fmt, str::FromStr};

use serde::{Deserialize, Serialize};

use super::{Scope, SpecError, tidy};
use crate::ObjectName;

const MAX_LISTED: usize = 5;
/// How alike a name must be, from 0 to 1, to be offered as what was meant.
const MIN_SIMILARITY: f64 = 0.7;

/// `NAMESPACE/NAME` or just `NAME`, where the start of the name will do.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct NamePattern {
    namespace: Option<String>,
    prefix: String,
}

impl FromStr for NamePattern {
    type Err = SpecError;

    fn from_str(text: &str) -> Result<Self, SpecError> {
        let text = tidy(text)?.to_lowercase();
        match text.split('/').map(str::trim).collect::<Vec<_>>()[..] {
            [prefix] if !prefix.is_empty() => Ok(Self { namespace: None, prefix: prefix.to_owned() }),
            [namespace, prefix] if !namespace.is_empty() && !prefix.is_empty() => {
                Ok(Self { namespace: Some(namespace.to_owned()), prefix: prefix.to_owned() })
            }
            _ => Err(SpecError("write a name as NAMESPACE/NAME".to_owned())),
        }
    }
}

impl From<&ObjectName> for NamePattern {
    fn from(name: &ObjectName) -> Self {
        Self { namespace: Some(name.namespace.to_string()), prefix: name.name.to_string() }
    }
}

impl fmt::Display for NamePattern {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match &self.namespace {
            Some(namespace) => write!(f, "{namespace}/{}", self.prefix),
            None => f.write_str(&self.prefix),
        }
    }
}

impl NamePattern {
    /// As a recording holds it.
    pub fn from_parts(namespace: Option<String>, prefix: String) -> Self {
        Self { namespace, prefix }
    }

    pub fn into_parts(self) -> (Option<String>, String) {
        (self.namespace, self.prefix)
    }

    pub fn namespace(&self) -> Option<&str> {
        self.namespace.as_deref()
    }

    /// The name as it was written, without the namespace.
    pub fn name(&self) -> &str {
        &self.prefix
    }

    /// Puts a name that has no namespace into this one.
    pub fn within(self, namespace: &str) -> Self {
        Self { namespace: self.namespace.or(Some(namespace.to_owned())), ..self }
    }

    pub fn matches(&self, name: &ObjectName) -> bool {
        self.namespace.as_ref().is_none_or(|namespace| **namespace == *name.namespace)
            && name.name.starts_with(&self.prefix)
    }

    pub fn matches_whole(&self, name: &ObjectName) -> bool {
        self.matches(name) && *name.name == self.prefix
    }

    /// Picks the one name that is meant. A whole name wins over longer ones that start with it.
    pub fn pick<'a>(
        &self,
        kind: &str,
        names: BTreeSet<&'a ObjectName>,
        scope: Scope,
        advice_on_node: &str,
    ) -> Result<&'a ObjectName, SpecError> {
        let mut matching: Vec<_> = names.iter().copied().filter(|name| self.matches(name)).collect();
        if matching.iter().any(|name| self.matches_whole(name)) {
            matching.retain(|name| self.matches_whole(name));
        }
        match matching[..] {
            [only] => Ok(only),
            [] => Err(self.not_found(kind, names, scope, advice_on_node)),
            _ => Err(SpecError(format!("{self} could be {}. Give more of the name", list(&matching)))),
        }
    }

    /// Like `pick`, but the whole name is needed. The start of one Service's name is often the name of another.
    pub fn pick_whole<'a>(
        &self,
        kind: &str,
        names: BTreeSet<&'a ObjectName>,
        scope: Scope,
        advice_on_node: &str,
    ) -> Result<&'a ObjectName, SpecError> {
        if names.iter().any(|name| self.matches_whole(name)) {
            self.pick(kind, names, scope, advice_on_node)
        } else {
            Err(self.not_found(kind, names, scope, advice_on_node))
        }
    }

    fn not_found(&self, kind: &str, names: BTreeSet<&ObjectName>, scope: Scope, advice_on_node: &str) -> SpecError {
        let similarity = |name: &ObjectName| {
            let start: String = name.name.chars().take(self.prefix.chars().count()).collect();
            strsim::normalized_damerau_levenshtein(&start, &self.prefix)
        };
        let mut similar: Vec<_> = names.into_iter().filter(|name| similarity(name) >= MIN_SIMILARITY).collect();
        similar.sort_by(|a, b| similarity(b).total_cmp(&similarity(a)));
        let advice = scope.advice(advice_on_node);
        let hint = if similar.is_empty() { advice.to_owned() } else { format!("Did you mean {}?", list(&similar)) };
        scope.not_found(&format!("{kind} {self}"), &hint)
    }
}

fn list(names: &[&ObjectName]) -> String {
    let mut items: Vec<_> = names.iter().take(MAX_LISTED).map(ToString::to_string).collect();
    if names.len() > MAX_LISTED {
        items.push(format!("{} more", names.len() - MAX_LISTED));
    }
    items.join(" or ")
}

#[cfg(test)]
mod tests {
    use super::*;

    fn pick(pattern: &str) -> Result<String, String> {
        let names = [("shop", "cart"), ("shop", "cart-7d9f"), ("shop", "web-1"), ("shop", "web-2"), ("blog", "db-0")];
        let names = names.map(|(namespace, name)| ObjectName::new(namespace, name));
        let picked = pattern
            .parse::<NamePattern>()
            .and_then(|pattern| pattern.pick("pod", names.iter().collect(), Scope::Node, "Look elsewhere"));
        picked.map(ToString::to_string).map_err(|error| error.to_string())
    }

    #[test]
    fn a_whole_name_or_a_unique_start_is_enough() {
        assert_eq!(pick("shop/cart").unwrap(), "shop/cart");
        assert_eq!(pick(" Shop/CART-\r\n").unwrap(), "shop/cart-7d9f");
        assert_eq!(pick("db").unwrap(), "blog/db-0");
    }

    #[test]
    fn otherwise_the_message_offers_names() {
        assert_eq!(pick("shop/web").unwrap_err(), "shop/web could be shop/web-1 or shop/web-2. Give more of the name");
        assert_eq!(pick("shop/db").unwrap_err(), "this node knows no pod shop/db. Did you mean blog/db-0?");
        assert_eq!(pick("shop/queue").unwrap_err(), "this node knows no pod shop/queue. Look elsewhere");
    }
}
