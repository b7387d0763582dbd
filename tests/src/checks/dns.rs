//! DNS queries in live traffic, from glibc's resolver to dnsmasq.

use std::{
    net::UdpSocket,
    time::{Duration, Instant},
};

use anyhow::{Result, ensure};
use serde_json::json;

use super::{expect, must_contain};
use crate::{
    lab::Lab,
    namespace::Namespace,
    podpath::{Tracer, eventually},
    recordings,
};

/// Makes the pod `orders` the cluster's DNS server. It has no upstream, and `sh /run/resolve NAME` asks it.
pub fn serve(lab: &mut Lab) -> Result<()> {
    lab.run_program(
        "orders",
        "dnsmasq -k -C /dev/null --no-resolv --no-hosts --user=root --group=root --pid-file=/run/dnsmasq \
         --local=/cluster.local/ --local=/test/ --host-record=hidden.test,192.0.2.80",
    )?;
    Namespace("n1").shell(
        r#"iptables-nft -t nat -R KUBE-SEP-DNS 1 -p udp -j DNAT --to-destination 10.0.2.20:53
        printf 'search shop.svc.cluster.local svc.cluster.local cluster.local\nnameserver 172.20.0.53\n' > /run/resolv.conf
        echo 'options ndots:5 attempts:1' >> /run/resolv.conf
        echo "exec unshare -m sh -c 'mount --bind /run/resolv.conf /etc/resolv.conf && getent ahosts \$0' \$1" > /run/resolve"#,
    )?;
    eventually("dnsmasq", || Ok(resolve("hidden.test").is_ok()))
}

fn resolve(name: &str) -> Result<()> {
    Namespace("cart").shell(&format!("sh /run/resolve {name}")).map(drop)
}

fn drop_in_network(matches: &str) -> Result<()> {
    let rule = format!("add rule inet vpc forward udp dport 53 {matches} drop");
    Namespace("vpc").shell(&format!("nft 'flush chain inet vpc forward; {rule}'")).map(drop)
}

pub fn by_query() -> Result<()> {
    let mut lab = Lab::build("eni")?;
    serve(&mut lab)?;
    search_list_is_no_failure()?;

    let mut tracer = Tracer::record("n1", "")?;
    ensure!(resolve("elsewhere.example.").is_err(), "the server has no upstream");
    let query = json!({"name": "elsewhere.example", "code": "REFUSED"});
    tracer
        .await_finding(&json!({"cause": "dns-server-error", "culprit": {"replica": "10.0.2.20:53"}, "query": query}))?;
    tracer.finish()?;

    // The type comes after UDP's header, DNS's header and the 13 bytes of the name.
    drop_in_network("@th,264,16 28")?;
    let (mut tracer, started) = (Tracer::record("n1", "")?, Instant::now());
    resolve("hidden.test.")?;
    ensure!(started.elapsed() > Duration::from_secs(4), "the lookup did not stall");
    let query = json!({"name": "hidden.test", "type": "AAAA"});
    tracer.await_finding(
        &json!({"verdict": "degraded", "cause": "dns-query-lost", "query": query, "summary": ["5 seconds"]}),
    )?;
    tracer.finish()?.iter().try_for_each(|finding| expect(finding, json!({"cause": "dns-query-lost"})))?;
    on_a_shared_socket()
}

fn search_list_is_no_failure() -> Result<()> {
    let path = recordings::new_path();
    let tracer = Tracer::start("n1", &format!("record -o {}", path.display()))?;
    (0..3).try_for_each(|_| resolve("hidden.test"))?;
    ensure!(tracer.finish()?.is_empty(), "NXDOMAIN is no failure");
    let queries = json!([
        {"type": "A", "code": "NOERROR", "count": 3},
        {"type": "A", "code": "NXDOMAIN", "count": 9},
        {"type": "AAAA", "code": "NXDOMAIN", "count": 9},
    ]);
    let replicas = json!([{"queries": queries, "latency_microseconds": {"samples": 24}}]);
    expect(&recordings::report(&[&path])?["dns"], json!({"replicas": replicas, "lookups": 6, "search_misses": 18}))?;
    must_contain(
        &recordings::offline("report", &[&path])?.stdout,
        &["The search list costs a lookup 3.0 more queries"],
    )?;
    ensure!(!recordings::unpack(&path)?.windows(6).any(|bytes| bytes == b"hidden"), "the recording has a name");
    Ok(())
}

/// One query in 60 is lost, amid others that are answered.
fn on_a_shared_socket() -> Result<()> {
    drop_in_network("@th,64,16 30")?;
    let socket = Namespace("cart").enter(|| Ok(UdpSocket::bind("0.0.0.0:0")?))?;
    socket.set_read_timeout(Some(Duration::from_millis(300)))?;
    let mut tracer = Tracer::record("n1", "")?;
    for id in 0..60 {
        let label = format!("n{id:02}");
        let query = [&[0, id, 1, 0, 0, 1, 0, 0, 0, 0, 0, 0, 3][..], label.as_bytes(), b"\x04test\0\0\x01\0\x01"];
        socket.send_to(&query.concat(), "172.20.0.53:53")?;
        ensure!(socket.recv(&mut [0; 512]).is_ok() == (id != 30), "only query 30 is lost, not {id}");
    }
    tracer.await_finding(&json!({"cause": "dns-query-lost", "query": {"name": "n30.test", "type": "A"}}))?;
    ensure!(tracer.finish()?.len() == 1, "only one query was lost");
    Ok(())
}
