//! FILTER on the command line.

use std::net::IpAddr;

use anyhow::Result;
use clap::Args;
use ipnet::IpNet;
use podpath_model::{
    Protocol,
    spec::{FilterSpec, NamePattern},
};

use super::parse_pod;

/// Each can be repeated, or take a list with commas. A flow must match one value of each that is given.
#[derive(Args, Default, PartialEq)]
#[command(next_help_heading = "Filter (matches across NAT and inside tunnels, and includes replies)")]
pub struct FilterOptions {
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

impl FilterOptions {
    /// `namespaces` are those of `-n`, which every command takes.
    pub fn parse(&self, namespaces: &[String]) -> Result<FilterSpec> {
        Ok(FilterSpec {
            pods: self.pod.iter().map(|pod| parse_pod(pod)).collect::<Result<_>>()?,
            namespaces: namespaces.to_vec(),
            services: self.service.clone(),
            hosts: self.host.clone(),
            ports: self.port.clone(),
            protocols: self.proto.clone(),
        })
    }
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
