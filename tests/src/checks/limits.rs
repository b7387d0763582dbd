//! The conntrack and neighbour tables, whose limits apply to the whole machine.

use std::fs::{self, File};

use anyhow::Result;
use nix::sched::{CloneFlags, setns};
use serde_json::json;

use super::expect;
use crate::{
    fixtures,
    lab::Lab,
    namespace::{self, Namespace, on_own_thread},
    podpath::{self, eventually},
    traffic::Traffic,
};

const TRAFFIC: &str = "cart tcp 172.20.0.10:80";

pub fn conntrack_table_full() -> Result<()> {
    const ENTRIES: usize = 16;
    let _lab = Lab::build("eni")?;
    let _open = (0..ENTRIES).map(|_| TRAFFIC.parse::<Traffic>()?.connect()).collect::<Result<Vec<_>>>()?;
    check_limit("netfilter/nf_conntrack_max", ENTRIES, "conntrack-full")
}

pub fn neighbour_table_full() -> Result<()> {
    let _lab = Lab::build("eni")?;
    TRAFFIC.parse::<Traffic>()?.must_work()?;
    // All namespaces share the table, and it has room for a moment whenever an old entry expires. So this retries.
    let mut outcome = Ok(());
    let tried = eventually("the table to stay full", || {
        for netns in fs::read_dir(namespace::FOLDER)? {
            Namespace(&netns?.file_name().to_string_lossy()).shell("ip -4 neighbour flush all")?;
        }
        // Each attempt replaces the fixtures of the one before.
        fixtures::name_after("neighbour-table-full");
        outcome = check_limit("ipv4/neigh/default/gc_thresh3", 0, "neighbour-table-full");
        Ok(outcome.is_ok())
    });
    outcome.and(tried)
}

fn check_limit(sysctl: &str, limit: usize, cause: &str) -> Result<()> {
    let before = swap(sysctl, &limit.to_string())?;
    let findings = TRAFFIC.parse::<Traffic>()?.must_fail().and_then(|()| {
        let doctor = podpath::doctor("n1")?;
        Ok((podpath::why("n1", "shop/cart shop/orders")?, doctor))
    });
    swap(sysctl, &before)?;
    let (why, doctor) = findings?;
    let name = sysctl.rsplit('/').next().unwrap_or_default();
    expect(&why, json!({"cause": cause, "summary": [format!("{name} is {limit}")]}))?;
    expect(&doctor, json!({"findings": [{"cause": cause}]}))
}

/// Sets a sysctl and returns its old value. Only the VM's initial namespace may write these, so it enters that one.
pub fn swap(sysctl: &str, value: &str) -> Result<String> {
    on_own_thread(|| {
        setns(File::open("/proc/1/ns/net")?, CloneFlags::CLONE_NEWNET)?;
        let path = format!("/proc/sys/net/{sysctl}");
        let before = fs::read_to_string(&path)?;
        fs::write(path, value)?;
        Ok(before)
    })
}
