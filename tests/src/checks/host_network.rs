//! Pods that share the node's network. Each has a log folder and no CNI result, like a pod that got no address.

use std::{fs, path::PathBuf};

use anyhow::{Result, ensure};
use serde_json::json;

use super::expect;
use crate::{
    lab::{self, Lab},
    namespace::Namespace,
    pattern,
    podpath::{self, Tracer},
    process::Process,
    servers::Servers,
    traffic::Traffic,
};

struct HostPod {
    members: PathBuf,
    _pause: Process,
}

impl HostPod {
    fn start(node: &str, name: &str, uid: &str) -> Result<Self> {
        fs::create_dir_all(lab::root_of(node).join(format!("var/log/pods/kube-system_{name}_{uid}")))?;
        let cgroup =
            format!("/sys/fs/cgroup/kubepods.slice/kubepods-pod{}.slice/cri-containerd-1.scope", uid.replace('-', "_"));
        fs::create_dir_all(&cgroup)?;
        let (members, pause) = (PathBuf::from(cgroup).join("cgroup.procs"), Process::pause(node)?);
        fs::write(&members, pause.id().to_string())?;
        Ok(Self { members, _pause: pause })
    }

    /// The sockets and processes that `work` makes are the pod's.
    fn run<T>(&self, work: impl FnOnce() -> Result<T>) -> Result<T> {
        fs::write(&self.members, "0")?;
        let result = work();
        fs::write("/sys/fs/cgroup/cgroup.procs", "0")?;
        result
    }
}

pub fn pods() -> Result<()> {
    let _lab = Lab::build("eni")?;
    let (agent, proxy) = (HostPod::start("n1", "aws-node-x7", "12ab-34cd")?, HostPod::start("n1", "proxy", "56ef")?);
    // podpath runs in another pod's cgroup, as it would in a debug pod. That pod's name must not appear.
    let finding = proxy.run(|| podpath::why("n1", "kube-system/aws-node shop/orders:80"))?;
    ensure!(!finding.to_string().contains("kube-system/proxy"), "{}", pattern::show(&finding));
    expect(
        &finding,
        json!({"verdict": "delivered", "source": "kube-system/aws-node-x7", "hops": [{"step": "out", "device": "eth0"}]}),
    )?;
    a_server_is_named()?;
    a_filter_tells_them_apart(&agent, &proxy)
}

fn a_server_is_named() -> Result<()> {
    let _servers = HostPod::start("n2", "ingress", "78aa")?.run(|| Servers::start(Namespace("n2")))?;
    let mut tracer = Tracer::record("n2", "--all")?;
    for (kind, port) in [("tcp", 8080), ("udp", 5353)] {
        format!("web {kind} 10.0.2.10:{port}").parse::<Traffic>()?.must_work()?;
        tracer.await_finding(&json!({"verdict": "delivered", "destination": format!("kube-system/ingress:{port}")}))?;
    }
    tracer.finish().map(drop)
}

fn a_filter_tells_them_apart(agent: &HostPod, proxy: &HostPod) -> Result<()> {
    Namespace("n1").shell(
        "iptables-nft -A OUTPUT -p tcp --dport 8080 -j DROP; iptables-nft -A INPUT -p tcp --dport 8080 -j DROP
        iptables-nft -A FORWARD -p tcp --dport 8080 -j DROP",
    )?;
    let fail = |traffic: &str| traffic.parse::<Traffic>()?.must_fail();
    let mut tracer = Tracer::record("n1", "--pod kube-system/aws-node")?;
    proxy.run(|| fail("n1 tcp 172.20.0.10:80"))?;
    fail("web tcp 192.0.2.80:8080")?;
    agent.run(|| fail("n1 tcp 172.20.0.10:80"))?;
    // This packet is dropped before it reaches a socket, so it may have been meant for the pod.
    fail("orders tcp 10.0.1.10:8080")?;
    let sources = ["kube-system/aws-node-x7", "10.0.2.20"];
    for source in sources {
        tracer.await_finding(&json!({"source": source, "cause": "firewall-rule"}))?;
    }
    let findings = tracer.finish()?;
    let stray = findings.iter().find(|finding| !sources.iter().any(|source| finding["source"] == *source));
    ensure!(stray.is_none(), "the filter admits {stray:#?}");
    Ok(())
}
