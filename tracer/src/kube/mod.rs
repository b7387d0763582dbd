//! Pod and Service names, from what the node itself holds and from the API; and starting podpath on other nodes.

pub mod api;
mod cgroups;
mod cni;
mod kubelet;
pub mod launch;
mod pods;
mod resolver;
mod services;

pub use cgroups::Cgroups;
pub use cni::{RESULTS_FOLDER, ResultsVersion, Sandbox, sandboxes};
pub use kubelet::{LOGS_FOLDER, logged_pods, pods_by_namespace, process_of};
pub use pods::{Neighbouring, identify};
pub use resolver::Resolver;
pub use services::services;
