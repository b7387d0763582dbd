//! The kubeconfig files that a node has, those with the most rights first.

use std::{io::Read, os::fd::IntoRawFd, path::Path};

use crate::kernel::Host;

const MAX_FILE_BYTES: u64 = 1 << 20;

/// Administrators' files, then kubelets': kubeadm, k3s, RKE2, k0s, MicroK8s, EKS, Bottlerocket and Talos.
const LAYOUTS: [&str; 13] = [
    "/etc/kubernetes/admin.conf",
    "/etc/rancher/k3s/k3s.yaml",
    "/etc/rancher/rke2/rke2.yaml",
    "/var/lib/k0s/pki/admin.conf",
    "/var/snap/microk8s/current/credentials/client.config",
    "/etc/kubernetes/kubelet.conf",
    "/var/lib/rancher/k3s/agent/kubelet.kubeconfig",
    "/var/lib/rancher/rke2/agent/kubelet.kubeconfig",
    "/var/lib/k0s/kubelet.conf",
    "/var/snap/microk8s/current/credentials/kubelet.config",
    "/var/lib/kubelet/kubeconfig",
    "/etc/kubernetes/kubelet/kubeconfig",
    "/etc/kubernetes/kubeconfig-kubelet",
];

pub struct KubeconfigFile {
    /// As the node sees it.
    pub path: &'static Path,
    pub text: String,
}

/// `~/.kube/config` is left alone, since on a node it is as likely another cluster's.
pub fn kubeconfigs(host: &Host) -> Vec<KubeconfigFile> {
    let read = |path: &'static Path| {
        let mut text = String::new();
        host.file(path).ok()?.take(MAX_FILE_BYTES).read_to_string(&mut text).ok()?;
        Some(KubeconfigFile { path, text })
    };
    LAYOUTS.into_iter().map(Path::new).filter_map(read).collect()
}

impl KubeconfigFile {
    /// Turns a path in this file, such as its key's, into one that podpath can open from inside a pod too.
    pub fn locate(&self, host: &Host, named: &str) -> Option<String> {
        // The descriptor stays open, and gives a path that has the node's links resolved.
        let file = host.file(&self.path.with_file_name("").join(named)).ok()?;
        Some(format!("/proc/self/fd/{}", file.into_raw_fd()))
    }
}
