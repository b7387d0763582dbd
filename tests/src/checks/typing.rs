//! Arguments as people type them, on a node and in the plugin.

use anyhow::{Result, ensure};
use serde_json::{Value, json};

use super::{expect, plugin_runs};
use crate::{
    lab::Lab,
    mock_api::{self, MockApi},
    podpath::{self, Outcome, Tracer},
    traffic::Traffic,
};

fn delivered(destination: &str, protocol: &str) -> Value {
    json!({"verdict": "delivered", "source": "shop/cart", "destination": destination, "protocol": protocol})
}

pub fn on_a_node() -> Result<()> {
    let _lab = Lab::build("vxlan")?;
    let run = |arguments: &str| podpath::run("n1", &mut podpath::command("n1", arguments));
    for target in ["web", "web:80", "web.shop"] {
        expect(&run(&format!("why cart {target} -o json"))?.finding()?, delivered("shop/web:80", "tcp"))?;
    }
    expect(&run("why cart blog/front:8080 -ojson")?.finding()?, delivered("blog/front:8080", "tcp"))?;
    expect(&run("why cart node/n1 -o json")?.finding()?, delivered("192.168.50.1", "icmp"))?;
    expect(
        &run("why n1 pod/web -o json")?.finding()?,
        json!({"verdict": "delivered", "source": "n1", "protocol": "icmp"}),
    )?;
    run("wyh cart web")?.must_complain(&["Did you mean why?"])?;
    run("-n shpo")?.must_complain(&["Did you mean shop?"])?;
    run("why cart orders:htpp")?.must_complain(&["Did you mean http?"])?;
    run("why blog/front web")?.must_complain(&["Did you mean shop/web?"])?;
    run("-l app=cart")?.must_complain(&["only the API server knows labels"])?;
    run("why from:apiserver web")?.must_complain(&["kubectl podpath"])?;

    only_shows(
        "host 10.244.1.5 and host 10.244.1.6 and not port 5353",
        &["cart tcp 10.244.1.8:8080", "blog tcp 10.244.1.6:8080", "cart udp 10.244.1.6:5353"],
    )?;
    let _api = MockApi::start("n1", plugin_runs::lab_objects())?;
    let with_api = format!("--kubeconfig {}", mock_api::KUBECONFIG);
    only_shows(&format!("{with_api} -A -l app=cart"), &["blog tcp 10.244.1.6:8080"])?;
    expect(
        &run(&format!("{with_api} why -l app=cart shop/orders-7d9f:8080 -o json"))?.finding()?,
        delivered("shop/orders-7d9f:8080", "tcp"),
    )
}

/// Checks that the filter shows shop/cart's connection to shop/web, and none of the others.
fn only_shows(filter: &str, others: &[&str]) -> Result<()> {
    let mut tracer = Tracer::start("n1", &format!("--all {filter}"))?;
    others
        .iter()
        .chain(&["cart tcp 10.244.1.6:8080"])
        .try_for_each(|traffic| traffic.parse::<Traffic>()?.must_work())?;
    tracer.await_finding(&delivered("shop/web:8080", "tcp"))?;
    let findings = tracer.finish()?;
    ensure!(findings.len() == 1, "{filter} shows {findings:#?}");
    Ok(())
}

pub fn in_the_plugin() -> Result<()> {
    let _lab = Lab::build("vxlan")?;
    let mut objects = plugin_runs::lab_objects();
    let namespace = |name| json!({"kind": "Namespace", "metadata": {"name": name}});
    let selector = json!({"selector": {"matchLabels": {"app": "orders"}}});
    let workload = json!({"kind": "Deployment", "metadata": {"namespace": "shop", "name": "orders"}, "spec": selector});
    objects.extend([namespace("default"), namespace("shop"), workload]);
    let api = plugin_runs::start_on_laptop(objects)?;
    let why = |arguments: &str| -> Result<Outcome> { plugin_runs::run(&api, &format!("why {arguments} -o json")) };

    expect(&why("-A cart orders")?.finding()?, delivered("shop/orders:80", "tcp"))?;
    expect(&why("-n shop -l app=cart deploy/orders:8080")?.finding()?, delivered("shop/orders-7d9f:8080", "tcp"))?;
    expect(&why("shop/cart node/n2")?.finding()?, delivered("192.168.50.2", "icmp"))?;
    why("shpo/cart orders")?.must_complain(&["no namespace called shpo", "Did you mean shop?"])?;
    why("shop/cart ordres")?.must_complain(&["Did you mean shop/orders?"])?;
    why("-n shop -l app=crat orders")?.must_complain(&["Did you mean app=cart?"])
}
