//! The plugin asks the API server and the nodes for no more than it needs. The API server is real.

use anyhow::{Result, ensure};
use serde_json::json;

use super::{
    api, expect,
    plugin_runs::{self, LAPTOP},
};
use crate::{
    kubernetes,
    lab::Lab,
    mock_api::{MockApi, plugin},
    namespace::Namespace,
    podpath::Tracer,
    recordings,
    traffic::Traffic,
};

pub fn asks_for_little() -> Result<()> {
    let _lab = Lab::build("vxlan")?;
    let _control_plane = kubernetes::start_control_plane()?;
    api::populate()?;
    let _proxy = kubernetes::start_plain_proxy()?;
    let mock = plugin_runs::start_on_laptop(Vec::new())?;
    mock.state().has_real_server = true;
    finds_an_address_by_its_field(&mock)?;
    filters_on_the_nodes()
}

fn finds_an_address_by_its_field(mock: &MockApi) -> Result<()> {
    let lists_every_pod = || {
        let asked = std::mem::take(&mut mock.state().passed_on);
        asked.iter().any(|path| path.starts_with("/api/v1/pods?") && !path.contains("Selector"))
    };
    for (address, name) in [("10.96.0.20:80", "shop/orders:80"), ("10.244.2.7:8080", "shop/orders-7d9f:8080")] {
        let answer = plugin_runs::run(mock, &format!("why shop/cart {address} --format json"))?.finding()?;
        expect(&answer, json!({"verdict": "delivered", "destination": name}))?;
        ensure!(!lists_every_pod(), "every pod was listed to find {address}");
    }
    plugin_runs::run(mock, "why shop/cart 10.244.2.99:8080 --timeout 500ms")?;
    ensure!(lists_every_pod(), "only whole lists can show that an address is nobody's");
    Ok(())
}

fn filters_on_the_nodes() -> Result<()> {
    Namespace("n2").shell("iptables-nft -A FORWARD -p tcp --dport 8080 -m comment --comment audit -j DROP")?;
    let record = |filter: &str| {
        let path = recordings::new_path();
        Tracer::spawn(LAPTOP, plugin(&format!("record {filter} --format json -o")).arg(&path)).map(|one| (one, path))
    };
    let knock = |pod: &str| format!("{pod} tcp 10.96.0.20:80").parse::<Traffic>()?.must_fail();
    let blocked = |source| json!({"cause": "firewall-rule", "node": "n2", "source": source});

    let (tracer, path) = record("--pod shop/cart")?;
    knock("blog")?;
    tracer.finish()?;
    expect(&recordings::report(&[&path])?, json!({"recordings": [{"node": "n2", "events": 0}]}))?;

    let (mut tracer, _) = record("--service shop/orders")?;
    tracer.repeat_until(&blocked("shop/cart"), || knock("cart"))?;
    tracer.finish()?;

    // The far node is told of a pod that comes during the trace.
    api::add_pod("web-old", "n1", Some("10.244.1.77"), true)?;
    let (mut tracer, _) = record("--pod shop/web")?;
    api::add_pod("web", "n1", Some("10.244.1.6"), true)?;
    tracer.repeat_until(&blocked("shop/web"), || knock("web"))?;
    tracer.finish().map(drop)
}
