//! A made-up cluster, for tests and benchmarks of `check`'s own work.

use std::{
    net::{IpAddr, Ipv4Addr, Ipv6Addr},
    sync::Arc,
};

use podpath_model::{
    ApiChange, ApiNode, ApiPod, Kind, NodeState, Object, ObjectName, Record,
    connectivity::{Inventory, Listening, LocalPod, Outcome, Probe, ServiceAddresses},
};

use super::{Check, Test};

pub struct Simulation {
    pub api: NodeState,
    pub nodes: Vec<(String, Inventory)>,
}

impl Simulation {
    /// The nodes take turns among three zones, and each one's pods among two ENIs. The first pods of the first two
    /// nodes serve DNS.
    pub fn new(nodes: u16, pods: u8, is_dual_stack: bool) -> Self {
        let addresses = |node: u16, host: u8| {
            let [high, low] = node.to_be_bytes();
            let v6 = Ipv6Addr::new(0xfd00, 0, 0, 0, 0, 0, node, host.into());
            Vec::from_iter(
                [Ipv4Addr::new(10, high, low, host).into()].into_iter().chain(is_dual_stack.then_some(v6.into())),
            )
        };
        let service = |last, port| vec![(Ipv4Addr::new(172, 20, 0, last), port).into()];
        let replicas = (0..nodes.min(2)).map(|node| (addresses(node, 2)[0], 53).into()).collect();
        let dns = ServiceAddresses { cluster_ips: service(10, 53), backends: replicas };
        let api_server = ServiceAddresses { cluster_ips: service(1, 443), backends: Vec::new() };

        let mut changes = vec![ApiChange::Listed(Kind::NetworkPolicy, None), ApiChange::Listed(Kind::Namespace, None)];
        let mut describe = |node: u16| {
            let (name, own): (_, Vec<IpAddr>) = (format!("n{node}"), addresses(node, 1));
            let listed = ApiNode { addresses: own.clone(), is_linux: true, zone: Some(format!("zone-{}", node % 3)) };
            changes.push(ApiChange::Put(ObjectName::new("", &*name), Arc::new(Object::Node(listed))));
            let pod = |index: u8| {
                let (pod, addresses) =
                    (ObjectName::new("shop", format!("p{node}-{index}")), addresses(node, index + 2));
                let listed = ApiPod {
                    node: Some(name.clone()),
                    addresses: addresses.clone(),
                    is_ready: true,
                    ..ApiPod::default()
                };
                changes.push(ApiChange::Put(pod.clone(), Arc::new(Object::Pod(listed))));
                LocalPod { label: pod.to_string(), addresses, eni: Some(u32::from(index % 2)) }
            };
            let (pods, dns, api_server) = ((0..pods).map(pod).collect(), dns.clone(), api_server.clone());
            (name, Inventory { addresses: own, pods, dns, api_server, ..Inventory::default() })
        };
        let nodes = (0..nodes).map(&mut describe).collect();
        let mut api = NodeState::default();
        api.apply(&Record::Api(changes.into()));
        Self { api, nodes }
    }

    /// Goes as far as the outcomes. `fault` gives those of the tests that fail.
    pub fn run(&self, fault: impl Fn(&Check, &Test) -> Option<Outcome>) -> Check {
        let asked = self.nodes.iter().map(|(name, inventory)| (name.clone(), Ok(inventory.clone()))).collect();
        let mut check = Check::new(asked, &self.api, &[]);
        let listening = |addresses: Vec<_>| vec![Some(Listening { port: 40000, dns_server: None }); addresses.len()];
        check.set_listening(check.listeners().into_iter().map(listening).collect());
        check.plan(&self.api, None);
        let mut outcomes: Vec<_> = check.dials().iter().map(|dials| Vec::with_capacity(dials.len())).collect();
        for test in &check.tests {
            let at_full_size = matches!(test.probe, Probe::Listener(_) | Probe::Node(_));
            outcomes[check.node_of_client(test)].push(fault(&check, test).unwrap_or(Outcome::Passed { at_full_size }));
        }
        check.set_outcomes(outcomes, &self.api);
        check
    }
}
