//! The TUI, from the real binary against a broken lab.

use std::{
    fs::{self, File},
    io::Write,
    path::Path,
    thread,
    time::Duration,
};

use anyhow::{Context, Result, ensure};
use nix::{
    fcntl::{FcntlArg, FdFlag, OFlag, fcntl},
    sys::signal::{Signal, kill},
    unistd::Pid,
};
use serde_json::json;

use super::expect;
use crate::{
    lab::Lab,
    namespace::Namespace,
    podpath::{self, Tracer, eventually},
    process::Process,
    recordings,
    scenario::Scenario,
    tmux::Tmux,
    traffic::Traffic,
};

const LIVE: &str = "$PODPATH --host-root $NODE_ROOT";
const BROKEN: &str = "cart tcp 172.20.0.10:80";
const HEALTHY: &str = "web tcp 172.20.0.10:80";
const RESTORED: &[&[&str]] = &[&["tracing all traffic"], &["ended with 0"], &[" icanon", " echo "]];

pub fn live() -> Result<()> {
    let _lab = Lab::build("eni")?;
    let tmux = Tmux::start(80, 24, LIVE)?;
    tmux.press("", &[&["No packet has crossed this node"], &["all traffic", "0 events lost"]])?;
    Namespace("n1").shell("ip route flush table 2")?;
    (0..2).try_for_each(|_| BROKEN.parse::<Traffic>()?.must_fail())?;
    HEALTHY.parse::<Traffic>()?.must_work()?;
    let failing = ["> LOST", "2 ▸", "shop/cart", "shop/orders:80", "empty route table"];
    tmux.press(
        "",
        &[
            &failing,
            &["pod", "veth", "DNAT", "route", "ENI", "✗ network"],
            &["Table 2 has no route"],
            &["Quick fix", "ip route add default"],
        ],
    )?;
    tmux.press("j", &[&["> ", "shop/web"], &["DELIVERED"]])?;
    tmux.press("Up Enter Down Enter Up", &[&["[Path]"], &["tried", "rule 1536 -> table 2: no route"]])?;
    tmux.press("Tab End", &[&["inferred", "the CNI's result puts shop/cart"]])?;
    tmux.press("Tab", &[&["≠", "table 2: none, main", "route     main"]])?;
    tmux.press(
        "Tab",
        &[
            &["eth1", "ENI"],
            &["ago", "route default dev eth1 in table 2 was deleted"],
            &["shop/cart", "ENI 1, table 2"],
        ],
    )?;
    tmux.press("Escape", &[&["[Flows]"]])?;
    tmux.press("/ web Enter", &[&["0 failing of 1"], &["/web"]])?;
    tmux.press("Escape", &[&["2 failing of 3"]])?;
    tmux.run("resize-window -x 160 -y 45")?;
    tmux.press("", &[&["BACKEND", "BYTES", "RETX", "CONNECT"], &["10.0.2.20:8080", "empty route table"]])?;

    Namespace("n1").shell("ip route add default via 10.0.1.1 dev eth1 onlink table 2")?;
    tmux.press("w", &[&["DELIVERED", "shop/cart -> shop/orders:80"], &["Full-size packets"]])?;
    tmux.press("S", &[&["Saved the recent past as /run/podpath-n1-"]])?;
    tmux.press("q", RESTORED)?;
    let saved =
        fs::read_dir("/run")?.flatten().find(|file| file.file_name().to_string_lossy().starts_with("podpath-n1-"));
    let report = recordings::report(&[&saved.context("nothing was saved")?.path()])?;
    expect(&report, json!({"findings": [{"cause": "empty-route-table", "connections": 2}]}))
}

/// Only the TUI explains a flow that has neither failed nor been answered.
pub fn one_way_flow() -> Result<()> {
    let _lab = Lab::build("eni")?;
    let tmux = Tmux::start(80, 24, LIVE)?;
    tmux.press("", &[&["No packet"]])?;
    "web udp-one-way 10.0.2.20:9125".parse::<Traffic>()?.must_work()?;
    tmux.press("", &[&["0 failing of 1"], &["shop/web", "10.0.2.20:9125"]])?;
    tmux.press("Enter Tab", &[&["no-reply-yet"]])?;
    tmux.press("q", RESTORED)
}

pub fn plain_and_signalled() -> Result<()> {
    let _lab = Scenario::load("eni-stale-mac")?.stage()?;
    let tmux = Tmux::start(80, 24, &format!("NO_COLOR=1 LC_ALL=C sh -c 'echo $$ > pid; exec {LIVE}'"))?;
    tmux.press("", &[&["No packet"]])?;
    BROKEN.parse::<Traffic>()?.must_fail()?;
    tmux.press("", &[&["> DROPPED"], &["-X dropped"], &["OTHERHOST"]])?;
    let screen = tmux.run("capture-pane -p -e")?;
    let has_colour = (31..=37).any(|colour| screen.contains(&format!("[{colour}m"))) || screen.contains("[38;");
    ensure!(screen.is_ascii() && !has_colour && screen.contains("[7m"), "{screen:?}");
    kill(Pid::from_raw(fs::read_to_string("/run/pid")?.trim().parse()?), Signal::SIGTERM)?;
    tmux.press("", RESTORED)
}

/// A failure attaches the deep probes, which shows that capture goes on while no frame can be written.
pub fn stalled() -> Result<()> {
    let _lab = Lab::build("eni")?;
    let pty = nix::pty::openpty(&nix::pty::Winsize { ws_row: 24, ws_col: 80, ws_xpixel: 0, ws_ypixel: 0 }, None)?;
    fcntl(&pty.master, FcntlArg::F_SETFD(FdFlag::FD_CLOEXEC))?;
    let mut filler = File::options().write(true).open(nix::unistd::ttyname(&pty.slave)?)?;
    fcntl(&filler, FcntlArg::F_SETFL(OFlag::O_NONBLOCK))?;
    while filler.write(&[b' '; 64]).is_ok() {}
    let mut command = podpath::command("n1", "");
    command.env("TERM", "xterm").stdin(pty.slave.try_clone()?).stdout(pty.slave).stderr(File::create("/run/notices")?);
    let mut podpath = Process::start("n1", &mut command)?;
    eventually("it to trace", || Ok(fs::read_to_string("/run/notices")?.starts_with("tracing")))?;
    let links = || {
        let descriptors = fs::read_dir(format!("/proc/{}/fd", podpath.id()))?.flatten();
        anyhow::Ok(
            descriptors
                .filter(|file| fs::read_link(file.path()).is_ok_and(|target| target.to_string_lossy().contains("link")))
                .count(),
        )
    };
    let before = links()?;
    Namespace("n1").shell("iptables-nft -I FORWARD -p tcp -j DROP")?;
    BROKEN.parse::<Traffic>()?.must_fail()?;
    eventually("the deep probes", || Ok(links()? > before))?;
    // As when an SSH connection breaks. It is not podpath's controlling terminal, so no signal comes.
    drop(pty.master);
    eventually("podpath to end", || podpath.has_ended())
}

pub fn replay() -> Result<()> {
    let _lab = Scenario::load("vxlan-far-node-drops")?.stage()?;
    let (mut near, far) = (Tracer::record("n1", "")?, Tracer::record("n2", "")?);
    thread::sleep(Duration::from_millis(200));
    "cart tcp 10.96.0.20:80".parse::<Traffic>()?.must_fail()?;
    near.await_finding(&json!({"verdict": "lost"}))?;
    let files = [near.finish_recording()?, far.finish_recording()?].map(|path| Path::display(&path).to_string());
    // Replay without root and without the cluster, as a maintainer would.
    let tmux = Tmux::start(
        100,
        30,
        &format!("setpriv --bounding-set=-all --inh-caps=-all $PODPATH replay {}", files.join(" ")),
    )?;
    let joined: &[&[&str]] =
        &[&["n1+n2", "1 failing of 1"], &["> DROPPED", "shop/cart", "firewall rule"], &["network"], &["paused"]];
    tmux.press("", joined)?;
    tmux.press("'<'", &[&["No packet has crossed this node by this time"], &["paused", " 0.00 s"]])?;
    tmux.press(".", &[&["of 1"]])?;
    tmux.press("+ + Space", joined)?;
    tmux.press("w", &[&["this is a recording"]])?;
    tmux.press("C-c", &[&["ended with 0"]])
}

/// Prints the screen that the README shows.
pub fn screenshot() -> Result<()> {
    let _lab = Lab::build("eni")?;
    let tmux = Tmux::start(134, 30, LIVE)?;
    tmux.press("", &[&["No packet"]])?;
    let send = |traffic: &str, times| {
        (0..times).try_for_each(|_| traffic.parse::<Traffic>().map(|traffic| _ = traffic.works_now()))
    };
    for second in 0..14 {
        if second == 8 {
            send("web tcp 10.0.1.21:9090", 1)?;
            Namespace("n1").shell("ip route flush table 2")?;
        }
        [
            (HEALTHY, 1 + second * 7 % 5),
            ("web udp 172.20.0.53:53", 1 + second % 3),
            ("cart tcp 172.20.0.11:80", 1),
            ("web udp-one-way 10.0.2.20:9125", 1),
        ]
        .into_iter()
        .try_for_each(|(traffic, times)| send(traffic, times))?;
        if second >= 8 { send(BROKEN, 2)? } else { thread::sleep(Duration::from_secs(1)) }
    }
    tmux.press("", &[&["> LOST", "12 ▸"]])?;
    print!("{}", tmux.run("capture-pane -p -e -N")?);
    Ok(())
}
