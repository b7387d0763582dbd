//! One change in a fresh lab: what it breaks, podpath's recordings of that, and whether podpath's commands repair it.

use std::{
    fs,
    path::{Path, PathBuf},
    thread,
    time::Duration,
};

use anyhow::{Context, Result, ensure};
use fastrand::Rng;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::{
    changes::Change,
    flow::{Flow, Health, health_of},
    plan::{NODES, Plan},
    repair::{self, Repair},
};
use crate::{
    namespace::Namespace,
    podpath::{self, Tracer},
    recordings,
};

const DESCRIPTION: &str = "case.json";
const DOCTOR: &str = "doctor.gz";
const CHECK: &str = "check.json";
/// To prove that a packet never arrived, podpath needs the far node's recording to extend past it.
const MARGIN: Duration = Duration::from_millis(400);
/// Long enough for retransmissions, and for ARP to give up.
const RECORDED_TIMEOUT: Duration = Duration::from_millis(3500);

/// What a case's folder holds beside the recordings.
#[derive(Deserialize, Serialize)]
pub struct Case {
    pub lab: String,
    pub seed: u64,
    pub change: Change,
    /// The changed pod or node, as podpath names it, and its node.
    pub place: String,
    pub node: String,
    /// The flows that the change broke.
    pub broken: Vec<String>,
    /// The flow that podpath was asked about.
    pub asked: String,
    /// The files that show that flow.
    pub recordings: Vec<String>,
    /// The commands that podpath printed, and what running them did.
    pub commands: Vec<Value>,
    pub repair: Repair,
}

/// A case with the findings that the binary under test makes of its recordings.
pub struct Answers {
    pub folder: PathBuf,
    pub case: Case,
    /// The first finding about the flow that was asked about, or else about any other.
    pub traffic: Option<Value>,
    pub doctor: Vec<Value>,
    /// What `check` found on the changed node, given the host outside, when the case was made.
    pub check: Vec<Value>,
}

pub struct Trial<'a> {
    pub lab: &'a str,
    pub seed: u64,
    pub plan: &'a Plan,
    pub change: Change,
    /// The change's position among all those of its lab.
    pub number: usize,
    /// Whether to ask podpath even if nothing breaks.
    pub asks_if_harmless: bool,
}

impl Trial<'_> {
    pub fn name(&self) -> String {
        format!("{}/{:03}-{}-{}", self.lab, self.number, self.change.namespace, self.change.piece.kind())
    }

    /// Returns `None` if nothing broke and podpath was not asked, or if the fault has healed by itself.
    pub fn run(&self, folder: &Path) -> Result<Option<Answers>> {
        let Self { plan, change, .. } = self;
        let _lab = plan.build()?;
        must_be_healthy(plan)?;
        Namespace(&change.namespace).shell(&change.command)?;
        plan.flush_neighbours()?;
        let health = health_of(&plan.flows)?;
        let flows = || plan.flows.iter().zip(health.iter().copied());
        let broken: Vec<_> = flows().filter(|(_, health)| *health != Health::Works).collect();
        if broken.is_empty() && !self.asks_if_harmless {
            return Ok(None);
        }

        let node = plan.node_of(&change.namespace).context("the change is on no node")?;
        let candidates = if broken.is_empty() {
            flows().filter(|(flow, _)| plan.node_of(&flow.from) == Some(node)).collect()
        } else {
            broken.clone()
        };
        let mut random = Rng::with_seed(self.seed << 16 | self.number as u64);
        let (flow, flow_health) = random.choice(candidates).context("no flow starts on the node")?;
        fs::create_dir_all(folder)?;
        let recordings = self.record(flow, flow_health, node, folder)?;
        run_into(node, "doctor", &folder.join(DOCTOR))?;
        let outside = plan.flows.iter().map(|flow| flow.target).find(|target| Plan::is_outside(target.ip()));
        let check = format!("check {} --format json", outside.context("no flow goes outside")?);
        fs::write(folder.join(CHECK), podpath::run(node, &mut podpath::command(node, &check))?.stdout)?;
        // A WireGuard peer learns its endpoint again from the next packet that comes in.
        if self.change.piece.may_heal() && flow_health != Health::Works && flow.send(RECORDED_TIMEOUT)? == Health::Works
        {
            return Ok(None);
        }

        let describe = |(flow, health): (&Flow, Health)| format!("{flow} ({health})");
        let case = Case {
            lab: self.lab.to_owned(),
            seed: self.seed,
            change: change.clone(),
            place: plan.place_of(&change.namespace).to_owned(),
            node: node.to_owned(),
            broken: broken.into_iter().map(describe).collect(),
            asked: describe((flow, flow_health)),
            recordings,
            commands: Vec::new(),
            repair: Repair::NoCommands,
        };
        let mut answers = Answers::of(case, folder)?;
        if !answers.case.broken.is_empty() {
            answers.case.commands = answers.commands().to_vec();
            answers.case.repair = repair::attempt(plan, &answers.case.commands, flow, &health)?;
        }
        fs::write(folder.join(DESCRIPTION), serde_json::to_string_pretty(&answers.case)?)?;
        Ok(Some(answers))
    }

    /// Uses `why` for a pod's flow, and records one from outside. Two nodes work together as the plugin has them do.
    fn record(&self, flow: &Flow, health: Health, changed_node: &str, folder: &Path) -> Result<Vec<String>> {
        let client_node = self.plan.node_of(&flow.from);
        // Flows from outside come in by the first node.
        let near_node = client_node.unwrap_or(NODES[0]);
        let needs_both = changed_node != near_node || health != Health::Works && self.change.piece.needs_both_nodes();
        let mut files = Vec::new();
        let mut tracers = Vec::new();
        for node in NODES {
            if Some(node) != client_node && (node == near_node || needs_both) {
                let file = format!("record-{node}.gz");
                let mut command = podpath::command(node, "record --echo-size-tests --force --format json -o");
                tracers.push(Tracer::spawn(node, command.arg(folder.join(&file)))?);
                files.push(file);
            }
        }
        thread::sleep(MARGIN);
        if let Some(node) = client_node {
            let file = format!("why-{node}.gz");
            let echoes = if tracers.is_empty() { "" } else { "--expect-echoes" };
            run_into(
                node,
                &format!("why {} {} {echoes}", self.plan.place_of(&flow.from), flow.target),
                &folder.join(&file),
            )?;
            files.insert(0, file);
        } else {
            flow.send(RECORDED_TIMEOUT)?;
        }
        thread::sleep(MARGIN);
        tracers.into_iter().try_for_each(|tracer| tracer.finish().map(drop))?;
        Ok(files)
    }
}

pub fn must_be_healthy(plan: &Plan) -> Result<()> {
    for (flow, health) in plan.flows.iter().zip(health_of(&plan.flows)?) {
        ensure!(health == Health::Works, "before any change, {flow} has {health}");
    }
    Ok(())
}

fn run_into(node: &str, arguments: &str, file: &Path) -> Result<()> {
    let outcome = podpath::run(node, podpath::command(node, arguments).args(["--force", "-o"]).arg(file))?;
    ensure!(!outcome.stdout.is_empty(), "podpath {arguments} gave no answer: {}", outcome.stderr);
    Ok(())
}

impl Answers {
    /// Returns `None` if the folder is not a case's.
    pub fn load(folder: &Path) -> Result<Option<Self>> {
        let path = folder.join(DESCRIPTION);
        if !path.exists() {
            return Ok(None);
        }
        Self::of(serde_json::from_str(&fs::read_to_string(path)?)?, folder).map(Some)
    }

    fn of(case: Case, folder: &Path) -> Result<Self> {
        // The server may still be repeating its SYN-ACKs for the flows that were sent before the recording.
        let target = case.asked.split(' ').nth(2).unwrap_or_default();
        let mut all = findings(folder, &case.recordings)?;
        let is_recorded_flow =
            |finding: &Value| case.recordings[0].starts_with("record") && finding["hops"].to_string().contains(target);
        all.sort_by_cached_key(|finding| !is_recorded_flow(finding));
        let traffic = all.into_iter().next();
        let check = serde_json::from_slice(&fs::read(folder.join(CHECK))?).context("`check` gave no answer")?;
        let check = recordings::list(&check, "findings").to_vec();
        Ok(Self { folder: folder.to_owned(), traffic, doctor: findings(folder, &[DOCTOR])?, check, case })
    }

    pub fn commands(&self) -> &[Value] {
        self.traffic.as_ref().map_or(&[], |finding| recordings::list(finding, "commands"))
    }
}

fn findings(folder: &Path, files: &[impl AsRef<Path>]) -> Result<Vec<Value>> {
    let paths: Vec<_> = files.iter().map(|file| folder.join(file)).collect();
    let paths: Vec<_> = paths.iter().map(PathBuf::as_path).collect();
    let outcome = recordings::offline("report --format json", &paths)?;
    let report: Value = serde_json::from_str(&outcome.stdout).with_context(|| outcome.stderr)?;
    Ok(recordings::list(&report, "findings").to_vec())
}
