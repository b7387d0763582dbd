//! Builds a topology. A lab has no link to the machine's network, and ends with its thread even after `kill -9`.

use std::{
    collections::BTreeMap,
    fs,
    path::{Path, PathBuf},
    process::{Command, Stdio},
    sync::Arc,
};

use anyhow::{Context, Result};
use nix::{
    mount::{MsFlags, mount},
    sched::{CloneFlags, unshare},
};
use socket2::Socket;

use crate::{
    namespace::{self, Namespace, feed, on_own_thread},
    pods::Pod,
    process::Process,
    servers::Servers,
    stand_ins::StandIn,
    topology::{self, Topology},
};

const IP_BATCH: [&str; 3] = ["ip", "-batch", "-"];

/// Runs `work` in an empty network namespace, with a `/run` of its own for the lab's namespaces and files.
pub fn isolated<T: Send>(work: impl FnOnce() -> Result<T> + Send) -> Result<T> {
    on_own_thread(|| {
        unshare(CloneFlags::CLONE_NEWNS | CloneFlags::CLONE_NEWNET).context("the lab needs root")?;
        mount(None::<&str>, "/", None::<&str>, MsFlags::MS_REC | MsFlags::MS_PRIVATE, None::<&str>)?;
        mount_tmpfs(Path::new("/run"))?;
        fs::create_dir(namespace::FOLDER)?;
        work()
    })
}

pub fn mount_tmpfs(path: &Path) -> Result<()> {
    mount(Some("tmpfs"), path, Some("tmpfs"), MsFlags::empty(), Some("mode=755"))
        .with_context(|| path.display().to_string())
}

/// Where a node's files are.
pub fn root_of(node: &str) -> PathBuf {
    Path::new("/run/nodes").join(node)
}

pub struct Lab {
    servers: BTreeMap<String, Servers>,
    datapaths: Vec<aya::Ebpf>,
    programs: Vec<Process>,
    stand_ins: Vec<Arc<Socket>>,
}

impl Lab {
    pub fn build(name: &str) -> Result<Self> {
        Self::build_edited(name, str::to_owned)
    }

    /// `edit` changes the topology's text first.
    pub fn build_edited(name: &str, edit: impl Fn(&str) -> String) -> Result<Self> {
        Self::from_topology(&topology::load("topologies", name, edit)?)
    }

    pub fn from_topology(topology: &Topology) -> Result<Self> {
        let Topology { cables, hosts, pods } = topology;
        let mut lab =
            Self { servers: BTreeMap::new(), datapaths: Vec::new(), programs: Vec::new(), stand_ins: Vec::new() };
        for name in hosts.keys() {
            Namespace(name).create()?;
            fs::create_dir_all(root_of(name))?;
        }
        let end = |end: &String| {
            end.split_once(':')
                .map(|(netns, device)| format!("name {device} netns {netns}"))
                .context("a cable's end is NAMESPACE:DEVICE")
        };
        let cables = cables.iter().map(|[a, b]| Ok(format!("link add {} type veth peer {}\n", end(a)?, end(b)?)));
        feed(&IP_BATCH, &cables.collect::<Result<String>>()?)?;
        for (name, host) in hosts {
            let namespace = Namespace(name);
            namespace.feed(&IP_BATCH, &format!("link set lo up\n{}", host.ip))?;
            host.sysctl.iter().try_for_each(|(name, value)| namespace.set_sysctl(name, *value))?;
            let rest: [(&[&str], _); 5] = [
                (&["bridge", "-batch", "-"], &host.bridge),
                (&["ipset", "restore"], &host.ipset),
                (&["iptables-nft-restore", "--noflush"], &host.iptables),
                (&["ip6tables-nft-restore"], &host.ip6tables),
                (&["nft", "-f", "-"], &host.nft),
            ];
            for (command, input) in rest.into_iter().filter(|(_, input)| !input.is_empty()) {
                namespace.feed(command, input)?;
            }
            if host.serves {
                lab.servers.insert(name.clone(), Servers::start(namespace)?);
            }
        }
        pods.iter().try_for_each(|(netns, pod)| lab.add_pod(netns, pod))?;
        for (name, datapath) in hosts.iter().filter_map(|(name, host)| Some((name, host.datapath.as_ref()?))) {
            let own: Vec<_> =
                pods.iter().filter(|(_, pod)| pod.node == *name).map(|(netns, pod)| (netns.as_str(), pod)).collect();
            lab.datapaths.push(Namespace(name).enter(|| datapath.attach(&own))?);
        }
        Ok(lab)
    }

    pub fn add_pod(&mut self, netns: &str, pod: &Pod) -> Result<()> {
        let namespace = Namespace(netns);
        if pod.has_namespace() {
            namespace.create()?;
            if pod.is_wired() {
                Namespace(&pod.node).feed(&IP_BATCH, &pod.node_commands(netns))?;
            }
            for &address in &pod.addresses {
                if let Some(rules) = pod.rule_commands(address) {
                    Namespace(&pod.node)
                        .feed(&["ip", if address.is_ipv4() { "-4" } else { "-6" }, "-batch", "-"], &rules)?;
                }
            }
            namespace.feed(&IP_BATCH, &pod.own_commands())?;
            self.servers.insert(netns.to_owned(), Servers::start(namespace)?);
        }
        pod.write_records(netns, &root_of(&pod.node))
    }

    /// The command must stay one process, which ends with the lab.
    pub fn run_program(&mut self, netns: &str, command: &str) -> Result<()> {
        let mut shell = Command::new("sh");
        shell.args(["-c", &format!("exec {command}")]).stdin(Stdio::null()).stderr(Stdio::null());
        self.programs.push(Process::start(netns, &mut shell)?);
        Ok(())
    }

    pub fn start(&mut self, netns: &str, stand_in: StandIn) -> Result<()> {
        self.stand_ins.push(Namespace(netns).enter(|| stand_in.start())?);
        Ok(())
    }

    /// Deletes the pod's namespace, and with it the veth. The CNI's result file stays.
    pub fn remove_pod(&mut self, netns: &str) -> Result<()> {
        self.servers.remove(netns);
        Namespace(netns).delete()
    }
}
