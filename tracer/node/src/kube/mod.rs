//! Pod and Service names, from what the node itself holds.

mod cgroups;
mod cni;
mod credentials;
mod kubelet;
mod pods;
mod resolver;
mod services;

pub use cgroups::{CgroupId, Cgroups};
pub use cni::{RESULTS_FOLDER, ResultsVersion, Sandbox, sandboxes};
pub use credentials::{KubeconfigFile, kubeconfigs};
pub use kubelet::{LOGS_FOLDER, logged_pods, pods_by_namespace, process_of};
pub use pods::{Candidate, identify, is_on_container_bridge};
pub use resolver::Resolver;
pub use services::services;

use crate::kernel::Host;

/// A strictly confined MicroK8s has the kubelet's and the CNI's folders below its own.
fn folder_on(host: &Host, usual: &str) -> String {
    let confined = format!("/var/snap/microk8s/common{usual}");
    if host.list(&confined).is_empty() { usual.to_owned() } else { confined }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_confined_microk8s_has_its_pods_named() {
        let root = tempfile::tempdir().unwrap();
        std::fs::create_dir_all(root.path().join("var/snap/microk8s/common/var/log/pods/shop_cart_12ab")).unwrap();
        let pods = logged_pods(&Host::open(Some(root.path())).unwrap());
        assert_eq!(pods[0].pod.as_ref().unwrap().to_string(), "shop/cart");
    }
}
