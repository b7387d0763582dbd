//! A tmux server of the test's own on n1, whose socket is in the test's `/run`.

use std::fs;

use anyhow::{Context, Result, ensure};

use crate::{
    lab,
    podpath::{self, eventually},
    settings,
};

pub struct Tmux;

impl Tmux {
    /// `script` finds the binary as `$PODPATH` and the node's files at `$NODE_ROOT`, and runs in `/run`.
    pub fn start(width: u16, height: u16, script: &str) -> Result<Self> {
        let (podpath, root) = (settings().podpath.display(), lab::root_of("n1"));
        let setup = format!(
            "cd /run; export PODPATH='{podpath}' NODE_ROOT='{}' LC_ALL=C.UTF-8; unset NO_COLOR",
            root.display()
        );
        fs::write("/run/script", format!("{setup}\n{script}\necho ended with $?; stty -a; sleep 120"))?;
        let tmux = Self;
        tmux.run(&format!("new-session -d -x {width} -y {height} 'sh /run/script' >/dev/null 2>&1")).map(|_| tmux)
    }

    pub fn run(&self, arguments: &str) -> Result<String> {
        let outcome = podpath::run(
            "n1",
            std::process::Command::new("sh").arg("-c").arg(format!("tmux -u -S /run/tmux -f /dev/null {arguments}")),
        )?;
        ensure!(outcome.status == Some(0), "{outcome:#?}");
        Ok(outcome.stdout)
    }

    pub fn await_screen(&self, what: &str, shows: impl Fn(&str) -> bool) -> Result<()> {
        eventually(what, || Ok(shows(&self.run("capture-pane -p")?)))
            .with_context(|| self.run("capture-pane -p").unwrap_or_default())
    }

    /// Presses keys, and waits for a screen on which each list of words shares a line.
    pub fn press(&self, keys: &str, lines: &[&[&str]]) -> Result<()> {
        self.run(&format!("send-keys {keys}"))?;
        let has =
            |screen: &str, words: &[&str]| screen.lines().any(|line| words.iter().all(|word| line.contains(word)));
        self.await_screen(&format!("{lines:?} after {keys:?}"), |screen| lines.iter().all(|words| has(screen, words)))
    }
}

impl Drop for Tmux {
    fn drop(&mut self) {
        let _ = self.run("kill-server");
    }
}
