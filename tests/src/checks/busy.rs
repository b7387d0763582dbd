//! A busy node with real programs, probes, cancelled requests and rollouts shows no failure, and does show an outage.

use std::{
    fs,
    thread::sleep,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, ensure};

use super::dns;
use crate::{lab::Lab, namespace::Namespace, pods::Pod, settings, tmux::Tmux, traffic::Traffic};

const NGINX: &str = "daemon off; master_process off; pid /run/nginx.pid; error_log /dev/null; user root; events {}
    http {
        access_log off; client_body_temp_path /run; proxy_temp_path /run; fastcgi_temp_path /run; uwsgi_temp_path /run;
        scgi_temp_path /run; keepalive_requests 200;
        server { listen 80; location / { return 200 ok; } location /slow { alias /run/large; limit_rate 10k; } }
    }";

/// The clients, by their namespaces.
const CLIENTS: [(&str, &str); 5] = [
    ("web", "sh -c 'while :; do wrk -t1 -c8 -d1s -s /run/pace.lua http://10.0.2.20/ >/dev/null; done'"),
    ("cart", "sh -c 'while sleep 0.1; do curl -so /dev/null -m 2 http://10.0.2.20/; done'"),
    ("cart", "sh -c 'while sleep 0.5; do curl -so /dev/null -m 0.3 http://10.0.2.20/slow; done'"),
    ("cart", "sh -c 'while sleep 0.5; do sh /run/resolve hidden.test >/dev/null; done'"),
    ("web", "sh -c 'while sleep 0.2; do redis-cli -h 10.0.1.21 incr hits >/dev/null; done'"),
];

pub fn start() -> Result<Lab> {
    let mut lab = Lab::build("eni")?;
    dns::serve(&mut lab)?;
    fs::write("/run/nginx.conf", NGINX)?;
    fs::write("/run/large", vec![0; 1 << 20])?;
    fs::write("/run/pace.lua", "function delay() return 20 end")?;
    // Debian's redis-server is this link, in a package that would also start it.
    std::os::unix::fs::symlink("/usr/bin/redis-check-rdb", "/run/redis-server")?;
    let nginx = settings().nginx.as_ref().context("give --nginx")?;
    lab.run_program("orders", &format!("{} -e /dev/null -c /run/nginx.conf", nginx.display()))?;
    lab.run_program("cart", "/run/redis-server --protected-mode no --save '' --dir /run --logfile /dev/null")?;
    let are_up = || Namespace("web").shell("curl -s http://10.0.2.20/ && redis-cli -h 10.0.1.21 ping");
    crate::podpath::eventually("nginx and redis", || Ok(are_up().is_ok()))?;
    CLIENTS.iter().try_for_each(|(netns, command)| lab.run_program(netns, command))?;
    Ok(lab)
}

/// The kubelet probes a new pod too early, then while it runs, and once more after it has gone.
fn roll_out(lab: &mut Lab, number: u32, mut look: impl FnMut() -> Result<()>) -> Result<()> {
    let (netns, address) = (format!("api{number}"), format!("10.0.1.{}", 100 + number % 100));
    let suffix: String = [number / 25 % 25, number % 25]
        .map(|digit| char::from(b"bcdfghjklmnpqrstvwxz24567"[digit as usize]))
        .iter()
        .collect();
    let pod = format!(
        "name = 'shop/api-5d8f7c9b6-x2k{suffix}'\nnode = 'n1'\nveth = 'eni{number}'\naddresses = ['{address}']\nwiring.eni = 0"
    );
    lab.add_pod(&netns, &toml::from_str::<Pod>(&pod)?)?;
    let probe = |port: u16| format!("n1 tcp-reset {address}:{port}").parse::<Traffic>();
    for second in 0..4 {
        if second == 0 { probe(8081)?.must_fail() } else { probe(8080)?.must_work() }?;
        sleep(Duration::from_secs(1));
        look()?;
    }
    lab.remove_pod(&netns)?;
    probe(8080)?.must_fail()?;
    // A later pod gets the address again.
    Namespace("n1").shell(&format!("ip rule delete to {address} priority 512")).map(drop)
}

pub fn stays_clear_for(calm: Duration, found_after: Duration) -> Result<()> {
    let mut lab = start()?;
    let tmux = Tmux::start(120, 40, "$PODPATH --host-root $NODE_ROOT")?;
    tmux.press("", &[&["shop/web", "shop/cart:6379"], &["shop/cart", "kube-system/kube-dns:53"]])?;
    let must_be_clear = || {
        let screen = tmux.run("capture-pane -p")?;
        let header = screen.lines().next().unwrap_or_default();
        ensure!(
            header.contains(" 0 failing") && !header.contains("earlier") && !screen.contains("UNKNOWN"),
            "{screen}"
        );
        Ok(())
    };
    let started = Instant::now();
    (0..).take_while(|_| started.elapsed() < calm).try_for_each(|number| roll_out(&mut lab, number, must_be_clear))?;

    let outage = Instant::now();
    let rule = "FORWARD -d 10.0.1.21 -p tcp --dport 6379 -j REJECT --reject-with tcp-reset";
    Namespace("n1").shell(&format!("iptables-nft -I {rule}; sleep 2; iptables-nft -D {rule}"))?;
    let is_on_top = |state: &str, screen: &str| {
        screen.lines().nth(2).is_some_and(|top| {
            [state, "shop/web", "shop/cart:6379", "firewall rule"].iter().all(|word| top.contains(word))
        })
    };
    tmux.await_screen("the outage on top", |screen| is_on_top("REFUSED", screen))?;
    ensure!(outage.elapsed() < Duration::from_secs(5), "the outage showed after {:?}", outage.elapsed());
    sleep(found_after);
    tmux.await_screen("the outage to have faded", |screen| {
        is_on_top("recovered", screen) && screen.contains(" 0 failing")
    })?;
    tmux.press("d", &[&["dismissed", "shop/cart:6379"]])?;
    tmux.press("6", &[&["[Time]"], &["this node"], &["round trip", "to "]])?;
    tmux.press("7", &[&["The search list costs"], &["shop/cart", "AAAA", "hidden.test", "NOERROR"]])
}
