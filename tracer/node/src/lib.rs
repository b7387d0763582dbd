//! Everything that needs Linux: the BPF programs, the kernel's state, the runtime's files, and probing from a pod.

pub mod capture;
pub mod kernel;
pub mod kube;
pub mod live;
pub mod probe;
pub mod tester;
