//! Makes connections from one pod, one after another, and has each explained.

use std::{net::IpAddr, thread, time::Duration};

use anyhow::{Context, Result};
use podpath_analysis::Verdict;
use podpath_model::{AttemptStart, Endpoint, Lookup, ProbeStep, Protocol, Record, Selection, SocketOutcome};
use podpath_node::{
    capture,
    capture::{Capacity, Capture},
    kernel::NetnsHandle,
    kube::Resolver,
    live::{Connection, Interest, Live, dns},
};

use super::{ProbeSession, ProbeSource};

const POLL_INTERVAL: Duration = Duration::from_millis(5);

pub struct Prober {
    live: Live,
    pub minutes: ProbeSession,
    netns: NetnsHandle,
    source: String,
    timeout: Option<Duration>,
    /// The addresses that others can reach the pod by.
    reachable: Vec<IpAddr>,
}

impl Prober {
    pub fn start(ProbeSource { watcher, label, netns, addresses, timeout, output }: ProbeSource) -> Result<Self> {
        let own = watcher.state().netns(netns.id).context("the pod went away")?;
        let own = Some(own.addresses.iter().map(|held| held.address.addr().into()).collect());
        let header = ProbeSession::header(&watcher, output);
        // No port has the number 1 until the first connection has its own.
        let mut live = Live::start(
            Capture::start(Capacity::ONE_CONNECTION)?,
            watcher,
            Interest::Connection(Selection { addresses: own, ports: vec![1], protocols: Vec::new(), follow_all: true }),
        );
        let mut minutes = ProbeSession::new(header)?;
        live.read(|record| minutes.apply(record));
        Ok(Self { live, minutes, netns, source: label, timeout, reachable: addresses })
    }

    pub fn connect(&mut self, protocol: Protocol, target: Endpoint) -> Result<()> {
        // An empty datagram is the one least likely to mean anything to the listener.
        let datagram = if target.port == dns::PORT { dns::query(dns::ANY_NAME, false)? } else { Vec::new() };
        self.exchange(protocol, target, &datagram).map(drop)
    }

    /// The datagram that came back, if the attempt was delivered.
    fn exchange(&mut self, protocol: Protocol, target: Endpoint, datagram: &[u8]) -> Result<Option<Vec<u8>>> {
        let mut connection = Connection::prepare(&self.netns, protocol, target)
            .with_context(|| format!("cannot open a socket in {}", self.source))?;
        let (local_port, mut outcome) = (connection.local_port, SocketOutcome::Waiting);
        self.live.follow(protocol, local_port);
        let (source, netns, timeout) = (self.source.clone(), self.netns.id, self.timeout);
        self.minutes.note(ProbeStep::Attempt(AttemptStart {
            source,
            netns,
            protocol,
            local_port,
            target,
            started: capture::now(),
            timeout,
        }));
        connection.send(datagram);
        loop {
            if *connection.outcome() != outcome {
                outcome = connection.outcome().clone();
                self.minutes.note(ProbeStep::Outcome(outcome.clone()));
            }
            self.live.read(|record| self.minutes.apply(record));
            self.minutes.write()?;
            if let Some(finding) = self.minutes.concluded() {
                return Ok((finding.verdict == Verdict::Delivered).then_some(connection.reply));
            }
            self.live.serve(self.minutes.cluster.members[0].analysis.take_demands());
            thread::sleep(POLL_INTERVAL);
        }
    }

    /// Gives the analysis the node's state as it is now, in full.
    pub fn inspect_node(&mut self) {
        self.live.inspect(vec![self.live.state().node.id]);
        let mut is_inspected = false;
        while !is_inspected {
            thread::sleep(POLL_INTERVAL);
            self.live.read(|record| {
                is_inspected |= matches!(record, Record::Snapshot(_));
                self.minutes.apply(record);
            });
        }
    }

    /// Resolves the name as the pod's programs would, tracing each query, and then connects.
    pub fn connect_by_name(&mut self, resolver: &Resolver, name: &str, protocol: Protocol, port: u16) -> Result<()> {
        let has_family = |is_ipv6| self.reachable.iter().any(|own| own.is_ipv6() == is_ipv6);
        let families: Vec<_> = [false, true].into_iter().filter(|&is_ipv6| has_family(is_ipv6)).collect();
        if let Some(&address) = resolver.listed(name).iter().find(|address| families.contains(&address.is_ipv6())) {
            return self.connect(protocol, Endpoint { address, port });
        }
        let (candidates, mut servers) = (resolver.candidates(name), &resolver.servers[..]);
        let mut result = Lookup::NoSuchName(candidates.clone());
        for (candidate, &is_ipv6) in
            candidates.iter().flat_map(|candidate| families.iter().map(move |family| (candidate, family)))
        {
            result = match self.ask(&mut servers, &dns::query(candidate, is_ipv6)?)?.map(|reply| dns::addresses(&reply))
            {
                None => Lookup::Undelivered,
                Some(Err(code)) => Lookup::Error(code),
                Some(Ok(addresses)) if addresses.is_empty() => continue,
                Some(Ok(addresses)) => Lookup::Resolved { whole_name: candidate.clone(), address: addresses[0] },
            };
            break;
        }
        let server = Endpoint { address: servers[0], port: dns::PORT };
        self.minutes.note(ProbeStep::Lookup { name: name.to_owned(), server, result: result.clone() });
        if let Lookup::Resolved { address, .. } = result {
            self.connect(protocol, Endpoint { address, port })
        } else {
            Ok(())
        }
    }

    /// Leaves `servers` starting at the one that answered.
    fn ask(&mut self, servers: &mut &[IpAddr], query: &[u8]) -> Result<Option<Vec<u8>>> {
        for (index, &address) in servers.iter().enumerate() {
            if let Some(reply) = self.exchange(Protocol::Udp, Endpoint { address, port: dns::PORT }, query)? {
                *servers = &servers[index..];
                return Ok(Some(reply));
            }
        }
        Ok(None)
    }
}
