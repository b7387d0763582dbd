//! Resolves a name as the pod's programs would, and tells whose fault it is if that fails.

use std::{cell::Cell, net::IpAddr};

use anyhow::Result;
use futures::future::try_join_all;
use podpath_model::{AttemptId, DnsFault, Endpoint, Lookup, ProbeStep, Protocol, Survey};
use tokio::sync::OnceCell;

use super::{
    attempt::Attempt,
    dns::{self, Question, Reply},
    link::Message,
    plan::{self, NamedTarget},
    script::{Script, with_others},
};
use crate::kube::Resolver;

/// No zone has a name that starts with this, unless it has every name.
const WILDCARD_LABEL: &str = "podpath-wildcard-test";

/// One lookup.
struct Search<'a> {
    script: &'a Script,
    resolver: &'a Resolver,
    /// Of the pod's first DNS server.
    survey: Survey,
    /// The position of the server that has answered last.
    server: Cell<usize>,
    last_query: Cell<AttemptId>,
    /// Whether the server and each of its replicas answer for a name in the cluster.
    knows_cluster: OnceCell<bool>,
}

impl Script {
    /// Resolves the name, and tests its address if it has one.
    ///
    /// Returns what DNS said, or `None` if the pod's hosts file has the name.
    pub(super) async fn connect_by_name(&self, target: &NamedTarget) -> Result<Option<Lookup>> {
        let NamedTarget { resolver, name, protocol, port } = target;
        let endpoint = |address| Endpoint { address, port: *port };
        let attempt = |address| plan::attempt(*protocol, endpoint(address), Some(resolver));
        if let Some(address) =
            resolver.listed(name).into_iter().find(|listed| self.own_address(listed.is_ipv6()).is_some())
        {
            self.test(attempt(address), &[]).await?;
            return Ok(None);
        }
        let survey = self.survey(&to_server(resolver.servers[0], Question::control(None))).await?;
        let search = Search {
            script: self,
            resolver,
            survey,
            server: Cell::new(0),
            last_query: Cell::default(),
            knows_cluster: OnceCell::new(),
        };
        let mut lookup = None;
        let resolve_and_test = async {
            let (result, reply) = search.resolve(name).await?;
            let server = Endpoint { address: resolver.servers[search.server.get()], port: dns::PORT };
            self.link.note(ProbeStep::Lookup { name: name.clone(), server, result: result.clone() });
            lookup = Some(result);
            let Some(Reply { answer, addresses, .. }) = reply else { return Ok(true) };

            let is_outside = resolver.is_outside_cluster(&answer.name);
            // A headless Service has an address for each of its backends.
            let is_headless = addresses.len() > 1 && !is_outside && resolver.cluster_domain().is_some();
            let listed: Vec<_> = addresses.iter().copied().map(endpoint).collect();
            let backends = if is_headless { &listed } else { &self.request.backends };
            let blame = Some(if is_outside { DnsFault::Upstream } else { DnsFault::Server });
            let question = Question { blame, must_exist: true, ..Question::new(answer.name, answer.is_ipv6) };
            with_others(self.test(attempt(addresses[0]), backends), self.ask_all(search.to_replicas(question))).await
        };
        with_others(resolve_and_test, search.knows_cluster()).await?;
        Ok(lookup)
    }

    /// Returns whether all have answered well.
    async fn ask_all(&self, attempts: Vec<Attempt>) -> Result<bool> {
        let outcomes = try_join_all(attempts.into_iter().map(|attempt| self.attempt(attempt))).await?;
        Ok(outcomes.iter().all(|outcome| !outcome.is_failure))
    }
}

fn to_server(address: IpAddr, question: Question) -> Attempt {
    Attempt::new(Protocol::Udp, Endpoint { address, port: dns::PORT }, Some(question))
}

impl Search<'_> {
    fn to_replicas(&self, question: Question) -> Vec<Attempt> {
        self.script.to_backends(&to_server(self.resolver.servers[0], question), &self.survey)
    }

    /// The answers tell a server that is down from one whose upstream is. The queries are sent once.
    async fn knows_cluster(&self) -> Result<bool> {
        let Some(domain) = self.resolver.cluster_domain().filter(|_| !self.script.request.is_handshake_only) else {
            return Ok(false);
        };
        let ask = || {
            let question = Question { blame: Some(DnsFault::Server), ..Question::control(Some(domain)) };
            let mut attempts = self.to_replicas(question.clone());
            if attempts.is_empty() {
                let plain = to_server(self.resolver.servers[0], question);
                attempts.push(Attempt { backend_of: Some(plain.target), ..plain });
            }
            self.script.ask_all(attempts)
        };
        self.knows_cluster.get_or_try_init(ask).await.copied()
    }

    /// Tries each of the names that the search list gives, until one has an address or a query fails.
    ///
    /// The reply comes with the result if it has addresses that can be used.
    async fn resolve(&self, name: &str) -> Result<(Lookup, Option<Reply>)> {
        let candidates = self.resolver.candidates(name);
        let families = [false, true].into_iter().filter(|&is_ipv6| self.script.own_address(is_ipv6).is_some());
        let mut failure = Lookup::NoSuchName(candidates.clone());
        'search: for candidate in &candidates {
            let is_outside = self.resolver.is_outside_cluster(candidate);
            for is_ipv6 in families.clone() {
                let reply = self.ask(Question::new(candidate.clone(), is_ipv6)).await?;
                failure = match reply {
                    Some(reply) if !reply.is_error && reply.addresses.is_empty() => continue,
                    None | Some(Reply { is_error: true, .. }) if is_outside && self.knows_cluster().await? => {
                        Lookup::UpstreamFails(reply.map(|reply| reply.answer.code))
                    }
                    None => Lookup::Undelivered,
                    Some(Reply { is_error: true, answer, .. }) => Lookup::Error(answer.code),
                    Some(reply) => {
                        let (whole_name, address) = (candidate.clone(), reply.addresses[0]);
                        if !self.is_captured(name, &reply).await? {
                            return Ok((Lookup::Resolved { whole_name, address }, Some(reply)));
                        }
                        Lookup::Captured { whole_name, address, ndots: self.resolver.dots as u32 }
                    }
                };
                break 'search;
            }
        }
        // The finding shows the path of the last query.
        if self.last_query.get() != AttemptId::default() {
            self.script.link.judgement(self.last_query.get()).await?;
        }
        Ok((failure, None))
    }

    /// Whether a wildcard under a search domain gave this reply, for a name that was meant as it stands.
    async fn is_captured(&self, name: &str, found: &Reply) -> Result<bool> {
        let (whole_name, is_ipv6) = (&found.answer.name, found.answer.is_ipv6);
        let is_searched = whole_name.len() > name.len() && name.contains('.');
        let Some((_, parent)) = whole_name.split_once('.').filter(|_| is_searched) else { return Ok(false) };
        let is_same = |reply: &Reply| reply.addresses.iter().any(|address| found.addresses.contains(address));
        let wildcard = self.ask(Question::new(format!("{WILDCARD_LABEL}.{parent}"), is_ipv6)).await?;
        if !wildcard.as_ref().is_some_and(is_same) {
            return Ok(false);
        }
        let absolute = self.ask(Question::new(name.to_owned(), is_ipv6)).await?;
        Ok(absolute.is_none_or(|reply| reply.is_error || !reply.addresses.is_empty() && !is_same(&reply)))
    }

    /// Tries the servers in order, from the one that has answered last.
    async fn ask(&self, question: Question) -> Result<Option<Reply>> {
        let link = &self.script.link;
        let relay = self.survey.server_here.filter(|_| self.resolver.is_outside_cluster(&question.name));
        link.send(Message::Relay(relay));
        let mut reply = None;
        for (position, &address) in self.resolver.servers.iter().enumerate().skip(self.server.get()) {
            let id;
            (id, reply) = self.script.send_datagram(&to_server(address, question.clone())).await?;
            self.last_query.set(id);
            if reply.is_some() {
                self.server.set(position);
                break;
            }
            link.judgement(id).await?;
        }
        link.send(Message::Relay(None));
        Ok(reply)
    }
}
