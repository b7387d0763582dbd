//! The text, the piped lines and the TUI, from the real binary.

use std::{
    io::{BufRead, BufReader},
    process::Stdio,
};

use anyhow::{Context, Result, ensure};

use crate::{
    lab::{self, Lab},
    namespace::Namespace,
    podpath::{self, eventually},
    scenario::Scenario,
    settings,
    traffic::Traffic,
};

fn must_contain(text: &str, parts: &[&str]) -> Result<()> {
    parts.iter().try_for_each(|part| {
        ensure!(text.contains(part), "{part:?} is not in:\n{text}");
        Ok(())
    })
}

pub fn text_with_hostile_names() -> Result<()> {
    let mut lab = Lab::build("eni")?;
    let pod =
        "name = \"shop/x\\u001b[2J\\n\"\nnode = 'n1'\nveth = 'a;reboot'\naddresses = ['10.0.1.12']\nwiring.eni = 0";
    lab.add_pod("hostile", &toml::from_str(pod)?)?;
    Namespace("n1").shell("ip link set 'a;reboot' address 06:00:00:00:00:01")?;
    let outcome = podpath::run("n1", &mut podpath::command("n1", "why shop/x shop/orders:80"))?;
    ensure!(outcome.status == Some(1) && outcome.stderr.starts_with("tracing"), "{outcome:#?}");
    ensure!(
        !outcome.stdout.contains('\x1b') && !outcome.stderr.contains('\x1b'),
        "an escape got through: {outcome:#?}"
    );
    let title = r"DROPPED  shop/x\u{1b}[2J\n -> shop/orders:80";
    must_contain(
        &outcome.stdout,
        &[title, "OTHERHOST", "\nNow       ip link set dev 'a;reboot' address 02:00:00:00:ee:0c\n", "\nFor good  "],
    )
}

pub fn piped_lines() -> Result<()> {
    let _lab = Scenario::load("eni-stale-mac")?.stage()?;
    let mut child =
        podpath::spawn_on("n1", podpath::command("n1", "--duration 2m").stdout(Stdio::piped()).stderr(Stdio::piped()))?;
    let mut notices = BufReader::new(child.stderr.take().context("no stderr")?).lines();
    let mut lines = BufReader::new(child.stdout.take().context("no stdout")?).lines();
    must_contain(&notices.next().context("no notice")??, &["tracing all traffic on n1"])?;

    // Connections that fail alike share a line.
    for target in ["172.20.0.10:80", "172.20.0.10:80", "172.20.0.11:80"] {
        format!("cart tcp {target}").parse::<Traffic>()?.must_fail()?;
    }
    for start in ["DROPPED  shop/cart -> shop/orders:80  TCP  [stale-gateway-mac]", "DROPPED  shop/cart -> shop/web:80"]
    {
        must_contain(&lines.next().context("too few lines")??, &[start, "02:00:00:00:ee:15"])?;
    }

    // As after `| head`.
    drop(lines);
    "cart tcp 10.0.2.20:1".parse::<Traffic>()?.must_fail()?;
    eventually("podpath to notice the closed pipe", || Ok(child.try_wait()?.is_some_and(|status| status.success())))
}

/// A tmux server of the test's own, whose socket is in the test's `/run`.
struct Tmux;

impl Tmux {
    fn run(&self, arguments: &str) -> Result<String> {
        Namespace("n1").shell(&format!("tmux -u -S /run/tmux -f /dev/null {arguments}"))
    }

    fn await_screen(&self, what: &str, shows: impl Fn(&str) -> bool) -> Result<()> {
        eventually(what, || Ok(shows(&self.run("capture-pane -p")?)))
            .with_context(|| self.run("capture-pane -p").unwrap_or_default())
    }
}

impl Drop for Tmux {
    fn drop(&mut self) {
        let _ = self.run("kill-server");
    }
}

pub fn terminal() -> Result<()> {
    let _lab = Scenario::load("eni-empty-table")?.stage()?;
    let podpath = format!("{} --host-root {}", settings().podpath.display(), lab::root_of("n1").display());
    let tmux = Tmux;
    tmux.run(&format!("new-session -d -x 80 -y 24 '{podpath}; echo ended with $?; sleep 120' >/dev/null 2>&1"))?;
    tmux.await_screen("an empty screen that says why", |screen| {
        screen.contains("No packet has crossed this node yet")
    })?;

    "cart tcp 172.20.0.10:80".parse::<Traffic>()?.must_fail()?;
    "web tcp 172.20.0.10:80".parse::<Traffic>()?.must_work()?;
    let row_has = |screen: &str, row: usize, words: &[&str]| {
        screen.lines().nth(row).is_some_and(|line| words.iter().all(|word| line.contains(word)))
    };
    tmux.await_screen("the older, failing flow to come first with its path", |screen| {
        row_has(screen, 1, &["> LOST", "shop/cart", "shop/orders:80", "empty-route-table"])
            && row_has(screen, 2, &["shop/web"])
            && screen.contains("Table 2 has no route")
            && screen.contains("rule 1536 -> table 2: no route")
    })?;
    tmux.run("send-keys j")?;
    tmux.await_screen("the healthy flow", |screen| {
        row_has(screen, 2, &["> ", "shop/web"]) && screen.contains("DELIVERED")
    })?;
    tmux.run("send-keys Up Enter End")?;
    tmux.await_screen("the evidence", |screen| screen.contains("the CNI's result puts shop/cart"))?;
    tmux.run("send-keys q")?;
    tmux.await_screen("the shell's own screen", |screen| {
        screen.contains("tracing all traffic") && screen.contains("ended with 0")
    })
}
