//! A node's part of `check`: listeners of podpath's own in pods' network namespaces, and plain sockets that dial from
//! there. Nothing is traced.

mod dial;
mod exchange;

use std::{collections::BTreeMap, io, net::IpAddr, thread};

use futures::future::join_all;
use podpath_model::{
    NodeState,
    connectivity::{Dial, Listening, Outcome},
};
use tokio::{net::TcpListener, runtime::Handle, task::JoinSet};

use crate::{
    kernel::{Locator, NetnsHandle},
    kube::Resolver,
    live::LocalNode,
};

/// Its listeners close when it is dropped.
pub struct Tester {
    node: LocalNode,
    listeners: JoinSet<()>,
}

impl Tester {
    pub async fn new(mut node: LocalNode) -> Self {
        node.await_api().await;
        Self { node, listeners: JoinSet::new() }
    }

    pub fn node(&self) -> &LocalNode {
        &self.node
    }

    pub fn take_in_api_changes(&mut self) {
        self.node.follow_api();
    }

    /// The node's state as it is now, with the firewall's rules.
    pub fn examine(&mut self) -> io::Result<NodeState> {
        self.node.watcher.refresh()?;
        Ok(self.node.watcher.state_with_snapshots())
    }

    /// `None` if the pod has gone.
    pub fn listen(&mut self, address: IpAddr) -> Option<Listening> {
        let (netns, resolver) = self.open(address)?;
        let listener = netns.enter(|| std::net::TcpListener::bind((address, 0))).ok()?;
        listener.set_nonblocking(true).ok()?;
        let port = listener.local_addr().ok()?.port();
        self.listeners.spawn(exchange::serve(TcpListener::from_std(listener).ok()?));
        // A server outside the cluster is not asked for the cluster's names.
        let resolver = resolver.filter(|resolver| resolver.cluster_domain().is_some());
        Some(Listening { port, dns_server: resolver.map(|resolver| resolver.servers[0]) })
    }

    /// Blocks until each has an outcome. The runtime's own thread serves the listeners meanwhile.
    pub fn dial(&self, dials: &[Dial]) -> Vec<Outcome> {
        let mut by_source = BTreeMap::<_, Vec<_>>::new();
        dials.iter().enumerate().for_each(|(index, dial)| by_source.entry(dial.from).or_default().push(index));
        let opened: Vec<_> = by_source.into_iter().filter_map(|(from, own)| Some((self.open(from)?, own))).collect();
        let runtime = &Handle::current();
        let mut outcomes = vec![Outcome::NotMade("the pod went away".to_owned()); dials.len()];
        thread::scope(|scope| {
            let mut threads = Vec::new();
            for ((netns, resolver), own) in &opened {
                let all = move || join_all(own.iter().map(|&index| dial::run(&dials[index], resolver.as_ref())));
                threads.push((own, scope.spawn(move || netns.enter(|| Ok(runtime.block_on(all()))))));
            }
            for (own, thread) in threads {
                let results = thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic));
                let results = results.unwrap_or_else(|error| vec![Outcome::NotMade(error.to_string()); own.len()]);
                own.iter().zip(results).for_each(|(&index, outcome)| outcomes[index] = outcome);
            }
        });
        outcomes
    }

    /// The namespace that has the address, and a pod's DNS settings.
    fn open(&self, address: IpAddr) -> Option<(NetnsHandle, Option<Resolver>)> {
        let Some(pod) = self.node.state().pod_at(address) else {
            let is_own = self.node.state().node.owns(address);
            return Some((Locator::own().open(self.node.host()).ok().filter(|_| is_own)?, None));
        };
        Some((self.node.watcher.open(pod.netns?)?, self.node.resolver(pod.netns?, pod.name.as_ref())))
    }
}
