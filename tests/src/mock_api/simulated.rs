//! Nodes that exist only in the mock API server, so that the plugin can be measured against a thousand.

use std::{net::TcpStream, thread, time::Duration};

use anyhow::{Context, Result};
use serde_json::{Value, json};
use tungstenite::{Message, WebSocket};

use super::exec::{STATUS, STDIN, STDOUT};
use crate::kubernetes::object;

const PODS_OF_A_NODE: u32 = 30;
const PREFIX: &str = "simulated-";

pub fn is_simulated(node: &str) -> bool {
    node.starts_with(PREFIX)
}

fn address(node: u32, host: u32) -> String {
    format!("10.{}.{}.{host}", node >> 8, node & 0xff)
}

fn pod_name(node: u32, pod: u32) -> String {
    format!("app{pod}-{node}")
}

/// The nodes, each with its pods.
pub fn objects(count: u32) -> Vec<Value> {
    let of_node = |node| {
        let name = format!("{PREFIX}{node}");
        let status = json!({"addresses": [{"type": "InternalIP", "address": address(node, 1)}]});
        let pod = |pod| {
            let metadata = json!({"namespace": "shop", "labels": {"app": format!("app{pod}"), "tier": "backend"}});
            let status = json!({"phase": "Running", "podIPs": [{"ip": address(node, pod + 2)}]});
            object(
                "v1",
                "Pod",
                &pod_name(node, pod),
                json!({"metadata": metadata, "spec": {"nodeName": name}, "status": status}),
            )
        };
        let pods: Vec<_> = (0..PODS_OF_A_NODE).map(pod).collect();
        [object("v1", "Node", &name, json!({"status": status}))].into_iter().chain(pods)
    };
    (0..count).flat_map(of_node).collect()
}

/// Plays the plugin's command. Every test passes.
pub fn play(socket: &mut WebSocket<TcpStream>, node: &str, words: &[String]) -> Result<()> {
    let node = node.strip_prefix(PREFIX).context("it is a real node")?.parse()?;
    let say = |socket: &mut WebSocket<_>, stream, text: &str| {
        socket.send(Message::binary([&[stream], text.as_bytes()].concat()))
    };
    let has = |part: &str| words.iter().any(|word| word.contains(part));
    if has("uname") {
        say(socket, STDOUT, std::env::consts::ARCH)?;
    } else if !has("gzip") {
        let mut input = Vec::new();
        while let Message::Binary(bytes) = socket.read()? {
            input.extend(bytes.strip_prefix(&[STDIN]).filter(|_| has("agent")).unwrap_or_default());
            // An empty line is a heartbeat.
            if input.ends_with(b"\n") && !input.trim_ascii().is_empty() {
                say(
                    socket,
                    STDOUT,
                    &format!("{}\n", reply(node, &serde_json::from_slice(&std::mem::take(&mut input))?)),
                )?;
            }
        }
    }
    say(socket, STATUS, &json!({"status": "Success"}).to_string())?;
    while socket.read().is_ok() {}
    Ok(())
}

fn reply(node: u32, order: &Value) -> Value {
    let each = |kind: &str, answer: Value| order[kind].as_array().map(|all| vec![answer; all.len()]);
    if let Some(listening) = each("Listen", json!({"port": 40000, "dns_server": "172.20.0.10"})) {
        return json!({"Listening": listening});
    }
    if let Some(outcomes) = each("Dial", json!({"Passed": {"at_full_size": true}})) {
        let starts = order["Dial"].as_array().into_iter().flatten().filter_map(|dial| dial["after"]["secs"].as_u64());
        thread::sleep(Duration::from_secs(starts.max().unwrap_or(0)));
        return json!({"Dialled": outcomes});
    }
    let pod = |pod| json!({"label": format!("shop/{}", pod_name(node, pod)), "addresses": [address(node, pod + 2)], "eni": pod % 3});
    let service = |address| json!({"cluster_ips": [address], "backends": []});
    json!({"Described": {
        "addresses": [address(node, 1)], "pods": Vec::from_iter((0..PODS_OF_A_NODE).map(pod)), "faults": [],
        "dns": service("172.20.0.10:53"), "api_server": service("172.20.0.1:443"), "other_pods": [], "other_nodes": [],
    }})
}
