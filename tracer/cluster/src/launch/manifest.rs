//! The pod, and the few lines of shell that it runs. They need only `sh` and the tools of any busybox.

use std::time::Duration;

use k8s_openapi::api::core::v1::Pod;
use serde_json::json;

pub const DEFAULT_IMAGE: &str = "busybox:1.37";
pub const LABEL: (&str, &str) = ("app.kubernetes.io/managed-by", "kubectl-podpath");

/// The container ends by itself about a minute after the laptop last touched that file. `$0` is the first wait.
const WATCHDOG: &str = "trap exit TERM; sleep $0 & wait; while rm /tmp/alive; do sleep 30 & wait; done";

/// Its arguments are podpath's. Each line on its input is a sign of life, and `stop` or the end stops podpath.
pub const RUN_SCRIPT: &str = r#"exec 3<&0
/tmp/podpath "$@" & traced=$!
{ while : > /tmp/alive; read -r line && [ "$line" != stop ]; do :; done; kill $traced; } <&3 >/dev/null 2>&1 & listener=$!
wait $traced; status=$?; kill $listener 2>/dev/null; exit $status"#;

/// Older API servers cannot pass the end of the input on, so its length is given.
pub fn receive_script(length: usize) -> String {
    format!(
        "{{ while : > /tmp/alive; do sleep 5; done; }} </dev/null >/dev/null 2>&1 & alive=$!
head -c {length} | gzip -d > /tmp/podpath && chmod 700 /tmp/podpath; status=$?; kill $alive; exit $status"
    )
}

pub fn pod(name: &str, node: &str, image: &str, deadline: Duration, patience: Duration) -> Pod {
    let container = json!({
        "name": "podpath",
        "image": image,
        "imagePullPolicy": "IfNotPresent",
        "command": ["sh", "-c", WATCHDOG, (patience.as_secs() * 2 + 30).to_string()],
        "env": [{"name": "NODE_NAME", "value": node}],
        "securityContext": {"privileged": true, "runAsUser": 0},
        // It asks for nothing, so that a full node takes it and evicts nobody.
        "resources": {"requests": {"cpu": "0", "memory": "0"}, "limits": {"memory": "1Gi"}},
        "volumeMounts": [{"name": "host", "mountPath": "/host", "readOnly": true}],
    });
    let pod = json!({
        "metadata": {"name": name, "labels": {LABEL.0: LABEL.1}},
        "spec": {
            "nodeName": node,
            "hostNetwork": true,
            "hostPID": true,
            "tolerations": [{"operator": "Exists"}],
            "restartPolicy": "Never",
            "activeDeadlineSeconds": deadline.as_secs(),
            "terminationGracePeriodSeconds": 1,
            "automountServiceAccountToken": false,
            "enableServiceLinks": false,
            "containers": [container],
            "volumes": [{"name": "host", "hostPath": {"path": "/"}}],
        },
    });
    serde_json::from_value(pod).expect("it is a pod")
}
