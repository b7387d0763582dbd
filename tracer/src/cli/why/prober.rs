//! Makes connections from one pod, one after another, and has each explained.

use std::{net::IpAddr, thread, time::Duration};

use anyhow::{Context, Result};

use crate::{
    capture::{self, Selection},
    diagnose::{self, Analysis, Finding, Inquiry, Patience, Refusal, Verdict},
    kube::Resolver,
    live::{Connection, Interest, Live, Survey, dns},
    node::NetnsHandle,
    trace::{Attempt, Endpoint, Protocol, SocketOutcome},
};

const POLL_INTERVAL: Duration = Duration::from_millis(5);

pub struct Prober {
    live: Live,
    analysis: Analysis,
    netns: NetnsHandle,
    source: String,
    patience: Patience,
    /// The addresses that others can reach the pod by.
    reachable: Vec<IpAddr>,
}

impl Prober {
    pub fn start(survey: Survey, netns: NetnsHandle, source: String, patience: Patience) -> Result<Self> {
        let own = survey.state().netns(netns.id).context("the pod went away")?;
        let reachable = own.reachable_addresses().collect();
        let addresses = Some(own.addresses.iter().map(|held| held.address.addr().into()).collect());
        // No port has the number 1 until the first connection has its own.
        let live = Live::start(
            survey,
            Interest::Connection(Selection { addresses, ports: vec![1], protocols: Vec::new(), follow_all: true }),
        )?;
        Ok(Self { live, analysis: Analysis::default(), netns, source, patience, reachable })
    }

    pub fn connect(&mut self, protocol: Protocol, target: Endpoint) -> Result<Finding> {
        // An empty datagram is the one least likely to mean anything to the listener.
        let datagram = if target.port == dns::PORT { dns::query(dns::ANY_NAME, false)? } else { Vec::new() };
        Ok(self.exchange(protocol, target, &datagram)?.0)
    }

    /// The finding, and the datagram that came back.
    fn exchange(&mut self, protocol: Protocol, target: Endpoint, datagram: &[u8]) -> Result<(Finding, Vec<u8>)> {
        let mut connection = Connection::prepare(&self.netns, protocol, target)
            .with_context(|| format!("cannot open a socket in {}", self.source))?;
        let local_port = connection.local_port;
        self.live.follow(protocol, local_port);
        let attempt = Attempt {
            source: self.source.clone(),
            netns: self.netns.id,
            protocol,
            local_port,
            target,
            outcome: SocketOutcome::Waiting,
        };
        let mut inquiry = Inquiry::new(attempt, self.patience, capture::now());
        connection.send(datagram);
        loop {
            inquiry.attempt.outcome = connection.outcome().clone();
            self.live.read(|record| self.analysis.apply(record));
            if let Some(finding) = inquiry.conclude(&mut self.analysis) {
                return Ok((finding, connection.reply));
            }
            self.live.inspect(self.analysis.take_requests());
            thread::sleep(POLL_INTERVAL);
        }
    }

    /// Resolves the name as the pod's programs would, tracing each query, and then connects.
    pub fn connect_by_name(
        &mut self,
        resolver: &Resolver,
        name: &str,
        protocol: Protocol,
        port: u16,
    ) -> Result<Finding> {
        let has_family = |is_ipv6| self.reachable.iter().any(|own| own.is_ipv6() == is_ipv6);
        let families: Vec<_> = [false, true].into_iter().filter(|&is_ipv6| has_family(is_ipv6)).collect();
        if let Some(&address) = resolver.listed(name).iter().find(|address| families.contains(&address.is_ipv6())) {
            return self.connect(protocol, Endpoint { address, port });
        }
        let (candidates, mut servers) = (resolver.candidates(name), &resolver.servers[..]);
        let mut last = None;
        for (candidate, &is_ipv6) in
            candidates.iter().flat_map(|candidate| families.iter().map(move |family| (candidate, family)))
        {
            let (mut query, reply) = self.ask(&mut servers, &dns::query(candidate, is_ipv6)?)?;
            let server = Endpoint { address: servers[0], port: dns::PORT };
            if query.verdict != Verdict::Delivered {
                query.headline = format!("looking up {name}: {}", query.headline);
                return Ok(query);
            }
            match dns::addresses(&reply).as_deref() {
                Err(code) => return Ok(diagnose::lookup_refused(query, name, server, &Refusal::Error(code.clone()))),
                Ok([]) => last = Some((query, server)),
                Ok([address, ..]) => {
                    let mut finding = self.connect(protocol, Endpoint { address: *address, port })?;
                    finding.note_observed(format!("DNS server {server} resolved {candidate} to {address}"));
                    return Ok(finding);
                }
            }
        }
        let (query, server) = last.context("the pod has no address to ask from")?;
        Ok(diagnose::lookup_refused(query, name, server, &Refusal::NoSuchName(candidates)))
    }

    /// Leaves `servers` starting at the one that answered. If none does, the first one's failure is the answer.
    fn ask(&mut self, servers: &mut &[IpAddr], query: &[u8]) -> Result<(Finding, Vec<u8>)> {
        let mut first_failure = None;
        for (index, &address) in servers.iter().enumerate() {
            let exchange = self.exchange(Protocol::Udp, Endpoint { address, port: dns::PORT }, query)?;
            if exchange.0.verdict == Verdict::Delivered {
                *servers = &servers[index..];
                return Ok(exchange);
            }
            first_failure.get_or_insert(exchange);
        }
        first_failure.context("the pod has no DNS server")
    }
}
