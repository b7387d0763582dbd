//! Finds the daemons that configure the node's network, and the two settings of systemd's that decide whether it undoes
//! a CNI's work.

use std::{collections::BTreeMap, fs, path::Path};

use podpath_model::{NetnsId, NetworkDaemon};

use super::{Host, Locator, versions::text};

/// A file in a later folder replaces one of the same name in an earlier one.
const SYSTEMD_FOLDERS: [&str; 5] =
    ["/lib/systemd", "/usr/lib/systemd", "/usr/local/lib/systemd", "/run/systemd", "/etc/systemd"];

/// A daemon in another namespace, such as a pod's own, does not count.
pub fn network_daemons(host: &Host, node: NetnsId) -> Vec<NetworkDaemon> {
    let mut daemons = Vec::new();
    for process in host.processes() {
        let name = fs::read_to_string(process.join("comm")).unwrap_or_default();
        if let Some(daemon) = NetworkDaemon::named(name.trim_end())
            && !daemons.contains(&daemon)
            && Locator::of_process(&process).open(host).is_ok_and(|netns| netns.id == node)
        {
            daemons.push(daemon);
        }
    }
    for daemon in &mut daemons {
        match daemon {
            NetworkDaemon::Networkd { keeps_foreign_rules } => *keeps_foreign_rules = networkd_keeps_rules(host),
            NetworkDaemon::Udevd { keeps_veth_macs } => *keeps_veth_macs = udevd_keeps_macs(host),
            NetworkDaemon::NetworkManager => {}
        }
    }
    daemons
}

fn networkd_keeps_rules(host: &Host) -> bool {
    let config = Config::read(host, "networkd.conf");
    let value = config.value("Network", "ManageForeignRoutingPolicyRules");
    value.is_some_and(|value| ["no", "false", "off", "0"].contains(&&*value.to_lowercase()))
}

/// udev applies only the first .link file that matches a device.
fn udevd_keeps_macs(host: &Host) -> bool {
    let mut links = names(host, "network", ".link").map(|name| Config::read(host, &format!("network/{name}")));
    let Some(link) = links.find(Config::matches_every_veth) else { return false };
    !matches!(link.value("Link", "MACAddressPolicy"), Some("persistent" | "random"))
}

/// The files with that ending in a folder of systemd's, in the order in which it reads them.
fn names(host: &Host, folder: &str, ending: &str) -> impl Iterator<Item = String> + use<> {
    let files = SYSTEMD_FOLDERS.iter().flat_map(|parent| host.list(&format!("{parent}/{folder}")));
    let mut names: Vec<_> =
        files.filter_map(|(name, _)| name.into_string().ok()).filter(|name| name.ends_with(ending)).collect();
    names.sort();
    names.dedup();
    names.into_iter()
}

/// The last value of each key, by its section and name.
struct Config(BTreeMap<(String, String), String>);

impl Config {
    /// A file and then its drop-ins.
    fn read(host: &Host, path: &str) -> Self {
        let drop_ins = names(host, &format!("{path}.d"), ".conf").map(|name| format!("{path}.d/{name}"));
        let mut config = Self(BTreeMap::new());
        for path in [path.to_owned()].into_iter().chain(drop_ins) {
            let file = SYSTEMD_FOLDERS.iter().rev().find_map(|parent| text(host, &Path::new(parent).join(&path)));
            config.add(&file.unwrap_or_default());
        }
        config
    }

    fn add(&mut self, file: &str) {
        let mut section = "";
        for line in file.lines().map(str::trim).filter(|line| !line.starts_with(['#', ';'])) {
            if let Some(name) = line.strip_prefix('[') {
                section = name.trim_end_matches(']');
            } else if let Some((key, value)) = line.split_once('=') {
                self.0.insert((section.to_owned(), key.trim().to_owned()), value.trim().to_owned());
            }
        }
    }

    fn value(&self, section: &str, key: &str) -> Option<&str> {
        self.0.get(&(section.to_owned(), key.to_owned())).map(String::as_str)
    }

    fn matches_every_veth(&self) -> bool {
        let mut conditions = self.0.iter().filter(|((section, _), _)| section == "Match").peekable();
        let admits_veths = |key: &str, value: &str| match key {
            "OriginalName" => value == "*",
            "Driver" | "Kind" => value.split_whitespace().any(|word| word == "veth"),
            _ => false,
        };
        conditions.peek().is_some() && conditions.all(|((_, key), value)| admits_veths(key, value))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const DEFAULT_LINK: (&str, &str) =
        ("usr/lib/systemd/network/99-default.link", "[Match]\nOriginalName=*\n[Link]\nMACAddressPolicy=persistent\n");

    fn on_host_with(files: &[(&str, &str)], test: fn(&Host) -> bool) -> bool {
        let root = tempfile::tempdir().unwrap();
        for (path, text) in files {
            let path = root.path().join(path);
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(path, text).unwrap();
        }
        test(&Host::open(Some(root.path())).unwrap())
    }

    #[test]
    fn the_last_drop_in_decides_whether_networkd_keeps_rules() {
        let commented = ("etc/systemd/networkd.conf", "[Network]\n#ManageForeignRoutingPolicyRules=no\n");
        let off = ("usr/lib/systemd/networkd.conf.d/80-os.conf", "[Network]\nManageForeignRoutingPolicyRules = No\n");
        let on = ("etc/systemd/networkd.conf.d/90-own.conf", "[Network]\nManageForeignRoutingPolicyRules=yes\n");
        let masked = ("etc/systemd/networkd.conf.d/80-os.conf", "");
        let keeps = |files: &[_]| on_host_with(files, networkd_keeps_rules);
        assert!(keeps(&[commented, off]));
        assert!(!keeps(&[commented]) && !keeps(&[off, on]) && !keeps(&[off, masked]));
    }

    #[test]
    fn the_first_link_file_that_matches_decides_whether_udevd_keeps_macs() {
        let for_veths = "[Match]\nDriver=veth\n[Link]\nMACAddressPolicy=none\n";
        let for_one_name = "[Match]\nDriver=veth\nOriginalName=ve-*\n[Link]\nMACAddressPolicy=none\n";
        let keeps = |file| on_host_with(&[DEFAULT_LINK, file], udevd_keeps_macs);
        assert!(keeps(("etc/systemd/network/10-veth.link", for_veths)));
        assert!(keeps(("etc/systemd/network/99-default.link.d/mac.conf", "[Link]\nMACAddressPolicy=none\n")));
        assert!(!keeps(("etc/systemd/network/veth.link", for_veths)));
        assert!(!keeps(("etc/systemd/network/10-veth.link", for_one_name)));
        assert!(!on_host_with(&[], udevd_keeps_macs));
    }
}
