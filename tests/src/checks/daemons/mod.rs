//! The real programs that break pod networks. Each causes its fault, and podpath's advice is then carried out on it.

mod firewalls;
mod systemd;

use std::{fs, process::Command};

use anyhow::{Context, Result};
use serde_json::Value;

pub use self::{
    firewalls::{firewalld, ufw},
    systemd::{networkd, udevd},
};
use super::expect;
use crate::{podpath, process::Process, scenario::mend, traffic::Traffic};

const NODE: &str = "n1";

/// The packages were only unpacked, so nothing has made their users.
fn add_users() -> Result<()> {
    let users = ["root", "systemd-network", "messagebus"].into_iter().enumerate();
    let passwd: String = users.clone().map(|(id, name)| format!("{name}:x:{id}:{id}::/:/bin/sh\n")).collect();
    let group: String = users.map(|(id, name)| format!("{name}:x:{id}:\n")).collect();
    fs::write("/etc/passwd", passwd)?;
    Ok(fs::write("/etc/group", group)?)
}

/// `ip netns exec` gives the daemon a `/sys` with the node's devices. What it prints goes to the kernel's log.
fn start(command: &str) -> Result<Process> {
    let console = fs::File::options().write(true).open("/dev/console")?;
    let mut ip = Command::new("ip");
    ip.args(["netns", "exec", NODE]).args(command.split(' ')).stdout(console.try_clone()?).stderr(console);
    Process::start(NODE, &mut ip)
}

/// Shows that the traffic fails, that `why` explains it as expected, and that its commands mend it.
fn diagnose_and_mend(traffic: &str, ask: &str, expected: Value) -> Result<Value> {
    let traffic: Traffic = traffic.parse()?;
    traffic.must_fail()?;
    let finding = podpath::why(NODE, &format!("{ask} --timeout 1"))?;
    expect(&finding, expected)?;
    mend(&finding)?;
    traffic.must_work().context("after the suggested commands")?;
    Ok(finding)
}
