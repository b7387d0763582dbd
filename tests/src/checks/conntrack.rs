//! Conntrack's own drops, which no rule makes.

use std::fs;

use anyhow::Result;
use serde_json::json;

use super::expect;
use crate::{lab::Lab, namespace::Namespace, podpath, traffic::Traffic};

pub fn snat_ports_used_up() -> Result<()> {
    let _lab = Lab::build("eni")?;
    Namespace("n1")
        .shell("iptables-nft -t nat -I POSTROUTING -d 192.0.2.80 -p tcp -j SNAT --to-source 10.0.1.10:5000-5001")?;
    let traffic: Traffic = "cart tcp 192.0.2.80:8080".parse()?;
    let _open = [traffic.connect()?, traffic.connect()?];
    traffic.must_fail()?;
    expect(
        &podpath::why("n1", "shop/cart 192.0.2.80:8080")?,
        json!({"cause": "conntrack-insert-failed", "summary": ["10.0.1.10:500"]}),
    )
}

pub fn table_full() -> Result<()> {
    const ENTRIES: usize = 16;
    let _lab = Lab::build("eni")?;
    let traffic: Traffic = "cart tcp 172.20.0.10:80".parse()?;
    let _open = (0..ENTRIES).map(|_| traffic.connect()).collect::<Result<Vec<_>>>()?;
    let before = fs::read_to_string(LIMIT)?;
    set_limit(&ENTRIES.to_string())?;
    let findings = traffic.must_fail().and_then(|()| {
        Ok((
            podpath::why("n1", "shop/cart shop/orders")?,
            podpath::run("n1", &mut podpath::command("n1", "doctor --format json"))?.finding()?,
        ))
    });
    set_limit(&before)?;
    let (why, doctor) = findings?;
    expect(&why, json!({"cause": "conntrack-full", "summary": ["nf_conntrack_max is 16"]}))?;
    expect(&doctor, json!({"findings": [{"cause": "conntrack-full"}]}))
}

const LIMIT: &str = "/proc/sys/net/netfilter/nf_conntrack_max";

/// Only the machine's first namespace may write it, and the test's thread has left that one.
fn set_limit(value: &str) -> Result<()> {
    crate::namespace::on_own_thread(|| {
        nix::sched::setns(fs::File::open("/proc/1/ns/net")?, nix::sched::CloneFlags::CLONE_NEWNET)?;
        Ok(fs::write(LIMIT, value)?)
    })
}
