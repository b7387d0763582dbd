//! Files as people handle them: under sudo, and in folders.

use std::{
    fs,
    os::unix::{
        fs::{MetadataExt, chown, symlink},
        process::CommandExt,
    },
    path::Path,
    process::Command,
};

use anyhow::{Context, Result, ensure};
use serde_json::json;

use super::{expect, must_contain};
use crate::{
    namespace::feed,
    podpath::{self, Outcome, Tracer},
    recordings::{self, list, offline},
    scenario::Scenario,
    settings,
    tmux::Tmux,
    traffic::Traffic,
};

const USER: u32 = 1234;
const GROUP: u32 = 4321;
const WHY: &str = "why shop/cart shop/orders";

/// sudo tells who ran it by these variables.
fn sudo(arguments: &str) -> Command {
    let mut command = podpath::command("n1", arguments);
    command.env("SUDO_UID", USER.to_string()).env("SUDO_GID", GROUP.to_string());
    command
}

fn run_with_sudo(arguments: &str) -> Result<Outcome> {
    podpath::run("n1", &mut sudo(arguments))
}

fn must_have(path: &str, owner: (u32, u32), mode: u32) -> Result<()> {
    let found = fs::symlink_metadata(path)?;
    let found = ((found.uid(), found.gid()), found.mode() & 0o777);
    ensure!(found == (owner, mode), "{path} has the owner {:?} and the mode {:o}", found.0, found.1);
    Ok(())
}

fn must_be_the_users(path: &str) -> Result<()> {
    must_have(path, (USER, GROUP), 0o600)
}

pub fn belong_to_the_sudo_user() -> Result<()> {
    let _lab = Scenario::load("eni-stale-mac")?.stage()?;
    run_with_sudo(&format!("{WHY} -o /run/why.gz"))?;
    must_be_the_users("/run/why.gz")?;
    run_with_sudo("record --duration 100ms --force -o /run/why.gz")?;
    must_be_the_users("/run/why.gz")?;

    let ring = Tracer::spawn("n1", &mut sudo("record -o /run/ring.gz --ring 1s --until-finding --format json"))?;
    let first = fs::File::open("/run/ring.gz")?;
    podpath::eventually("the ring to be rewritten", || Ok(first.metadata()?.nlink() == 0))?;
    "cart tcp 172.20.0.10:80".parse::<Traffic>()?.must_fail()?;
    ring.await_end()?;
    must_be_the_users("/run/ring.gz")?;

    fs::create_dir("/run/saved")?;
    let script = format!("cd saved; SUDO_UID={USER} SUDO_GID={GROUP} $PODPATH --host-root $NODE_ROOT");
    let tmux = Tmux::start(160, 24, &script)?;
    tmux.press("", &[&["Flows"]])?;
    tmux.press("S", &[&["/run/saved/podpath-"]])?;
    let saved = fs::read_dir("/run/saved")?.next().context("the TUI has saved nothing")??.path();
    must_be_the_users(&saved.to_string_lossy())?;

    run_with_sudo("redact /run/ring.gz -o /run/share/public/")?;
    must_have("/run/share", (USER, GROUP), 0o700)?;
    must_have("/run/share/public", (USER, GROUP), 0o700)?;
    must_be_the_users("/run/share/public/ring.gz")?;
    must_have("/run", (0, 0), 0o755)?;

    // The user may not be able to reach the folder in which the binary was built.
    // A copy made in this process could still be open in a child of another test, and would then not run.
    ensure!(Command::new("cp").arg(&settings().podpath).arg("/run/podpath").status()?.success(), "cp failed");
    for path in ["/run/ring.gz", "/run/share/public"] {
        let report =
            Command::new("/run/podpath").args(["report", "--format=json", path]).uid(USER).gid(GROUP).output()?;
        expect(&Outcome::of(report)?.finding()?, json!({"findings": [{"cause": "stale-gateway-mac"}]}))?;
    }
    Ok(())
}

pub fn sudo_takes_over_nothing() -> Result<()> {
    let _lab = Scenario::load("eni-stale-mac")?.stage()?;
    let replace = |path: &str| run_with_sudo(&format!("{WHY} --force -o {path}"));
    fs::create_dir("/run/home")?;
    chown("/run/home", Some(USER), Some(GROUP))?;
    fs::write("/run/roots", "precious")?;
    symlink("/run/roots", "/run/home/symlink")?;
    symlink("/run/absent", "/run/home/dangling")?;
    fs::hard_link("/run/roots", "/run/home/hard-link")?;
    for path in ["/run/home/symlink", "/run/home/dangling", "/run/home/hard-link"] {
        run_with_sudo(&format!("{WHY} -o {path}"))?.must_complain(&["exists"])?;
        replace(path)?;
        must_be_the_users(path)?;
    }
    ensure!(fs::read("/run/roots")? == b"precious" && !Path::new("/run/absent").exists(), "a link was followed");
    ensure!(fs::metadata("/run/roots")?.uid() == 0, "root's file has changed hands");

    must_contain(&replace("/run/roots")?.stderr, &["belongs to root"])?;
    must_have("/run/roots", (0, 0), 0o600)?;

    // A null device and a disk that no driver has, both of the test's own.
    feed(&["sh"], "mknod -m 600 /run/home/null c 1 3 && mknod -m 600 /run/home/disk b 0 0")?;
    must_contain(&replace("/run/home/null")?.stderr, &["wrote /run/home/null"])?;
    replace("/run/home/disk")?.must_complain(&["is a disk"])?;
    must_have("/run/home/null", (0, 0), 0o600)
}

pub fn folders() -> Result<()> {
    let _lab = Scenario::load("vxlan-healthy")?.stage()?;
    let tracers = [Tracer::record("n1", "")?, Tracer::record("n2", "")?];
    "cart tcp 10.96.0.20:80".parse::<Traffic>()?.must_work()?;
    let [n1, n2] = tracers.map(Tracer::finish_recording);
    let folder = Path::new("/run/incident");
    fs::create_dir(folder)?;
    let must_refuse = |words: &[&str]| {
        let mut commands = ["report", "replay", "redact -o /run/unmade/"].into_iter();
        commands.try_for_each(|command| offline(command, &[folder])?.must_complain(words))
    };
    must_refuse(&["/run/incident is empty"])?;
    feed(&["sh"], "cd /run/incident && echo notes | gzip > notes.gz && : > empty && mkfifo pipe && mkdir old")?;
    must_refuse(&["holds no recording", "notes.gz"])?;
    ensure!(!Path::new("/run/unmade").exists(), "a redaction that failed has made its folder");

    fs::write(folder.join("first node.txt"), recordings::unpack(&n1?)?)?;
    fs::write(folder.join("second"), gzipped_again(&n2?)?)?;
    let joined = json!({"flows": [{"nodes": ["n1", "n2"]}]});
    let outcome = offline("report --format json", &[folder])?;
    must_contain(&outcome.stderr, &["skipped", "empty, notes.gz, old and 1 more"])?;
    expect(&outcome.finding()?, joined.clone())?;

    for output in ["/run/incident/public/", "/run/shared"] {
        let outcome = offline(&format!("redact -o {output}"), &[folder])?;
        ensure!(outcome.status == Some(0), "{outcome:#?}");
        let redacted = recordings::report(&[Path::new(output)])?;
        let is_joined = list(&redacted, "flows").iter().any(|flow| list(flow, "nodes").len() == 2);
        ensure!(is_joined && Path::new(output).join("second").is_file(), "{redacted:#}");
    }
    expect(&recordings::report(&[folder])?, joined)?;

    fs::write(folder.join("newer"), "podpath recording 99\n{}\n")?;
    must_refuse(&["/run/incident/newer", "version 99"])
}

fn gzipped_again(path: &Path) -> Result<Vec<u8>> {
    Ok(Command::new("gzip").arg("-c").arg(path).output()?.stdout)
}
