//! `report`'s formats, and what it says of files that it cannot read.

use std::{fs, path::Path};

use anyhow::{Result, ensure};
use serde_json::json;

use super::{expect, must_contain};
use crate::{
    namespace::{Namespace, feed},
    podpath::{self, Tracer},
    recordings::{self, offline},
    scenario::Scenario,
    settings,
    traffic::Traffic,
};

pub fn formats() -> Result<()> {
    let _lab = Scenario::load("vxlan-healthy")?.stage()?;
    Namespace("n2").shell(r#"iptables-nft -A FORWARD -p tcp -m comment --comment '<b>@all "]`</b>' -j REJECT"#)?;
    let (mut near, far) = (Tracer::record("n1", "--always-follow")?, Tracer::record("n2", "")?);
    ["cart udp [fd00:244:2::7]:5353", "cart ping 10.244.2.7"]
        .into_iter()
        .try_for_each(|traffic| traffic.parse::<Traffic>()?.must_work())?;
    "cart tcp 10.96.0.20:80".parse::<Traffic>()?.must_fail()?;
    near.await_finding(&json!({"verdict": "refused"}))?;
    let [n1, n2] = [near.finish_recording()?, far.finish_recording()?];

    let text = offline("report", &[&n1, &n2])?;
    ensure!(text.status == Some(1), "{text:#?}");
    must_contain(
        &text.stdout,
        &["REFUSED  shop/cart -> shop/orders:80", "network", "n2 rejected the SYN", "podpath 0.", "Flows: 1 failing"],
    )?;
    must_contain(&offline("report --service shop/orders", &[&n1, &n2])?.stdout, &["REFUSED", "Flows: 1 failing."])?;
    must_contain(
        &offline("report --proto icmp -n shop", &[&n1, &n2])?.stdout,
        &["No failure was found. Flows: 1 open."],
    )?;
    offline("report --pod nobody", &[&n1, &n2])?.must_complain(&["no flow", "nobody"])?;
    let markdown = offline("report --format markdown", &[&n1, &n2])?.stdout;
    must_contain(
        &markdown,
        &["### REFUSED: shop/cart", "```mermaid", "request on n2", ":::death", r"\<b\>\@<!---->all"],
    )?;

    let export = format!(
        "'{}' report --format pcapng {} {} > /run/all.pcapng || test $? = 1",
        settings().podpath.display(),
        n1.display(),
        n2.display()
    );
    feed(&["sh"], &export)?;
    let tshark = |filter: &str| {
        let fields = ["-Tfields", "-eframe.interface_name", "-eframe.comment", "-eframe.protocols"];
        feed(&[&["tshark", "-nr", "/run/all.pcapng", "-dudp.port==8472,vxlan", "-Y", filter], &fields[..]].concat(), "")
    };
    must_contain(&tshark("tcp.flags.syn == 1 && ip.dst == 10.96.0.20 && !icmp")?, &["n1 veth1a2b3c4d: in"])?;
    must_contain(
        &tshark("vxlan.vni == 1 && tcp.dstport == 8080")?,
        &["n1 eth0: out", "n2 eth0: in", "ip:udp:vxlan:eth:ethertype:ip:tcp"],
    )?;
    must_contain(
        &tshark("frame.comment contains \"REFUSED\"")?,
        &["n2 flannel.1: dropped", "NETFILTER_DROP", "[firewall-rule]"],
    )?;
    must_contain(&tshark("icmp.type == 3")?, &["shop/cart eth0: in"])?;
    must_contain(
        &tshark("icmp.type == 0 || ipv6.src == fd00:244:2::7")?,
        &["ip:icmp", "ipv6:udp:vxlan:eth:ethertype:ipv6:udp"],
    )?;
    let misleading = tshark("tcp.analysis.flags")?;
    ensure!(misleading.is_empty(), "Wireshark finds faults that did not happen:\n{misleading}");
    let malformed = tshark("_ws.malformed")?;
    ensure!(malformed.is_empty(), "{malformed}");
    must_contain(&offline("report", &[Path::new("/run/all.pcapng")])?.stderr, &["a packet capture"])
}

pub fn bad_files() -> Result<()> {
    let _lab = Scenario::load("eni-stale-mac")?.stage()?;
    podpath::run("n1", &mut podpath::command("n1", "why shop/cart shop/orders -o /run/good"))?;
    let (good, bad) = (fs::read("/run/good")?, Path::new("/run/bad"));
    let unpacked = recordings::unpack(Path::new("/run/good"))?;
    let mut damaged = good.clone();
    damaged[40] ^= 0xff;
    let cases: [(&[u8], &[&str]); 8] = [
        (b"", &["cannot read /run/bad", "empty"]),
        (&good[..30], &["cut off"]),
        (&damaged, &["damaged"]),
        (&[0xd4, 0xc3, 0xb2, 0xa1, 2, 0, 4, 0], &["a packet capture", "podpath record"]),
        (b"PK\x03\x04", &["zip", "Unpack"]),
        (b"podpath recording 99\n{}\n", &["version 99", "newer podpath"]),
        (&[b"tracing all traffic\n", &good[..]].concat(), &["notices", "stderr"]),
        (&[7; 1 << 20], &["not a podpath recording"]),
    ];
    for (bytes, words) in cases {
        fs::write(bad, bytes)?;
        ["report", "replay", "redact -o /run/out"]
            .into_iter()
            .try_for_each(|command| offline(command, &[bad])?.must_complain(words))?;
    }
    offline("report /dev/zero", &[])?.must_complain(&["not a podpath recording"])?;
    offline("report /run/nothing", &[])?.must_complain(&["/run/nothing", "No such file"])?;
    offline("redact /run/good --force -o /run/good", &[])?.must_complain(&["cannot be undone"])?;

    // A file must still open if a browser has decompressed it, if it was compressed again, or if it is given twice.
    fs::write(bad, unpacked)?;
    feed(&["sh"], "gzip < /run/good > '/run/twice (1).txt'")?;
    let report = recordings::report(&[bad, Path::new("/run/twice (1).txt")])?;
    expect(&report, json!({"findings": [{"cause": "stale-gateway-mac", "connections": 1}]}))
}
