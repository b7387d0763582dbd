//! The files in `scenarios`: a topology, a fault, and what podpath must say.

use std::{
    collections::BTreeMap,
    fs,
    path::{Path, PathBuf},
    process::Command,
    thread,
    time::Duration,
};

use anyhow::{Context, Result, bail, ensure};
use serde::Deserialize;
use serde_json::Value;
use socket2::{Domain, Protocol, Socket, Type};

use crate::{
    fixtures,
    joined::Joined,
    lab::{self, Lab},
    namespace::Namespace,
    pattern,
    podpath::{self, Tracer},
    pods,
    pods::Pod,
    settings,
    stand_ins::StandIn,
    sweep::plan::{self, Plan},
    topology,
    traffic::{self, Traffic},
};

/// Where podpath runs unless a check says otherwise.
const NODE: &str = "n1";
/// Longer than podpath waits before it calls silence a failure.
const SILENCE_TIMEOUT: Duration = Duration::from_millis(5500);

/// The folder of the sweep's labs, and the seed that gives them their names in a scenario.
const SWEEP: &str = "sweep/";
const SEED: u64 = 7;

/// Shell commands, by the namespace to run them in.
type Scripts = BTreeMap<String, String>;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Scenario {
    about: String,
    /// A file in `topologies`. With one of the sweep's labs, as `sweep/eni`, the scenario can use that lab's placeholders.
    topology: String,
    #[serde(default)]
    pods: BTreeMap<String, Pod>,
    /// What runs in place of a daemon, by namespace.
    #[serde(default)]
    stand_ins: BTreeMap<String, StandIn>,
    /// Changes to the topology that break nothing.
    #[serde(default)]
    setup: Scripts,
    #[serde(default)]
    fault: Scripts,
    /// Commands that start after `setup`, and run until the scenario ends. `<NGINX>` is that program's path.
    #[serde(default)]
    programs: BTreeMap<String, Vec<String>>,
    /// Traffic that works before the fault and fails after it.
    #[serde(default)]
    breaks: Vec<Traffic>,
    /// Traffic that cannot work even before it.
    #[serde(default)]
    fails: Vec<Traffic>,
    /// Traffic that works all along.
    #[serde(default)]
    spares: Vec<Traffic>,
    #[serde(default)]
    why: Vec<Why>,
    #[serde(default)]
    live: Vec<Live>,
    #[serde(default)]
    joined: Vec<Joined>,
    /// All that `podpath doctor` must find, in order.
    doctor: Option<Vec<Value>>,
    /// Faults that are put in, checked and undone one after the other, in the same lab.
    #[serde(default)]
    case: Vec<Case>,
    /// The scenario is skipped on the kernels that get only the basic tests.
    #[serde(default)]
    pub extended: bool,
    /// The scenario is too slow to emulate, or needs a kernel module that the VMs lack.
    #[serde(default)]
    pub host_only: bool,
    /// The scenario needs devices that only the VMs are sure to have, and runs on these of their kernels alone.
    #[serde(default)]
    kernels: Vec<String>,
    /// The scenario loads other projects' rules from `<REAL-RULES>`, and is skipped without that folder.
    #[serde(default)]
    real_rules: bool,
    /// The scenario runs only in the VM of `cargo xtask daemons`.
    #[serde(default)]
    needs_daemons: bool,
    /// Running the command that the first `why` suggests mends what the fault broke.
    #[serde(default)]
    fix_mends: bool,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Case {
    #[serde(default)]
    fault: Scripts,
    #[serde(default)]
    undo: Scripts,
    /// `breaks` and `fails` mean the same as in a scenario.
    #[serde(default)]
    breaks: Vec<Traffic>,
    #[serde(default)]
    fails: Vec<Traffic>,
    #[serde(default)]
    client: Client,
    ask: Option<String>,
    expect: Option<Value>,
    with_kprobes: Option<Value>,
    live: Option<Live>,
    joined: Option<Joined>,
    doctor: Option<Vec<Value>>,
    /// The commands that `ask` suggests mend what the fault broke, and what `fails` still fails.
    #[serde(default)]
    fix_mends: bool,
}

/// Commands of real clients, such as curl, that show what the fault does.
#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct Client {
    /// These are repeated until they work, so they also wait for the servers.
    works: Scripts,
    fails: Scripts,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Why {
    node: Option<String>,
    ask: String,
    expect: Value,
    /// More to expect where the kernel has kprobes, and where it has none.
    with_kprobes: Option<Value>,
    without_kprobes: Option<Value>,
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct Live {
    node: Option<String>,
    options: String,
    /// Connections that are open before podpath starts. They carry a message and are closed while it runs.
    already_open: Vec<Traffic>,
    /// Namespaces in which a packet socket listens, reads nothing and is closed.
    sniffers: Vec<String>,
    works: Vec<Traffic>,
    fails: Vec<Traffic>,
    then_works: Vec<Traffic>,
    /// Each must be printed, and everything printed must match one of these or of `may_print`.
    expect: Vec<Value>,
    may_print: Vec<Value>,
    /// Keeps tracing until any silence would have become a finding.
    outwait_silence: bool,
}

pub fn has_kprobes() -> bool {
    settings().in_vm || Path::new("/sys/bus/event_source/devices/kprobe").exists()
}

fn real_rules() -> PathBuf {
    settings().data.join("real-rules")
}

fn is_vm_with(kernels: &[String]) -> Result<bool> {
    let release = fs::read_to_string("/proc/sys/kernel/osrelease")?;
    Ok(settings().in_vm && kernels.iter().any(|series| release.starts_with(&format!("{series}."))))
}

impl Scenario {
    pub fn names() -> Result<Vec<String>> {
        let files = fs::read_dir(settings().data.join("scenarios"))?.map(|file| Ok(file?.path()));
        let mut names: Vec<_> = files
            .collect::<Result<Vec<_>>>()?
            .iter()
            .filter_map(|path| Some(path.file_stem()?.to_str()?.to_owned()))
            .collect();
        names.sort();
        Ok(names)
    }

    pub fn load(name: &str) -> Result<Self> {
        let header: toml::Table = topology::load("scenarios", name, str::to_owned)?;
        let lab = header.get("topology").and_then(|topology| topology.as_str()?.strip_prefix(SWEEP));
        let names = lab.map(|lab| plan::names_of(lab, SEED)).transpose()?.unwrap_or_default();
        topology::load("scenarios", name, |text| {
            let text = text.replace("<NGINX>", &settings().nginx.clone().unwrap_or_default().to_string_lossy());
            plan::fill_in(&text.replace("<REAL-RULES>", &real_rules().to_string_lossy()), &names)
        })
    }

    pub fn can_run_here(&self) -> Result<bool> {
        Ok((self.kernels.is_empty() || is_vm_with(&self.kernels)?)
            && (!self.real_rules || real_rules().exists())
            && (self.programs.is_empty() || settings().nginx.is_some())
            && (!self.needs_daemons || settings().daemons))
    }

    /// Builds the lab, and shows that the fault is what breaks the traffic.
    pub fn stage(&self) -> Result<Lab> {
        let mut lab = match self.topology.strip_prefix(SWEEP) {
            Some(lab) => Plan::load(lab, SEED)?.build()?,
            None => Lab::build(&self.topology)?,
        };
        self.pods.iter().try_for_each(|(netns, pod)| lab.add_pod(netns, pod))?;
        self.stand_ins.iter().try_for_each(|(netns, &stand_in)| lab.start(netns, stand_in))?;
        apply(&self.setup)?;
        for (netns, commands) in &self.programs {
            commands.iter().try_for_each(|command| lab.run_program(netns, command))?;
        }
        self.breaks.iter().try_for_each(Traffic::must_work).context("before the fault")?;
        apply(&self.fault)?;
        self.breaks.iter().chain(&self.fails).try_for_each(Traffic::must_fail)?;
        self.spares.iter().try_for_each(Traffic::must_work)?;
        Ok(lab)
    }

    pub fn run(&self, name: &str) -> Result<()> {
        ensure!(
            !self.why.is_empty() || !self.live.is_empty() || !self.joined.is_empty() || !self.case.is_empty(),
            "the scenario checks nothing"
        );
        let _lab = self.stage()?;
        fixtures::name_after(name);
        let findings = self
            .why
            .iter()
            .map(|why| why.check().with_context(|| format!("why {}", why.ask)))
            .collect::<Result<Vec<_>>>()?;
        self.live.iter().try_for_each(|live| live.check().with_context(|| format!("podpath {}", live.options)))?;
        self.joined.iter().try_for_each(Joined::check)?;
        self.doctor.as_deref().map(check_doctor).transpose()?;
        for (index, case) in self.case.iter().enumerate() {
            fixtures::name_after(&format!("{name}.case-{:02}", index + 1));
            case.check().with_context(|| format!("case {}", index + 1))?;
        }
        if self.fix_mends {
            mend(&findings[0])?;
            self.breaks.iter().try_for_each(Traffic::must_work).context("after the suggested fix")?;
        }
        Ok(())
    }

    /// `command` finds podpath as `$PODPATH` and the node's files at `$NODE_ROOT`.
    pub fn demonstrate(&self, command: &[String]) -> Result<()> {
        let _lab = self.stage()?;
        println!("A lab of network namespaces is up. {}\n", self.about.trim());
        let mut command = match command.split_first() {
            Some((program, arguments)) => {
                let mut command = Command::new(program);
                command.args(arguments).env("PODPATH", &settings().podpath).env("NODE_ROOT", lab::root_of(NODE));
                command
            }
            None => {
                let ask = &self.why.first().context("the scenario has no `why` to show")?.ask;
                println!("$ podpath why {ask}");
                podpath::command(NODE, &format!("why {ask}"))
            }
        };
        let status = podpath::spawn_on(NODE, &mut command)?.wait()?;
        // podpath exits with 1 when it has found the fault.
        ensure!(matches!(status.code(), Some(0 | 1)), "it ended with {status}");
        Ok(())
    }
}

/// Runs each of the finding's commands on the node or in the pod that it names.
pub fn mend(finding: &Value) -> Result<()> {
    let commands =
        finding["commands"].as_array().filter(|commands| !commands.is_empty()).context("it has no command")?;
    for command in commands {
        let namespace = match command["where"].as_str().and_then(|site| site.split_once('/')) {
            Some(("node", node)) => node.to_owned(),
            Some(("pod", pod)) => pods::namespace_of(pod, &lab::root_of(NODE))?,
            _ => bail!("it names no node or pod"),
        };
        let run = command["run"].as_str().context("it has nothing to run")?;
        ensure!(finding["fix"].as_str().is_some_and(|fix| fix.contains(run)), "the fix does not show `{run}`");
        Namespace(&namespace).shell(run)?;
    }
    Ok(())
}

fn apply(scripts: &Scripts) -> Result<()> {
    scripts.iter().try_for_each(|(namespace, script)| Namespace(namespace).shell(script).map(drop))
}

fn check_doctor(expected: &[Value]) -> Result<()> {
    let report = podpath::doctor(NODE)?;
    let is_all = report["findings"].as_array().is_some_and(|findings| findings.len() == expected.len());
    ensure!(
        is_all && pattern::check(&expected.into(), &report["findings"]).is_ok(),
        "doctor found:\n{}",
        pattern::show(&report)
    );
    pattern::check(&serde_json::json!([{"name": "kprobes", "available": has_kprobes()}]), &report["kernel"])
}

impl Case {
    fn check(&self) -> Result<()> {
        ensure!(
            self.ask.is_some() == self.expect.is_some()
                && (self.ask.is_some() || self.live.is_some() || self.joined.is_some() || self.doctor.is_some()),
            "the case checks nothing"
        );
        self.breaks.iter().try_for_each(Traffic::must_work).context("before the fault")?;
        apply(&self.fault)?;
        self.breaks.iter().chain(&self.fails).try_for_each(Traffic::must_fail)?;
        self.client.check()?;
        let mut finding = None;
        if let Some((ask, expect)) = self.ask.clone().zip(self.expect.clone()) {
            let why = Why { node: None, ask, expect, with_kprobes: self.with_kprobes.clone(), without_kprobes: None };
            finding = Some(why.check()?);
        }
        self.live.as_ref().map(Live::check).transpose()?;
        self.joined.as_ref().map(Joined::check).transpose()?;
        self.doctor.as_deref().map(check_doctor).transpose()?;
        if self.fix_mends {
            mend(&finding.context("`fix_mends` needs `ask`")?)?;
            // An ARP request from before the fix can still fail the first connection after it.
            let works = |traffic: &Traffic| traffic.must_work().or_else(|_| traffic.must_work());
            self.breaks.iter().try_for_each(works).context("after the suggested fix")?;
            self.fails.iter().try_for_each(Traffic::must_fail).context("after the suggested fix")?;
        }
        apply(&self.undo)
    }
}

impl Client {
    fn check(&self) -> Result<()> {
        for (netns, script) in &self.works {
            podpath::eventually(script, || Ok(Namespace(netns).shell(script).is_ok()))?;
        }
        // A command that is not there fails too, with a status of its own.
        let must_fail = |script| format!("status=0; ({script}) || status=$?; [ $status -gt 0 ] && [ $status -lt 126 ]");
        self.fails.iter().try_for_each(|(netns, script)| Namespace(netns).shell(&must_fail(script)).map(drop))
    }
}

impl Why {
    fn check(&self) -> Result<Value> {
        let ask = || podpath::why(self.node.as_deref().unwrap_or(NODE), &self.ask);
        let mut finding = ask()?;
        // A busy kernel loses an event now and then. podpath says so, and a user would ask again.
        if finding["cause"] == "incomplete-trace" && finding["lost_events"] != 0 {
            finding = ask()?;
        }
        let more = if has_kprobes() { &self.with_kprobes } else { &self.without_kprobes };
        for expected in std::iter::once(&self.expect).chain(more) {
            pattern::check(expected, &finding).with_context(|| pattern::show(&finding))?;
        }
        Ok(finding)
    }
}

impl Live {
    fn check(&self) -> Result<()> {
        ensure!(!self.expect.is_empty(), "a live check must show that podpath saw the traffic; use --all");
        let open = self.already_open.iter().map(Traffic::connect).collect::<Result<Vec<_>>>()?;
        let mut tracer = Tracer::record(self.node.as_deref().unwrap_or(NODE), &self.options)?;
        let sniffers = self.sniffers.iter().map(|name| Namespace(name).enter(sniffer)).collect::<Result<Vec<_>>>()?;
        open.into_iter().try_for_each(|stream| traffic::echo(&stream))?;
        self.works.iter().try_for_each(Traffic::must_work)?;
        self.fails.iter().try_for_each(Traffic::must_fail)?;
        self.then_works.iter().try_for_each(Traffic::must_work)?;
        drop(sniffers);
        if self.outwait_silence {
            thread::sleep(SILENCE_TIMEOUT);
        }
        self.expect.iter().try_for_each(|expected| tracer.await_finding(expected).map(drop))?;
        for finding in tracer.finish()? {
            let is_expected =
                self.expect.iter().chain(&self.may_print).any(|expected| pattern::check(expected, &finding).is_ok());
            ensure!(is_expected, "podpath should not have printed:\n{}", pattern::show(&finding));
        }
        Ok(())
    }
}

fn sniffer() -> Result<Socket> {
    let every_protocol = Protocol::from(i32::from((nix::libc::ETH_P_ALL as u16).to_be()));
    let socket = Socket::new(Domain::PACKET, Type::RAW, Some(every_protocol))?;
    // A small buffer overflows, which makes the kernel drop the socket's clones of packets.
    socket.set_recv_buffer_size(4096)?;
    Ok(socket)
}
