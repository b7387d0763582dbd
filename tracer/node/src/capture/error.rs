//! Why tracing cannot start, in words that say what to do.

use std::{error::Error, io};

use aya::programs::ProgramError;

pub const BTF_PATH: &str = "/sys/kernel/btf/vmlinux";

#[derive(Debug, thiserror::Error)]
pub enum CaptureError {
    #[error(
        "tracing needs root. Run podpath with sudo, or in a privileged pod \
         (kubectl debug node/NODE -it --profile=sysadmin)"
    )]
    NoPrivilege,
    #[error(
        "this kernel has no BTF: {BTF_PATH} is missing. podpath needs Linux 5.10 or later built with \
         CONFIG_DEBUG_INFO_BTF; in a container, check that /sys is mounted"
    )]
    NoBtf,
    #[error("{BTF_PATH} is damaged or of an unknown format, so podpath cannot find the fields of the kernel's structs")]
    BadBtf,
    #[error("this kernel has no {0}. podpath needs Linux 5.10 or later; if this is one, please report it")]
    MissingField(&'static str),
    #[error(
        "kernel lockdown is in confidentiality mode, which forbids BPF tracing. Boot the node with \
         lockdown=integrity, which keeps Secure Boot's protection"
    )]
    Lockdown,
    #[error(
        "this kernel refused podpath's probes ({0}). Please report it, with `uname -r` and the output of --verbose"
    )]
    Refused(String),
}

impl CaptureError {
    /// Classifies an error from aya. The full text, which may be a verifier log, goes to `--verbose` only.
    pub(super) fn from_aya(error: &(dyn Error + 'static)) -> Self {
        log::debug!("{error}");
        if let Some(ProgramError::LoadError { verifier_log, .. }) = error.downcast_ref() {
            let log = verifier_log.to_string();
            // Lockdown hides these helpers. Inside a pod, the verifier's log is the only sign of it.
            let hidden = ["unknown func bpf_probe_read", "cannot use helper bpf_probe_read"];
            if hidden.iter().any(|message| log.contains(message)) {
                return Self::Lockdown;
            }
            if !log.trim().is_empty() {
                return Self::Refused("the verifier rejected one".to_owned());
            }
        }
        let cause = root_cause(error);
        match cause.downcast_ref::<io::Error>() {
            Some(io) if io.kind() == io::ErrorKind::PermissionDenied => Self::NoPrivilege,
            _ => Self::Refused(cause.to_string()),
        }
    }
}

pub(super) fn root_cause<'a>(error: &'a (dyn Error + 'static)) -> &'a (dyn Error + 'static) {
    std::iter::successors(Some(error), |&error| error.source()).last().unwrap_or(error)
}
