//! The sweep: changes one piece of a healthy lab at a time, and checks that podpath names that piece.

mod case;
mod changes;
mod firewall;
mod flow;
mod insertions;
mod piece;
pub mod plan;
mod repair;
mod score;
mod tunnels;

use std::{
    fs, iter,
    path::{Path, PathBuf},
    process::ExitCode,
    sync::{Mutex, mpsc},
    thread,
};

use anyhow::{Context, Result, ensure};
use clap::{Parser, builder::PossibleValuesParser};
use fastrand::Rng;
use strum::VariantNames;

use self::{
    case::{Answers, Trial},
    piece::Piece,
    plan::Plan,
    score::Score,
};
use crate::{lab, settings};

const LABS: [&str; 6] = ["eni", "vxlan", "calico-bgp", "calico-vxlan", "kube-router", "cilium"];
/// These need modules that a machine may lack, and that the lab must not load into it.
const VM_LABS: [&str; 4] = ["ipsec", "calico-ipip", "calico-wireguard", "cilium-geneve"];

/// The sample that the lab's tests run.
const SAMPLE: [&str; 3] = ["sweep", "--seed=1", "--sample=12"];

#[derive(Parser)]
#[command(args_override_self = true)]
pub struct Options {
    /// Picks the names, the addresses, what is inserted, and the flow that podpath is asked about
    #[arg(long, default_value = "1")]
    seed: u64,
    /// Only these labs [default: all, but in a VM only those that need one]
    #[arg(long, value_delimiter = ',', value_parser = PossibleValuesParser::new(LABS.iter().chain(&VM_LABS)))]
    lab: Vec<String>,
    /// Only these kinds of change
    #[arg(long, value_delimiter = ',', value_parser = PossibleValuesParser::new(Piece::VARIANTS))]
    kind: Vec<String>,
    /// Only the cases whose folders' names contain one of these, such as eni/042
    #[arg(long, value_delimiter = ',')]
    case: Vec<String>,
    /// Only the changes whose commands contain one of these, such as tunl0
    #[arg(long, value_delimiter = ',', value_name = "TEXT")]
    command: Vec<String>,
    /// Only this many changes of each lab
    #[arg(long, value_name = "COUNT")]
    sample: Option<usize>,
    /// Ask podpath about one in this many of the changes that break nothing
    #[arg(long, value_name = "COUNT", default_value = "1", value_parser = clap::value_parser!(u16).range(1..))]
    harmless_one_in: u16,
    /// How many cases to run at once. They mostly wait
    #[arg(long, default_value = "8", value_parser = clap::value_parser!(u16).range(1..))]
    jobs: u16,
    /// Keep each case's recordings and description in FOLDER/LAB
    #[arg(long, value_name = "FOLDER")]
    keep: Option<PathBuf>,
    /// Build no lab, and score the cases that were kept in this folder
    #[arg(long, value_name = "FOLDER", conflicts_with_all = ["keep", "seed", "command", "sample", "harmless_one_in"])]
    rescore: Option<PathBuf>,
    /// Also print a line for each fault that doctor does not name
    #[arg(long)]
    doctor_misses: bool,
}

pub fn run(options: &Options) -> Result<ExitCode> {
    let score = match &options.rescore {
        Some(folder) => rescore(options, folder)?,
        None => sweep(options)?,
    };
    println!("{score}");
    Ok(if score.meets_goals() { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}

pub fn check_sample() -> Result<()> {
    let score = sweep(&Options::try_parse_from(SAMPLE)?)?;
    let total = &score.total;
    ensure!(
        total.right > 0 && total.wrong == 0 && total.false_alarms == 0 && score.errors == 0,
        "there must be no wrong answer, no false alarm of why and no error:
{score}"
    );
    Ok(())
}

fn sweep(options: &Options) -> Result<Score> {
    let seed = options.seed;
    let (labs, skipped): (Vec<_>, Vec<_>) =
        options.labs().into_iter().partition(|lab| settings().in_vm || !VM_LABS.contains(lab));
    ensure!(!labs.is_empty(), "these labs need a VM: use `cargo xtask sweep --vm`");
    let plans = labs.iter().map(|lab| Plan::load(lab, seed)).collect::<Result<Vec<_>>>()?;
    let mut random = Rng::with_seed(seed);
    let mut trials = Vec::new();
    for (lab, plan) in labs.iter().zip(&plans) {
        let changes = lab::isolated(|| {
            let _lab = plan.build()?;
            case::must_be_healthy(plan)?;
            changes::list(plan, seed)
        })
        .with_context(|| format!("listing the lab {lab}"))?;
        let mut of_lab = Vec::new();
        for (number, change) in changes.into_iter().enumerate() {
            let asks_if_harmless = number % usize::from(options.harmless_one_in) == 0;
            of_lab.push(Trial { lab, seed, plan, change, number, asks_if_harmless });
        }
        random.shuffle(&mut of_lab);
        of_lab.retain(|trial| options.selects(&trial.name()) && is_wanted(&options.command, &trial.change.command));
        of_lab.truncate(options.sample.unwrap_or(usize::MAX));
        eprintln!("{lab}: {} changes", of_lab.len());
        trials.extend(of_lab);
    }
    // A lab's /run is its own, and ends with it.
    let root = options.keep.as_deref().unwrap_or(Path::new("/run/sweep"));
    let mut score = score_each(options, &trials, |trial| {
        lab::isolated(|| trial.run(&root.join(trial.name()))).with_context(|| trial.name())
    })?;
    score.skipped_labs = skipped.into_iter().map(str::to_owned).collect();
    Ok(score)
}

fn rescore(options: &Options, root: &Path) -> Result<Score> {
    ensure!(root.is_dir(), "{} is not a folder", root.display());
    let mut folders = Vec::new();
    for lab in options.labs().into_iter().map(|lab| root.join(lab)).filter(|lab| lab.is_dir()) {
        for entry in fs::read_dir(lab)? {
            folders.push(entry?.path());
        }
    }
    folders.retain(|folder| folder.strip_prefix(root).is_ok_and(|name| options.selects(&name.to_string_lossy())));
    folders.sort();
    score_each(options, &folders, |folder| Answers::load(folder).with_context(|| folder.display().to_string()))
}

/// Works through the cases in parallel, and prints what is not right as it goes.
fn score_each<T: Sync>(
    options: &Options,
    cases: &[T],
    answer: impl Fn(&T) -> Result<Option<Answers>> + Sync,
) -> Result<Score> {
    ensure!(!cases.is_empty(), "no case matches");
    let queue = Mutex::new(cases.iter());
    let next = || queue.lock().expect("taking a case does not panic").next();
    let mut score = Score::default();
    thread::scope(|scope| {
        let (sender, results) = mpsc::channel();
        for _ in 0..options.jobs {
            let sender = sender.clone();
            let answer = &answer;
            scope.spawn(move || iter::from_fn(next).try_for_each(|case| sender.send(answer(case)).ok()));
        }
        drop(sender);
        for result in results {
            match result {
                Ok(None) => {}
                Ok(Some(answers)) => {
                    answers.complaints(options.doctor_misses).iter().for_each(|line| println!("{line}"));
                    score.add(&answers);
                }
                Err(error) => {
                    println!("Error | {}", format!("{error:#}").replace('\n', " "));
                    score.errors += 1;
                }
            }
        }
    });
    Ok(score)
}

impl Options {
    fn labs(&self) -> Vec<&str> {
        if !self.lab.is_empty() {
            self.lab.iter().map(String::as_str).collect()
        } else if settings().in_vm {
            VM_LABS.to_vec()
        } else {
            [&LABS[..], &VM_LABS].concat()
        }
    }

    /// A case's name is `LAB/NUMBER-NAMESPACE-KIND`.
    fn selects(&self, name: &str) -> bool {
        let has_kind = self.kind.is_empty() || self.kind.iter().any(|kind| name.ends_with(&format!("-{kind}")));
        has_kind && is_wanted(&self.case, name)
    }
}

/// Whether the text has one of the parts, if there are any.
fn is_wanted(parts: &[String], text: &str) -> bool {
    parts.is_empty() || parts.iter().any(|part| text.contains(part))
}
