//! Why a pod does not run, in words that say what to do.

use anyhow::{Result, anyhow, bail};
use k8s_openapi::api::core::v1::Pod;

use crate::api::explain;

pub enum Progress {
    /// No kubelet has reported on it.
    Unclaimed,
    Starting,
    Running,
}

pub fn explain_create(error: kube::Error, namespace: &str) -> anyhow::Error {
    match &error {
        kube::Error::Api(status) if status.message.contains("violates PodSecurity") => anyhow!(
            "Pod Security refuses privileged pods in the namespace {namespace}. Give --launch-namespace one that allows \
             them, as kube-system usually does"
        ),
        kube::Error::Api(status) if status.is_forbidden() && !status.message.contains("cannot create") => {
            anyhow!("the cluster refuses the pod: {}. --launch-namespace may help", status.message)
        }
        _ => explain(error),
    }
}

pub fn explain_exec(error: kube::Error) -> anyhow::Error {
    match &error {
        kube::Error::UpgradeConnection(kube::client::UpgradeConnectionError::ProtocolSwitch(code))
            if code.as_u16() == 403 =>
        {
            anyhow!("RBAC refuses pods/exec. deploy/plugin-rbac.yaml has the roles that the plugin needs")
        }
        kube::Error::UpgradeConnection(_) => {
            anyhow!("the API server cannot reach the node's kubelet to run a command ({error})")
        }
        _ => explain(error),
    }
}

/// Fails if the pod will never run.
pub fn progress(pod: &Pod, image: &str) -> Result<Progress> {
    let status = pod.status.clone().unwrap_or_default();
    let Some(state) = status.container_statuses.into_iter().flatten().find_map(|container| container.state) else {
        if status.phase.as_deref() == Some("Failed") {
            bail!(
                "the kubelet rejected the pod: {}. A node that is full or under pressure takes it with --priority-class \
                 system-node-critical, and may evict others for it",
                status.message.or(status.reason).unwrap_or_default().trim_end_matches(['.', ' '])
            );
        }
        return Ok(Progress::Unclaimed);
    };
    if let Some(ended) = state.terminated {
        bail!(
            "the container ended at once ({}). The image {image} must have a shell",
            ended.message.or(ended.reason).unwrap_or_default()
        );
    }
    let Some(waiting) = state.waiting else { return Ok(Progress::Running) };
    let (reason, message) = (waiting.reason.unwrap_or_default(), waiting.message.unwrap_or_default());
    match &*reason {
        "ErrImagePull" | "ImagePullBackOff" | "InvalidImageName" | "ErrImageNeverPull" => {
            bail!(
                "the node cannot pull {image} ({message:.200}). Give --image any that it can pull or already has, with a shell and gzip"
            )
        }
        _ if reason.contains("Error") => bail!("the container cannot start: {reason}, {message}"),
        _ => Ok(Progress::Starting),
    }
}
