//! The maps by which kube-proxy's nftables mode picks a Service's backend.
//!
//! Each Service has one, and the kernel walks its list of all sets to answer for each. For 10,000 Services that takes
//! seconds, and the next sync interrupts it. But such a map only lists endpoint chains, whose names give their Service.

use foldhash::HashMap;
use podpath_model::{Action, Chain, SetElement};

/// With fewer sets than this in a table, all are read.
pub const MANY_SETS: usize = 500;

/// `KIND-HASH-NAMESPACE/NAME/PROTOCOL/PORT_NAME`, less the kind and the hash.
fn service_port<'a>(chain: &'a str, kind: &str) -> Option<&'a str> {
    Some(chain.strip_prefix(kind)?.split_once('-')?.1)
}

/// For each inline map of a Service's chain, by its name, a jump to each endpoint chain of that Service. It is right if
/// the map has as many elements. With topology hints or a local traffic policy, it may have fewer.
pub fn infer(chains: &[Chain]) -> HashMap<&str, Vec<SetElement>> {
    let mut endpoints: HashMap<&str, Vec<&str>> = HashMap::default();
    // kube-proxy empties a stale chain a while before it deletes it.
    for chain in chains.iter().filter(|chain| !chain.rules.is_empty()) {
        if let Some((service, _)) = service_port(&chain.name, "endpoint-").and_then(|rest| rest.rsplit_once("__")) {
            endpoints.entry(service).or_default().push(&chain.name);
        }
    }
    let element = |(number, chain): (u32, &&str)| SetElement {
        key: number.to_ne_bytes().into(),
        verdict: Some(Action::Goto((*chain).to_owned())),
        ..SetElement::default()
    };
    let mut maps = HashMap::default();
    for chain in chains {
        if let Some(endpoints) = service_port(&chain.name, "service-").and_then(|service| endpoints.get(service))
            && let Some(Action::VerdictMap { set, .. }) = chain.rules.last().and_then(|rule| rule.actions.last())
            && set.starts_with("__map")
        {
            maps.insert(set.as_str(), (0..).zip(endpoints).map(element).collect());
        }
    }
    maps
}

#[cfg(test)]
mod tests {
    use podpath_model::FirewallRule;

    use super::*;

    fn chain(name: &str, action: Option<Action>) -> Chain {
        let rules = action.into_iter().map(|action| FirewallRule { actions: vec![action], ..FirewallRule::default() });
        Chain { name: name.to_owned(), rules: rules.collect(), ..Chain::default() }
    }

    #[test]
    fn a_map_lists_the_live_endpoint_chains_of_its_own_port() {
        let picks = |set: &str| Some(Action::VerdictMap { fields: Vec::new(), set: set.to_owned() });
        let chains = [
            chain("service-AAAA-shop/my-cart/tcp/http", picks("__map0")),
            chain("local-AAAA-shop/my-cart/tcp/http", picks("__map1")),
            chain("endpoint-BBBB-shop/my-cart/tcp/http__10.0.0.1/80", Some(Action::Accept)),
            chain("endpoint-CCCC-shop/my-cart/tcp/http__10.0.0.2/80", None),
            chain("endpoint-DDDD-shop/my-cart/tcp/https__10.0.0.1/443", Some(Action::Accept)),
        ];
        let maps = infer(&chains);
        assert_eq!(Vec::from_iter(maps.keys()), [&"__map0"]);
        let verdicts = Vec::from_iter(maps["__map0"].iter().map(|element| element.verdict.clone()));
        assert_eq!(verdicts, [Some(Action::Goto(chains[2].name.clone()))]);
    }
}
