//! The steps of a test, in order. Each waits for the verdict on the one before.

use std::net::IpAddr;

use anyhow::{Result, bail};
use podpath_model::{Endpoint, Lookup, ProbeStep, Protocol};
use tokio::sync::{mpsc, oneshot};

use super::{
    dns,
    plan::{NamedTarget, Test},
};

/// What the script asks the probe to do.
pub enum Action {
    /// Tell the analysis what the attempts so far were for.
    Note(ProbeStep),
    /// Connect, and over UDP send the datagram. `reply` gets what came back, or `None` if it was not delivered.
    Exchange {
        protocol: Protocol,
        target: Endpoint,
        datagram: Vec<u8>,
        reply: oneshot::Sender<Option<Vec<u8>>>,
    },
    /// Give the analysis the node's whole state as it is now.
    SnapshotNode(oneshot::Sender<()>),
    Finish(Result<()>),
}

pub struct Script {
    actions: mpsc::UnboundedSender<Action>,
    /// The pod's own, which decide the address families to look up.
    addresses: Vec<IpAddr>,
}

impl Script {
    /// The task ends when the test does, or when the receiver is dropped.
    pub fn spawn(test: Test, addresses: Vec<IpAddr>) -> mpsc::UnboundedReceiver<Action> {
        let (actions, receiver) = mpsc::unbounded_channel();
        tokio::spawn(async move {
            let script = Self { actions, addresses };
            let result = script.run(test).await;
            script.request(Action::Finish(result));
        });
        receiver
    }

    async fn run(&self, test: Test) -> Result<()> {
        match test {
            Test::Connect(protocol, target) => self.connect(protocol, target).await?,
            Test::ConnectByName(target) => _ = self.connect_by_name(&target).await?,
            Test::UnlistedService { target, label, not_found } => {
                if let Some(Lookup::NoSuchName(_)) = self.connect_by_name(&target).await? {
                    bail!("{not_found} (DNS has no address for {} either)", target.name);
                }
                self.request(Action::Note(ProbeStep::Service { label, protocol: target.protocol, port: target.port }));
            }
            Test::Basics { pod, targets } => {
                let (done, snapshot) = oneshot::channel();
                self.request(Action::SnapshotNode(done));
                snapshot.await?;
                for (protocol, target) in targets {
                    self.connect(protocol, target).await?;
                }
                self.request(Action::Note(ProbeStep::Checkup { pod }));
            }
        }
        Ok(())
    }

    /// If the probe is gone, the action is dropped with its reply channel, and waiting on that ends the script.
    fn request(&self, action: Action) {
        let _ = self.actions.send(action);
    }

    async fn exchange(&self, protocol: Protocol, target: Endpoint, datagram: Vec<u8>) -> Result<Option<Vec<u8>>> {
        let (reply, received) = oneshot::channel();
        self.request(Action::Exchange { protocol, target, datagram, reply });
        Ok(received.await?)
    }

    async fn connect(&self, protocol: Protocol, target: Endpoint) -> Result<()> {
        // An empty datagram is the one least likely to mean anything to the listener.
        let datagram = if target.port == dns::PORT { dns::query(dns::ANY_NAME, false)? } else { Vec::new() };
        self.exchange(protocol, target, datagram).await.map(drop)
    }

    /// Resolves the name as the pod's programs would, and connects if it has an address.
    ///
    /// Returns what DNS said, or `None` if the pod's hosts file has the name.
    async fn connect_by_name(&self, target: &NamedTarget) -> Result<Option<Lookup>> {
        let NamedTarget { resolver, name, protocol, port } = target;
        if let Some(address) = resolver.listed(name).into_iter().find(|address| self.has_family(address.is_ipv6())) {
            self.connect(*protocol, Endpoint { address, port: *port }).await?;
            return Ok(None);
        }
        let mut servers = &resolver.servers[..];
        let result = self.look_up(resolver.candidates(name), &mut servers).await?;
        let server = Endpoint { address: servers[0], port: dns::PORT };
        self.request(Action::Note(ProbeStep::Lookup { name: name.clone(), server, result: result.clone() }));
        if let Lookup::Resolved { address, .. } = result {
            self.connect(*protocol, Endpoint { address, port: *port }).await?;
        }
        Ok(Some(result))
    }

    fn has_family(&self, is_ipv6: bool) -> bool {
        self.addresses.iter().any(|own| own.is_ipv6() == is_ipv6)
    }

    /// Tries each of the names that the search list gives, until one has an address or a query fails.
    async fn look_up(&self, candidates: Vec<String>, servers: &mut &[IpAddr]) -> Result<Lookup> {
        for candidate in &candidates {
            for is_ipv6 in [false, true] {
                if !self.has_family(is_ipv6) {
                    continue;
                }
                let Some(reply) = self.query(servers, dns::query(candidate, is_ipv6)?).await? else {
                    return Ok(Lookup::Undelivered);
                };
                match dns::addresses(&reply) {
                    Err(code) => return Ok(Lookup::Error(code)),
                    Ok(addresses) if addresses.is_empty() => {}
                    Ok(addresses) => {
                        return Ok(Lookup::Resolved { whole_name: candidate.clone(), address: addresses[0] });
                    }
                }
            }
        }
        Ok(Lookup::NoSuchName(candidates))
    }

    /// Tries the servers in order, and leaves `servers` starting at the one that answered.
    async fn query(&self, servers: &mut &[IpAddr], query: Vec<u8>) -> Result<Option<Vec<u8>>> {
        for (index, &address) in servers.iter().enumerate() {
            let server = Endpoint { address, port: dns::PORT };
            if let Some(reply) = self.exchange(Protocol::Udp, server, query.clone()).await? {
                *servers = &servers[index..];
                return Ok(Some(reply));
            }
        }
        Ok(None)
    }
}
