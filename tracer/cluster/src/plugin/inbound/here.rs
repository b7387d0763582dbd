//! Dials a NodePort or a load balancer from the machine that the plugin runs on. It makes a handshake, and sends no data.

use std::{
    io,
    net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, UdpSocket},
    time::Duration,
};

use anyhow::{Context, Result, bail};
use podpath_model::{
    Endpoint, InboundAttempt, InboundClient, Kind, Object, ObjectName, Protocol, Service, ServiceEntry, SocketOutcome,
    spec::{Scope, TargetSpec},
};
use tokio::{
    net::{TcpSocket, lookup_host},
    time::timeout,
};

use super::{Course, Dial, attempt};
use crate::plugin::directory::Directory;

pub async fn course(directory: &Directory, target: &TargetSpec) -> Result<Course> {
    let (state, api) = (&directory.state, &directory.state.api_cache);
    let mut dialled = match target {
        TargetSpec::Host { name, port } => look_up(name, *port).await?,
        _ => target.resolve(state, Scope::Cluster, Protocol::Tcp, &[])?,
    };
    let mut service = state.service_at(Protocol::Tcp, dialled).or_else(|| by_node_port(directory, dialled));
    if let TargetSpec::Host { name, port } = target {
        service = service.or_else(|| by_balancer_name(directory, name, *port));
    }
    if let Some(inner) = service.filter(|_| matches!(target, TargetSpec::Service { .. })) {
        dialled = entrance(directory, inner).await?;
    }

    let mut attempt = attempt(InboundClient::Here, dialled, service.map(|service| service.name.clone()));
    let node_port =
        service.and_then(|service| siblings(directory, service).find(|entry| entry.entry == ServiceEntry::NodePort));
    attempt.node_port = node_port.map(|entry| entry.port);
    let backends = service.map_or(Vec::new(), |service| api.backends(service, dialled.address.is_ipv4()));
    let nodes = match directory.node_of(dialled.address) {
        Some(node) => backends.iter().filter_map(|(_, node)| node.clone()).chain([node]).collect(),
        None => {
            // A load balancer can pick any node, or go straight to a pod. A node's public address may be in no list.
            attempt.backends = backends.into_iter().map(|(backend, _)| backend).collect();
            attempt.node_port = attempt.node_port.or(Some(dialled.port));
            directory.all_nodes()?
        }
    };
    let notices = vec![format!("dialling {dialled} from this machine: one TCP handshake")];
    Ok(Course { dials: vec![Dial { attempt, proxy: None }], nodes, notices, ..Course::default() })
}

async fn look_up(name: &str, port: u16) -> Result<Endpoint> {
    let found = lookup_host((name, port)).await.ok().and_then(|mut addresses| addresses.next());
    found.map(Into::into).with_context(|| format!("this machine cannot resolve {name}"))
}

/// The entries of the same port of the same Service.
fn siblings<'a>(directory: &'a Directory, of: &'a Service) -> impl Iterator<Item = &'a Service> {
    let entries = match directory.state.api_cache.get(Kind::Service, &of.name) {
        Some(Object::Service(service)) => &service.entries[..],
        _ => &[],
    };
    entries.iter().filter(|entry| (entry.protocol, &entry.port_name) == (of.protocol, &of.port_name))
}

fn by_node_port(directory: &Directory, dialled: Endpoint) -> Option<&Service> {
    let key = (ServiceEntry::NodePort, Protocol::Tcp, dialled.port);
    directory.state.api_cache.services().find(|service| (service.entry, service.protocol, service.port) == key)
}

fn by_balancer_name<'a>(directory: &'a Directory, host: &str, port: u16) -> Option<&'a Service> {
    directory.state.api_cache.all(Kind::Service, None).find_map(|(_, object)| match object {
        Object::Service(service) if service.balancer_name.as_deref() == Some(host) => {
            service.entries.iter().find(|entry| (entry.protocol, entry.port) == (Protocol::Tcp, port))
        }
        _ => None,
    })
}

/// The Service's load balancer, or else its NodePort on a node that has one of its endpoints.
async fn entrance(directory: &Directory, service: &Service) -> Result<Endpoint> {
    let api = &directory.state.api_cache;
    let external = siblings(directory, service).filter(|entry| matches!(entry.entry, ServiceEntry::External(_)));
    // The load balancer's addresses are listed after the external ones.
    if let Some(address) = external.last().and_then(|entry| entry.entry.address()) {
        return Ok(Endpoint { address, port: service.port });
    }
    if let Some(Object::Service(whole)) = api.get(Kind::Service, &service.name)
        && let Some(host) = &whole.balancer_name
    {
        return look_up(host, service.port).await;
    }
    let Some(node_port) = siblings(directory, service).find(|entry| entry.entry == ServiceEntry::NodePort) else {
        bail!("{} has no NodePort or load balancer, so only the cluster can reach it. Ask from a pod", service.name);
    };
    let with_endpoint = api.backends(service, true).into_iter().filter_map(|(_, node)| node);
    let address_of = |node: String| match api.get(Kind::Node, &ObjectName::new("", node))? {
        // Kubernetes lists a node's external address after its internal one.
        Object::Node(node) => node.addresses.iter().copied().rfind(IpAddr::is_ipv4).or(node.addresses.last().copied()),
        _ => None,
    };
    let address = with_endpoint.chain(directory.all_nodes()?).find_map(address_of).context("no node has an address")?;
    Ok(Endpoint { address, port: node_port.port })
}

pub async fn dial(mut attempt: InboundAttempt, limit: Duration) -> Result<InboundAttempt> {
    let target = SocketAddr::new(attempt.dialled.address, attempt.dialled.port);
    let socket = match bind_towards(target) {
        Ok(socket) => socket,
        Err(error) => return Ok(InboundAttempt { outcome: SocketOutcome::NotSent(error.into()), ..attempt }),
    };
    let local = socket.local_addr()?;
    (attempt.from, attempt.local_port) = (vec![local.ip()], Some(local.port()));
    attempt.outcome = match timeout(limit, socket.connect(target)).await {
        Ok(Ok(_)) => SocketOutcome::Answered,
        Ok(Err(error)) => SocketOutcome::Failed(error.into()),
        Err(_) => SocketOutcome::Waiting,
    };
    Ok(attempt)
}

/// A socket that never connects does not tell its address, so a UDP socket finds that out first. It sends nothing.
fn bind_towards(target: SocketAddr) -> io::Result<TcpSocket> {
    let any: IpAddr = if target.is_ipv4() { Ipv4Addr::UNSPECIFIED.into() } else { Ipv6Addr::UNSPECIFIED.into() };
    let scout = UdpSocket::bind((any, 0))?;
    scout.connect(target)?;
    let socket = if target.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
    socket.bind(SocketAddr::new(scout.local_addr()?.ip(), 0))?;
    Ok(socket)
}
