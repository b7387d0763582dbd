//! Pod and Service names, from what the node itself holds. No API access is needed.

mod cni;
mod kubelet;
mod pods;
mod resolver;
mod services;

pub use cni::{RESULTS_FOLDER, ResultsVersion, Sandbox, sandboxes};
pub use kubelet::{LOGS_FOLDER, logged_pods, process_of};
pub use pods::{Neighbouring, identify};
pub use resolver::Resolver;
pub use services::services;
