//! FILTER on the command line.

use std::net::IpAddr;

use anyhow::{Context, Result, bail};
use clap::Args;
use ipnet::IpNet;
use podpath_model::{
    Filter, NodeState, PodSelector, Protocol,
    spec::{NamePattern, PodSpec},
};
use podpath_node::{
    live,
    live::{NodeWatcher, Origin},
};

/// Each can be repeated, or take a list with commas. A flow must match one value of each that is given.
#[derive(Args, Default, PartialEq)]
#[command(next_help_heading = "Filter (holds across NAT and inside tunnels, and takes in replies)")]
pub struct FilterOptions {
    /// Flows of the pods whose NAMESPACE/NAME starts so; or an address, node, netns:NAME or pid:N
    #[arg(long, value_delimiter = ',')]
    pub pod: Vec<String>,
    /// Flows to a Service, as NAMESPACE/NAME
    #[arg(long, value_delimiter = ',')]
    pub service: Vec<NamePattern>,
    /// Flows with an address in this range
    #[arg(long, value_delimiter = ',', value_name = "CIDR", value_parser = parse_range)]
    host: Vec<IpNet>,
    /// Flows with this port at either end
    #[arg(long, value_delimiter = ',', value_parser = parse_port)]
    port: Vec<u16>,
    /// tcp, udp or icmp
    #[arg(long, value_delimiter = ',', value_parser = parse_protocol)]
    proto: Vec<Protocol>,
}

impl FilterOptions {
    /// Names that match nothing are errors, since an empty screen would look like a quiet node.
    pub fn resolve(&self, namespaces: &[String], watcher: &mut NodeWatcher) -> Result<Filter> {
        self.resolve_now(namespaces, watcher).or_else(|_| {
            watcher.await_api();
            self.resolve_now(namespaces, watcher)
        })
    }

    fn resolve_now(&self, namespaces: &[String], watcher: &mut NodeWatcher) -> Result<Filter> {
        let pods = self.pod.iter().map(|pod| selector(watcher, pod)).collect::<Result<_>>()?;
        self.with_pods(pods, namespaces, watcher.state())
    }

    pub fn with_pods(&self, pods: Vec<PodSelector>, namespaces: &[String], state: &NodeState) -> Result<Filter> {
        for service in &self.service {
            let names = state.all_services().map(|service| &service.name).collect();
            service.pick_whole("Service", names, "Filter by its ClusterIP with --host instead")?;
        }
        let names = || state.all_pods().map(|(name, _)| name).chain(state.all_services().map(|service| &service.name));
        if let Some(unknown) = namespaces.iter().find(|&namespace| names().all(|name| *name.namespace != **namespace)) {
            bail!(
                "this node knows no pod or Service in a namespace called {unknown}. Check the name, and that the pod runs on this node"
            );
        }
        Ok(Filter {
            pods,
            namespaces: namespaces.to_vec(),
            services: self.service.clone(),
            hosts: self.host.clone(),
            ports: self.port.clone(),
            protocols: self.proto.clone(),
        })
    }
}

fn selector(watcher: &mut NodeWatcher, text: &str) -> Result<PodSelector> {
    let spec: PodSpec = text.parse().with_context(|| format!("bad pod {text:.80}"))?;
    if let PodSpec::Name(pattern) = &spec
        && watcher.state().all_pods().any(|(name, _)| pattern.matches(name))
    {
        return Ok(PodSelector::by_name(pattern.clone(), watcher.state()));
    }
    Ok(match live::locate(watcher, &spec)? {
        Origin::Namespace { netns, .. } => {
            let state = watcher.state();
            let addresses = state.netns(netns.id).iter().flat_map(|netns| netns.reachable_addresses()).collect();
            match spec {
                PodSpec::Name(pattern) if netns.id == state.node.id => PodSelector::HostNetwork(pattern, addresses),
                _ => PodSelector::Addresses(addresses),
            }
        }
        // Its traffic is shown once it has a sandbox.
        Origin::NoSandbox { name } => PodSelector::by_name((&name).into(), watcher.state()),
    })
}

fn parse_range(text: &str) -> Result<IpNet, &'static str> {
    let text = text.trim();
    let single = || text.trim_matches(['[', ']']).parse::<IpAddr>().map(|address| address.to_canonical().into());
    text.parse()
        .map(|range: IpNet| range.trunc())
        .or_else(|_| single())
        .map_err(|_| "give an address, or a range such as 10.0.0.0/16")
}

fn parse_port(text: &str) -> Result<u16, &'static str> {
    text.trim().parse().ok().filter(|&port| port != 0).ok_or("give a number from 1 to 65535")
}

fn parse_protocol(text: &str) -> Result<Protocol, &'static str> {
    match text.trim().to_lowercase().as_str() {
        "tcp" => Ok(Protocol::Tcp),
        "udp" => Ok(Protocol::Udp),
        "icmp" | "icmp6" | "icmpv6" => Ok(Protocol::Icmp),
        _ => Err("give tcp, udp or icmp"),
    }
}
