//! Services without a backend on a node that has no kube-proxy, with and without the real API server.

use std::{
    fs::{self, File},
    path::PathBuf,
};

use anyhow::Result;
use nix::mount::{MsFlags, mount};
use serde_json::{Value, json};

use super::{api, expect};
use crate::{
    datapath,
    kubernetes::{self, create, service},
    lab::Lab,
    podpath,
};

/// A new cgroup, which holds only the podpath that a test starts in it.
struct Cgroup(PathBuf);

impl Cgroup {
    fn create() -> Result<Self> {
        const HIERARCHY: &str = "/run/cgroup";
        fs::create_dir(HIERARCHY)?;
        mount(Some("cgroup2"), HIERARCHY, Some("cgroup2"), MsFlags::empty(), None::<&str>)?;
        let path = PathBuf::from(format!("{HIERARCHY}/podpath-lab-{}", std::process::id()));
        fs::create_dir(&path)?;
        Ok(Self(path))
    }

    fn why(&self, target: &str, expected: Value) -> Result<()> {
        let processes = File::options().write(true).open(self.0.join("cgroup.procs"))?;
        expect(&podpath::why_in_cgroup("n1", &format!("shop/cart {target}"), processes)?, expected)
    }
}

impl Drop for Cgroup {
    fn drop(&mut self) {
        let _ = fs::remove_dir(&self.0);
    }
}

pub fn without_backends() -> Result<()> {
    let _lab = Lab::build("redirect")?;
    let balanced = Cgroup::create()?;
    let _balancer = datapath::balance_sockets(&balanced.0)?;
    let unproven =
        json!({"cause": "connect-failed", "confidence": "suspected", "summary": ["without a backend", "API server"]});
    balanced.why("10.96.0.22:80", unproven)?;

    let _control_plane = kubernetes::start_control_plane()?;
    api::populate_for_node()?;
    api::add_pod("mail-1", "n2", Some("10.244.2.9"), false)?;
    let services = [
        service("empty", 22, json!({"selector": {"app": "none"}}), &[]),
        service("mail", 23, json!({"selector": {"app": "mail"}}), &[]),
        service("manual", 24, json!({}), &[]),
        service("local", 25, json!({"internalTrafficPolicy": "Local"}), &[("10.244.2.7", "n2")]),
    ];
    create("shop", services.into_iter().flatten())?;

    let at_socket =
        json!({"verdict": "delivered", "backend": ["shop/orders"], "hops": [{"step": "dnat", "place": "pod"}]});
    balanced.why("shop/orders", at_socket)?;
    balanced.why("10.96.0.22:80", json!({"verdict": "no-path", "cause": "selector-matches-nothing", "hops": []}))?;
    balanced.why("shop/mail", json!({"cause": "endpoints-not-ready", "summary": ["mail-1"]}))?;
    balanced.why("shop/manual", json!({"cause": "service-without-endpoints", "summary": ["shop/manual"]}))?;
    let has_endpoints = json!({"cause": "connect-failed", "summary": ["10.244.2.7"], "fix": ["internalTrafficPolicy"]});
    balanced.why("shop/local", has_endpoints)?;

    // Outside the cgroup the program at the pod's device rejects or drops the packet.
    let why = |target, expected| expect(&podpath::why("n1", &format!("shop/cart {target}"))?, expected);
    why("shop/empty", json!({"verdict": "refused", "cause": "selector-matches-nothing"}))?;
    why("shop/mail", json!({"verdict": "dropped", "cause": "endpoints-not-ready"}))?;
    why("shop/local", json!({"verdict": "refused", "cause": "icmp-error"}))
}
