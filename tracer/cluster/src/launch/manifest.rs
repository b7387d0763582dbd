//! The pod, and the few lines of shell that it runs. They need only `sh` and the tools of any busybox.

use k8s_openapi::{
    api::core::v1::{
        Capabilities, Container, EnvVar, HostPathVolumeSource, Pod, PodSpec, ResourceRequirements, SeccompProfile,
        SecurityContext, Toleration, Volume, VolumeMount,
    },
    apimachinery::pkg::api::resource::Quantity,
};
use kube::api::ObjectMeta;

use super::LaunchOptions;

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

/// Both at once, so that a node needs only one connection.
pub const CONVERSATION_SCRIPT: &str =
    r#"while read -r line; do : > /tmp/alive; printf '%s\n' "$line"; done | /tmp/podpath "$@""#;

/// Older API servers cannot pass the end of the input on, so its length is given.
pub fn upload_script(length: usize) -> String {
    format!("head -c {length} | gzip -d > /tmp/podpath && chmod 700 /tmp/podpath")
}

/// The privileged pod that podpath runs in. It has no name yet.
pub fn pod(node: &str, options: &LaunchOptions) -> Pod {
    let first_check_seconds = options.start_timeout.as_secs() * 2 + 30;
    let container = Container {
        command: Some(vec!["sh".into(), "-c".into(), WATCHDOG_SCRIPT.into(), first_check_seconds.to_string()]),
        env: Some(vec![EnvVar { name: "NODE_NAME".into(), value: Some(node.into()), ..EnvVar::default() }]),
        security_context: Some(SecurityContext {
            privileged: Some(true),
            run_as_user: Some(0),
            ..SecurityContext::default()
        }),
        volume_mounts: Some(vec![VolumeMount {
            name: "host".into(),
            mount_path: "/host".into(),
            read_only: Some(true),
            ..VolumeMount::default()
        }]),
        ..container(options, "1Gi")
    };
    let host_root = HostPathVolumeSource { path: "/".into(), ..HostPathVolumeSource::default() };
    with_label(PodSpec {
        host_network: Some(true),
        host_pid: Some(true),
        volumes: Some(vec![Volume { name: "host".into(), host_path: Some(host_root), ..Volume::default() }]),
        priority_class_name: options.priority_class.clone(),
        ..spec(node, options, container)
    })
}

/// A pod that only sleeps, and that the strictest Pod Security level admits.
pub fn test_pod(node: &str, options: &LaunchOptions) -> Pod {
    const NOBODY: i64 = 65534;
    let script = format!("trap exit TERM; sleep {} & wait", options.deadline.as_secs());
    let container = Container {
        command: Some(vec!["sh".into(), "-c".into(), script]),
        security_context: Some(SecurityContext {
            run_as_user: Some(NOBODY),
            run_as_non_root: Some(true),
            allow_privilege_escalation: Some(false),
            capabilities: Some(Capabilities { drop: Some(vec!["ALL".into()]), add: None }),
            seccomp_profile: Some(SeccompProfile { type_: "RuntimeDefault".into(), localhost_profile: None }),
            ..SecurityContext::default()
        }),
        ..container(options, "32Mi")
    };
    with_label(spec(node, options, container))
}

/// It requests nothing, so that it fits a node whose CPU and memory are all promised.
fn container(options: &LaunchOptions, memory_limit: &str) -> Container {
    let quantity = |resource: &str, amount: &str| (resource.to_owned(), Quantity(amount.to_owned()));
    Container {
        name: CONTAINER.into(),
        image: Some(options.image.clone()),
        image_pull_policy: Some("IfNotPresent".into()),
        resources: Some(ResourceRequirements {
            requests: Some([quantity("cpu", "0"), quantity("memory", "0")].into()),
            limits: Some([quantity("memory", memory_limit)].into()),
            ..ResourceRequirements::default()
        }),
        ..Container::default()
    }
}

fn spec(node: &str, options: &LaunchOptions, container: Container) -> PodSpec {
    PodSpec {
        node_name: Some(node.into()),
        tolerations: Some(vec![Toleration { operator: Some("Exists".into()), ..Toleration::default() }]),
        restart_policy: Some("Never".into()),
        active_deadline_seconds: options.deadline.as_secs().try_into().ok(),
        termination_grace_period_seconds: Some(1),
        automount_service_account_token: Some(false),
        enable_service_links: Some(false),
        containers: vec![container],
        ..PodSpec::default()
    }
}

fn with_label(spec: PodSpec) -> Pod {
    let labels = [(LABEL_KEY, LABEL_VALUE), ("sidecar.istio.io/inject", "false")];
    let labels = labels.map(|(key, value)| (key.to_owned(), value.to_owned())).into();
    // A mesh's proxy would take the tests of `check`.
    let annotations = [("linkerd.io/inject".to_owned(), "disabled".to_owned())].into();
    let metadata = ObjectMeta { labels: Some(labels), annotations: Some(annotations), ..ObjectMeta::default() };
    Pod { metadata, spec: Some(spec), status: None }
}
