//! Picks some of a Service's backends, so that as many nodes as possible are among them.

use std::collections::BTreeMap;

use ipnet::IpNet;

use crate::Endpoint;

/// `why` tries no more backends of one target than this.
pub const MAX_BACKENDS: usize = 128;

/// Takes one from each node in turn. A backend whose node is not known goes with the others in its address block.
pub fn sample_across_nodes(backends: &[(Endpoint, Option<String>)], limit: usize) -> Vec<Endpoint> {
    let mut taken_from = BTreeMap::new();
    let mut turns = Vec::new();
    for (backend, node) in backends {
        let block = IpNet::new_assert(backend.address, if backend.address.is_ipv4() { 24 } else { 64 }).trunc();
        let turn = taken_from.entry(node.as_deref().ok_or(block)).or_insert(0);
        *turn += 1;
        turns.push((*turn, *backend));
    }
    turns.sort();
    turns.into_iter().take(limit).map(|(_, backend)| backend).collect()
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(crate::seeded!())]

        #[test]
        fn no_node_is_left_out_while_another_has_two(places: BTreeSet<(u8, u8)>, limit in 0..40_usize, by_name: bool) {
            let backend = |&(node, pod): &(u8, u8)| {
                let address = if by_name { [10, 0, pod, node % 16] } else { [10, 0, node % 16, pod] };
                (Endpoint { address: address.into(), port: node.into() }, by_name.then(|| format!("n{}", node % 16)))
            };
            let backends: Vec<_> = places.iter().map(backend).collect();
            let nodes: BTreeSet<_> = places.iter().map(|(node, _)| node % 16).collect();
            let sample = sample_across_nodes(&backends, limit);
            let covered: BTreeSet<_> = sample.iter().map(|backend| backend.port % 16).collect();
            prop_assert_eq!((sample.len(), covered.len()), (limit.min(backends.len()), limit.min(nodes.len())));
        }
    }
}
