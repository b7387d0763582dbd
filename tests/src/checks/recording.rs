//! `record` loses nothing and leaks nothing.

use std::{
    fs,
    net::UdpSocket,
    os::unix::fs::PermissionsExt,
    path::Path,
    process::{Command, Stdio},
    thread,
    time::Duration,
};

use anyhow::{Result, ensure};
use nix::mount::{MsFlags, mount};
use serde_json::json;

use super::{expect, must_contain};
use crate::{
    lab::{self, Lab},
    namespace::Namespace,
    podpath::{self, Tracer},
    recordings::{self, list, offline, report},
    scenario::Scenario,
    traffic::Traffic,
};

const BROKEN: &str = "cart tcp 172.20.0.10:80";

/// Each flow has its own source port.
fn send_datagrams(count: usize, payload: &[u8]) -> Result<()> {
    Namespace("web").enter(|| {
        (0..count).try_for_each(|_| Ok(_ = UdpSocket::bind("0.0.0.0:0")?.send_to(payload, "10.0.2.20:9125")?))
    })
}

pub fn is_private() -> Result<()> {
    let _lab = Lab::build("eni")?;
    let root = lab::root_of("n1");
    let files = [
        (
            "etc/cni/net.d/10-aws.conflist",
            r#"{"plugins": [{"type": "aws-cni", "token": "SECRET"}, {"type": "portmap"}]}"#,
        ),
        ("etc/os-release", "NAME=SECRET\nPRETTY_NAME=\"Lab Linux 1\"\n"),
        ("usr/lib/systemd/libsystemd-shared-255.so", ""),
    ];
    for (path, text) in files.map(|(path, text)| (root.join(path), text)) {
        path.parent().map(fs::create_dir_all).transpose()?;
        fs::write(path, text)?;
    }
    let tracer = Tracer::record("n1", "")?;
    send_datagrams(1, b"SECRET")?;
    let path = tracer.finish_recording()?;
    let versions = json!({"os_image": "Lab Linux 1", "systemd": "255", "cni": "aws-cni, portmap"});
    let flows = json!([{"source": "shop/web", "packets": 1, "nodes": ["n1"]}]);
    expect(&report(&[&path])?, json!({"recordings": [{"node": "n1", "versions": versions}], "flows": flows}))?;
    ensure!(!recordings::unpack(&path)?.windows(6).any(|window| window == b"SECRET"), "a secret is in the file");

    fs::write(&path, "precious")?;
    fs::set_permissions(&path, fs::Permissions::from_mode(0o644))?;
    let run = |arguments: &str| podpath::run("n1", podpath::command("n1", arguments).arg(&path));
    run("record -o")?.must_complain(&["exists", "--force"])?;
    run("why shop/cart shop/orders -o")?.must_complain(&["exists"])?;
    run("record --pod nothing --force -o")?.must_complain(&["no pod nothing"])?;
    ensure!(fs::read(&path)? == b"precious", "it was overwritten");
    ensure!(run("record --duration 100ms --force -o")?.status == Some(0), "--force did not work");

    let piped = podpath::spawn_on(
        "n1",
        podpath::command("n1", "why shop/cart shop/orders -o -").stdout(Stdio::piped()).stderr(Stdio::null()),
    )?;
    let mut reader = Command::new(&crate::settings().podpath);
    reader.args(["report", "-", "--format=json"]).stdin(piped.stdout.expect("it is piped"));
    expect(&podpath::Outcome::of(reader.output()?)?.finding()?, json!({"passed": [{"source": "shop/cart"}]}))?;

    let copy = recordings::new_path();
    offline(&format!("redact -o {}", copy.display()), &[&path])?;
    for file in [path, copy] {
        ensure!(fs::metadata(&file)?.permissions().mode() & 0o777 == 0o600, "others can read {file:?}");
    }
    Ok(())
}

fn must_be_cut_with_its_finding(path: &Path) -> Result<()> {
    let outcome = offline("report --format json", &[path])?;
    must_contain(&outcome.stderr, &["cut off after"])?;
    expect(
        &outcome.finding()?,
        json!({"findings": [{"cause": "stale-gateway-mac"}], "recordings": [{"ending": "cut"}]}),
    )
}

pub fn outlasts_a_kill_and_a_full_disk() -> Result<()> {
    let _lab = Scenario::load("eni-stale-mac")?.stage()?;
    fs::create_dir("/run/small")?;
    mount(Some("tmpfs"), "/run/small", Some("tmpfs"), MsFlags::empty(), Some("size=32k"))?;
    let mut tracers =
        [Tracer::start("n1", "record -o /run/killed")?, Tracer::start("n1", "record -o /run/small/full")?];
    BROKEN.parse::<Traffic>()?.must_fail()?;
    tracers.iter_mut().try_for_each(|tracer| tracer.await_finding(&json!({})).map(drop))?;
    thread::sleep(Duration::from_secs(1));
    let [killed, full] = tracers;
    drop(killed);
    send_datagrams(3000, b"x")?;
    let (status, notices) = full.await_end()?;
    ensure!(status == Some(2), "it ended with {status:?}");
    must_contain(&notices, &["No space left", "all but its last second"])?;
    ["/run/killed", "/run/small/full"].into_iter().try_for_each(|path| must_be_cut_with_its_finding(Path::new(path)))
}

pub fn keeps_to_its_limits() -> Result<()> {
    const LIMIT: u64 = 60_000;
    let _lab = Scenario::load("eni-stale-mac")?.stage()?;
    let plain = Tracer::start("n1", "record -o /run/plain --max-size 60kB")?;
    let by_size = Tracer::start("n1", "record -o /run/by-size --max-size 60kB --until-finding")?;
    Namespace("n1").shell("mkfifo /run/pipe")?;
    let streamed = thread::spawn(|| fs::write("/run/streamed", fs::read("/run/pipe")?));
    let to_pipe = Tracer::start("n1", "record -o /run/pipe --max-size 60kB --until-finding")?;
    let by_time = Tracer::start("n1", "record -o /run/by-time --ring 8s --until-finding")?;
    for _ in 0..120 {
        send_datagrams(35, b"x")?;
        thread::sleep(Duration::from_millis(150));
    }
    must_contain(&plain.await_end()?.1, &["stopped at the size limit"])?;
    BROKEN.parse::<Traffic>()?.must_fail()?;
    for waiting in [by_size, by_time, to_pipe] {
        ensure!(waiting.await_end()?.0 == Some(0), "it did not end well");
    }
    streamed.join().expect("it does not panic")?;
    for path in ["/run/by-size", "/run/by-time", "/run/streamed"] {
        let report = report(&[Path::new(path)])?;
        // The node's state was read before the part that the ring has kept, and must still be in the file.
        expect(
            &report,
            json!({"findings": [{"cause": "stale-gateway-mac", "source": "shop/cart"}], "recordings": [{"ending": "whole"}]}),
        )?;
        ensure!(list(&report, "flows").len() < 3500, "{path} has not dropped its oldest flows");
    }
    expect(&report(&[Path::new("/run/plain")])?, json!({"recordings": [{"ending": "whole"}]}))?;
    ["/run/plain", "/run/by-size", "/run/streamed"].into_iter().try_for_each(|path| {
        ensure!(fs::metadata(path)?.len() <= LIMIT, "{path} is too large");
        Ok(())
    })
}

/// In a time namespace, podpath's monotonic clock differs from the one that its BPF programs read.
pub fn in_a_time_namespace() -> Result<()> {
    let _lab = Scenario::load("eni-empty-table")?.stage()?;
    let podpath = podpath::command("n1", "why shop/cart shop/orders --format json");
    let mut command = Command::new("unshare");
    command.args(["--time", "--monotonic", "600", "--fork"]).arg(podpath.get_program()).args(podpath.get_args());
    expect(
        &podpath::run("n1", &mut command)?.finding()?,
        json!({"cause": "empty-route-table", "hops": [{"step": "dnat", "by": {}}]}),
    )
}
