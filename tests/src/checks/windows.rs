//! The Windows build, under wine.

use std::{fs, path::Path, process::Command};

use anyhow::{Context, Result, ensure};
use serde_json::json;

use super::{api, expect, must_contain, plugin_runs::lab_objects};
use crate::{
    kubernetes::{self, plugin_pods},
    lab::Lab,
    mock_api::{self, MockApi},
    namespace::Namespace,
    podpath::{self, Outcome},
    settings,
};

/// `cargo xtask dist-test` builds it, for a wine that has none.
const LACKING_LIBRARY: &str = "bcryptprimitives.dll";

fn wine(program: &Path, arguments: &str) -> Result<Outcome> {
    let mut command = Command::new("wine");
    command.arg(program).args(arguments.split_whitespace()).current_dir("/run");
    podpath::run("n1", command.env("WINEPREFIX", "/run/wine").env("WINEDEBUG", "-all"))
}

pub fn runs_the_plugin_and_reads_recordings() -> Result<()> {
    let podpath = settings().windows.as_deref().context("no --windows was given")?;
    let _lab = Lab::build("vxlan")?;
    let _control_plane = kubernetes::start_control_plane()?;
    api::populate()?;
    let mock = MockApi::start("n1", lab_objects())?;
    let plugin = Path::new(mock_api::PLUGIN).with_extension("exe");
    fs::copy(podpath, &plugin)?;
    fs::copy(podpath.with_file_name(LACKING_LIBRARY), plugin.with_file_name(LACKING_LIBRARY))?;

    // The real API server has no kubelet to start the pods.
    let real = wine(
        &plugin,
        &format!("why shop/cart shop/orders:80 --start-timeout 2 --kubeconfig {}", kubernetes::KUBECONFIG),
    )?;
    must_contain(&real.stderr, &["starting podpath on n1, n2", "never answered"])?;
    ensure!(plugin_pods("")?.is_empty(), "its pods remain");

    let why = |file| {
        wine(&plugin, &format!("why shop/cart shop/orders -o json -o {file} --kubeconfig {}", mock_api::KUBECONFIG))
    };
    expect(&why("good.gz")?.finding()?, json!({"verdict": "delivered"}))?;
    Namespace("n2").shell("iptables-nft -A FORWARD -p tcp -m comment --comment audit -j DROP")?;
    let blocked = json!({"cause": "firewall-rule", "node": "n2"});
    expect(&why("bad.gz")?.finding()?, blocked.clone())?;
    let checked = wine(&plugin, &format!("check -o json --kubeconfig {}", mock_api::KUBECONFIG))?;
    expect(&checked.finding()?, json!({"findings": [blocked]}))?;
    ensure!(mock.state().pods.is_empty(), "its pods remain");

    must_contain(&wine(podpath, "diff good.gz bad.gz")?.stdout, &["first hop", "audit"])?;
    ensure!(wine(podpath, "redact bad.gz -o public.gz")?.status == Some(0), "redact has failed");
    expect(&wine(podpath, "report public.gz -o json")?.finding()?, json!({"findings": [{"cause": "firewall-rule"}]}))?;
    must_contain(&wine(podpath, "check")?.stderr, &["only on Linux", "kubectl podpath"])?;
    Namespace("n1").shell("WINEPREFIX=/run/wine wineserver --wait").map(drop)
}
