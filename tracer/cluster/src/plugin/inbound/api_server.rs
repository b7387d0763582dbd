//! Has the API server dial pods, through their `proxy` subresource. That always sends a request, so it is one that
//! asks for nothing.

use std::{net::IpAddr, time::Duration};

use anyhow::{Context, Result, bail};
use http_body_util::{BodyExt, Limited};
use kube::{client::Body, core::Status};
use podpath_model::{
    Endpoint, InboundAttempt, InboundClient, ObjectName, PROBE_PATH, Protocol, SocketError, SocketOutcome,
    sample_across_nodes,
    spec::{Scope, WhyRequest},
};
use tokio::time::timeout;

use super::{Course, Dial, attempt, webhook};
use crate::{
    api::{Connection, explain},
    plugin::{FEW_NODES, directory::Directory},
};

/// One node of the few that need no consent is left for the API server's own.
const MAX_BACKENDS: usize = FEW_NODES - 1;
const MAX_STATUS_BYTES: usize = 16 << 10;
/// A server on another port is asked in plain HTTP, unless it is a webhook's or the TARGET is an `https` URL.
const TLS_PORTS: [u16; 5] = [443, 6443, 8443, 9443, 10250];

pub struct Proxy {
    pod: ObjectName,
    pub node: String,
    is_tls: bool,
}

/// It has no dial if the target is a Service without a ready endpoint.
pub async fn course(connection: &Connection, directory: &Directory, request: &WhyRequest) -> Result<Course> {
    let (state, api) = (&directory.state, &directory.state.api_cache);
    let target = request.target.as_ref().context("there is no target")?.spelt_out(Some(&connection.namespace));
    let asked = target.resolve(state, Scope::Cluster, Protocol::Tcp, &[])?;
    let service = state.service_at(Protocol::Tcp, asked);
    let mut course = Course::default();
    let mut backends = vec![asked];
    if let Some(service) = service {
        let listed = api.backends(service, asked.address.is_ipv4());
        backends = sample_across_nodes(&listed, MAX_BACKENDS);
        if backends.len() < listed.len() {
            course.notices.push(format!("dialling only {} of the {} backends", backends.len(), listed.len()));
        }
        match webhook::calling(connection, service).await {
            Ok(webhooks) => course.webhooks = webhooks,
            Err(error) => course.notices.push(format!("not checked: whether it is a webhook's Service: {error:#}")),
        }
    }
    let is_tls_port = |endpoint: &Endpoint| TLS_PORTS.contains(&endpoint.port);
    let is_tls = match &request.web {
        Some(web) => web.is_tls,
        None => !course.webhooks.is_empty() || is_tls_port(&asked) || backends.iter().any(is_tls_port),
    };
    let own_service = ObjectName::new("default", "kubernetes");
    let from: Vec<IpAddr> = api.endpoints(&own_service).iter().flatten().map(|endpoint| endpoint.address).collect();

    for dialled in backends {
        // Pods on the host network share an address, and any of them makes the API server dial it.
        let holders = api.pods(None).filter(|(_, pod)| pod.addresses.contains(&dialled.address));
        let holder =
            holders.max_by_key(|(name, _)| service.is_some_and(|service| service.name.namespace == name.namespace));
        let Some((name, Some(node))) = holder.map(|(name, pod)| (name, pod.node.clone())) else {
            bail!("the API server dials only pods for podpath, and none has the address {}", dialled.address);
        };
        course.nodes.push(node.clone());
        let label = service.map_or(name, |service| &service.name).clone();
        course.dials.push(Dial {
            attempt: InboundAttempt {
                from: from.clone(),
                dialled,
                ..attempt(InboundClient::ApiServer, asked, Some(label))
            },
            proxy: Some(Proxy { pod: name.clone(), node, is_tls }),
        });
    }
    course.nodes.extend(from.iter().filter_map(|&address| directory.node_of(address)));
    let scheme = if is_tls { "HTTPS" } else { "HTTP" };
    course.notices.push(format!("the API server sends each backend one request: GET {PROBE_PATH}, in {scheme}"));
    Ok(course)
}

impl Proxy {
    pub async fn dial(
        self,
        connection: &Connection,
        mut attempt: InboundAttempt,
        limit: Duration,
    ) -> Result<InboundAttempt> {
        let Self { pod: ObjectName { namespace, name }, is_tls, .. } = self;
        let (scheme, port) = (if is_tls { "https" } else { "http" }, attempt.dialled.port);
        let path = format!("/api/v1/namespaces/{namespace}/pods/{scheme}:{name}:{port}/proxy{PROBE_PATH}");
        let Ok(response) = timeout(limit, connection.client.send(http::Request::get(path).body(Body::empty())?)).await
        else {
            return Ok(attempt);
        };
        let response = response.map_err(explain)?;
        let code = response.status().as_u16();
        let body = timeout(limit, Limited::new(response.into_body(), MAX_STATUS_BYTES).collect()).await;
        let body = body.ok().and_then(Result::ok).map(|body| body.to_bytes()).unwrap_or_default();
        match serde_json::from_slice::<Status>(&body).ok().filter(|status| is_own(status, &name)) {
            Some(status) if status.code < 500 => return Err(explain(kube::Error::Api(status.into()))),
            Some(status) => attempt.outcome = outcome_of(&status.message),
            None => (attempt.outcome, attempt.status) = (SocketOutcome::Answered, Some(code)),
        }
        Ok(attempt)
    }
}

/// A pod that is an API server too answers in the same form, and its errors do not name the pod.
fn is_own(status: &Status, pod: &str) -> bool {
    let is_about_pod = status.details.as_ref().is_some_and(|details| details.name.contains(pod));
    is_about_pod || status.message.contains("error trying to reach service") || status.message.contains("dial")
}

/// The API server passes Go's error on only as text.
fn outcome_of(message: &str) -> SocketOutcome {
    const AFTER_CONNECTING: [&str; 5] = ["EOF", "tls: ", "malformed HTTP", "read tcp", "gave HTTP response"];
    let reason = message.rsplit(": ").next().unwrap_or(message);
    if !message.contains("dial") && AFTER_CONNECTING.iter().any(|words| message.contains(words)) {
        SocketOutcome::Answered
    } else if reason.contains("timeout") || reason.contains("timed out") {
        SocketOutcome::Waiting
    } else {
        SocketOutcome::Failed(SocketError {
            was_refused: reason.contains("refused"),
            message: format!("{reason:.200}"),
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_an_error_after_the_handshake_counts_as_an_answer() {
        let outcome = |text| outcome_of(&format!("error trying to reach service: {text}"));
        let failed =
            |was_refused, message: &str| SocketOutcome::Failed(SocketError { was_refused, message: message.into() });
        assert_eq!(outcome("dial tcp 10.0.0.1:80: connect: connection refused"), failed(true, "connection refused"));
        assert_eq!(outcome("dial tcp 10.0.0.1:80: i/o timeout"), SocketOutcome::Waiting);
        assert_eq!(outcome("No agent available"), failed(false, "No agent available"));
        assert_eq!(outcome("remote error: tls: certificate required"), SocketOutcome::Answered);
    }
}
