//! A pod's DNS settings, as its own programs would read them.

use std::{
    io::Read,
    net::IpAddr,
    path::{Path, PathBuf},
};

use podpath_model::NetnsId;

use super::{Sandbox, kubelet};
use crate::kernel::{Host, Locator};

/// Where runtimes keep a sandbox's `resolv.conf`: the parts of the path before and after the sandbox's id.
const SANDBOX_FOLDERS: [(&str, &str); 3] = [
    ("/var/lib/containerd/io.containerd.grpc.v1.cri/sandboxes", ""),
    ("/var/lib/rancher/k3s/agent/containerd/io.containerd.grpc.v1.cri/sandboxes", ""),
    ("/run/containers/storage/overlay-containers", "userdata"),
];
/// The kubelet writes each pod's `hosts` here, under the pod's UID. The one in the sandbox's folder is the node's.
const PODS_FOLDER: &str = "/var/lib/kubelet/pods";
const MAX_FILE_LENGTH: u64 = 1 << 20;

#[derive(Debug, PartialEq, Eq)]
pub struct Resolver {
    pub servers: Vec<IpAddr>,
    search: Vec<String>,
    pub dots: usize,
    hosts: String,
}

impl Resolver {
    /// Reads the runtime's and the kubelet's files, which outlast a crashing container, or else those of a process.
    ///
    /// `netns` is `None` for a pod on the host network, whose processes only their cgroup tells from the node's.
    pub fn of_pod(host: &Host, netns: Option<NetnsId>, sandbox: Option<&Sandbox>) -> Option<Self> {
        let uid = sandbox.and_then(|sandbox| sandbox.pod_uid.as_deref());
        let is_in_pod = |process: &PathBuf| match netns {
            Some(netns) => Locator::of_process(process).open(host).is_ok_and(|handle| handle.id == netns),
            None => uid.is_some() && kubelet::pod_uid(process).as_deref() == uid,
        };
        let from_process = |path: &str| {
            let read_inside = |process: PathBuf| read(&Host::open(Some(&process.join("root"))).ok()?, path.as_ref());
            host.processes().filter(is_in_pod).find_map(read_inside)
        };
        let from_runtime = |id: &str| {
            let path = |(before, after)| Path::new(before).join(id).join(after).join("resolv.conf");
            SANDBOX_FOLDERS.into_iter().find_map(|folder| read(host, &path(folder)))
        };
        let settings =
            sandbox.and_then(|sandbox| from_runtime(&sandbox.id)).or_else(|| from_process("/etc/resolv.conf"))?;
        let from_kubelet = |uid| read(host, &Path::new(PODS_FOLDER).join(uid).join("etc-hosts"));
        let hosts = uid.and_then(from_kubelet).or_else(|| from_process("/etc/hosts"));
        Self::parse(&settings, hosts.unwrap_or_default())
    }

    pub fn of_node(host: &Host) -> Option<Self> {
        Self::parse(&read(host, "/etc/resolv.conf".as_ref())?, read(host, "/etc/hosts".as_ref()).unwrap_or_default())
    }

    fn parse(settings: &str, hosts: String) -> Option<Self> {
        // Resolvers skip the lines they do not understand.
        let (config, _) = resolv_conf::Config::parse_with_errors(settings.as_bytes());
        let servers: Vec<IpAddr> = config.nameservers.iter().map(Into::into).collect();
        let search = config.get_last_search_or_domain().map(|domain| domain.trim_end_matches('.').to_owned()).collect();
        (!servers.is_empty()).then_some(Self { servers, search, dots: config.ndots as usize, hosts })
    }

    /// The name's addresses in the hosts file.
    pub fn listed(&self, name: &str) -> Vec<IpAddr> {
        let entry = |line: &str| {
            let mut words = line.split('#').next()?.split_whitespace();
            words.next()?.parse().ok().filter(|_| words.any(|word| word.eq_ignore_ascii_case(name)))
        };
        self.hosts.lines().filter_map(entry).collect()
    }

    /// The cluster's domain, if the pod asks the cluster's DNS.
    pub fn cluster_domain(&self) -> Option<&str> {
        self.search.iter().find_map(|domain| domain.strip_prefix("svc."))
    }

    /// Whether the pod asks the cluster's DNS, and that has to ask another server for this name.
    pub fn is_outside_cluster(&self, whole_name: &str) -> bool {
        self.cluster_domain().is_some_and(|domain| !whole_name.ends_with(&format!(".{domain}")))
    }

    /// The fully qualified names to query, in order.
    pub fn candidates(&self, name: &str) -> Vec<String> {
        if let Some(whole) = name.strip_suffix('.') {
            return vec![whole.to_owned()];
        }
        let mut names: Vec<_> = self.search.iter().map(|domain| format!("{name}.{domain}")).collect();
        names.insert(if name.matches('.').count() >= self.dots { 0 } else { names.len() }, name.to_owned());
        names
    }
}

fn read(root: &Host, path: &Path) -> Option<String> {
    let mut bytes = Vec::new();
    root.file(path).ok()?.take(MAX_FILE_LENGTH).read_to_end(&mut bytes).ok()?;
    Some(String::from_utf8_lossy(&bytes).into_owned())
}

#[cfg(test)]
mod tests {
    use std::fs;

    use podpath_model::testing::ip;

    use super::*;

    #[test]
    fn a_pod_on_the_host_network_has_the_files_of_the_process_in_its_cgroup() {
        let root = tempfile::tempdir().unwrap();
        for (pid, cgroup, server) in [(1, "init.scope", "10.0.0.2"), (7, "kubepods/pod12ab/main", "10.96.0.10")] {
            let process = root.path().join(format!("proc/{pid}"));
            fs::create_dir_all(process.join("root/etc")).unwrap();
            fs::write(process.join("cgroup"), format!("0::/{cgroup}\n")).unwrap();
            fs::write(process.join("root/etc/resolv.conf"), format!("nameserver {server}\n")).unwrap();
            fs::write(process.join("root/etc/hosts"), format!("10.1.1.{pid} db\n")).unwrap();
        }
        let host = Host::open(Some(root.path())).unwrap();
        let of = |uid: &str| {
            Resolver::of_pod(&host, None, Some(&Sandbox { pod_uid: Some(uid.to_owned()), ..Sandbox::default() }))
        };
        let resolver = of("12ab").unwrap();
        assert_eq!((resolver.listed("db"), resolver.servers), (vec![ip("10.1.1.7")], vec![ip("10.96.0.10")]));
        assert_eq!(of("34cd"), None);
    }

    #[test]
    fn names_are_tried_in_the_resolvers_order() {
        let settings = "search shop.svc.local svc.local.\r\nnonsense\r\nnameserver 10.96.0.10\r\noptions ndots:2\r\n";
        let resolver = Resolver::parse(settings, "10.1.1.1 db DB.corp # old\n".to_owned()).unwrap();
        assert_eq!(resolver.servers, [ip("10.96.0.10")]);
        assert_eq!(resolver.candidates("a.b"), ["a.b.shop.svc.local", "a.b.svc.local", "a.b"]);
        assert_eq!(resolver.candidates("a.b.c")[0], "a.b.c");
        assert_eq!(resolver.candidates("a."), ["a"]);
        assert_eq!(["a.svc.local", "a.nonlocal"].map(|name| resolver.is_outside_cluster(name)), [false, true]);
        assert_eq!((resolver.listed("db.corp"), resolver.listed("old")), (vec![ip("10.1.1.1")], vec![]));
    }
}
