//! The state that the expected path is worked out from is read, and kept current.

use std::{
    fs,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, ensure};
use podpath_model::{testing::ip, *};
use podpath_node::{
    kernel::{Firewall, Host},
    live::NodeWatcher,
};
use serde_json::json;

use crate::node::{Node, shell};

/// Runs the script, and follows the kernel's notifications until the state shows its effect.
fn change(watcher: &mut NodeWatcher, script: &str, has_effect: impl Fn(&NodeState) -> bool) -> Result<()> {
    shell(script)?;
    let started = Instant::now();
    while !has_effect(watcher.state()) {
        ensure!(started.elapsed() < Duration::from_secs(20), "the state does not show: {script}");
        watcher.await_changes(Duration::from_millis(100));
        watcher.refresh()?;
    }
    Ok(())
}

fn link<'a>(state: &'a NodeState, name: &str) -> Option<&'a Link> {
    state.node.links.iter().find(|link| link.name == name)
}

pub fn carrier(Node { mut watcher, .. }: Node) -> Result<()> {
    let is_up_with = |has_carrier| {
        move |state: &NodeState| link(state, "veth0").is_some_and(|link| link.up && link.has_carrier == has_carrier)
    };
    change(&mut watcher, "ip -n pod link set eth0 down", is_up_with(false))?;
    change(&mut watcher, "ip -n pod link set eth0 up", is_up_with(true))
}

pub fn vxlan(Node { mut watcher, pod }: Node) -> Result<()> {
    let script = "ip link add tunnel up type vxlan id 1 local 10.0.0.1 dev veth0 dstport 8472 nolearning
        ip route add 10.2.0.0/24 via 10.2.0.0 dev tunnel onlink proto bird";
    let route = |state: &NodeState| state.node.routes.iter().find(|route| route.dst.addr() == ip("10.2.0.0")).cloned();
    change(&mut watcher, script, |state| route(state).is_some())?;
    let state = watcher.state();
    assert_eq!(route(state).map(|route| (route.protocol, route.is_onlink)), Some((12, true)));
    assert_eq!(state.node.routes.iter().filter(|route| route.is_onlink).count(), 1);
    let tunnel = link(state, "tunnel").context("no tunnel")?;
    assert_eq!(tunnel.parent, link(state, "veth0").map(|link| link.index));
    assert_eq!(tunnel.local, Some(ip("10.0.0.1")));
    assert_eq!(state.netns(pod).context("no pod")?.fdb, None);

    let entry = FdbEntry { device: tunnel.index, mac: Mac([2, 0, 0, 0, 0, 1]), remote: ip("10.0.0.9") };
    let edit = |verb| format!("bridge fdb {verb} {} dev tunnel dst {}", entry.mac, entry.remote);
    change(&mut watcher, &edit("add"), |state| state.node.fdb == Some(vec![entry]))?;
    change(&mut watcher, &edit("del"), |state| state.node.fdb == Some(Vec::new()))
}

pub fn a_broken_pod_stays(_: Node) -> Result<()> {
    let files = tempfile::tempdir()?;
    let folder = files.path().join("var/lib/cni/results");
    fs::create_dir_all(&folder)?;
    let result = json!({
        "containerId": "abc",
        "cniArgs": [["K8S_POD_NAME", "cart"], ["K8S_POD_NAMESPACE", "shop"]],
        "result": {
            "interfaces": [{"name": "veth0"}, {"name": "eth0", "sandbox": "/run/netns/pod"}],
            "ips": [{"address": "10.0.0.2/24", "gateway": "10.0.0.1", "interface": 1}],
        },
    });
    fs::write(folder.join("net-abc-eth0"), result.to_string())?;
    shell("ip -n pod address flush eth0; ip -n pod link set eth0 down; ip link set veth0 down")?;

    let watcher = NodeWatcher::start(Host::open(Some(files.path()))?, "n1".to_owned())?;
    let [pod] = &watcher.state().pods[..] else { panic!("not one pod") };
    assert_eq!(pod.label(), "shop/cart");
    assert!(pod.netns.is_some() && pod.devices.len() == 1);
    let assigned = AssignedAddress { address: "10.0.0.2/24".parse()?, gateway: Some(ip("10.0.0.1")), eni: None };
    assert_eq!(pod.assigned, [assigned]);
    Ok(())
}

pub fn an_unrecorded_pod_stays(Node { mut watcher, pod }: Node) -> Result<()> {
    let lacks_default =
        |state: &NodeState| state.netns(pod).is_none_or(|netns| !netns.routes.iter().any(Route::is_default));
    change(&mut watcher, "ip -n pod route delete default", lacks_default)?;
    ensure!(watcher.state().pod_in(pod).is_some(), "the pod went with its default route");
    Ok(())
}

pub fn snat_in_every_backend(_: Node) -> Result<()> {
    for tool in ["iptables-legacy", "iptables-nft"] {
        for target in ["SNAT --to-source 10.0.0.1 --random", "MASQUERADE", "SNAT --to-source 10.0.0.1-10.0.0.2"] {
            shell(&format!("{tool} -w -t nat -A POSTROUTING -j {target}"))?;
        }
    }
    shell("nft add table ip own; nft 'add chain ip own out { type nat hook postrouting priority 0; }'")?;
    for statement in ["snat to 10.0.0.1", "masquerade", "snat to 10.0.0.1-10.0.0.2"] {
        shell(&format!("nft add rule ip own out {statement}"))?;
    }

    let ruleset = Firewall::open()?.read(None)?;
    assert_eq!(ruleset.tables.len(), 3);
    for table in &ruleset.tables {
        let rules = table.chains.iter().flat_map(|chain| &chain.rules);
        let actions: Vec<_> = rules.flat_map(|rule| rule.actions.clone()).collect();
        assert_eq!(actions[..2], [Some(ip("10.0.0.1")), None].map(|address| Action::Snat { address }));
        assert!(matches!(actions[2..], [Action::Final(_)]), "{actions:?}");
    }
    Ok(())
}

pub fn ipsets(node: Node) -> Result<()> {
    shell(
        "ipset create peers hash:ip
         ipset create group list:set
         ipset create huge hash:ip maxelem 200000
         ipset add huge 10.1.0.0/15
         ipset create counted hash:ip counters
         for match in 'peers src' 'group src' 'huge src' 'counted src --packets-gt 1' 'peers src --return-nomatch'; do
             iptables-nft -A INPUT -m set --match-set $match
         done",
    )?;
    let mut reader = node.watcher.snapshot_reader();
    let mut read = || {
        let snapshot = reader.read(node.watcher.state().node.id);
        snapshot.ruleset.value().map(|ruleset| ruleset.tables[0].clone()).context("no rules")
    };
    let table = read()?;
    let rules = &table.chain("INPUT").context("no chain")?.rules;
    let conditions: Vec<_> = rules.iter().flat_map(|rule| rule.conditions.clone()).collect();
    let in_peers = Condition::InSet { fields: vec![Field::src(false)], set: "peers".to_owned(), negated: false };
    assert_eq!(conditions, [vec![in_peers], vec![Condition::Unknown("set".to_owned()); 4]].concat());
    assert_eq!(table.sets, [NamedSet { name: "peers".to_owned(), ..NamedSet::default() }.into()]);

    shell("ipset add peers 10.0.0.7")?;
    assert_eq!(read()?.sets[0].elements, [SetElement { key: vec![10, 0, 0, 7], ..SetElement::default() }]);
    Ok(())
}
