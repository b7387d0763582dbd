//! podpath and other tc programs both keep working, whichever is attached first.

use std::{
    net::{TcpListener, TcpStream},
    time::Duration,
};

use anyhow::{Result, ensure};
use nix::sys::signal::Signal;
use serde_json::json;

use super::expect;
use crate::{
    datapath::{self, Position},
    lab::Lab,
    namespace::Namespace,
    podpath::Tracer,
    traffic::Traffic,
};

/// The node must be seen to send the SYN and to get the answer.
fn must_see_both_ways(tracer: &mut Tracer, target: &str, device: &str) -> Result<()> {
    let traffic: Traffic = format!("cart tcp {target}").parse()?;
    let hops = json!([{"step": "in", "place": "node"}, {"step": "out", "device": device}]);
    tracer.repeat_until(&json!({"verdict": "delivered", "hops": hops}), || traffic.must_work())
}

pub fn other_tc_programs() -> Result<()> {
    let _lab = Lab::build("eni")?;

    let _server = Namespace("orders").enter(|| Ok(TcpListener::bind("0.0.0.0:5432")?))?;
    let is_reached = || {
        let target = "10.0.2.20:5432".parse()?;
        Namespace("cart").enter(|| Ok(TcpStream::connect_timeout(&target, Duration::from_secs(1)).is_ok()))
    };
    ensure!(is_reached()?, "only the program should block it");
    for (position, comes_first) in
        Position::available().into_iter().flat_map(|position| [(position, true), (position, false)])
    {
        let attach = || Namespace("n1").enter(|| datapath::police("eth1", position));
        let early = comes_first.then(attach).transpose()?;
        let mut tracer = Tracer::start("n1", "--all")?;
        let _program = early.map_or_else(attach, Ok)?;
        must_see_both_ways(&mut tracer, "10.0.2.20:8080", "eth1")?;
        ensure!(!is_reached()?, "podpath has disarmed a {position:?} program");
        tracer.await_finding(&json!({"verdict": "dropped", "destination": "10.0.2.20:5432"}))?;
        for finding in tracer.finish()?.iter().filter(|finding| finding["destination"] != "10.0.2.20:5432") {
            expect(finding, json!({"verdict": "delivered"}))?;
        }
        ensure!(!is_reached()?, "podpath has taken a {position:?} program with it");
    }
    Ok(())
}

/// A device is replaced by an identical one while podpath is stopped, so the node's state looks unchanged.
pub fn a_new_device_takes_an_ifindex() -> Result<()> {
    let _lab = Lab::build("vxlan")?;
    let mut tracer = Tracer::start("n1", "--all")?;
    tracer.signal(Signal::SIGSTOP)?;
    Namespace("n1").shell(
        "index=$(ip -o link show flannel.1 | cut -d: -f1)
        ip link delete flannel.1
        ip link add flannel.1 index $index address 02:00:00:00:f4:01 up type vxlan id 1 local 192.168.50.1 dev eth0 dstport 8472 nolearning
        ip address add 10.244.1.0/32 dev flannel.1
        ip route add 10.244.2.0/24 via 10.244.2.0 dev flannel.1 onlink
        ip neighbour add 10.244.2.0 lladdr 02:00:00:00:f4:02 dev flannel.1 nud permanent
        bridge fdb add 02:00:00:00:f4:02 dev flannel.1 dst 192.168.50.2",
    )?;
    tracer.signal(Signal::SIGCONT)?;
    must_see_both_ways(&mut tracer, "10.244.2.7:8080", "flannel.1")?;
    tracer.finish()?.iter().try_for_each(|finding| expect(finding, json!({"verdict": "delivered"})))
}
