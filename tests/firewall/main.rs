//! Compares podpath's firewall reader and rule search with the kernel.
//!
//! Each seed loads a random ruleset into a new network namespace and sends random packets through it. The rules'
//! counters say which rule dropped each packet, and podpath must name the same one. `FIREWALL_SEEDS=1000` tries more.

mod comparison;
mod counters;
mod ipsets;
mod iptables;
mod network;
mod nftables;
mod packets;
mod ruleset;

use std::{env, process::ExitCode, thread};

use anyhow::{Context, Result, ensure};
use libtest_mimic::{Arguments, Trial};

use crate::{
    comparison::Totals,
    ruleset::{Backend, Mix},
};

/// Enough for each hook to be tried with both address families, twice.
const SEEDS: u64 = 20;

fn main() -> ExitCode {
    let all = &[Backend::IptablesLegacy, Backend::IptablesNft, Backend::Nftables];
    let mixes = [
        ("iptables-legacy", Mix { backends: &[Backend::IptablesLegacy], has_opaque_matches: false }),
        ("iptables-nft", Mix { backends: &[Backend::IptablesNft], has_opaque_matches: false }),
        ("nftables", Mix { backends: &[Backend::Nftables], has_opaque_matches: false }),
        ("all-backends-and-opaque-matches", Mix { backends: all, has_opaque_matches: true }),
    ];
    let is_root = nix::unistd::geteuid().is_root();
    let trials = mixes.map(|(name, mix)| {
        Trial::test(name, move || compare_seeds(mix).map_err(|error| format!("{error:?}").into()))
            .with_ignored_flag(!is_root)
    });
    libtest_mimic::run(&Arguments::from_args(), trials.into()).exit_code()
}

fn compare_seeds(mix: Mix) -> Result<()> {
    let seeds = env::var("FIREWALL_SEEDS").map_or(Ok(SEEDS), |text| text.parse()).context("FIREWALL_SEEDS")?;
    let mut totals = Totals::default();
    for seed in 0..seeds {
        // The seed's network namespace ends with its thread.
        let outcome = thread::scope(|scope| scope.spawn(|| comparison::run(seed, mix, &mut totals)).join());
        outcome.unwrap_or_else(|panic| std::panic::resume_unwind(panic)).with_context(|| format!("seed {seed}"))?;
    }
    let Totals { passed, dropped_by_rule, dropped_by_policy } = totals;
    ensure!(
        [passed, dropped_by_rule, dropped_by_policy].iter().all(|&count| count * 4 >= seeds),
        "the rulesets are too one-sided to prove anything: {totals:?}"
    );
    Ok(())
}
