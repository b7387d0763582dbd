//! What the kubelet leaves on disk about pods that have no CNI result: those on the host network, and those whose
//! network was never set up.

use std::{fs, path::PathBuf};

use super::Sandbox;
use crate::{node::Host, trace::ObjectName};

pub const LOGS_FOLDER: &str = "/var/log/pods";

/// A pod for each folder named `NAMESPACE_NAME_UID`, newest first.
pub fn logged_pods(host: &Host) -> Vec<Sandbox> {
    let mut folders = host.list(LOGS_FOLDER);
    folders.sort_by_key(|(_, about)| std::cmp::Reverse(about.modified().ok()));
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

/// The `/proc` folder of a process in the pod's cgroup.
pub fn process_of(host: &Host, pod_uid: &str) -> Option<PathBuf> {
    // The systemd cgroup driver writes the dashes as underscores.
    let spellings = [format!("pod{pod_uid}/"), format!("pod{}.slice/", pod_uid.replace('-', "_"))];
    host.processes().find(|process| {
        let cgroups = fs::read_to_string(process.join("cgroup")).unwrap_or_default();
        // CRI-O keeps its monitor in the pod's cgroup and the node's network namespace.
        spellings.iter().any(|spelling| cgroups.contains(spelling)) && !cgroups.contains("conmon")
    })
}
