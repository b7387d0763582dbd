//! Named network namespaces, and running things inside them.

use std::{
    fs::{self, File},
    io::Write,
    path::PathBuf,
    process::{Command, Stdio},
    thread,
};

use anyhow::{Context, Result, ensure};
use nix::{
    mount::{MntFlags, MsFlags, mount, umount2},
    sched::{CloneFlags, setns, unshare},
};

pub const FOLDER: &str = "/run/netns";

#[derive(Clone, Copy)]
pub struct Namespace<'a>(pub &'a str);

/// Runs `work` on a new thread, so that the namespaces it moves into end with it.
pub fn on_own_thread<T: Send>(work: impl FnOnce() -> Result<T> + Send) -> Result<T> {
    thread::scope(|scope| scope.spawn(work).join()).unwrap_or_else(|panic| std::panic::resume_unwind(panic))
}

impl Namespace<'_> {
    pub fn path(self) -> PathBuf {
        PathBuf::from(FOLDER).join(self.0)
    }

    pub fn create(self) -> Result<()> {
        File::create(self.path())?;
        on_own_thread(|| {
            unshare(CloneFlags::CLONE_NEWNET)?;
            Ok(mount(Some("/proc/thread-self/ns/net"), &self.path(), None::<&str>, MsFlags::MS_BIND, None::<&str>)?)
        })?;
        // New namespaces inherit these from the machine. Addresses must also be usable at once.
        let defaults = [
            ("ipv6/conf/default/accept_dad", 0),
            ("ipv4/conf/all/rp_filter", 0),
            ("ipv4/conf/default/rp_filter", 0),
            ("ipv4/ip_forward", 0),
            // A handshake that one case has left half open must not show up in a later one.
            ("ipv4/tcp_synack_retries", 2),
        ];
        defaults.into_iter().try_for_each(|(name, value)| self.set_sysctl(name, value))
    }

    pub fn delete(self) -> Result<()> {
        umount2(&self.path(), MntFlags::MNT_DETACH)?;
        Ok(fs::remove_file(self.path())?)
    }

    /// Runs `work` in this namespace. The sockets and processes that it makes stay there.
    pub fn enter<T: Send>(self, work: impl FnOnce() -> Result<T> + Send) -> Result<T> {
        on_own_thread(|| {
            setns(
                File::open(self.path()).with_context(|| format!("the lab has no namespace {}", self.0))?,
                CloneFlags::CLONE_NEWNET,
            )?;
            work()
        })
    }

    /// `name` is a path under `/proc/sys/net`.
    pub fn set_sysctl(self, name: &str, value: i64) -> Result<()> {
        self.enter(|| {
            fs::write(format!("/proc/sys/net/{name}"), value.to_string())
                .with_context(|| format!("setting {name} in {}", self.0))
        })
    }

    /// Gives `input` to a program, and returns what it prints.
    pub fn feed(self, command: &[&str], input: &str) -> Result<String> {
        self.enter(|| feed(command, input)).with_context(|| format!("in {}", self.0))
    }

    pub fn shell(self, script: &str) -> Result<String> {
        self.feed(&["sh", "-e"], script)
    }
}

pub fn feed(command: &[&str], input: &str) -> Result<String> {
    let mut child = Command::new(command[0])
        .args(&command[1..])
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .stderr(Stdio::piped())
        .spawn()
        .with_context(|| format!("starting {}", command[0]))?;
    child.stdin.take().expect("it is piped").write_all(input.as_bytes())?;
    let output = child.wait_with_output()?;
    ensure!(
        output.status.success(),
        "{} failed: {}\nits input:\n{input}",
        command.join(" "),
        String::from_utf8_lossy(&output.stderr)
    );
    Ok(String::from_utf8_lossy(&output.stdout).into_owned())
}
