//! A pod's DNS settings, as its own programs would read them.

use std::{
    fs::File,
    io::Read,
    net::IpAddr,
    path::{Path, PathBuf},
};

use podpath_model::NetnsId;

use crate::kernel::{Host, Locator};

/// Where runtimes keep a sandbox's `resolv.conf` and `hosts`: the parts of the path before and after the sandbox's id.
const SANDBOX_FOLDERS: [(&str, &str); 3] = [
    ("/var/lib/containerd/io.containerd.grpc.v1.cri/sandboxes", ""),
    ("/var/lib/rancher/k3s/agent/containerd/io.containerd.grpc.v1.cri/sandboxes", ""),
    ("/run/containers/storage/overlay-containers", "userdata"),
];
const MAX_FILE_LENGTH: u64 = 1 << 20;

#[derive(Debug, PartialEq, Eq)]
pub struct Resolver {
    pub servers: Vec<IpAddr>,
    search: Vec<String>,
    dots: usize,
    hosts: String,
}

impl Resolver {
    /// Reads the runtime's files, which outlast a crashing container, or else those of a process in the namespace.
    pub fn of(host: &Host, netns: NetnsId, sandbox_id: Option<&str>) -> Option<Self> {
        let from_runtime = |id| {
            SANDBOX_FOLDERS.iter().find_map(|(before, after)| Self::read(host, &Path::new(before).join(id).join(after)))
        };
        let is_inside =
            |process: &PathBuf| Locator::of_process(process).open(host).is_ok_and(|handle| handle.id == netns);
        let from_process =
            |process: PathBuf| Self::read(&Host::open(Some(&process.join("root"))).ok()?, Path::new("/etc"));
        sandbox_id.and_then(from_runtime).or_else(|| host.processes().filter(is_inside).find_map(from_process))
    }

    pub fn read(root: &Host, folder: &Path) -> Option<Self> {
        let text = |file: File| {
            let mut bytes = Vec::new();
            file.take(MAX_FILE_LENGTH).read_to_end(&mut bytes).map(|_| String::from_utf8_lossy(&bytes).into_owned())
        };
        let read = |name| root.file(&folder.join(name)).and_then(text);
        Self::parse(&read("resolv.conf").ok()?, read("hosts").unwrap_or_default())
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

#[cfg(test)]
mod tests {
    use podpath_model::testing::ip;

    use super::*;

    #[test]
    fn names_are_tried_in_the_resolvers_order() {
        let settings = "search shop.svc.local svc.local.\r\nnonsense\r\nnameserver 10.96.0.10\r\noptions ndots:2\r\n";
        let resolver = Resolver::parse(settings, "10.1.1.1 db DB.corp # old\n".to_owned()).unwrap();
        assert_eq!(resolver.servers, [ip("10.96.0.10")]);
        assert_eq!(resolver.candidates("a.b"), ["a.b.shop.svc.local", "a.b.svc.local", "a.b"]);
        assert_eq!(resolver.candidates("a.b.c")[0], "a.b.c");
        assert_eq!(resolver.candidates("a."), ["a"]);
        assert_eq!((resolver.listed("db.corp"), resolver.listed("old")), (vec![ip("10.1.1.1")], vec![]));
    }
}
