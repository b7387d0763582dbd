//! FILTER on the command line.

use anyhow::{Context, Result};
use clap::Args;
use ipnet::IpNet;
use podpath_model::{
    Protocol, Selector,
    spec::{FilterSpec, NamePattern, parse_port, parse_protocol, parse_range},
};

use super::parse_pod;

const HEADING: &str = "Filter (matches across NAT and inside tunnels, and includes replies)";

/// Each can be repeated, or take a list with commas. A flow must match one value of each that is given.
#[derive(Args, Default, PartialEq)]
#[command(next_help_heading = HEADING)]
pub struct FilterFlags {
    /// Flows of the pods whose NAMESPACE/NAME starts so; or any other form of POD that `why` takes
    #[arg(long, value_delimiter = ',')]
    pod: Vec<String>,
    /// Flows to a Service, as NAMESPACE/NAME
    #[arg(long, value_delimiter = ',')]
    service: Vec<NamePattern>,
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

#[derive(Args, Default, PartialEq)]
#[command(next_help_heading = HEADING)]
pub struct FilterOptions {
    #[command(flatten)]
    flags: FilterFlags,
    /// Flows of the pods with these labels, as in kubectl. It needs the API server
    #[arg(short = 'l', long, value_name = "LABELS", conflicts_with = "pod")]
    selector: Option<Selector>,
    /// A simple filter of tcpdump's, such as: host 10.0.2.7 and not port 22
    expression: Vec<String>,
}

impl FilterFlags {
    /// `namespaces` are those of `-n`, which every command takes.
    pub fn parse(&self, namespaces: &[String]) -> Result<FilterSpec> {
        Ok(FilterSpec {
            pods: self.pod.iter().map(|pod| parse_pod(pod)).collect::<Result<_>>()?,
            namespaces: namespaces.to_vec(),
            services: self.service.clone(),
            hosts: self.host.clone(),
            ports: self.port.clone(),
            protocols: self.proto.clone(),
            ..FilterSpec::default()
        })
    }
}

impl FilterOptions {
    pub fn parse(&self, namespaces: &[String]) -> Result<FilterSpec> {
        let mut spec = FilterSpec { labels: self.selector.clone(), ..self.flags.parse(namespaces)? };
        if !self.expression.is_empty() {
            spec.narrow(&self.expression.join(" ")).context("bad filter")?;
        }
        Ok(spec)
    }
}
