//! What podpath says when it cannot do, or cannot see, what it is asked to.

use std::{fs, path::Path, process::Command};

use anyhow::{Result, ensure};
use serde_json::json;

use super::{expect, limits::swap};
use crate::{
    lab::{Lab, mount_tmpfs},
    podpath::{self, Outcome},
    scenario::{Scenario, has_kprobes},
    settings,
};

const HEALTHY: &str = "why shop/cart shop/orders:80";

fn run(arguments: &str) -> Result<Outcome> {
    podpath::run("n1", &mut podpath::command("n1", arguments))
}

pub fn bad_input() -> Result<()> {
    let _lab = Lab::build("eni")?;
    let cases: [(&str, &[&str]); 11] = [
        ("why shop/crat shop/orders:80", &["no pod shop/crat", "Did you mean shop/cart?"]),
        ("why shop/orders-7d9f shop/orders:80", &["no pod shop/orders-7d9f", "on the pod's node"]),
        ("why 10.9.9.9 shop/orders:80", &["no pod on this node has the address 10.9.9.9"]),
        ("why netns:nope shop/orders:80", &["netns:nope", "ip netns list"]),
        ("why netns:orders shop/orders:80", &["not wired to", "hostNetwork"]),
        ("why shop/cart 10.0.2.20 --udp", &["--udp", "a port"]),
        ("why shop/cart shop/orders:81", &["no TCP port 81", "80 (http)"]),
        ("why shop/cart kube-system/kube-dns", &["53 (dns) with --udp"]),
        ("--pod shop/nothing", &["no pod shop/nothing"]),
        ("--service shop/order", &["Did you mean shop/orders"]),
        ("--namespace shpo", &["namespace called shpo"]),
    ];
    cases.into_iter().try_for_each(|(arguments, words)| run(arguments)?.must_complain(words))?;

    let with_root = |root: &str| {
        podpath::run("n1", Command::new(&settings().podpath).args(["--host-root", root]).args(HEALTHY.split(' ')))
    };
    with_root("/run/nowhere")?.must_complain(&["cannot read the node's files at /run/nowhere"])?;
    with_root("/run/nodes/vpc")?.must_complain(&["/run/nodes/vpc/var/lib/cni/results", "--host-root"])?;

    let pasted = podpath::run(
        "n1",
        podpath::command("n1", "why --handshake-only --format JSON")
            .args([" Shop/Cart\r", "'HTTP://172.20.0.10/a?b=c',"]),
    )?;
    expect(&pasted.finding()?, json!({"verdict": "delivered", "source": "shop/cart"}))
}

pub fn no_privilege_or_btf() -> Result<()> {
    let _lab = Lab::build("eni")?;
    for arguments in [HEALTHY, "--all"] {
        let podpath = podpath::command("n1", arguments);
        let mut command = Command::new("setpriv");
        command.args(["--bounding-set=-all", "--inh-caps=-all"]).arg(podpath.get_program()).args(podpath.get_args());
        podpath::run("n1", &mut command)?.must_complain(&["needs root", "sudo", "privileged pod"])?;
    }
    // The test has its own mount namespace, so this hides nothing from the machine.
    mount_tmpfs(Path::new("/sys/kernel/btf"))?;
    run(HEALTHY)?.must_complain(&["no BTF", "CONFIG_DEBUG_INFO_BTF"])
}

pub fn missing_kprobes() -> Result<()> {
    let _lab = Scenario::load("eni-stale-mac")?.stage()?;
    if has_kprobes() {
        mount_tmpfs(Path::new("/sys/bus/event_source/devices"))?;
    }
    let missing = json!([{"probe": "route-rules", "why": ["no kprobes"]}, {"probe": "netfilter"}, {"probe": "vxlan"}]);
    expect(
        &podpath::why("n1", "shop/cart shop/orders:80")?,
        json!({"cause": "stale-gateway-mac", "missing_probes": missing}),
    )?;
    let live = run("--duration 100ms")?;
    ensure!(live.status == Some(0) && live.stderr.contains("not observed: routing rules"), "{live:#?}");
    Ok(())
}

/// Kernel symbols are hidden, as on Bottlerocket. Even without function names, healthy traffic must give no finding.
pub fn hidden_symbols() -> Result<()> {
    fs::write("/proc/sys/kernel/kptr_restrict", "2")?;
    Scenario::load("vxlan-not-failures")?.run("hidden-symbols")?;
    expect(&podpath::why("n1", "shop/cart shop/orders")?, json!({"missing_probes": [{"probe": "drop-places"}]}))
}

/// The interpreter cannot call kernel functions, so the programs must do without their cast.
pub fn jit_switched_off() -> Result<()> {
    let before = swap("core/bpf_jit_enable", "0")?;
    let traced = Scenario::load("eni-empty-table")?.run("jit-switched-off");
    swap("core/bpf_jit_enable", &before)?;
    traced
}

pub fn lockdown() -> Result<()> {
    const SWITCH: &str = "/sys/kernel/security/lockdown";
    let _lab = Lab::build("eni")?;
    fs::write(SWITCH, "integrity")?;
    expect(&podpath::why("n1", "shop/cart shop/orders:80")?, json!({"hops": [{"seen_by": "kprobe"}]}))?;
    fs::write(SWITCH, "confidentiality")?;
    run(HEALTHY)?.must_complain(&["lockdown", "lockdown=integrity"])
}
