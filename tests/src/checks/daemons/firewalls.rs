//! firewalld's and ufw's defaults stop what pods send, and the VXLAN packets that bring the replies.

use std::fs;

use anyhow::{Context, Result};
use serde_json::{Value, json};

use super::{NODE, add_users, diagnose_and_mend, start};
use crate::{
    checks::expect,
    lab::Lab,
    namespace::Namespace,
    podpath::{self, Tracer, eventually},
    recordings::list,
    scenario::mend,
    servers::Servers,
    traffic::Traffic,
};

const TO_POD: &str = "cart tcp 10.244.2.7:8080";
const TO_THIS_NODE: &str = "n2 ping 10.244.1.1";
const TO_SERVICE: &str = "cart tcp 10.96.0.20:80";

pub fn firewalld() -> Result<()> {
    let _lab = build_lab()?;
    add_users()?;
    fs::create_dir("/run/dbus")?;
    // Root needs no polkit, and D-Bus would try to start it for each call.
    fs::remove_file("/usr/share/dbus-1/system-services/org.freedesktop.PolicyKit1.service")?;
    let _bus = start("dbus-daemon --system --nofork --nopidfile --nosyslog")?;
    eventually("D-Bus to start", || Ok(fs::exists("/run/dbus/system_bus_socket")?))?;
    let _daemon = start("firewalld --nofork --nopid --log-target=console")?;
    eventually("firewalld's rules", || Ok(Namespace(NODE).shell("nft list ruleset")?.contains("filter_IN_public")))?;

    // Its defaults let a Service's traffic out, so only the tunnel's reply is in the way.
    let reply = diagnose_and_mend(TO_SERVICE, "shop/cart shop/orders", blames("firewalld", "port=8472"))?;
    let request = diagnose_and_mend(TO_POD, "shop/cart 10.244.2.7:8080", blames("firewalld", "--zone=trusted"))?;

    for finding in [reply, request] {
        expect(&finding, json!({"fix": ["again with --permanent"]}))?;
        for command in list(&finding, "commands") {
            Namespace(NODE).shell(&format!("{} --permanent", command["run"].as_str().unwrap_or_default()))?;
        }
    }
    Namespace(NODE).shell("firewall-cmd --reload")?;
    only_the_pods_get_through()?;
    other_tunnels_are_opened("firewalld", ["protocol value=4", "protocol value=esp"])?;
    only_the_pods_get_through()
}

pub fn ufw() -> Result<()> {
    let _lab = build_lab()?;
    // What the packages' scripts do when they are installed.
    Namespace(NODE).shell(
        "cp /usr/share/ufw/iptables/*.rules /usr/share/ufw/ufw.conf /etc/ufw
         for tool in iptables ip6tables; do
             for part in '' -restore -save; do ln -sf xtables-nft-multi /usr/sbin/$tool$part; done
         done",
    )?;
    Namespace(NODE).shell("ufw --force enable")?;

    // The request is dropped first, and its reply only once that is mended.
    TO_SERVICE.parse::<Traffic>()?.must_fail()?;
    let request = podpath::why(NODE, "shop/cart shop/orders")?;
    expect(&request, blames("ufw", "ufw route allow"))?;
    mend(&request)?;
    diagnose_and_mend(TO_SERVICE, "shop/cart shop/orders", blames("ufw", "port 8472"))?;

    Namespace(NODE).shell("ufw reload")?;
    only_the_pods_get_through()?;
    other_tunnels_are_opened("ufw", ["-p 4 -j ACCEPT", "ufw allow proto esp"])?;
    only_the_pods_get_through()
}

/// Moves the pods' traffic to IPIP and then to ESP. Only n2 sends, since the node takes the answers to its own packets.
fn other_tunnels_are_opened(owner: &str, [for_ipip, for_esp]: [&str; 2]) -> Result<()> {
    const KEY: &str = "aead 'rfc4106(gcm(aes))' 0x706f64706174682d6573702d6b65792d6f662d31 128";
    let on_both = |script: &str| {
        [(NODE, "1", "2"), ("n2", "2", "1")].into_iter().try_for_each(|(node, own, peer)| {
            Namespace(node).shell(&script.replace("<N>", own).replace("<PEER>", peer)).map(drop)
        })
    };
    let mend_next = |in_command| {
        let tracer = Tracer::start(NODE, "")?;
        let traffic: Traffic = TO_THIS_NODE.parse()?;
        traffic.must_fail()?;
        let findings = tracer.finish()?;
        let finding = findings.first().context("nothing was found")?;
        expect(finding, blames(owner, in_command))?;
        mend(finding)?;
        traffic.must_work()
    };
    on_both(
        "ip link add tunl0 up type ipip; ip route replace 10.244.<PEER>.0/24 via 192.168.50.<PEER> dev tunl0 onlink",
    )?;
    mend_next(for_ipip)?;
    let (out, back) = ("src 192.168.50.<N> dst 192.168.50.<PEER>", "src 192.168.50.<PEER> dst 192.168.50.<N>");
    on_both(&format!(
        "ip xfrm state add {out} proto esp spi 0x10<N> {KEY}; ip xfrm state add {back} proto esp spi 0x10<PEER> {KEY}
         ip xfrm policy add {out} proto 4 dir out tmpl proto esp"
    ))?;
    mend_next(for_esp)
}

fn build_lab() -> Result<Lab> {
    let lab = Lab::build("vxlan")?;
    [TO_POD, TO_SERVICE].into_iter().try_for_each(|traffic| traffic.parse::<Traffic>()?.must_work())?;
    Ok(lab)
}

fn blames(owner: &str, in_command: &str) -> Value {
    json!({"culprit": {"owner": owner}, "commands": [{"run": [in_command]}]})
}

/// The commands have opened nothing else: the node's own server is still shut to its neighbour.
fn only_the_pods_get_through() -> Result<()> {
    [TO_POD, TO_SERVICE].into_iter().try_for_each(|traffic| traffic.parse::<Traffic>()?.must_work())?;
    let _server = Servers::start(Namespace(NODE))?;
    "n1 tcp 192.168.50.1:8080".parse::<Traffic>()?.must_work()?;
    "n2 tcp 192.168.50.1:8080".parse::<Traffic>()?.must_fail()
}
