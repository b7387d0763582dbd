//! The pod, and the few lines of shell that it runs. They need only `sh` and the tools of any busybox.

use std::time::Duration;

use k8s_openapi::{
    api::core::v1::{
        Container, EnvVar, HostPathVolumeSource, Pod, PodSpec, ResourceRequirements, SecurityContext, Toleration,
        Volume, VolumeMount,
    },
    apimachinery::pkg::api::resource::Quantity,
};
use kube::api::ObjectMeta;

pub const DEFAULT_IMAGE: &str = "busybox:1.37";
pub const CONTAINER: &str = "podpath";
pub const LABEL_KEY: &str = "app.kubernetes.io/managed-by";
pub const LABEL_VALUE: &str = "kubectl-podpath";

/// The container ends by itself about a minute after the last heartbeat. `$0` is the time until the first check.
const WATCHDOG_SCRIPT: &str = "trap exit TERM; sleep $0 & wait; while rm /tmp/alive; do sleep 30 & wait; done";

/// Its arguments are podpath's, and so are its input and output.
pub const RELAY_SCRIPT: &str = r#"exec /tmp/podpath "$@""#;

/// Each line on its input is a heartbeat.
pub const HEARTBEAT_SCRIPT: &str = "while read -r line; do : > /tmp/alive; done";

/// A URL's path can hold a secret. Arguments would put it in the API server's audit log.
pub const URL_PATH_VARIABLE: &str = "PODPATH_URL_PATH";

/// Its arguments are podpath's, and the first line on its input is [`URL_PATH_VARIABLE`]. Another line, or the end of
/// the input, stops podpath.
pub const RUN_SCRIPT: &str = r#"read -r PODPATH_URL_PATH; export PODPATH_URL_PATH
exec 3<&0
/tmp/podpath "$@" & traced=$!
{ read -r line; kill $traced; } <&3 >/dev/null 2>&1 & listener=$!
wait $traced; status=$?; kill $listener 2>/dev/null; exit $status"#;

/// Older API servers cannot pass the end of the input on, so its length is given.
pub fn upload_script(length: usize) -> String {
    format!("head -c {length} | gzip -d > /tmp/podpath && chmod 700 /tmp/podpath")
}

pub fn pod(name: &str, node: &str, image: &str, deadline: Duration, start_timeout: Duration) -> Pod {
    let first_check_seconds = start_timeout.as_secs() * 2 + 30;
    let quantity = |resource: &str, amount: &str| (resource.to_owned(), Quantity(amount.to_owned()));
    let container = Container {
        name: CONTAINER.into(),
        image: Some(image.into()),
        image_pull_policy: Some("IfNotPresent".into()),
        command: Some(vec!["sh".into(), "-c".into(), WATCHDOG_SCRIPT.into(), first_check_seconds.to_string()]),
        env: Some(vec![EnvVar { name: "NODE_NAME".into(), value: Some(node.into()), ..EnvVar::default() }]),
        security_context: Some(SecurityContext {
            privileged: Some(true),
            run_as_user: Some(0),
            ..SecurityContext::default()
        }),
        // It requests nothing, so that a full node takes it and evicts nobody.
        resources: Some(ResourceRequirements {
            requests: Some([quantity("cpu", "0"), quantity("memory", "0")].into()),
            limits: Some([quantity("memory", "1Gi")].into()),
            ..ResourceRequirements::default()
        }),
        volume_mounts: Some(vec![VolumeMount {
            name: "host".into(),
            mount_path: "/host".into(),
            read_only: Some(true),
            ..VolumeMount::default()
        }]),
        ..Container::default()
    };
    let host_root = HostPathVolumeSource { path: "/".into(), ..HostPathVolumeSource::default() };
    let spec = PodSpec {
        node_name: Some(node.into()),
        host_network: Some(true),
        host_pid: Some(true),
        tolerations: Some(vec![Toleration { operator: Some("Exists".into()), ..Toleration::default() }]),
        restart_policy: Some("Never".into()),
        active_deadline_seconds: deadline.as_secs().try_into().ok(),
        termination_grace_period_seconds: Some(1),
        automount_service_account_token: Some(false),
        enable_service_links: Some(false),
        containers: vec![container],
        volumes: Some(vec![Volume { name: "host".into(), host_path: Some(host_root), ..Volume::default() }]),
        ..PodSpec::default()
    };
    let labels = [(LABEL_KEY.to_owned(), LABEL_VALUE.to_owned())].into();
    let metadata = ObjectMeta { name: Some(name.into()), labels: Some(labels), ..ObjectMeta::default() };
    Pod { metadata, spec: Some(spec), status: None }
}
