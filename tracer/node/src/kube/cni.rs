//! The results that libcni caches for each pod's network. The CNI configuration in the same files is never kept.

use std::{
    ffi::OsString,
    io::Read,
    net::IpAddr,
    path::{Path, PathBuf},
    time::SystemTime,
};

use ipnet::IpNet;
use podpath_model::{AssignedAddress, Eni, ObjectName, TableId};
use serde::Deserialize;

use crate::kernel::Host;

pub const RESULTS_FOLDER: &str = "/var/lib/cni/results";
/// What container runtimes call a pod's interface on the pod network. Any other is on a second network.
const POD_INTERFACE: &str = "eth0";
/// A real result is a few kilobytes long.
const MAX_FILE_LENGTH: u64 = 4 << 20;

/// What the node's files say about one sandbox of a pod. The sandbox may no longer exist.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Sandbox {
    pub id: String,
    pub pod: Option<ObjectName>,
    pub pod_uid: Option<String>,
    pub netns: Option<PathBuf>,
    pub host_devices: Vec<String>,
    pub assigned: Vec<AssignedAddress>,
    pub eni: Option<Eni>,
}

/// The time, size and name of each result file, newest first. It changes whenever the results do.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct ResultsVersion(Vec<(Option<SystemTime>, u64, OsString)>);

impl ResultsVersion {
    pub fn read(host: &Host) -> Self {
        let files = host.list(&super::folder_on(host, RESULTS_FOLDER)).into_iter();
        let mut files: Vec<_> =
            files.map(|(name, metadata)| (metadata.modified().ok(), metadata.len(), name)).collect();
        files.sort_by(|a, b| b.cmp(a));
        Self(files)
    }
}

/// The sandboxes, newest first. A sandbox has a file for each network, loopback included, and these are merged.
pub fn sandboxes(host: &Host, version: &ResultsVersion) -> Vec<Sandbox> {
    let mut found: Vec<Sandbox> = Vec::new();
    let folder = super::folder_on(host, RESULTS_FOLDER);
    for (.., name) in &version.0 {
        let mut text = Vec::new();
        let file = host.file(&Path::new(&folder).join(name));
        let read = file.and_then(|file| file.take(MAX_FILE_LENGTH).read_to_end(&mut text));
        match read.and_then(|_| Ok(parse(&text)?)) {
            Err(error) => log::debug!("skipping the CNI result {}: {error}", name.display()),
            Ok(new) => match found.iter_mut().find(|known| known.id == new.id && known.pod == new.pod) {
                Some(known) => known.merge(new),
                None => found.push(new),
            },
        }
    }
    found
}

impl Sandbox {
    pub fn addresses(&self) -> impl Iterator<Item = IpAddr> {
        self.assigned.iter().map(|assigned| assigned.address.addr())
    }

    fn merge(&mut self, other: Self) {
        self.netns = self.netns.take().or(other.netns);
        self.eni = self.eni.or(other.eni);
        self.host_devices.extend(other.host_devices);
        self.assigned.extend(other.assigned);
    }
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct CacheFile {
    #[serde(default)]
    container_id: String,
    if_name: Option<String>,
    netns: Option<String>,
    cni_args: Option<Vec<(String, String)>>,
    result: Option<CniResult>,
}

#[derive(Default, Deserialize)]
struct CniResult {
    interfaces: Option<Vec<Interface>>,
    ips: Option<Vec<IpConfig>>,
}

#[derive(Default, Deserialize, PartialEq)]
#[serde(default)]
struct Interface {
    name: String,
    mac: String,
    sandbox: String,
}

#[derive(Deserialize)]
struct IpConfig {
    address: IpNet,
    gateway: Option<IpAddr>,
    /// A position among the interfaces. Some plugins write -1 for none.
    interface: Option<isize>,
}

fn parse(text: &[u8]) -> serde_json::Result<Sandbox> {
    let file: CacheFile = serde_json::from_slice(text)?;
    let arguments = file.cni_args.unwrap_or_default();
    let argument = |key| arguments.iter().find(|(found, _)| found == key).map(|(_, value)| value.clone());
    let result = file.result.unwrap_or_default();
    let interfaces = result.interfaces.unwrap_or_default();
    let inside = interfaces.iter().find(|interface| interface.sandbox.starts_with('/'));
    let eni = first_eni(&interfaces, inside);
    let eni_of = |ip: &IpConfig| match ip.interface.and_then(|position| interfaces.get(usize::try_from(position).ok()?))
    {
        Some(holder) if eni.is_some() && !holder.sandbox.is_empty() && Some(holder) != inside => holder.further_eni(),
        _ => eni,
    };
    let is_pod_network = file.if_name.is_none_or(|name| name == POD_INTERFACE);
    let ips = result.ips.into_iter().flatten().filter(|ip| is_pod_network && !ip.address.addr().is_loopback());
    Ok(Sandbox {
        id: file.container_id,
        pod: argument("K8S_POD_NAMESPACE")
            .zip(argument("K8S_POD_NAME"))
            .map(|(namespace, name)| ObjectName::new(namespace, name)),
        pod_uid: argument("K8S_POD_UID"),
        // libcni has recorded the path itself only since 1.2.
        netns: file
            .netns
            .filter(|path| !path.is_empty())
            .or(inside.map(|inside| inside.sandbox.clone()))
            .map(PathBuf::from),
        host_devices: interfaces
            .iter()
            .filter(|found| found.sandbox.is_empty())
            .map(|found| found.name.clone())
            .collect(),
        assigned: ips
            .map(|ip| AssignedAddress { address: ip.address, gateway: ip.gateway, eni: eni_of(&ip) })
            .collect(),
        eni,
    })
}

/// The AWS CNI adds a dummy interface whose `sandbox` is the device number of the pod's first ENI.
fn first_eni(interfaces: &[Interface], inside: Option<&Interface>) -> Option<Eni> {
    let mut dummies = interfaces.iter().filter(|interface| interface.name.starts_with("dummy"));
    let device_number: u32 = dummies.find_map(|interface| interface.sandbox.parse().ok())?;
    let usual = if device_number == 0 { TableId::MAIN } else { TableId(device_number.checked_add(1)?) };
    Some(Eni { device_number, table: inside.and_then(Interface::aws_table).unwrap_or(usual) })
}

impl Interface {
    /// Since v1.20 the AWS CNI gives each of a pod's interfaces its route table in place of a MAC. Up to v1.20.2 it
    /// wrote 1 for the main table.
    fn aws_table(&self) -> Option<TableId> {
        match self.mac.parse().ok()? {
            0 => None,
            1 => Some(TableId::MAIN),
            table => Some(TableId(table)),
        }
    }

    /// The result has no device number for a multi-NIC pod's further interfaces, so it is worked out from the table.
    fn further_eni(&self) -> Option<Eni> {
        /// On other network cards than the first, the table is this, plus 100 for each card, plus the device number.
        const FURTHER_CARDS: u32 = 10_000;
        let table = self.aws_table()?;
        let device_number = match table {
            TableId::MAIN => 0,
            TableId(number @ FURTHER_CARDS..) => number % 100,
            TableId(number) => number - 1,
        };
        Some(Eni { device_number, table })
    }
}

#[cfg(test)]
mod tests {
    use std::fs;

    use proptest::prelude::*;
    use serde_json::json;

    use super::*;

    fn aws_result(device_number: &str, pod_mac: &str) -> Vec<u8> {
        let interfaces = json!([
            {"name": "eni1"},
            {"name": "eth0", "mac": pod_mac, "sandbox": "/var/run/netns/cni-1"},
            {"name": "dummy1", "mac": "0", "sandbox": device_number},
        ]);
        let arguments = [["K8S_POD_NAME", "cart"], ["K8S_POD_NAMESPACE", "shop"]];
        let result = json!({"interfaces": interfaces, "ips": [{"address": "10.0.1.21/32"}]});
        json!({"containerId": "abc", "cniArgs": arguments, "result": result}).to_string().into_bytes()
    }

    #[test]
    fn finds_the_eni_table_in_old_and_new_aws_results() {
        let table = |number, mac| parse(&aws_result(number, mac)).unwrap().eni.map(|eni| eni.table.0);
        assert_eq!(table("0", ""), Some(254));
        assert_eq!(table("1", "02:00:00:00:00:01"), Some(2));
        assert_eq!(table("0", "1"), Some(254), "v1.20.0 to v1.20.2 write 1 for the main table");
        assert_eq!(table("1", "10101"), Some(10101));
        assert_eq!(table("", ""), None, "a pod with its own security groups has no device number");
    }

    #[test]
    fn each_address_of_a_multi_nic_pod_has_its_own_eni() {
        let interfaces = json!([
            {"name": "eni1"},
            {"name": "eth0", "mac": "2", "sandbox": "/var/run/netns/cni-1"},
            {"name": "eni2"},
            {"name": "mNicIf1", "mac": "10103", "sandbox": "/var/run/netns/cni-1"},
            {"name": "dummy1", "mac": "0", "sandbox": "1"},
        ]);
        let ips = json!([{"address": "10.0.1.21/32", "interface": 1}, {"address": "10.0.1.31/32", "interface": 3}]);
        let file = json!({"result": {"interfaces": interfaces, "ips": ips}});
        let sandbox = parse(file.to_string().as_bytes()).unwrap();
        let enis =
            [(1, 2), (3, 10103)].map(|(device_number, table)| Some(Eni { device_number, table: TableId(table) }));
        assert_eq!(Vec::from_iter(sandbox.assigned.iter().map(|assigned| assigned.eni)), enis);
        assert_eq!(sandbox.eni, enis[0]);
    }

    #[test]
    fn merges_a_sandboxs_networks_and_skips_what_is_not_a_result() {
        let root = tempfile::tempdir().unwrap();
        let folder = root.path().join(&RESULTS_FOLDER[1..]);
        fs::create_dir_all(folder.join("a-folder")).unwrap();
        let loopback = json!({
            "containerId": "abc",
            "cniArgs": [["K8S_POD_NAME", "cart"], ["K8S_POD_NAMESPACE", "shop"]],
            "result": {"ips": [{"address": "127.0.0.1/8"}]},
        });
        fs::write(folder.join("aws-cni-abc-eth0"), aws_result("1", "")).unwrap();
        fs::write(folder.join("cni-loopback-abc-lo"), loopback.to_string()).unwrap();
        let mut second_network = loopback;
        second_network["ifName"] = json!("net1");
        second_network["result"] = json!({"ips": [{"address": "192.168.7.2/24", "interface": -1}]});
        fs::write(folder.join("storage-abc-net1"), second_network.to_string()).unwrap();
        fs::write(folder.join("half-written"), "{\"kind\":").unwrap();

        let host = Host::open(Some(root.path())).unwrap();
        let [sandbox] = &sandboxes(&host, &ResultsVersion::read(&host))[..] else { panic!("not one sandbox") };
        assert_eq!(sandbox.pod, Some(ObjectName::new("shop", "cart")));
        assert_eq!(sandbox.netns.as_deref(), Some(Path::new("/var/run/netns/cni-1")));
        assert_eq!(sandbox.host_devices, ["eni1"]);
        assert_eq!(Vec::from_iter(sandbox.addresses()), [IpAddr::from([10, 0, 1, 21])]);
    }

    proptest! {
        #![proptest_config(podpath_model::seeded!())]

        #[test]
        fn any_device_number_is_read_or_ignored(number in "[0-9]{1,12}|\\PC{0,6}") {
            let eni = parse(&aws_result(&number, "")).unwrap().eni;
            prop_assert!(eni.is_none_or(|eni| number.parse() == Ok(eni.device_number)));
        }
    }
}
