//! The sysctls of the calling thread's namespace that decide whether packets get through.

use std::{collections::BTreeMap, fs, io, path::Path};

use super::error::{cannot_read, if_exists, unknown_format};

const GENERAL: [&str; 7] = [
    "ipv4/ip_forward",
    "ipv6/conf/all/forwarding",
    "bridge/bridge-nf-call-iptables",
    "bridge/bridge-nf-call-ip6tables",
    "netfilter/nf_conntrack_count",
    "netfilter/nf_conntrack_max",
    "netfilter/nf_conntrack_tcp_be_liberal",
];
const PER_DEVICE: [(&str, &str); 6] = [
    ("ipv4", "arp_ignore"),
    ("ipv4", "forwarding"),
    ("ipv4", "proxy_arp"),
    ("ipv4", "rp_filter"),
    ("ipv4", "src_valid_mark"),
    ("ipv6", "accept_ra"),
];

/// The values, by their paths under `/proc/sys/net`. Those of a module that is not loaded are left out.
pub fn sysctls() -> io::Result<BTreeMap<String, i64>> {
    read_from(Path::new("/proc/sys/net")).map_err(cannot_read("the sysctls in /proc/sys/net"))
}

fn read_from(root: &Path) -> io::Result<BTreeMap<String, i64>> {
    // Every kernel has this folder. If it is hidden, a missing sysctl proves nothing.
    fs::read_dir(root.join("ipv4"))?;
    let mut paths = GENERAL.map(str::to_owned).to_vec();
    for (family, name) in PER_DEVICE {
        let Some(devices) = if_exists(fs::read_dir(root.join(family).join("conf")))? else { continue };
        for device in devices {
            paths.push(format!("{family}/conf/{}/{name}", device?.file_name().display()));
        }
    }
    let mut values = BTreeMap::new();
    for path in paths {
        if let Some(text) = if_exists(fs::read_to_string(root.join(&path)))? {
            values.insert(path, text.trim().parse().map_err(|_| unknown_format())?);
        }
    }
    Ok(values)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_missing_sysctl_is_left_out_but_an_unreadable_one_is_an_error() {
        let root = tempfile::tempdir().unwrap();
        assert!(read_from(root.path()).is_err(), "the whole tree is hidden");

        fs::create_dir_all(root.path().join("ipv4/conf/eth0")).unwrap();
        fs::write(root.path().join("ipv4/conf/eth0/rp_filter"), "2\n").unwrap();
        assert_eq!(read_from(root.path()).unwrap(), [("ipv4/conf/eth0/rp_filter".to_owned(), 2)].into());

        fs::create_dir(root.path().join("ipv4/ip_forward")).unwrap();
        assert_eq!(read_from(root.path()).unwrap_err().kind(), io::ErrorKind::IsADirectory);
    }
}
