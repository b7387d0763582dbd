//! What the kubelet leaves on disk about pods that have no CNI result: those on the host network, and those whose
//! network was never set up.

use std::{
    fs,
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
};

use podpath_model::{NetnsId, ObjectName};

use super::Sandbox;
use crate::kernel::Host;

pub const LOGS_FOLDER: &str = "/var/log/pods";

/// A pod for each folder named `NAMESPACE_NAME_UID`, newest first.
pub fn logged_pods(host: &Host) -> Vec<Sandbox> {
    let mut folders = host.list(&super::folder_on(host, LOGS_FOLDER));
    folders.sort_by_key(|(_, metadata)| std::cmp::Reverse(metadata.modified().ok()));
    let pod = |folder: &str| match folder.split('_').collect::<Vec<_>>()[..] {
        [namespace, name, uid] if !uid.is_empty() => Some(Sandbox {
            pod: Some(ObjectName::new(namespace, name)),
            pod_uid: Some(uid.to_owned()),
            ..Sandbox::default()
        }),
        _ => None,
    };
    folders.iter().filter_map(|(folder, _)| pod(folder.to_str()?)).collect()
}

/// The uid of the pod that a container's cgroup belongs to.
pub(super) fn uid_in(cgroup: &str) -> Option<String> {
    // CRI-O's monitor process is in the pod's cgroup, but in the node's network namespace.
    if cgroup.contains("conmon") {
        return None;
    }
    // The systemd cgroup driver writes `kubepods-QOS-podUID.slice`, with the uid's dashes as underscores.
    cgroup.rsplit('/').skip(1).find_map(|part| match part.strip_suffix(".slice") {
        Some(slice) => Some(slice.rsplit_once("-pod")?.1.replace('_', "-")),
        None => Some(part.strip_prefix("pod")?.to_owned()),
    })
}

pub fn pod_uid(process: &Path) -> Option<String> {
    uid_in(&fs::read_to_string(process.join("cgroup")).ok()?)
}

/// The `/proc` folder of a process in the pod's cgroup.
pub fn process_of(host: &Host, uid: &str) -> Option<PathBuf> {
    host.processes().find(|process| pod_uid(process).as_deref() == Some(uid))
}

/// The pods that have a process in one of these namespaces.
pub fn pods_by_namespace(host: &Host, wanted: &[NetnsId]) -> Vec<(Sandbox, NetnsId)> {
    let logged = logged_pods(host);
    let identify = |process: PathBuf| {
        let netns = Some(NetnsId(fs::metadata(process.join("ns/net")).ok()?.ino() as u32))
            .filter(|netns| wanted.contains(netns))?;
        let uid = pod_uid(&process);
        Some((logged.iter().find(|pod| pod.pod_uid == uid)?.clone(), netns))
    };
    if logged.is_empty() { Vec::new() } else { host.processes().filter_map(identify).collect() }
}
