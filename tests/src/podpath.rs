//! Runs the binary under test on a node of the lab.

use std::{
    fs::File,
    io::{BufRead, BufReader, Read, Write},
    os::unix::process::CommandExt,
    path::PathBuf,
    process::{Child, Command, Output, Stdio},
    sync::mpsc,
    thread::{self, JoinHandle},
    time::{Duration, Instant},
};

use anyhow::{Context, Result, ensure};
use nix::{
    sched::{CloneFlags, unshare},
    sys::signal::{Signal, kill},
    unistd::{Pid, sethostname},
};
use serde_json::Value;

use crate::{fixtures, lab, namespace::Namespace, pattern, recordings, settings};

/// Only a test that is failing waits this long.
const WAIT_LIMIT: Duration = Duration::from_secs(90);

/// Starts a process in the node's network namespace, with its host name.
pub fn spawn_on(node: &str, command: &mut Command) -> Result<Child> {
    Namespace(node).enter(|| {
        unshare(CloneFlags::CLONE_NEWUTS)?;
        sethostname(node)?;
        Ok(command.env_remove("NODE_NAME").spawn()?)
    })
}

pub fn command(node: &str, arguments: &str) -> Command {
    let mut command = Command::new(&settings().podpath);
    command.arg("--host-root").arg(lab::root_of(node)).args(arguments.split_whitespace());
    // No test may reach a cluster that this machine has credentials for.
    command.env_remove("KUBECONFIG").env_remove("KUBERNETES_SERVICE_HOST");
    command
}

#[derive(Debug)]
pub struct Outcome {
    pub status: Option<i32>,
    pub stdout: String,
    pub stderr: String,
}

pub fn run(node: &str, command: &mut Command) -> Result<Outcome> {
    Outcome::of(
        spawn_on(node, command.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::piped()))?
            .wait_with_output()?,
    )
}

/// Polls until `holds` returns true. `what` describes the wait, for the error.
pub fn eventually(what: &str, mut holds: impl FnMut() -> Result<bool>) -> Result<()> {
    let started = Instant::now();
    while !holds()? {
        // A whole cluster is slower still to emulate.
        ensure!(
            started.elapsed() < WAIT_LIMIT * if settings().images.is_some() { 3 } else { 1 },
            "timed out waiting for {what}"
        );
        thread::sleep(Duration::from_millis(100));
    }
    Ok(())
}

impl Outcome {
    pub fn of(output: Output) -> Result<Self> {
        Ok(Self {
            status: output.status.code(),
            stdout: String::from_utf8(output.stdout)?,
            stderr: String::from_utf8(output.stderr)?,
        })
    }

    /// Parses the output of `--format json`, and checks the exit status, the summary's length and that there is a fix.
    pub fn finding(&self) -> Result<Value> {
        let document: Value = serde_json::from_str(&self.stdout).with_context(|| format!("{self:#?}"))?;
        let findings = document["findings"].as_array().map_or(std::slice::from_ref(&document), Vec::as_slice);
        let status = match findings.first().map(|worst| worst["verdict"].as_str()) {
            None | Some(Some("delivered")) => 0,
            Some(Some("unknown")) => 2,
            _ => 1,
        };
        ensure!(self.status == Some(status), "the exit status does not fit the verdict: {self:#?}");
        for finding in findings {
            let summary = finding["summary"].as_str().context("no summary")?;
            ensure!(
                summary.matches(". ").count() - summary.matches(" . ").count() - summary.matches("... ").count() < 3,
                "more than three sentences: {summary}"
            );
            ensure!(
                finding["verdict"] == "delivered" || finding["fix"].as_str().is_some_and(|fix| !fix.is_empty()),
                "no fix: {finding}"
            );
        }
        Ok(document)
    }

    /// Checks that podpath could not run, and said why in one short line that has all of `words`.
    pub fn must_complain(&self, words: &[&str]) -> Result<()> {
        let is_short = self.stderr.lines().count() == 1 && self.stderr.len() < 400;
        ensure!(
            self.status == Some(2) && self.stdout.is_empty() && is_short,
            "not a one-line error with exit status 2: {self:#?}"
        );
        ensure!(words.iter().all(|word| self.stderr.contains(word)), "{:?} lacks one of {words:?}", self.stderr);
        Ok(())
    }
}

pub fn why(node: &str, arguments: &str) -> Result<Value> {
    answer_and_replay(node, "why", arguments, |_| {})
}

/// `processes` is the cgroup's open `cgroup.procs`.
pub fn why_in_cgroup(node: &str, arguments: &str, processes: File) -> Result<Value> {
    answer_and_replay(node, "why", arguments, |command| {
        // SAFETY: between the fork and the exec it only writes to a file that is open already.
        unsafe { command.pre_exec(move || (&processes).write_all(b"0")) };
    })
}

pub fn doctor(node: &str) -> Result<Value> {
    answer_and_replay(node, "doctor", "", |_| {})
}

/// Runs a command that answers once, and checks that its recording gives the same answer.
fn answer_and_replay(
    node: &str,
    subcommand: &'static str,
    arguments: &str,
    prepare: impl FnOnce(&mut Command),
) -> Result<Value> {
    let path = recordings::new_path();
    let mut command = command(node, &format!("{subcommand} {arguments} --format json -o"));
    prepare(&mut command);
    let answer = run(node, command.arg(&path))?.finding()?;
    recordings::must_replay(&path, answer["findings"].as_array().map_or(std::slice::from_ref(&answer), Vec::as_slice))?;
    fixtures::keep(subcommand, &[&path])?;
    Ok(answer)
}

/// A live podpath that prints JSON Lines. It is killed if the test ends first.
pub struct Tracer {
    child: Child,
    lines: mpsc::Receiver<String>,
    notices: Option<JoinHandle<String>>,
    pub announcement: String,
    pub findings: Vec<Value>,
    pub recording: Option<PathBuf>,
}

impl Tracer {
    /// Returns once podpath is tracing.
    pub fn start(node: &str, arguments: &str) -> Result<Self> {
        Self::spawn(node, &mut command(node, &format!("{arguments} --format json")))
    }

    pub fn spawn(node: &str, command: &mut Command) -> Result<Self> {
        let mut child = spawn_on(node, command.stdout(Stdio::piped()).stderr(Stdio::piped()))?;
        let (stdout, mut stderr) =
            (child.stdout.take().expect("it is piped"), BufReader::new(child.stderr.take().expect("it is piped")));
        let (sender, lines) = mpsc::channel();
        thread::spawn(move || {
            BufReader::new(stdout).lines().map_while(Result::ok).try_for_each(|line| sender.send(line))
        });
        let mut announcement = String::new();
        // The plugin prints its progress before it announces that it is tracing.
        while stderr.read_line(&mut announcement)? > 0
            && ["starting", "going on"].iter().any(|word| announcement.starts_with(word))
        {
            announcement.clear();
        }
        let notices = thread::spawn(move || {
            let mut rest = String::new();
            let _ = stderr.read_to_string(&mut rest);
            rest
        });
        let tracer = Self { child, lines, notices: Some(notices), announcement, findings: Vec::new(), recording: None };
        ensure!(tracer.announcement.starts_with("tracing"), "podpath said: {}", tracer.announcement);
        Ok(tracer)
    }

    /// Starts `podpath record`. [`Self::finish`] then checks that the recording gives the findings that were printed.
    pub fn record(node: &str, arguments: &str) -> Result<Self> {
        let path = recordings::new_path();
        let mut tracer = Self::start(node, &format!("record --dns-names -o {} {arguments}", path.display()))?;
        tracer.recording = Some(path);
        Ok(tracer)
    }

    pub fn finish_recording(self) -> Result<PathBuf> {
        let path = self.recording.clone().context("this podpath was not started with `record`")?;
        self.stop().map(|_| path)
    }

    /// Waits until podpath ends by itself, and returns its exit status and its standard error.
    pub fn await_end(mut self) -> Result<(Option<i32>, String)> {
        eventually("podpath to end", || Ok(self.child.try_wait()?.is_some()))?;
        Ok((self.child.wait()?.code(), self.notices.take().and_then(|reader| reader.join().ok()).unwrap_or_default()))
    }

    pub fn pid(&self) -> u32 {
        self.child.id()
    }

    pub fn signal(&self, signal: Signal) -> Result<()> {
        Ok(kill(Pid::from_raw(self.pid().try_into()?), signal)?)
    }

    fn find(&self, expected: &Value) -> Option<&Value> {
        self.findings.iter().find(|finding| pattern::check(expected, finding).is_ok())
    }

    /// Waits until a finding that matches has been printed.
    pub fn await_finding(&mut self, expected: &Value) -> Result<&Value> {
        self.repeat_until(expected, || Ok(()))?;
        self.find(expected).context("it has just been found")
    }

    /// Repeats `action` until the finding is printed. This is for traffic that podpath can explain only after it has
    /// learnt of a change.
    pub fn repeat_until(&mut self, expected: &Value, mut action: impl FnMut() -> Result<()>) -> Result<()> {
        let waited = eventually(&expected.to_string(), || {
            action()?;
            self.findings.extend(
                self.lines.try_iter().map(|line| serde_json::from_str(&line)).collect::<Result<Vec<Value>, _>>()?,
            );
            Ok(self.find(expected).is_some())
        });
        let explain =
            |finding| format!("{}{:#}\n", pattern::show(finding), pattern::check(expected, finding).unwrap_err());
        waited.with_context(|| {
            format!(
                "podpath's last findings were:\n{}",
                self.findings.iter().rev().take(3).map(explain).collect::<String>()
            )
        })
    }

    /// Interrupts podpath, and returns all its findings.
    pub fn finish(self) -> Result<Vec<Value>> {
        let recording = self.recording.clone();
        let findings = self.stop()?;
        if let Some(path) = recording {
            fixtures::keep("live", &[&path])?;
        }
        Ok(findings)
    }

    fn stop(mut self) -> Result<Vec<Value>> {
        self.signal(Signal::SIGINT)?;
        let status = self.child.wait()?;
        let notices = self.notices.take().and_then(|reader| reader.join().ok()).unwrap_or_default();
        ensure!(status.success(), "podpath ended with {status}: {notices}");
        let rest = self.lines.iter().map(|line| serde_json::from_str(&line)).collect::<Result<Vec<_>, _>>()?;
        let findings = [std::mem::take(&mut self.findings), rest].concat();
        self.recording.iter().try_for_each(|path| recordings::must_replay(path, &findings))?;
        Ok(findings)
    }
}

impl Drop for Tracer {
    fn drop(&mut self) {
        // The process has usually ended already.
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}
