//! The IPVS virtual services of the calling thread's namespace. `/proc` is read because netlink would load the module.

use std::{fs, io, net::Ipv4Addr};

use podpath_model::{Endpoint, Protocol, VirtualService};

use super::error::{cannot_read, if_exists};

pub fn virtual_services() -> io::Result<Vec<VirtualService>> {
    let listing = if_exists(fs::read_to_string("/proc/thread-self/net/ip_vs"));
    Ok(parse(&listing.map_err(cannot_read("the IPVS virtual services"))?.unwrap_or_default()))
}

fn parse(listing: &str) -> Vec<VirtualService> {
    // `None` stands for a heading or another kind of service, whose backends are skipped.
    let mut services: Vec<Option<VirtualService>> = Vec::new();
    for line in listing.lines() {
        let service =
            |protocol, text| Some(VirtualService { protocol, endpoint: endpoint(text)?, backends: Vec::new() });
        match line.split_whitespace().collect::<Vec<_>>()[..] {
            ["TCP", text, ..] => services.push(service(Protocol::Tcp, text)),
            ["UDP", text, ..] => services.push(service(Protocol::Udp, text)),
            ["->", text, _, weight, ..] => {
                let backend = endpoint(text).filter(|_| weight != "0");
                if let Some(Some(service)) = services.last_mut() {
                    service.backends.extend(backend);
                }
            }
            _ => services.push(None),
        }
    }
    services.into_iter().flatten().collect()
}

/// IPv4 addresses and all ports are in hexadecimal.
fn endpoint(text: &str) -> Option<Endpoint> {
    let (address, port) = text.rsplit_once(':')?;
    let address = match address.strip_prefix('[') {
        Some(v6) => v6.strip_suffix(']')?.parse().ok()?,
        None => Ipv4Addr::from_bits(u32::from_str_radix(address, 16).ok()?).into(),
    };
    Some(Endpoint { address, port: u16::from_str_radix(port, 16).ok()? })
}

#[cfg(test)]
mod tests {
    use std::net::IpAddr;

    use proptest::prelude::*;

    use super::*;

    fn as_listed(Endpoint { address, port }: Endpoint) -> String {
        match address {
            IpAddr::V4(v4) => format!("{:08X}:{port:04X}", v4.to_bits()),
            IpAddr::V6(v6) => format!("[{}]:{port:04X}", v6.segments().map(|part| format!("{part:04x}")).join(":")),
        }
    }

    proptest! {
        #![proptest_config(podpath_model::seeded!())]

        #[test]
        fn a_service_has_only_its_own_backends_that_have_weight(ends: [(IpAddr, u16); 3]) {
            let ends = ends.map(|(address, port)| Endpoint { address, port });
            let [service, ready, draining] = ends.map(as_listed);
            let listing = format!(
                "Prot LocalAddress:Port Scheduler Flags\n  -> RemoteAddress:Port Forward Weight\nUDP  {service} rr\n  \
                 -> {ready} Masq 1 0 0\n  -> {draining} Masq 0 2 0\nFWM  00000001 rr\n  -> {draining} Masq 1 0 0\n"
            );
            let expected = VirtualService { protocol: Protocol::Udp, endpoint: ends[0], backends: vec![ends[1]] };
            prop_assert_eq!(parse(&listing), [expected]);
        }
    }
}
