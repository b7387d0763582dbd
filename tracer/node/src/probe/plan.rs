//! Decides what `why` tries, from the target and from what the node knows.

use std::net::IpAddr;

use anyhow::{Result, bail};
use podpath_model::{
    DnsFault, Endpoint, ObjectName, Protocol,
    spec::{Scope, SpecError, TargetSpec, WhyRequest},
};

use super::{
    attempt::Attempt,
    dns::{self, Question},
};
use crate::{kernel::NetnsHandle, kube::Resolver, live::LocalNode};

/// The pod, or the node, that the connections start from.
pub struct ProbeSource {
    pub label: String,
    pub pod: Option<ObjectName>,
    pub netns: NetnsHandle,
    /// The addresses that others can reach it by.
    pub addresses: Vec<IpAddr>,
}

pub struct Plan {
    /// The target, for the line that announces the trace.
    pub title: String,
    /// A notice for each check that cannot be made.
    pub skipped: Vec<String>,
    pub test: Test,
}

pub enum Test {
    Connect(Attempt),
    ConnectByName(NamedTarget),
    /// No rule names a headless Service, or any Service under IPVS or Cilium, but DNS does.
    UnlistedService {
        target: NamedTarget,
        label: String,
        not_found: SpecError,
    },
    /// The gateway is checked from the node's state, since most CNIs' gateways answer nothing.
    Basics {
        pod: String,
        attempts: Vec<Attempt>,
    },
}

/// A name to look up with the pod's own DNS settings, and how to connect to its address.
pub struct NamedTarget {
    pub resolver: Resolver,
    pub name: String,
    pub protocol: Protocol,
    pub port: u16,
}

/// UDP to port 53 gets a DNS query. An error code is a fault only from a server that the pod would ask.
pub fn attempt(protocol: Protocol, target: Endpoint, resolver: Option<&Resolver>) -> Attempt {
    let is_pods = resolver.is_some_and(|resolver| resolver.servers.contains(&target.address));
    let question = Question {
        blame: is_pods.then_some(DnsFault::Server),
        ..Question::control(resolver.and_then(Resolver::cluster_domain))
    };
    Attempt::new(protocol, target, (protocol == Protocol::Udp && target.port == dns::PORT).then_some(question))
}

impl Plan {
    pub async fn new(node: &mut LocalNode, source: &ProbeSource, request: &WhyRequest) -> Result<Self> {
        // Without kube-proxy's rules only the API server knows the Services, and a call can fail before its lists come.
        if node.state().services.is_empty() {
            node.await_api().await;
        }
        match &request.target {
            Some(target) => Self::for_target(node, source, target, request.protocol).await,
            None => Self::for_basics(node, source),
        }
    }

    async fn for_target(
        node: &mut LocalNode,
        source: &ProbeSource,
        target: &TargetSpec,
        protocol: Protocol,
    ) -> Result<Self> {
        let plan = |title, test| Ok(Self { title, skipped: Vec::new(), test });
        if let TargetSpec::Host { name, port } = target
            && let Some(resolver) = source.resolver(node)
        {
            let named = NamedTarget { resolver, name: name.clone(), protocol, port: *port };
            return plan(format!("{target} ({protocol})"), Test::ConnectByName(named));
        }
        if source.resolve(node, target, protocol).is_err() {
            node.await_api().await;
        }
        match source.resolve(node, target, protocol) {
            Ok(endpoint) => {
                let remark = match target {
                    TargetSpec::Host { .. } => "; DNS settings not found, so DNS is not asked",
                    _ => "",
                };
                let resolver = if protocol == Protocol::Udp { source.resolver(node) } else { None };
                let test = Test::Connect(attempt(protocol, endpoint, resolver.as_ref()));
                plan(format!("{} ({protocol}{remark})", endpoint.label(protocol)), test)
            }
            Err(not_found) => {
                let Some((name, port)) = target.in_dns(node.state()) else { return Err(not_found.into()) };
                let Some(resolver) = source.resolver(node) else { return Err(not_found.into()) };
                let named = NamedTarget { resolver, name, protocol, port };
                let test = Test::UnlistedService { target: named, label: target.to_string(), not_found };
                plan(format!("{target} ({protocol}, by DNS)"), test)
            }
        }
    }

    fn for_basics(node: &LocalNode, source: &ProbeSource) -> Result<Self> {
        let service = |name: &str, protocol| source.resolve(node, &name.parse().ok()?, protocol).ok();
        let resolver = source.resolver(node);
        let dns_server = match &resolver {
            Some(resolver) => Some(Endpoint { address: resolver.servers[0], port: dns::PORT }),
            None => service("kube-system/kube-dns:53", Protocol::Udp),
        };
        let api_server = service("default/kubernetes", Protocol::Tcp);

        let mut attempts = Vec::new();
        let mut skipped = Vec::new();
        let checks = [("DNS", Protocol::Udp, dns_server), ("the API server", Protocol::Tcp, api_server)];
        for (what, protocol, endpoint) in checks {
            match endpoint {
                Some(endpoint) => attempts.push(attempt(protocol, endpoint, resolver.as_ref())),
                None => skipped.push(format!("not checked: {what}, whose address this node does not know")),
            }
        }
        // Without the pod's settings the server is the cluster's, which must know the name.
        let questions = attempts.iter_mut().filter_map(|attempt| attempt.question.as_mut());
        questions.for_each(|question| question.blame = Some(DnsFault::Server));
        if attempts.is_empty() {
            bail!(
                "neither the pod's DNS settings nor kube-proxy's rules say where DNS and the API server are. \
                 Give a TARGET"
            );
        }
        let test = Test::Basics { pod: source.label.clone(), attempts };
        Ok(Self { title: "DNS and the API server".to_owned(), skipped, test })
    }
}

impl ProbeSource {
    fn resolve(&self, node: &LocalNode, target: &TargetSpec, protocol: Protocol) -> Result<Endpoint, SpecError> {
        let target = target.spelt_out(self.pod.as_ref().map(|pod| &*pod.namespace));
        target.resolve(node.state(), Scope::Node, protocol, &self.addresses)
    }

    fn resolver(&self, node: &LocalNode) -> Option<Resolver> {
        node.resolver(self.netns.id, self.pod.as_ref())
    }
}
