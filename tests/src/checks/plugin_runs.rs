//! The plugin's commands from end to end, with the mock API server. The plugin runs in a namespace called `laptop`.

use std::{
    fs,
    io::{BufRead, BufReader},
    net::TcpListener,
    path::Path,
    process::Stdio,
    thread,
    time::{Duration, SystemTime},
};

use anyhow::{Context, Result, ensure};
use serde_json::{Value, json};

use super::{expect, must_contain};
use crate::{
    kubernetes::{node, object, service},
    lab::Lab,
    mock_api::{self, MockApi, plugin},
    namespace::Namespace,
    podpath::{self, Outcome, Tracer, eventually},
    recordings,
    tmux::Tmux,
    traffic::Traffic,
};

pub const LAPTOP: &str = "laptop";
const CART_TO_ORDERS: &str = "cart tcp 10.96.0.20:80";

fn in_shop(mut object: Value) -> Value {
    object["metadata"]["namespace"] = "shop".into();
    object
}

fn pod(name: &str, app: &str, node: &str, address: &str) -> Value {
    let status = json!({"phase": "Running", "podIPs": [{"ip": address}]});
    let rest = json!({"metadata": {"labels": {"app": app}}, "spec": {"nodeName": node}, "status": status});
    in_shop(object("v1", "Pod", name, rest))
}

/// With the fields that a real API server would fill in.
fn shop_service(name: &str, host: u8, backends: &[(&str, &str)]) -> [Value; 2] {
    let ports = json!([{"name": "http", "port": 80, "protocol": "TCP"}]);
    service(name, host, json!({"clusterIPs": [format!("10.96.0.{host}")], "ports": ports}), backends).map(in_shop)
}

/// The VXLAN lab, as the API server would list it.
pub fn lab_objects() -> Vec<Value> {
    let selector = json!({"spec": {"selector": {"matchLabels": {"app": "cart"}}}});
    let mut objects = vec![
        node(1),
        node(2),
        pod("cart", "cart", "n1", "10.244.1.5"),
        pod("orders-7d9f", "orders", "n2", "10.244.2.7"),
        in_shop(object("apps/v1", "Deployment", "cart", selector)),
    ];
    objects.extend(shop_service("orders", 20, &[("10.244.2.7", "n2")]));
    objects
}

pub fn start_on_laptop(objects: Vec<Value>) -> Result<MockApi> {
    Namespace(LAPTOP).create()?;
    Namespace(LAPTOP).shell("ip link set lo up")?;
    MockApi::start(LAPTOP, objects)
}

pub fn run(api: &MockApi, arguments: &str) -> Result<Outcome> {
    let outcome = podpath::run(LAPTOP, &mut plugin(arguments))?;
    ensure!(api.state().pods.is_empty(), "its pods remain: {outcome:#?}");
    Ok(outcome)
}

/// Makes n2 drop the connections to the Service, and returns the finding that this should give.
fn block_on_n2() -> Result<Value> {
    Namespace("n2").shell("iptables-nft -A FORWARD -p tcp --dport 8080 -m comment --comment audit -j DROP")?;
    Ok(json!({"cause": "firewall-rule", "node": "n2", "source": "shop/cart", "destination": "shop/orders:80"}))
}

pub fn why() -> Result<()> {
    let _lab = Lab::build("vxlan")?;
    let api = start_on_laptop(lab_objects())?;
    let hops = json!([{"name": "shop/cart"}, {"step": "network", "to": "n2"}, {"name": "shop/orders-7d9f"}]);
    expect(
        &run(&api, "why deploy/cart svc/orders -n shop --format json")?.finding()?,
        json!({"verdict": "delivered", "destination": "shop/orders:80", "hops": hops}),
    )?;
    for source in ["node/n1", "192.168.50.1"] {
        let answer = run(&api, &format!("why {source} pod/shop/orders:8080 --format json"))?.finding()?;
        expect(&answer, json!({"verdict": "delivered", "source": "n1"}))?;
    }

    let expected = block_on_n2()?;
    let path = recordings::new_path();
    let answer = run(&api, &format!("why shop/cart shop/orders --format json -o {}", path.display()))?.finding()?;
    expect(&answer, expected)?;
    recordings::must_replay(&path, &[answer])?;

    // The pod's own node still answers when the other cannot be traced.
    api.state().stalled_nodes.insert("n2".to_owned());
    let outcome = run(&api, "why shop/cart shop/orders --start-timeout 3 --timeout 1 --format json")?;
    must_contain(&outcome.stderr, &["going on without n2", "never answered"])?;
    expect(&outcome.finding()?, json!({"verdict": "lost", "node": "n1"}))
}

/// The server's node echoes the full-size test, so a black hole in that direction alone is found.
pub fn why_way_back() -> Result<()> {
    let _lab = Lab::build("vxlan")?;
    let api = start_on_laptop(lab_objects())?;
    let why = || run(&api, "why shop/cart shop/orders --format json")?.finding();
    Namespace("n1").shell(
        "nft add table netdev narrow
        nft add chain netdev narrow in '{ type filter hook ingress device eth0 priority 0; }'
        nft add rule netdev narrow in meta length gt 1300 drop",
    )?;
    "cart tcp-bulk 10.96.0.20:80".parse::<Traffic>()?.must_fail()?;
    // A busy machine can make the echoes come too late, and the way back is then left untested.
    let mut finding = Value::Null;
    let mut until_tested = || {
        eventually("an echo", || {
            finding = why()?;
            Ok(!finding["full_size"]["way_back"].is_null())
        })
        .map(|()| finding.clone())
    };
    expect(
        &until_tested()?,
        json!({"cause": "firewall-rule", "node": "n1", "full_size": {"result": "passed", "way_back": "lost"}}),
    )?;
    Namespace("n1").shell("nft delete table netdev narrow")?;
    expect(&until_tested()?, json!({"verdict": "delivered", "summary": ["there and back"]}))?;
    Namespace("fabric").shell(
        "nft add table bridge narrow
        nft add chain bridge narrow on '{ type filter hook forward priority 0; }'
        nft add rule bridge narrow on ip saddr 192.168.50.2 meta length gt 1300 drop",
    )?;
    expect(&until_tested()?, json!({"cause": "mtu-black-hole", "summary": ["On the way back"]}))
}

/// The server's pod, on the other node, redirects to a proxy. A URL's path reaches the node, and not by its arguments.
pub fn why_sidecar() -> Result<()> {
    let _lab = Lab::build("vxlan")?;
    let api = start_on_laptop(lab_objects())?;
    let listener = Namespace("orders").enter(|| Ok(TcpListener::bind("0.0.0.0:15006")?))?;
    Namespace("orders").shell("iptables-nft -t nat -A PREROUTING -p tcp -j REDIRECT --to-ports 15006")?;
    let proxy = json!({"place": "shop/orders-7d9f", "is_inbound": true});
    let finding = run(&api, "why shop/cart shop/orders --format json")?.finding()?;
    expect(&finding, json!({"verdict": "unknown", "cause": "sidecar-redirect", "culprit": proxy}))?;

    let first_line = thread::spawn(move || {
        let mut requests =
            listener.incoming().map_while(Result::ok).filter_map(|stream| BufReader::new(stream).lines().next());
        requests.next()
    });
    let finding = run(&api, "why shop/cart http://10.96.0.20/a?b=c --format json")?.finding()?;
    expect(&finding, json!({"verdict": "refused", "cause": "sidecar-redirect", "culprit": proxy}))?;
    let first_line = first_line.join().ok().flatten().context("no request came")??;
    ensure!(first_line == "GET /a?b=c HTTP/1.1", "{first_line}");
    Ok(())
}

/// Each form of POD that only one side can resolve is refused on the other, with what to do.
pub fn forms_of_pod() -> Result<()> {
    let _lab = Lab::build("vxlan")?;
    let api = start_on_laptop(lab_objects())?;
    run(&api, "why node shop/orders")?.must_complain(&["say which node", "node/NAME"])?;
    run(&api, "why netns:cart shop/orders")?.must_complain(&["netns:cart", "on that node"])?;
    run(&api, "--pod pid:1")?.must_complain(&["pid:1", "on that node"])?;
    run(&api, "why node/n9 shop/orders")?.must_complain(&["no node called n9"])?;
    run(&api, "why shop/cart shop/mail:25")?.must_complain(&["the cluster has no Service shop/mail", "context"])?;

    let on_node = |arguments| podpath::run("n1", &mut podpath::command("n1", arguments));
    on_node("why deploy/cart shop/orders")?.must_complain(&["only `kubectl podpath`", "Deployment"])?;
    on_node("why node/n2 shop/orders")?.must_complain(&["this node is n1", "on n2"])?;
    expect(&podpath::why("n1", "node/n1 shop/orders")?, json!({"verdict": "delivered", "source": "n1"}))?;
    expect(&podpath::why("n1", "-n shop pod/cart svc/orders")?, json!({"verdict": "delivered", "source": "shop/cart"}))
}

pub fn record() -> Result<()> {
    let _lab = Lab::build("vxlan")?;
    let api = start_on_laptop(lab_objects())?;
    let expected = block_on_n2()?;
    let path = recordings::new_path();
    let mut tracer = Tracer::spawn(LAPTOP, plugin("record -n shop --format json -o").arg(&path))?;
    CART_TO_ORDERS.parse::<Traffic>()?.must_fail()?;
    tracer.await_finding(&expected)?;
    tracer.finish()?;
    ensure!(api.state().pods.is_empty(), "its pods remain");
    let recordings = json!([{"node": "n1", "ending": "whole"}, {"node": "n2", "ending": "whole"}]);
    expect(&recordings::report(&[&path])?, json!({"findings": [expected], "recordings": recordings}))?;

    // A trace ends with an error when its last node does.
    let tracer = Tracer::spawn(LAPTOP, &mut plugin("--pod node/n1 --format json"))?;
    api.state().pods.clear();
    let (status, notices) = tracer.await_end()?;
    ensure!(status == Some(2), "it ended with {status:?}: {notices}");
    must_contain(&notices, &["n1 has stopped", "n2 has stopped"])
}

pub fn doctor() -> Result<()> {
    let _lab = Lab::build("vxlan")?;
    let api = start_on_laptop([lab_objects(), vec![node(3)]].concat())?;
    api.state().stalled_nodes.insert("n3".to_owned());
    Namespace("n2").set_sysctl("ipv4/ip_forward", 0)?;
    let path = recordings::new_path();
    let answer = run(&api, &format!("doctor --start-timeout 3 --format json -o {}", path.display()))?.finding()?;
    let nodes = json!([
        {"name": "n1", "condition": "healthy"},
        {"name": "n2", "condition": "broken"},
        {"name": "n3", "error": ["never answered"]},
    ]);
    let findings = json!([{"node": "n2", "cause": "forwarding-off"}]);
    expect(&answer, json!({"nodes": nodes, "findings": findings}))?;
    expect(&recordings::report(&[&path])?, json!({"findings": findings}))
}

/// With no recording too, on a node and in the plugin, and for a pod that nothing is traced for.
pub fn findings_have_the_time() -> Result<()> {
    let _lab = Lab::build("vxlan")?;
    let stuck = in_shop(object("v1", "Pod", "stuck", json!({"spec": {"nodeName": "n1"}})));
    let api = start_on_laptop([lab_objects(), vec![stuck]].concat())?;
    Namespace("n1").set_sysctl("ipv4/ip_forward", 0)?;
    // The plugin only estimates when podpath started on a node.
    let margin = Duration::from_secs(60);
    let earliest = SystemTime::now() - margin;
    let on_node = |arguments| podpath::run("n1", &mut podpath::command("n1", arguments))?.finding();
    let in_plugin = |arguments| run(&api, arguments)?.finding();
    let findings = [
        on_node("why shop/cart shop/web --format json")?,
        on_node("doctor --format json")?["findings"][0].take(),
        in_plugin("why shop/cart 10.244.1.6:8080 --format json")?,
        in_plugin("why shop/stuck shop/orders --format json")?,
        in_plugin("doctor --node n1 --format json")?["findings"][0].take(),
    ];
    for finding in findings {
        let time = humantime::parse_rfc3339(finding["time"].as_str().context("the finding has no time")?)?;
        ensure!(earliest <= time && time <= SystemTime::now() + margin, "the time is wrong: {finding}");
    }
    Ok(())
}

/// The pod that will make the connection must outlive its watchdog, however long the other nodes take.
pub fn heartbeats_while_waiting() -> Result<()> {
    let _lab = Lab::build("vxlan")?;
    let api = start_on_laptop(lab_objects())?;
    api.state().stalled_nodes.insert("n2".to_owned());
    let mut command = plugin("why shop/cart shop/orders --start-timeout 2m --format json");
    let child = podpath::spawn_on(LAPTOP, command.stdout(Stdio::piped()).stderr(Stdio::piped()))?;
    let tmp = || api.state().pods.iter().find(|(_, node)| *node == "n1").map(|(pod, _)| mock_api::tmp_of(pod));
    let watch = || {
        eventually("the upload to n1", || Ok(tmp().is_some_and(|tmp| tmp.join("podpath").exists())))?;
        let alive = tmp().context("the pod went away")?.join("alive");
        // The watchdog removes the file, and ends the pod if it is not there the next time.
        (0..2).try_for_each(|_| eventually("a heartbeat", || Ok(fs::remove_file(&alive).is_ok())))
    };
    let watched = watch();
    api.state().stalled_nodes.clear();
    let answer = Outcome::of(child.wait_with_output()?)?.finding()?;
    watched.and_then(|()| expect(&answer, json!({"verdict": "delivered"})))
}

/// `report` takes at most 100 nodes, so `why` must not write more.
pub fn why_on_very_many_nodes() -> Result<()> {
    let places: Vec<_> = (2..=150).map(|number| (format!("10.245.0.{number}"), format!("n{number}"))).collect();
    let backends: Vec<_> = places.iter().map(|(address, node)| (address.as_str(), node.as_str())).collect();
    let mut objects = vec![pod("cart", "cart", "n1", "10.244.1.5")];
    objects.extend((1..=150).map(node));
    objects.extend(backends.iter().map(|(address, node)| pod(&format!("wide-{node}"), "wide", node, address)));
    objects.extend(shop_service("wide", 30, &backends));
    let api = start_on_laptop(objects)?;
    let arguments = format!("why shop/cart shop/wide -o {}", recordings::new_path().display());
    run(&api, &arguments)?.must_complain(&["each of 100 nodes", "--yes"])
}

pub fn screen() -> Result<()> {
    let _lab = Lab::build("vxlan")?;
    let api = start_on_laptop(lab_objects())?;
    block_on_n2()?;
    let command = format!("KUBECONFIG={} ip netns exec {LAPTOP} {} -n shop", mock_api::KUBECONFIG, mock_api::PLUGIN);
    let tmux = Tmux::start(120, 30, &command)?;
    tmux.press("", &[&["No packet"]])?;
    CART_TO_ORDERS.parse::<Traffic>()?.must_fail()?;
    tmux.press("", &[&["> DROPPED", "shop/cart"], &["audit"]])?;
    Namespace("n2").shell("iptables-nft -F FORWARD")?;
    tmux.press("w", &[&["DELIVERED", "shop/cart -> shop/orders:80"]])?;
    tmux.press("q", &[&["ended with 0"]])?;
    ensure!(api.state().pods.is_empty(), "its pods remain");
    Ok(())
}

/// On a node, the TUI's `w` uses the names that the trace has, and closes what it opens.
pub fn retest_leaves_nothing() -> Result<()> {
    let _lab = Lab::build("vxlan")?;
    let api = MockApi::start("n1", lab_objects())?;
    let podpath = format!("$PODPATH --host-root $NODE_ROOT --kubeconfig {}", mock_api::KUBECONFIG);
    let tmux = Tmux::start(120, 30, &format!("sh -c 'echo $$ > pid; exec {podpath} --pod shop/orders-7d9f'"))?;
    tmux.press("", &[&["No packet"]])?;
    "cart tcp 10.244.2.7:8080".parse::<Traffic>()?.must_work()?;
    tmux.press("", &[&["> ", "shop/cart"]])?;
    let descriptors = format!("/proc/{}/fd", fs::read_to_string("/run/pid")?.trim());
    let count_descriptors = || anyhow::Ok(fs::read_dir(&descriptors)?.count());
    let descriptors_before = count_descriptors()?;
    let lists_before = api.state().lists;

    tmux.press("w", &[&["shop/cart -> shop/orders-7d9f:8080"], &["Full-size packets"]])?;
    ensure!(api.state().lists == lists_before, "it listed the cluster again");
    eventually("its descriptors to close", || Ok(count_descriptors()? <= descriptors_before))
}

/// The pod lands on any node, ends by itself, and gets the binary of its node's architecture.
pub fn pod_and_binary() -> Result<()> {
    let _lab = Lab::build("vxlan")?;
    let api = start_on_laptop(lab_objects())?;
    run(&api, "record --node n1 --duration 1s -o /run/short.gz --priority-class urgent")?;
    run(&api, "doctor --node n1")?;
    let created = std::mem::take(&mut api.state().created);
    for (pod, priority) in created.iter().zip([json!("urgent"), Value::Null]) {
        expect(&pod["spec"], json!({"nodeName": "n1", "restartPolicy": "Never"}))?;
        ensure!(pod["spec"]["tolerations"] == json!([{"operator": "Exists"}]), "{pod}");
        ensure!(pod["spec"]["priorityClassName"] == priority, "{pod}");
        ensure!(
            pod["spec"]["activeDeadlineSeconds"].as_u64().is_some_and(|limit| (60..3600).contains(&limit)),
            "{pod}"
        );
    }
    ensure!(created.len() == 2, "{created:?}");

    let other = if std::env::consts::ARCH == "x86_64" { "aarch64" } else { "x86_64" };
    let error_on_n2 = |machine: &str| {
        api.state().machines.insert("n2".to_owned(), machine.to_owned());
        let answer: Value = serde_json::from_str(&run(&api, "doctor --format json")?.stdout)?;
        expect(&answer["nodes"][0], json!({"condition": "healthy"}))?;
        anyhow::Ok(answer["nodes"][1]["error"].to_string())
    };
    must_contain(&error_on_n2("s390x")?, &["the node is s390x"])?;
    must_contain(&error_on_n2(other)?, &[&format!("podpath-{other}"), "cargo xtask dist"])?;
    let beside = Path::new(mock_api::PLUGIN).with_file_name(format!("podpath-{other}"));
    fs::write(beside, "#!/bin/sh\necho the other binary ran >&2; exit 2\n")?;
    must_contain(&error_on_n2(other)?, &["the other binary ran"])
}

/// A list that fails once is not an empty one.
pub fn lists_again() -> Result<()> {
    let _lab = Lab::build("vxlan")?;
    let api = start_on_laptop(lab_objects())?;
    api.state().failing_lists = 2;
    expect(&run(&api, "why shop/cart shop/orders --format json")?.finding()?, json!({"verdict": "delivered"}))?;
    ensure!(api.state().failing_lists == 0, "no list has failed");

    let unreachable = format!("why shop/cart shop/orders --kubeconfig {}", mock_api::KUBECONFIG);
    podpath::run("n1", &mut podpath::command("n1", &unreachable))?.must_complain(&["--kubeconfig", "cannot reach"])
}
