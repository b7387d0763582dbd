//! A read gives all of what is there, or an error.

use std::{collections::BTreeSet, net::TcpListener, thread, time::Duration};

use anyhow::{Context, Result, ensure};
use podpath_model::{Action, NetnsSnapshot};
use podpath_node::kernel::{self, Firewall, Routing};
use rustix::thread::CapabilitySet;

use crate::node::{Node, shell, without};

fn errors(snapshot: &NetnsSnapshot) -> [Option<&str>; 8] {
    [
        snapshot.ruleset.error(),
        snapshot.tc_programs.error(),
        snapshot.sysctls.error(),
        snapshot.listeners.error(),
        snapshot.listen_overflows.error(),
        snapshot.neighbour_tables.error(),
        snapshot.queues.error(),
        snapshot.virtual_services.error(),
    ]
}

fn assert_all_failed(snapshot: &NetnsSnapshot, reason: &str) {
    for error in errors(snapshot) {
        assert!(error.is_some_and(|error| error.contains("network namespace") && error.contains(reason)), "{error:?}");
    }
}

pub fn unused_subsystems_are_empty(node: Node) -> Result<()> {
    let snapshot = node.watcher.snapshot_reader().read(node.pod);
    assert_eq!(errors(&snapshot), [None; 8]);
    assert_eq!(snapshot.virtual_services.value(), Some(&Vec::new()));
    assert_eq!(snapshot.tc_programs.value(), Some(&Vec::new()));
    assert_eq!(snapshot.listeners.value(), Some(&Vec::new()));
    let ipv4_table = snapshot.neighbour_tables.value().and_then(|tables| tables[0]).context("no IPv4 table")?;
    assert!(ipv4_table.limit > 0);
    Ok(())
}

pub fn a_refused_read_fails_alone(Node { mut watcher, .. }: Node) -> Result<()> {
    let listener = TcpListener::bind("10.0.0.1:0")?;
    shell(
        "iptables-nft -t nat -N KUBE-SERVICES
         iptables-nft -t nat -A KUBE-SERVICES -d 10.96.0.7 -p tcp --dport 80 -m comment --comment 'shop/web cluster IP'",
    )?;
    watcher.refresh()?;
    let state = without(CapabilitySet::NET_ADMIN, || {
        assert!(!kernel::is_privileged());
        watcher.refresh().map(|()| watcher.state_with_snapshots())
    })??;

    let snapshot = state.snapshot(state.node.id).context("no snapshot")?;
    assert_eq!(snapshot.ruleset.error(), Some("cannot read the nftables rules: Operation not permitted (os error 1)"));
    let listening: Vec<_> = snapshot.listeners.items().map(|found| found.endpoint.port).collect();
    assert_eq!(listening, [listener.local_addr()?.port()]);
    assert_eq!(state.services.len(), 1, "the Services that were read before should stay");
    assert!(watcher.snapshot_reader().read(state.node.id).ruleset.value().is_some(), "the failure was cached");
    Ok(())
}

pub fn a_pod_that_cannot_be_entered(Node { mut watcher, pod }: Node) -> Result<()> {
    shell("ip -n pod route add 10.9.0.0/16 via 10.0.0.1")?;
    watcher.await_changes(Duration::from_secs(10));
    let snapshot =
        without(CapabilitySet::SYS_ADMIN, || watcher.refresh().map(|()| watcher.snapshot_reader().read(pod)))??;
    assert_all_failed(&snapshot, "Operation not permitted");
    ensure!(watcher.state().netns(pod).is_some(), "a failed read made the pod disappear");

    watcher.refresh()?;
    let routes = &watcher.state().netns(pod).context("the pod is gone")?.routes;
    ensure!(routes.iter().any(|route| route.dst.prefix_len() == 16), "the failed read was not tried again");
    Ok(())
}

pub fn a_pod_that_is_gone(node: Node) -> Result<()> {
    shell("ip netns delete pod")?;
    assert_all_failed(&node.watcher.snapshot_reader().read(node.pod), "no longer exists");
    Ok(())
}

/// Each version of the table has chains of its own, so a read that mixes two versions has chains without rules.
pub fn rules_that_keep_changing(_: Node) -> Result<()> {
    const CHAINS: usize = 300;
    let version = |name: &str| {
        let chains: String = (0..CHAINS).map(|number| format!("chain {name}{number} {{ drop; }}\n")).collect();
        format!("nft -f - <<END\nflush ruleset\ntable ip test {{\n{chains}}}\nEND\n")
    };
    shell(&version("a"))?;
    let script = (version("b") + &version("a")).repeat(20);
    read_while_running(script, || {
        let ruleset = Firewall::open()?.read(None)?;
        let chains = ruleset.tables.iter().flat_map(|table| &table.chains);
        assert_eq!(chains.filter(|chain| chain.rules.len() == 1).count(), CHAINS);
        Ok(())
    })
}

pub fn links_that_keep_coming(_: Node) -> Result<()> {
    const PAIRS: usize = 100;
    let add =
        |name| (0..PAIRS).map(move |number| format!("ip link add {name}{number} type veth\n")).collect::<String>();
    shell(&add("old"))?;
    let routing = Routing::open()?;
    read_while_running(add("new"), || {
        let links = routing.links()?;
        let names: BTreeSet<_> = links.iter().map(|link| &link.name).collect();
        assert_eq!(names.len(), links.len(), "a link was listed twice");
        assert_eq!(names.iter().filter(|name| name.starts_with("old")).count(), PAIRS);
        Ok(())
    })
}

/// Calls `read` until the script has ended. It may give up on an interrupted read, but not once the changes are over.
fn read_while_running(script: String, read: impl Fn() -> std::io::Result<()>) -> Result<()> {
    let changes = thread::spawn(move || shell(&script));
    while !changes.is_finished() {
        if let Err(error) = read() {
            ensure!(error.to_string().ends_with("changes kept interrupting the read"), error);
        }
    }
    changes.join().expect("the script's thread does not panic")?;
    Ok(read()?)
}

pub fn redirect_in_every_backend(_: Node) -> Result<()> {
    let tools = ["iptables-legacy", "ip6tables-legacy", "iptables-nft", "ip6tables-nft"];
    for tool in tools {
        for ports in ["--to-ports 15001", "--to-ports 15001-15002", ""] {
            shell(&format!("{tool} -w -t nat -A OUTPUT -p tcp -j REDIRECT {ports}"))?;
        }
    }
    shell("nft add table inet proxy; nft 'add chain inet proxy out { type nat hook output priority 0; }'")?;
    for ports in ["to :15001", "to :15001-15002", ""] {
        shell(&format!("nft add rule inet proxy out meta l4proto tcp redirect {ports}"))?;
    }

    let ruleset = Firewall::open()?.read(None)?;
    let rules = ruleset.tables.iter().flat_map(|table| &table.chains).flat_map(|chain| &chain.rules);
    let actions: Vec<_> = rules.flat_map(|rule| rule.actions.clone()).collect();
    let expected = [Some(15001), None, None].repeat(tools.len() + 1);
    assert_eq!(actions, Vec::from_iter(expected.into_iter().map(|port| Action::Redirect { port })));
    Ok(())
}
