//! podpath changes nothing on the node.

use std::{fs, process::Stdio, thread, time::Instant};

use anyhow::{Result, ensure};
use aya::programs::loaded_programs;
use serde_json::json;

use crate::{
    lab::Lab,
    namespace::Namespace,
    podpath::{self, Tracer, eventually},
    process::Process,
    traffic::Traffic,
};

pub fn kill_leaves_nothing() -> Result<()> {
    let _lab = Lab::build("vxlan")?;
    let describe = || {
        let legacy_tables = Namespace("n1")
            .enter(|| Ok(fs::read_to_string("/proc/thread-self/net/ip_tables_names").unwrap_or_default()))?;
        anyhow::Ok(
            legacy_tables
                + &Namespace("n1")
                    .shell("tc qdisc; ip rule; ip -4 route show table all; nft --stateless list ruleset")?,
        )
    };
    let before = describe()?;
    // Kill podpath at moments spread over the time that a whole run takes on this machine.
    let started = Instant::now();
    podpath::why("n1", "shop/cart shop/orders")?;
    let whole = started.elapsed();
    for sixths in 1..=4 {
        let _killed = Process::start(
            "n1",
            podpath::command("n1", "why shop/cart shop/orders").stdout(Stdio::null()).stderr(Stdio::null()),
        )?;
        thread::sleep(whole * sixths / 6);
    }
    let mut tracer = Tracer::start("n1", "--all --pod shop/cart")?;
    "cart tcp 10.96.0.20:80".parse::<Traffic>()?.must_work()?;
    tracer.await_finding(&json!({"verdict": "delivered"}))?;
    ensure!(describe()? == before, "the node has changed:\n{}", describe()?);

    let descriptors = fs::read_dir(format!("/proc/{}/fdinfo", tracer.pid()))?.flatten();
    let descriptors: String = descriptors.filter_map(|file| fs::read_to_string(file.path()).ok()).collect();
    let own: Vec<u32> =
        descriptors.lines().filter_map(|line| line.strip_prefix("prog_id:")?.trim().parse().ok()).collect();
    let any_is_loaded = || loaded_programs().flatten().any(|program| own.contains(&program.id()));
    ensure!(any_is_loaded(), "podpath's programs were not found");
    drop(tracer);
    eventually("podpath's programs to go", || Ok(!any_is_loaded()))
}

/// On a kernel that has loaded next to nothing, podpath asks for no module and makes no table.
pub fn loads_no_module() -> Result<()> {
    const MODPROBE: &str = "/proc/sys/kernel/modprobe";
    let _lab = Lab::build_edited("eni", |_| {
        "cables = []\n[pods]\nweb = { name = 'shop/web', node = 'n1', veth = 'eni1', addresses = ['10.0.1.11'], wiring = 'routed' }\n[hosts.n1]".to_owned()
    })?;
    Namespace("n1").shell(
        r#"printf '#!/bin/sh\necho "$@" >> /asked\nexec /sbin/modprobe "$@"\n' > /spy; chmod +x /spy; : > /asked"#,
    )?;
    fs::write(MODPROBE, "/spy")?;
    let run = || {
        let mut tracer = Tracer::record("n1", "")?;
        podpath::run("n1", &mut podpath::command("n1", "doctor --format json"))?.finding()?;
        podpath::why("n1", "shop/web 192.0.2.1:80")?;
        tracer.await_finding(&json!({"source": "shop/web"}))?;
        tracer.finish()?;
        let asked = fs::read_to_string("/asked")?;
        Namespace("n1").shell("iptables-legacy -S")?;
        anyhow::Ok((asked, fs::read_to_string("/asked")?))
    };
    let result = run();
    fs::write(MODPROBE, "/sbin/modprobe")?;
    let (by_podpath, by_iptables) = result?;
    ensure!(by_podpath.is_empty(), "podpath asked for {by_podpath}");
    ensure!(!by_iptables.is_empty(), "no request is noticed");
    Ok(())
}
