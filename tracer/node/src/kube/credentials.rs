//! The credentials that a node has lying about, the most able first.

use std::{io::Read, os::fd::IntoRawFd, path::Path};

use kube::config::{Config, Kubeconfig};
use podpath_cluster::api::Credentials;

use crate::kernel::Host;

const MAX_FILE_BYTES: u64 = 1 << 20;

/// Administrators' files, then kubelets': kubeadm, k3s, MicroK8s, EKS, Bottlerocket and Talos.
const LAYOUTS: [&str; 9] = [
    "/etc/kubernetes/admin.conf",
    "/etc/rancher/k3s/k3s.yaml",
    "/var/snap/microk8s/current/credentials/client.config",
    "/etc/kubernetes/kubelet.conf",
    "/var/lib/rancher/k3s/agent/kubelet.kubeconfig",
    "/var/snap/microk8s/current/credentials/kubelet.config",
    "/var/lib/kubelet/kubeconfig",
    "/etc/kubernetes/kubelet/kubeconfig",
    "/etc/kubernetes/kubeconfig-kubelet",
];

/// `~/.kube/config` is left alone, since on a node it is as likely another cluster's.
pub fn credentials(host: &Host) -> Vec<Credentials> {
    let given = Kubeconfig::from_env().ok().flatten().map(Box::new).map(Credentials::File);
    let own = Config::incluster().ok().map(Box::new).map(Credentials::ServiceAccount);
    let on_node =
        LAYOUTS.into_iter().filter_map(|path| on_host(host, Path::new(path))).map(Box::new).map(Credentials::File);
    given.into_iter().chain(own).chain(on_node).collect()
}

/// Its paths and commands are the node's, which a pod has under `/host`.
fn on_host(host: &Host, path: &Path) -> Option<Kubeconfig> {
    let mut text = String::new();
    host.file(path).ok()?.take(MAX_FILE_BYTES).read_to_string(&mut text).ok()?;
    let mut file =
        Kubeconfig::from_yaml(&text).inspect_err(|_| log::debug!("{} is no kubeconfig", path.display())).ok()?;
    // The descriptor stays open, and gives a path that has the node's links resolved.
    let relocate = |named: &mut Option<String>| {
        let opened = named.as_ref().and_then(|named| host.file(&path.with_file_name("").join(named)).ok());
        *named = opened.map(|file| format!("/proc/self/fd/{}", file.into_raw_fd()));
    };
    file.clusters
        .iter_mut()
        .filter_map(|named| named.cluster.as_mut())
        .for_each(|cluster| relocate(&mut cluster.certificate_authority));
    for user in file.auth_infos.iter_mut().filter_map(|named| named.auth_info.as_mut()) {
        [&mut user.client_certificate, &mut user.client_key, &mut user.token_file].into_iter().for_each(relocate);
        if let Some(exec) = user.exec.as_mut().filter(|_| host.display("/") != "/") {
            let command = exec.command.replace("chroot".to_owned());
            exec.args = Some(
                [host.display("/")].into_iter().chain(command).chain(exec.args.take().into_iter().flatten()).collect(),
            );
        }
    }
    Some(file)
}
