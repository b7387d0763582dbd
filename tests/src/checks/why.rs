//! What `why` does to a server, and what it makes of many backends.

use std::{
    io::{ErrorKind, Read},
    net::TcpListener,
};

use anyhow::{Result, ensure};
use serde_json::json;

use super::expect;
use crate::{lab::Lab, namespace::Namespace, podpath, recordings, traffic::Traffic};

/// The full-size packets are acknowledged, and the server reads nothing but the end of the connection.
pub fn gives_the_server_no_byte() -> Result<()> {
    let _lab = Lab::build("vxlan")?;
    let listener = Namespace("orders").enter(|| Ok(TcpListener::bind("0.0.0.0:3306")?))?;
    expect(
        &podpath::why("n1", "shop/cart 10.244.2.7:3306")?,
        json!({"verdict": "delivered", "full_size": {"result": "passed"}}),
    )?;
    let mut received = Vec::new();
    listener.accept()?.0.read_to_end(&mut received)?;
    ensure!(received.is_empty(), "the server got {} bytes", received.len());
    listener.set_nonblocking(true)?;
    ensure!(listener.accept().is_err_and(|error| error.kind() == ErrorKind::WouldBlock), "it got another connection");
    Ok(())
}

pub fn records_no_secret_of_a_url() -> Result<()> {
    let _lab = Lab::build("eni")?;
    let path = recordings::new_path();
    let arguments =
        format!("why shop/cart http://user:s3cret@10.0.2.20:8080/s3cret?s3cret#s3cret -v -o {}", path.display());
    let outcome = podpath::run("n1", &mut podpath::command("n1", &arguments))?;
    ensure!(outcome.stdout.contains("with 1 GET"), "{outcome:#?}");
    let all = [outcome.stdout.into_bytes(), outcome.stderr.into_bytes(), recordings::unpack(&path)?].concat();
    ensure!(!all.windows(6).any(|window| window == b"s3cret"), "the secret was kept");
    Ok(())
}

/// Gives the Service of the `eni` lab this many backends, from 10.0.3.0 on, which are all in one pod.
pub fn add_backends(count: u8) -> Result<()> {
    Namespace("orders").shell("ip route replace local 10.0.3.0/24 dev lo")?;
    Namespace("n2").shell("ip route replace 10.0.3.0/24 via 10.0.2.20 dev eni5b7a0c9e3f2")?;
    Namespace("vpc").shell("ip route replace 10.0.3.0/24 via 10.0.2.10")?;
    let rule = |number: u8| {
        let share = 1.0 / f64::from(count - number);
        format!(
            "-A KUBE-SEP-ORDERS -p tcp -m statistic --mode random --probability {share} -j DNAT --to-destination 10.0.3.{number}:8080\n"
        )
    };
    let rules = format!("*nat\n:KUBE-SEP-ORDERS -\n{}COMMIT\n", (0..count).map(rule).collect::<String>());
    Namespace("n1").feed(&["iptables-nft-restore", "--noflush"], &rules).map(drop)
}

pub fn many_backends() -> Result<()> {
    let _lab = Lab::build("eni")?;
    add_backends(200)?;
    let sampled = podpath::why("n1", "shop/cart shop/orders")?;
    expect(
        &sampled,
        json!({"verdict": "delivered", "backends_listed": 200, "sent": {"connections": 129}, "lost_events": 0}),
    )?;
    add_backends(100)?;
    Namespace("n1").shell("iptables-nft -A FORWARD -d 10.0.3.77 -j DROP")?;
    expect(
        &podpath::why("n1", "shop/cart shop/orders")?,
        json!({"cause": "firewall-rule", "backend": "10.0.3.77:8080"}),
    )
}

/// In live traffic, a connection that the pod's rules would have redirected is the proxy's own.
pub fn a_sidecars_own_connection() -> Result<()> {
    let _lab = Lab::build("eni")?;
    Namespace("cart").shell(
        "iptables-nft -t nat -N PROXY_INIT_OUTPUT
        iptables-nft -t nat -A OUTPUT -j PROXY_INIT_OUTPUT
        iptables-nft -t nat -A PROXY_INIT_OUTPUT -m owner --uid-owner 0 -j RETURN
        iptables-nft -t nat -A PROXY_INIT_OUTPUT -p tcp --dport 3306 -j RETURN
        iptables-nft -t nat -A PROXY_INIT_OUTPUT -p tcp -j REDIRECT --to-ports 4140",
    )?;
    Namespace("n1").shell("iptables-nft -A FORWARD -d 10.0.2.20 -j DROP")?;
    let mut tracer = podpath::Tracer::record("n1", "")?;
    for (port, leg) in [(4143, json!("proxys-own")), (3306, json!(null))] {
        format!("cart tcp 10.0.2.20:{port}").parse::<Traffic>()?.must_fail()?;
        let finding = tracer.await_finding(&json!({"destination": format!("10.0.2.20:{port}")}))?;
        expect(finding, json!({"cause": "firewall-rule", "leg": leg}))?;
    }
    tracer.finish().map(drop)
}
