//! What recordings of tunnels hold, and what they must not.

use std::path::Path;

use anyhow::{Result, ensure};

use super::must_contain;
use crate::{
    namespace::{Namespace, feed},
    podpath, recordings,
    scenario::Scenario,
    settings,
};

/// The kernel sends the keys along with the peers and states that podpath reads.
pub fn no_key_is_recorded() -> Result<()> {
    let _lab = Scenario::load("encrypted-ipsec")?.stage()?;
    let node = Namespace("n1");
    node.shell(
        "wg genkey > /run/private; wg genpsk > /run/preshared; wg genkey | wg pubkey > /run/public
         ip link add wg0 up type wireguard
         wg set wg0 private-key /run/private peer $(cat /run/public) preshared-key /run/preshared allowed-ips 10.77.88.99",
    )?;
    let wireguard = node.shell("cat /run/private /run/preshared /run/public; wg show wg0 public-key")?;
    let mut keys = Vec::new();
    for key in wireguard.lines() {
        keys.push(key.as_bytes().to_vec());
        keys.push(from_hex(&node.shell(&format!("echo {key} | base64 -d | xxd -p -c 64"))?)?);
    }
    let states = node.shell("ip xfrm state")?;
    for key in states.lines().filter(|line| line.contains("aead")).filter_map(|line| line.split_whitespace().nth(2)) {
        keys.push(key.as_bytes()[2..].to_vec());
        keys.push(from_hex(&key[2..])?);
    }
    ensure!(keys.len() == 12, "the keys were not found in:\n{wireguard}");

    let asked = "--verbose why shop/cart 10.244.2.7:8080 -o /run/why.gz";
    let outcome = podpath::run("n1", &mut podpath::command("n1", asked))?;
    let written =
        [recordings::unpack(Path::new("/run/why.gz"))?, outcome.stdout.into(), outcome.stderr.into()].concat();
    let has = |part: &[u8]| written.windows(part.len()).any(|window| window == part);
    // As CBOR, a state is an array of three that starts with its source.
    ensure!(has(&[10, 77, 88, 99]) && has(&[0x83, 0x44, 192, 168, 50, 2]), "the peer or the state was not recorded");
    ensure!(!keys.iter().flat_map(|key| key.chunks_exact(8)).any(has), "a part of a key was written");
    Ok(())
}

fn from_hex(text: &str) -> Result<Vec<u8>> {
    let pairs = text.trim().as_bytes().chunks(2);
    pairs.map(|pair| Ok(u8::from_str_radix(str::from_utf8(pair)?, 16)?)).collect()
}

/// The fixtures were recorded in the VMs, which have no tshark.
pub fn wireshark_reads_each_tunnel() -> Result<()> {
    let cases: [(&str, &str, &[&str]); 7] = [
        ("tunnel-ipip.why.kprobes", "ip.proto == 4 && tcp.dstport == 8080", &["n1 eth0: out", "ip:ip:tcp"]),
        ("tunnel-ipip.case-04.why.kprobes", "icmp", &["ip:icmp:ip:ip:tcp"]),
        ("tunnel-geneve.why.kprobes", "geneve.vni == 7 && geneve.options", &["udp:geneve:eth:ethertype:ip:tcp"]),
        ("tunnel-geneve.live.kprobes", "icmp || icmpv6", &["ipv6:ip:icmp", "ipv6:ipv6:icmpv6", ":ip:ipv6:icmpv6"]),
        ("encrypted-wireguard.why.kprobes", "udp.port == 51820", &["n1 eth0: out", "n1 eth0: in", "ip:udp:wg"]),
        ("encrypted-ipsec.why.kprobes", "esp", &["n1 eth0: out", "n1 eth0: in"]),
        ("device-fragments.case-01.live", "ip.frag_offset > 0", &["dropped"]),
    ];
    for (fixture, filter, expected) in cases {
        let recording = settings().data.join("fixtures").join(fixture).join("1.gz");
        let (podpath, recording) = (settings().podpath.display(), recording.display());
        feed(&["sh"], &format!("'{podpath}' report --format pcapng '{recording}' > /run/all.pcapng || test $? = 1"))?;
        let tshark = |filter| {
            feed(
                &["tshark", "-nr", "/run/all.pcapng", "-Y", filter, "-Tfields", "-eframe.comment", "-eframe.protocols"],
                "",
            )
        };
        must_contain(&tshark(filter)?, expected)?;
        let malformed = tshark("_ws.malformed")?;
        ensure!(malformed.is_empty(), "{fixture} has malformed packets:\n{malformed}");
    }
    Ok(())
}
