//! The listening sockets of the calling thread's namespace. `/proc` is read because `sock_diag` would load modules.

use std::{
    fs::{self, File},
    io::{self, BufRead, BufReader},
};

use podpath_model::{Endpoint, Listener, Protocol, address_from};

use super::error::{cannot_read, if_exists, unknown_format};

const TCP_LISTEN: u8 = 10;
/// The state of a UDP socket that is not connected.
const TCP_CLOSE: u8 = 7;
/// The time that the kernel takes to list UDP sockets grows with the square of their number.
const MAX_UDP_SOCKETS: usize = 20_000;

pub fn listeners() -> io::Result<Vec<Listener>> {
    let path = |file: &str, family| format!("/proc/thread-self/net/{file}{family}");
    let read = || {
        let mut listeners = Vec::new();
        for family in ["", "6"] {
            let Some(totals) = if_exists(fs::read_to_string(path("sockstat", family)))? else { continue };
            // To list any, the kernel goes through the sockets of every namespace.
            let is_used =
                |(_, file): &(Protocol, &str)| !totals.contains(&format!("{}{family}: inuse 0", file.to_uppercase()));
            for (protocol, file) in [(Protocol::Tcp, "tcp"), (Protocol::Udp, "udp")].into_iter().filter(is_used) {
                listeners.extend(listeners_in(BufReader::new(File::open(path(file, family))?), protocol)?);
            }
        }
        Ok(listeners)
    };
    read().map_err(cannot_read("the listening sockets"))
}

fn listeners_in(listing: impl BufRead, protocol: Protocol) -> io::Result<Vec<Listener>> {
    let mut listeners = Vec::new();
    // The first line is a heading.
    for (number, line) in listing.lines().enumerate() {
        let line = line?;
        if number == 0 {
            continue;
        }
        if protocol == Protocol::Udp && number > MAX_UDP_SOCKETS {
            return Err(io::Error::other(format!("there are more than {MAX_UDP_SOCKETS} UDP sockets")));
        }
        let (state, socket) = socket(&line, protocol).ok_or_else(unknown_format)?;
        match (protocol, state) {
            (Protocol::Tcp, TCP_LISTEN) | (Protocol::Udp, TCP_CLOSE) => listeners.push(socket),
            // TCP's listeners come first, so the many connections after them are never read.
            (Protocol::Tcp, _) => break,
            _ => {}
        }
    }
    Ok(listeners)
}

/// A socket's state, with its local endpoint and receive queue.
fn socket(line: &str, protocol: Protocol) -> Option<(u8, Listener)> {
    let [_, local, _, state, queues, ..] = line.split_whitespace().collect::<Vec<_>>()[..] else { return None };
    let (address, port) = local.split_once(':')?;
    // The address is printed as 32-bit words in the machine's byte order.
    let word = |at| u32::from_str_radix(address.get(at..at + 8)?, 16).ok().map(u32::to_ne_bytes);
    let bytes = (0..address.len()).step_by(8).map(word).collect::<Option<Vec<_>>>()?.concat();
    let endpoint =
        Endpoint { address: address_from(&bytes)?.to_canonical(), port: u16::from_str_radix(port, 16).ok()? };
    let queued = u32::from_str_radix(queues.split_once(':')?.1, 16).ok()?;
    Some((u8::from_str_radix(state, 16).ok()?, Listener { protocol, endpoint, queued }))
}

/// How often a full accept queue has turned a connection away.
pub fn listen_overflows() -> io::Result<u64> {
    // The first line has the names of TCP's counters, and the second their values.
    let parse = |text: String| {
        let mut lines = text.lines().map(str::split_whitespace);
        lines.next()?.zip(lines.next()?).find(|(name, _)| *name == "ListenOverflows")?.1.parse().ok()
    };
    fs::read_to_string("/proc/thread-self/net/netstat")
        .and_then(|text| parse(text).ok_or_else(unknown_format))
        .map_err(cannot_read("the ListenOverflows counter"))
}

#[cfg(test)]
mod tests {
    use std::net::{IpAddr, Ipv4Addr};

    use proptest::prelude::*;

    use super::*;

    fn line(address: IpAddr, port: u16, state: u8, queued: u32) -> String {
        let octets = match address {
            IpAddr::V4(v4) => v4.octets().to_vec(),
            IpAddr::V6(v6) => v6.octets().to_vec(),
        };
        let words: Vec<_> =
            octets.as_chunks().0.iter().map(|word| format!("{:08X}", u32::from_ne_bytes(*word))).collect();
        format!("   0: {}:{port:04X} 00000000:0000 {state:02X} 00000000:{queued:08X} 00:00000000\n", words.concat())
    }

    proptest! {
        #![proptest_config(podpath_model::seeded!())]

        #[test]
        fn only_sockets_that_listen_are_listed(address: IpAddr, port: u16, queued: u32) {
            const ESTABLISHED: u8 = 1;
            let endpoint = Endpoint { address: address.to_canonical(), port };
            let connected = line(address, 1, ESTABLISHED, 0);
            let tcp = format!("heading\n{}{connected}", line(address, port, TCP_LISTEN, queued));
            let udp = format!("heading\n{connected}{}", line(address, port, TCP_CLOSE, queued));
            for (listing, protocol) in [(tcp, Protocol::Tcp), (udp, Protocol::Udp)] {
                prop_assert_eq!(listeners_in(listing.as_bytes(), protocol)?, [Listener { protocol, endpoint, queued }]);
            }
        }
    }

    #[test]
    fn a_list_that_cannot_be_read_whole_is_an_error() {
        assert!(listeners_in("heading\n   0: something new\n".as_bytes(), Protocol::Tcp).is_err());
        let sockets = |count| format!("heading\n{}", line(Ipv4Addr::LOCALHOST.into(), 53, TCP_CLOSE, 0).repeat(count));
        assert_eq!(listeners_in(sockets(MAX_UDP_SOCKETS).as_bytes(), Protocol::Udp).unwrap().len(), MAX_UDP_SOCKETS);
        assert!(listeners_in(sockets(MAX_UDP_SOCKETS + 1).as_bytes(), Protocol::Udp).is_err());
    }
}
