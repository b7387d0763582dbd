//! Makes random ipsets, and the iptables matches that test them.

use crate::{network::HOSTS, packets::DESTINATION_PORTS, ruleset::Generator};

const TYPES: [&str; 6] = ["ip", "net", "ip,port", "net,port", "ip,port,ip", "ip,port,net"];

pub fn random_match(generator: &mut Generator, not: &str) -> String {
    let name = format!("set{}", generator.ipsets.len());
    let kind = generator.pick(&TYPES);
    // Source ports differ for every packet, so a set would hardly ever have one.
    let dimensions: Vec<_> = kind.split(',').map(|part| (part, part != "port" && generator.random.bool())).collect();

    let family = if generator.site.is_ipv6 { "inet6" } else { "inet" };
    let mut input = format!("create {name} hash:{kind} family {family}");
    if kind == "ip" && generator.one_in(3) {
        input += if generator.site.is_ipv6 { " netmask 124" } else { " netmask 28" };
    }
    // The more fields a member has, the more members it takes for a packet to match one.
    for _ in 0..generator.random.usize(..6usize.pow(dimensions.len() as u32)) {
        let parts: Vec<_> = dimensions.iter().map(|&(part, of_source)| value(generator, part, of_source)).collect();
        let option = if kind == "net" && generator.one_in(3) { " nomatch" } else { "" };
        input += &format!("\nadd {name} {}{option}", parts.join(","));
    }
    generator.ipsets.push(input + "\n");

    let directions: Vec<_> = dimensions.iter().map(|&(_, of_source)| if of_source { "src" } else { "dst" }).collect();
    format!("-m set {not}--match-set {name} {}", directions.join(","))
}

fn value(generator: &mut Generator, part: &str, of_source: bool) -> String {
    match part {
        "net" => generator.prefix(of_source),
        "port" => format!("{}:{}", generator.pick(&["tcp", "udp"]), generator.pick(&DESTINATION_PORTS)),
        _ => {
            let subnet = generator.subnet(of_source);
            generator.site.address(subnet, generator.pick(&HOSTS)).to_string()
        }
    }
}
