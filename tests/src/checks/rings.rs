//! A ring keeps its failures when healthy traffic fills it, and a recording says why it stopped.

use std::{
    fs,
    net::UdpSocket,
    path::{Path, PathBuf},
    thread,
    time::Duration,
};

use anyhow::{Context, Result, ensure};
use serde_json::json;

use super::{expect, must_contain};
use crate::{
    bench::loads::{self, Load},
    lab::Lab,
    namespace::Namespace,
    podpath::{self, Tracer},
    recordings::{self, list, offline, report},
    tmux::Tmux,
    traffic::Traffic,
};

const BROKEN: &str = "cart tcp 172.20.0.10:80";

/// The table is repaired at once, so only the state of the failure's own time explains it.
fn fail_once(await_finding: impl FnOnce() -> Result<()>) -> Result<()> {
    Namespace("n1").shell("ip route flush table 2")?;
    BROKEN.parse::<Traffic>()?.must_fail()?;
    await_finding()?;
    Namespace("n1").shell("ip route add default via 10.0.1.1 dev eth1 onlink table 2").map(drop)
}

/// Each datagram is a flow of its own.
fn send_healthy_flows(rounds: u32) -> Result<()> {
    for _ in 0..rounds {
        Namespace("web").enter(|| {
            (0..100).try_for_each(|_| Ok(_ = UdpSocket::bind("0.0.0.0:0")?.send_to(b"x", "10.0.2.20:9125")?))
        })?;
        thread::sleep(Duration::from_millis(100));
    }
    Ok(())
}

fn is_thinned(path: &Path) -> Result<bool> {
    let bytes = recordings::unpack(path)?;
    let header = bytes.split(|&byte| byte == b'\n').nth(1).context("the recording has no header")?;
    Ok(serde_json::from_slice::<serde_json::Value>(header)?["thinned"].is_object())
}

pub fn keeps_a_failure_through_a_flood() -> Result<()> {
    let _lab = Lab::build("eni")?;
    let mut tracer = Tracer::record("n1", "--ring 10m --max-size 100kB")?;
    fail_once(|| tracer.await_finding(&json!({"cause": "empty-route-table"})).map(drop))?;
    send_healthy_flows(60)?;
    let path = tracer.finish_recording()?;
    ensure!(is_thinned(&path)? && fs::metadata(&path)?.len() <= 100_000, "the flood did not go round the ring");
    expect(&report(&[&path])?, json!({"findings": [{"cause": "empty-route-table", "source": "shop/cart"}]}))?;
    must_contain(&offline("report", &[&path])?.stdout, &["only failing flows"])
}

pub fn terminal_saves_a_failure_after_a_flood() -> Result<()> {
    const MAX_ROUNDS: u32 = 20;
    let _lab = Lab::build("eni")?;
    loads::prepare()?;
    let tmux = Tmux::start(100, 30, "$PODPATH --host-root $NODE_ROOT")?;
    tmux.press("", &[&["No packet has crossed this node"]])?;
    let failing: &[&[&str]] = &[&["shop/cart", "empty route table"]];
    fail_once(|| tmux.press("", failing))?;
    for _ in 0..MAX_ROUNDS {
        Load::Connections.run(Duration::from_secs(4))?;
        tmux.press("S", failing)?;
        let path = await_saved_file()?;
        if is_thinned(&path)? {
            let report = report(&[&path])?;
            expect(&report, json!({"recordings": [{"ending": "whole", "stop_reason": "saved"}]}))?;
            let has_it = list(&report, "findings").iter().any(|finding| finding["cause"] == "empty-route-table");
            ensure!(has_it, "the failure on the screen is not in the file: {}", report["findings"]);
            return Ok(());
        }
        fs::remove_file(path)?;
    }
    anyhow::bail!("the flood never filled the ring")
}

fn await_saved_file() -> Result<PathBuf> {
    let find = || {
        let paths = fs::read_dir("/run").ok()?.flatten().map(|file| file.path());
        let mut saved = paths.filter(|path| path.to_string_lossy().starts_with("/run/podpath-n1-"));
        saved.find(|path| recordings::unpack(path).is_ok_and(|bytes| bytes.ends_with(&[0; 8])))
    };
    podpath::eventually("a saved file with its end mark", || Ok(find().is_some()))?;
    find().context("the saved file has gone")
}

pub fn says_why_it_stopped() -> Result<()> {
    let _lab = Lab::build("eni")?;
    let timed = Tracer::start("n1", "record -o /run/time-up --duration 1s")?;
    let full = Tracer::start("n1", "record -o /run/size-limit --max-size 15kB")?;
    let waiting = Tracer::start("n1", "record -o /run/finding --until-finding")?;
    let signalled = Tracer::start("n1", "record -o /run/signal")?;
    podpath::run("n1", &mut podpath::command("n1", "why shop/web shop/orders -o /run/answer"))?;
    send_healthy_flows(15)?;
    Namespace("n1").shell("ip route flush table 2")?;
    BROKEN.parse::<Traffic>()?.must_fail()?;
    [timed, full, waiting].into_iter().try_for_each(|tracer| tracer.await_end().map(drop))?;
    signalled.finish()?;
    for reason in ["time-up", "size-limit", "finding", "signal", "answer"] {
        let path = Path::new("/run").join(reason);
        expect(&report(&[&path])?, json!({"recordings": [{"ending": "whole", "stop_reason": reason}]}))?;
        for command in ["report", "report --format markdown"] {
            let says_so = offline(command, &[&path])?.stdout.contains("reached its size limit");
            ensure!(says_so == (reason == "size-limit"), "`{command}` is wrong about the size limit of {reason}");
        }
    }
    Ok(())
}
