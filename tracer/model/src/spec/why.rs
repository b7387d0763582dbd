//! What `why` is asked to test.

use std::time::Duration;

use super::{PodSpec, SpecError, Surroundings, TargetSpec, WebRequest};
use crate::{Endpoint, ProbeStep, Protocol, Tuple};

#[derive(Clone, Debug)]
pub struct WhyRequest {
    pub pod: PodSpec,
    /// Without a target, `why` checks the pod's gateway, DNS and the API server.
    pub target: Option<TargetSpec>,
    pub protocol: Protocol,
    /// How long to wait for a reply, if not the default.
    pub timeout: Option<Duration>,
    /// Set if the target was an `http` or `https` URL.
    pub web: Option<WebRequest>,
    /// How often to make the test.
    pub count: u16,
    /// One connection to the target itself, with no full-size packet and no request.
    pub is_handshake_only: bool,
    /// The target's backends as the plugin has them from the API, for a node whose rules name none.
    pub backends: Vec<Endpoint>,
    /// Other nodes are traced, and echo the full-size test.
    pub expects_echoes: bool,
}

impl WhyRequest {
    /// With the default options.
    pub fn new(pod: PodSpec, target: Option<TargetSpec>, protocol: Protocol) -> Self {
        let protocol = if target.as_ref().is_some_and(TargetSpec::is_ping) { Protocol::Icmp } else { protocol };
        Self {
            pod,
            target,
            protocol,
            timeout: None,
            web: None,
            count: 1,
            is_handshake_only: false,
            backends: Vec::new(),
            expects_echoes: false,
        }
    }

    /// Repeats a connection that was seen live.
    pub fn repeating(tuple: Tuple) -> Self {
        let port = if tuple.protocol.has_ports() { tuple.dst.port } else { 0 };
        let target = TargetSpec::Address(Endpoint { port, ..tuple.dst });
        Self::new(PodSpec::Address(tuple.src.address), Some(target), tuple.protocol)
    }

    /// Settles the target, which may turn out to be a ping.
    pub fn settled(mut self, around: Surroundings) -> Result<Self, SpecError> {
        let Some(typed) = &self.target else { return Ok(self) };
        let target = around.settle(typed, self.protocol)?;
        if target.is_ping() {
            if self.protocol == Protocol::Udp {
                return Err(SpecError("--udp needs a TARGET with a port".to_owned()));
            }
            self.protocol = Protocol::Icmp;
        }
        self.target = Some(target);
        Ok(self)
    }

    /// Completes the names that have no namespace: the pod's with `default`, and the target's with the pod's.
    pub fn with_default_namespace(mut self, default: Option<&str>) -> Self {
        if let Some(namespace) = self.pod.namespace().or(default).map(str::to_owned) {
            self.pod = self.pod.within(&namespace);
            self.target = self.target.map(|target| target.within(&namespace));
        }
        self
    }

    /// The only step of a test whose pod has no address to send from. `reason` comes from the pod's events.
    pub fn no_address(&self, source: String, has_namespace: bool, reason: Option<String>) -> ProbeStep {
        let destination = self.target.as_ref().map_or("any".to_owned(), ToString::to_string);
        ProbeStep::NoAddress { source, destination, protocol: self.protocol, has_namespace, reason }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn namespaces(pod: &str, target: &str, default: Option<&str>) -> String {
        let target = Some(target.parse().unwrap());
        let request = WhyRequest::new(pod.parse().unwrap(), target, Protocol::Tcp);
        let request = request.with_default_namespace(default);
        format!("{} {}", request.pod, request.target.unwrap())
    }

    #[test]
    fn a_target_without_a_namespace_is_in_the_pods() {
        assert_eq!(namespaces("shop/cart", "svc/orders", Some("blog")), "pod/shop/cart shop/orders");
        assert_eq!(namespaces("cart", "svc/orders", Some("blog")), "pod/blog/cart blog/orders");
        assert_eq!(namespaces("node", "svc/orders", Some("blog")), "node blog/orders");
        assert_eq!(namespaces("shop/cart", "blog/front", None), "pod/shop/cart blog/front");
        assert_eq!(namespaces("cart", "svc/orders", None), "pod/cart orders");
    }
}
