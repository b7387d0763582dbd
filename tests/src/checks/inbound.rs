//! Connections from the real API server and from a laptop, under the real kube-proxy. The mock only plays the kubelets.

use std::process::{Command, Stdio};

use anyhow::{Result, ensure};
use serde_json::{Value, json};

use super::{
    api, expect, must_contain,
    plugin_runs::{self, LAPTOP},
};
use crate::{
    fixtures,
    kubernetes::{self, Mode, WORK, create, kubectl, node, object, service},
    lab::Lab,
    mock_api::MockApi,
    namespace::Namespace,
    podpath::{self, Tracer, eventually},
    process::Process,
    recordings,
    traffic::Traffic,
};

/// Two CAs of one name, the first one again as expired, and the webhook's certificates.
const CERTIFICATES: &str = "
    key='-newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes'
    for ca in ca other; do openssl req -x509 $key -keyout $ca.key -out $ca.pem -subj /CN=lab -days 2; done
    openssl x509 -in ca.pem -signkey ca.key -days 0 -out old.pem
    openssl req $key -keyout hook.key -out hook.csr -subj /CN=hook
    sign() { echo subjectAltName=DNS:$3 | openssl x509 -req -in hook.csr -CA ca.pem -CAkey ca.key -extfile /dev/stdin -days $2 -out $1.pem; }
    sign good 1 hook.shop.svc; sign expired 0 hook.shop.svc; sign misnamed 1 hook.blog.svc";

/// The answer, which its recording must give too.
fn why(mock: &MockApi, arguments: &str, expected: Value) -> Result<()> {
    let path = recordings::new_path();
    let answer = plugin_runs::run(mock, &format!("why {arguments} -o json -o {}", path.display()))?.finding()?;
    expect(&answer, expected)?;
    recordings::must_replay(&path, std::slice::from_ref(&answer))?;
    let is_new_cause = ["nothing-arrived", "webhook-certificate"].iter().any(|cause| answer["cause"] == *cause);
    if is_new_cause { fixtures::keep("why", &[&path]) } else { Ok(()) }
}

/// Runs `work` while a security group between the machines drops these packets.
fn blocking(packets: &str, work: impl FnOnce() -> Result<()>) -> Result<()> {
    let chain = "add table bridge group; add chain bridge group forward { type filter hook forward priority 0; }";
    Namespace("fabric").shell(&format!("nft '{chain}; add rule bridge group forward {packets} drop'"))?;
    work()?;
    Namespace("fabric").shell("nft delete table bridge group").map(drop)
}

pub fn from_beyond_the_nodes() -> Result<()> {
    let _lab = Lab::build("vxlan")?;
    let _cluster = Mode::IptablesNft.start_cluster()?;
    Namespace("n1").shell(&format!("cd {WORK}; {CERTIFICATES}"))?;
    create("default", [object("v1", "Namespace", "shop", json!({})), node(2)])?;
    api::add_pod("web", "n1", Some("10.244.1.6"), true)?;
    api::add_pod("orders-7d9f", "n2", Some("10.244.2.7"), true)?;
    let on_n2 = [("10.244.2.7", "n2")];
    let [hook, mut slice] = service("hook", 30, json!({"ports": [{"name": "http", "port": 443}]}), &on_n2);
    slice["ports"][0]["port"] = 9443.into();
    let ports = json!([{"name": "http", "port": 80, "nodePort": 30081}]);
    let local =
        service("edge", 31, json!({"type": "NodePort", "externalTrafficPolicy": "Local", "ports": ports}), &on_n2);
    create("shop", local.into_iter().chain([hook, slice]))?;

    Namespace(LAPTOP).create()?;
    Namespace("fabric").shell(&format!("ip link add laptop master switch up type veth peer eth0 netns {LAPTOP}"))?;
    Namespace(LAPTOP).shell(
        "ip link set lo up; ip link set eth0 up; ip address add 192.168.50.9/24 dev eth0; ip route add 192.0.2.10 via 192.168.50.1",
    )?;
    let _proxy = kubernetes::start_plain_proxy()?;
    let mock = MockApi::start(LAPTOP, Vec::new())?;
    mock.state().has_real_server = true;

    from_here(&mock)?;
    rules_for_outside(&mock)?;
    from_api_server(&mock)
}

fn from_here(mock: &MockApi) -> Result<()> {
    let delivered = |destination| json!({"verdict": "delivered", "source": "from:here", "destination": destination, "hops": [{"step": "dnat"}]});
    why(mock, "from:here default/web:30080", delivered("default/web:30080"))?;
    // The Service's own port stands for its load balancer.
    why(mock, "from:here web", delivered("default/web:80"))?;
    plugin_runs::run(mock, "why from:here orders")?.must_complain(&["no NodePort or load balancer"])?;

    blocking("tcp dport 30080", || {
        let live = Tracer::start("n1", "tcp port 30080")?;
        let rule = "TCP port 30080 from this machine (192.168.50.9, or the address that NAT gives it) to 192.168.50.1";
        let lost = json!({"verdict": "lost", "cause": "nothing-arrived", "confidence": "inferred", "fix": [rule]});
        why(mock, "from:here 192.168.50.1:30080 --timeout 1", lost)?;
        expect(
            &json!(live.finish()?),
            json!([{"verdict": "unknown", "cause": "nothing-arrived", "fix": ["TCP port 30080"]}]),
        )
    })
}

fn rules_for_outside(mock: &MockApi) -> Result<()> {
    let from_node: Traffic = "n1 tcp 192.168.50.1:30081".parse()?;
    eventually("kube-proxy's rules", || Ok(from_node.works_now()))?;
    why(mock, "from:here 192.168.50.1:30081 --timeout 1", json!({"cause": "service-without-local-endpoints"}))?;
    // The node goes by its rules, and the plugin by the API.
    let warned = json!({"verdict": "delivered", "summary": ["outside", "`externalTrafficPolicy: Local`", "drops"]});
    expect(&podpath::why("n1", "node 192.168.50.1:30081")?, warned.clone())?;
    why(mock, "node/n1 shop/edge:30081", warned)?;
    expect(&podpath::why("n1", "node 192.168.50.1:30080")?, json!({"verdict": "delivered", "never": ["outside"]}))?;

    let ranges = json!({"spec": {"loadBalancerSourceRanges": ["192.168.50.1/32"]}});
    kubectl(&format!("patch service web --type merge --patch {ranges}"), "")?;
    let from_laptop: Traffic = "laptop tcp 192.0.2.10:80".parse()?;
    eventually("kube-proxy's rules", || Ok(!from_laptop.works_now()))?;
    expect(
        &podpath::why("n1", "node 192.0.2.10:80")?,
        json!({"verdict": "delivered", "summary": ["loadBalancerSourceRanges"]}),
    )
}

fn serve_webhook(certificate: &str) -> Result<Process> {
    let arguments = format!("s_server -www -accept 9443 -key hook.key -cert {certificate}.pem");
    let mut command = Command::new("openssl");
    command.args(arguments.split(' ')).current_dir(WORK).stdout(Stdio::null()).stderr(Stdio::null());
    let server = Process::start("orders", &mut command)?;
    eventually("the webhook", || Ok(Namespace("orders").shell("ss -tln")?.contains(":9443")))?;
    Ok(server)
}

/// The API server calls it for each new ConfigMap with the label `checked`.
fn configure_webhook(authority: &str) -> Result<()> {
    let bundle = Namespace("n1").shell(&format!("base64 -w0 {WORK}/{authority}.pem"))?;
    let webhook = json!({
        "name": "hook.lab.test",
        "clientConfig": {"service": {"namespace": "shop", "name": "hook"}, "caBundle": bundle.trim()},
        "rules": [{"apiGroups": [""], "apiVersions": ["v1"], "operations": ["CREATE"], "resources": ["configmaps"]}],
        "objectSelector": {"matchLabels": {"checked": "yes"}},
        "admissionReviewVersions": ["v1"],
        "sideEffects": "None",
        "timeoutSeconds": 2,
    });
    let configuration = object(
        "admissionregistration.k8s.io/v1",
        "ValidatingWebhookConfiguration",
        "guard",
        json!({"webhooks": [webhook]}),
    );
    kubectl("apply --validate=false -f -", &configuration.to_string()).map(drop)
}

fn from_api_server(mock: &MockApi) -> Result<()> {
    let ask = "from:apiserver shop/hook";
    configure_webhook("ca")?;
    why(mock, ask, json!({"verdict": "refused", "cause": "nothing-listens", "source": "from:apiserver"}))?;

    let server = serve_webhook("good")?;
    let sent = ["GET /podpath-probe", "HTTP 200", "`caBundle` of guard"];
    why(
        mock,
        ask,
        json!({"verdict": "delivered", "destination": "shop/hook:443", "summary": sent, "hops": [{"to": "n2"}]}),
    )?;
    blocking("udp dport 8472", || {
        // On a managed cluster the API server is on no node that can be traced.
        let rule = "TCP port 9443 from the control plane (192.168.50.1) to 10.244.2.7";
        why(
            mock,
            &format!("{ask} --node n2 --timeout 1"),
            json!({"verdict": "lost", "cause": "nothing-arrived", "fix": [rule]}),
        )
    })?;
    drop(server);

    // Each with the words by which the API server itself refuses it.
    let cases = [
        ("good", "other", "unknown-issuer", "unknown authority"),
        ("good", "old", "issuer-expired", "has expired"),
        ("expired", "ca", "expired", "has expired"),
        ("misnamed", "ca", "wrong-name", "not hook.shop.svc"),
    ];
    for (certificate, authority, flaw, refusal) in cases {
        let _server = serve_webhook(certificate)?;
        configure_webhook(authority)?;
        let checked = object("v1", "ConfigMap", "trial", json!({"metadata": {"labels": {"checked": "yes"}}}));
        eventually(refusal, || {
            Ok(create("shop", [checked.clone()]).is_err_and(|error| format!("{error:#}").contains(refusal)))
        })?;
        let refused = json!({"verdict": "refused", "cause": "webhook-certificate", "culprit": {"flaw": flaw}});
        why(mock, &format!("{ask} --node n2"), refused)?;
    }

    let outcome = plugin_runs::run(mock, "why from:apiserver default/empty -o json")?;
    must_contain(&outcome.stderr, &["no ready endpoint"])?;
    ensure!(outcome.finding()?["cause"] == "service-without-endpoints", "{outcome:#?}");
    Ok(())
}
