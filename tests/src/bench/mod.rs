//! What tracing costs. docs/performance.md has the results.

mod cluster;
pub mod loads;
mod rates;
mod scale;
mod services;

use anyhow::Result;
use clap::Args;

pub use self::scale::{add_pods, soak};
use crate::{
    lab::{self, Lab},
    settings,
};

#[derive(Args)]
pub struct Options {
    #[arg(long, default_value = "21", value_parser = clap::value_parser!(u8).range(1..))]
    rounds: u8,
    /// Another tracer's command, such as pwru's or retis'. A pcap filter is added as its last argument
    #[arg(long)]
    rival: Vec<String>,
    /// Measure only the rows whose names contain one of these, or `idle`, `why`, `growth`, `large node`, `Services` or `check`
    #[arg(long)]
    only: Vec<String>,
}

impl Options {
    fn wants(&self, name: &str) -> bool {
        self.only.is_empty() || self.only.iter().any(|part| name.contains(part))
    }
}

fn median(values: Vec<f64>) -> f64 {
    quartiles(values)[1]
}

fn quartiles(mut values: Vec<f64>) -> [f64; 3] {
    values.sort_by(f64::total_cmp);
    [1, 2, 3].map(|quarters| values.get(values.len() * quarters / 4).copied().unwrap_or(f64::NAN))
}

type Measure = fn(Lab) -> Result<()>;

fn in_eni_lab(measure: impl FnOnce(Lab) -> Result<()> + Send) -> Result<()> {
    lab::isolated(|| {
        let lab = Lab::build("eni")?;
        loads::prepare()?;
        measure(lab)
    })
}

pub fn run(options: &Options) -> Result<()> {
    if settings().in_vm && !options.rival.is_empty() {
        // The other tracers look kernel functions up in debugfs.
        crate::namespace::feed(&["mount", "-t", "debugfs", "debugfs", "/sys/kernel/debug"], "")?;
    }
    rates::run(options)?;
    let measures: [(_, Measure); _] =
        [("idle", scale::idle), ("why", scale::why), ("growth", scale::growth), ("large node", scale::large_node)];
    for (_, measure) in measures.into_iter().filter(|(name, _)| options.wants(name) && !settings().in_vm) {
        in_eni_lab(measure)?;
    }
    for mode in services::MODES {
        if options.wants(&format!("Services {}", mode.name())) && !settings().in_vm {
            in_eni_lab(|_lab| services::measure(mode))?;
        }
    }
    if options.wants("check") && !settings().in_vm {
        cluster::check()?;
    }
    Ok(())
}
