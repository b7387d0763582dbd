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
