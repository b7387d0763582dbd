//! udevd replaces the MAC of a pod's host veth, and networkd removes the AWS CNI's rules and routes.

use std::{fs, path::Path};

use anyhow::{Context, Result, ensure};
use nix::mount::{MsFlags, mount};
use serde_json::{Value, json};

use super::{NODE, add_users, diagnose_and_mend, start};
use crate::{
    checks::expect,
    lab::{self, Lab},
    namespace::Namespace,
    podpath::{self, Tracer, eventually},
    process::Process,
    recordings::list,
    scenario::mend,
    traffic::Traffic,
};

const SERVICE: &str = "172.20.0.10:80";

pub fn udevd() -> Result<()> {
    let mut lab = build_lab()?;
    let daemon = start_udevd()?;
    add_pod_ahead_of_udevd(&mut lab, "first", 22)?;
    let expected = json!({"cause": "stale-gateway-mac", "fix": ["systemd-udevd runs on this node"]});
    let finding = diagnose_and_mend(&format!("first tcp {SERVICE}"), "shop/first shop/orders", expected)?;

    expect(&finding, json!({"fix": ["/etc/systemd/network", "sorts before 99-default.link"]}))?;
    let [driver, policy] = [setting(&finding, "Driver")?, setting(&finding, "MACAddressPolicy")?];
    configure("network/98-veth.link", &format!("[Match]\n{driver}\n[Link]\n{policy}\n"))?;
    drop(daemon);
    let _daemon = start_udevd()?;
    add_pod_ahead_of_udevd(&mut lab, "second", 23)?;
    all_reach_the_service(&["first", "second"])?;

    // Now that udev is out of the question, podpath does not advise the same again.
    Namespace(NODE).shell("ip link set eni-second address 02:00:00:00:00:99")?;
    let expected = json!({"cause": "stale-gateway-mac", "fix": ["already set"], "never": ["MACAddressPolicy"]});
    diagnose_and_mend(&format!("second tcp {SERVICE}"), "shop/second shop/orders", expected).map(drop)
}

pub fn networkd() -> Result<()> {
    let mut lab = build_lab()?;
    let (traffic, ask) = (format!("cart tcp {SERVICE}"), "shop/cart shop/orders");
    let _udevd = start_udevd()?;
    all_reach_the_service(&["cart"])?;

    // It manages only the primary ENI, and removes the rules for the other all the same.
    let primary = "[Match]\nName=eth0\n[Network]\nAddress=10.0.1.10/24\nGateway=10.0.1.1\nIPv6AcceptRA=no\n";
    configure("network/50-primary.network", primary)?;
    let mut tracer = Tracer::record(NODE, "")?;
    let daemon = start_networkd()?;
    traffic.parse::<Traffic>()?.must_fail()?;
    tracer.await_finding(&json!({"source": "shop/cart", "fix": ["systemd-networkd deleted it"]}))?;
    tracer.finish()?;
    let expected = json!({"cause": "missing-source-rule", "fix": ["systemd-networkd runs on this node"]});
    let finding = diagnose_and_mend(&traffic, ask, expected)?;
    mend_the_rest()?;

    // The first of the two settings is not enough once it manages the secondary ENI, whose address it sets anew.
    expect(&finding, json!({"fix": ["in networkd.conf", "Unmanaged="]}))?;
    configure("networkd.conf", &format!("[Network]\n{}\n", setting(&finding, "ManageForeignRoutingPolicyRules")?))?;
    let secondary =
        "[Match]\nName=eth1\n[Network]\nIPv6AcceptRA=no\n[Address]\nAddress=10.0.1.20/24\nRouteMetric=200\n";
    configure("network/50-secondary.network", secondary)?;
    drop(daemon);
    let daemon = start_networkd()?;
    let expected =
        json!({"cause": "empty-route-table", "fix": ["is set to keep foreign rules"], "never": ["ManageForeign"]});
    let finding = diagnose_and_mend(&traffic, ask, expected)?;
    mend_the_rest()?;

    expect(&finding, json!({"fix": [".network file for the secondary ENIs that sorts before"]}))?;
    configure(
        "network/40-secondary.network",
        &format!("[Match]\nName=eth1\n[Link]\n{}\n", setting(&finding, "Unmanaged")?),
    )?;
    drop(daemon);
    let daemon = start_networkd()?;
    lab.add_pod("late", &toml::from_str(&pod_on_secondary_eni("late", 22))?)?;
    all_reach_the_service(&["cart", "web", "late"])?;
    drop(daemon);
    let _daemon = start_networkd()?;
    all_reach_the_service(&["cart", "web", "late"])
}

/// podpath finds systemd's settings among the node's files, and each check starts without any.
fn build_lab() -> Result<Lab> {
    let lab = Lab::build("eni")?;
    add_users()?;
    fs::write("/etc/machine-id", "0123456789abcdef0123456789abcdef\n")?;
    lab::mount_tmpfs(Path::new("/etc/systemd"))?;
    for folder in ["etc/systemd", "lib/systemd"] {
        let on_node = lab::root_of(NODE).join(folder);
        fs::create_dir_all(&on_node)?;
        mount(Some(&Path::new("/").join(folder)), &on_node, None::<&str>, MsFlags::MS_BIND, None::<&str>)?;
    }
    fs::create_dir("/etc/systemd/network")?;
    // The VPC delivers these addresses to the secondary ENI.
    Namespace("vpc").shell("ip route add 10.0.1.22/31 via 10.0.1.20 dev n1-eth1")?;
    Ok(lab)
}

fn configure(path: &str, text: &str) -> Result<()> {
    Ok(fs::write(Path::new("/etc/systemd").join(path), text)?)
}

/// `KEY=VALUE`, as the finding's fix has it.
fn setting<'a>(finding: &'a Value, key: &str) -> Result<&'a str> {
    let mut words = finding["fix"].as_str().unwrap_or_default().split([' ', ',']);
    words
        .find(|word| word.starts_with(&format!("{key}=")))
        .with_context(|| format!("{} does not set {key}", finding["fix"]))
}

fn udevadm(arguments: &str) -> Result<String> {
    Namespace(NODE).shell(&format!("ip netns exec {NODE} udevadm {arguments}"))
}

/// Returns once it has handled the devices that are there, as it does at boot.
fn start_udevd() -> Result<Process> {
    let daemon = start("/lib/systemd/systemd-udevd --resolve-names=never")?;
    eventually("udevd to start", || Ok(udevadm("control --ping").is_ok()))?;
    udevadm("trigger --subsystem-match=net --action=add --settle")?;
    Ok(daemon)
}

/// Returns once it has configured the links that it manages.
fn start_networkd() -> Result<Process> {
    Namespace(NODE).shell("rm -rf /run/systemd/netif; mkdir -p /run/systemd")?;
    let daemon = start("/lib/systemd/systemd-networkd")?;
    let is_settled = |device: &str| {
        let state = format!("cat /run/systemd/netif/links/$(ip -oneline link show {device} | cut -d: -f1)");
        let state = Namespace(NODE).shell(&state).unwrap_or_default();
        state.lines().any(|line| ["ADMIN_STATE=configured", "ADMIN_STATE=unmanaged"].contains(&line))
    };
    eventually("networkd to configure the ENIs", || Ok(is_settled("eth0") && is_settled("eth1")))?;
    Ok(daemon)
}

fn pod_on_secondary_eni(name: &str, host: u8) -> String {
    format!("name = 'shop/{name}'\nnode = 'n1'\nveth = 'eni-{name}'\naddresses = ['10.0.1.{host}']\nwiring.eni = 1\n")
}

/// The CNI pins the veth's MAC in the pod as soon as it has made the veth. On a busy node udevd gets to it later.
fn add_pod_ahead_of_udevd(lab: &mut Lab, name: &str, host: u8) -> Result<()> {
    udevadm("control --stop-exec-queue")?;
    lab.add_pod(name, &toml::from_str(&(pod_on_secondary_eni(name, host) + "has_random_mac = true"))?)?;
    let mac = Namespace(NODE).shell(&format!("ip netns exec {NODE} cat /sys/class/net/eni-{name}/address"))?;
    Namespace(name).shell(&format!("ip neighbour replace 169.254.1.1 dev eth0 nud permanent lladdr {mac}"))?;
    all_reach_the_service(&[name]).context("before udevd has seen the veth")?;
    udevadm("control --start-exec-queue")?;
    udevadm("settle").map(drop)
}

/// networkd removes more than one connection needs, and `doctor` finds the rest.
fn mend_the_rest() -> Result<()> {
    const MAX_ROUNDS: usize = 3;
    for _ in 0..MAX_ROUNDS {
        let report = podpath::doctor(NODE)?;
        if list(&report, "findings").is_empty() {
            return Ok(());
        }
        list(&report, "findings").iter().try_for_each(mend)?;
    }
    let report = podpath::doctor(NODE)?;
    ensure!(list(&report, "findings").is_empty(), "doctor still finds {}", report["findings"]);
    Ok(())
}

fn all_reach_the_service(pods: &[&str]) -> Result<()> {
    pods.iter().try_for_each(|pod| format!("{pod} tcp {SERVICE}").parse::<Traffic>()?.must_work())
}
