//! The text and the piped lines, from the real binary.

use std::{
    io::{BufRead, BufReader},
    process::Stdio,
};

use anyhow::{Context, Result, ensure};

use super::must_contain;
use crate::{
    lab::Lab,
    namespace::Namespace,
    podpath::{self, eventually},
    scenario::Scenario,
    traffic::Traffic,
};

pub fn text_with_hostile_names() -> Result<()> {
    let mut lab = Lab::build("eni")?;
    let pod =
        "name = \"shop/x\\u001b[2J\\n\"\nnode = 'n1'\nveth = 'a;reboot'\naddresses = ['10.0.1.12']\nwiring.eni = 0";
    lab.add_pod("hostile", &toml::from_str(pod)?)?;
    Namespace("n1").shell("ip link set 'a;reboot' address 06:00:00:00:00:01")?;
    let outcome = podpath::run("n1", &mut podpath::command("n1", "why shop/x shop/orders:80"))?;
    ensure!(outcome.status == Some(1) && outcome.stderr.starts_with("tracing"), "{outcome:#?}");
    ensure!(
        !outcome.stdout.contains('\x1b') && !outcome.stderr.contains('\x1b'),
        "an escape got through: {outcome:#?}"
    );
    let title = r"DROPPED  shop/x\u{1b}[2J\n -> shop/orders:80";
    must_contain(
        &outcome.stdout,
        &[
            title,
            "OTHERHOST",
            "\nQuick fix      ip link set dev 'a;reboot' address 02:00:00:00:ee:0c\n",
            "\nPermanent fix  ",
        ],
    )
}

pub fn piped_lines() -> Result<()> {
    let _lab = Scenario::load("eni-stale-mac")?.stage()?;
    let mut child =
        podpath::spawn_on("n1", podpath::command("n1", "--duration 2m").stdout(Stdio::piped()).stderr(Stdio::piped()))?;
    let mut notices = BufReader::new(child.stderr.take().context("no stderr")?).lines();
    let mut lines = BufReader::new(child.stdout.take().context("no stdout")?).lines();
    must_contain(&notices.next().context("no notice")??, &["tracing all traffic on n1"])?;

    // Connections that fail in the same way share a line.
    for target in ["172.20.0.10:80", "172.20.0.10:80", "172.20.0.11:80"] {
        format!("cart tcp {target}").parse::<Traffic>()?.must_fail()?;
    }
    for start in ["DROPPED  shop/cart -> shop/orders:80  TCP  [stale-gateway-mac]", "DROPPED  shop/cart -> shop/web:80"]
    {
        must_contain(&lines.next().context("too few lines")??, &[start, "02:00:00:00:ee:15"])?;
    }

    // The reader closes the pipe, as `head` does.
    drop(lines);
    "cart tcp 10.0.2.20:1".parse::<Traffic>()?.must_fail()?;
    eventually("podpath to notice the closed pipe", || Ok(child.try_wait()?.is_some_and(|status| status.success())))
}
