//! What podpath knows of the programs and devices that carry pod traffic. Several causes draw on each.

pub mod aws;
pub mod bridge;
pub mod calico;
pub mod cilium;
pub mod cni;
pub mod firewalld;
pub mod kube_proxy;
pub mod mesh;
pub mod policy;
pub mod tunnel;
pub mod ufw;
