//! What listens in the calling thread's namespace. `/proc` is read because asking `sock_diag` would load its modules.

use std::{
    fs::{self, File},
    io::{BufRead, BufReader},
};

use podpath_model::{Endpoint, Listener, Protocol, address_from};

const LISTEN: &str = "0A";
const UNCONNECTED: &str = "07";
/// A DNS server can have tens of thousands of sockets.
const MAX_UDP_SOCKETS: usize = 10_000;

pub fn listeners() -> Vec<Listener> {
    let lines = |file| {
        File::open(format!("/proc/thread-self/net/{file}"))
            .into_iter()
            .flat_map(|file| BufReader::new(file).lines().map_while(Result::ok).skip(1))
    };
    // Listeners come first, so the connections after them are never read.
    let tcp = ["tcp", "tcp6"]
        .into_iter()
        .flat_map(|file| lines(file).map_while(|line| listener(&line, Protocol::Tcp, LISTEN)));
    let udp = ["udp", "udp6"].into_iter().flat_map(|file| {
        lines(file).take(MAX_UDP_SOCKETS).filter_map(|line| listener(&line, Protocol::Udp, UNCONNECTED))
    });
    tcp.chain(udp).collect()
}

fn listener(line: &str, protocol: Protocol, wanted_state: &str) -> Option<Listener> {
    let [_, local, _, state, queues, ..] = line.split_whitespace().collect::<Vec<_>>()[..] else { return None };
    let (address, port) = local.split_once(':').filter(|_| state == wanted_state)?;
    // The address is printed as words in the machine's byte order.
    let word = |at| u32::from_str_radix(address.get(at..at + 8)?, 16).ok().map(u32::to_ne_bytes);
    let bytes = (0..address.len()).step_by(8).map(word).collect::<Option<Vec<_>>>()?.concat();
    let endpoint =
        Endpoint { address: address_from(&bytes)?.to_canonical(), port: u16::from_str_radix(port, 16).ok()? };
    Some(Listener { protocol, endpoint, queued: u32::from_str_radix(queues.split_once(':')?.1, 16).ok()? })
}

pub fn listen_overflows() -> Option<u64> {
    let text = fs::read_to_string("/proc/thread-self/net/netstat").ok()?;
    let mut lines = text.lines().map(str::split_whitespace);
    lines.next()?.zip(lines.next()?).find(|(name, _)| *name == "ListenOverflows")?.1.parse().ok()
}
