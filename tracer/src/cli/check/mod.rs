//! `check`, for one node or for the cluster: plain sockets first, then the pattern, then a trace of each pattern.

mod nodes;
mod run;
mod takes;

use anyhow::{Result, bail};
use clap::Args;
use podpath_analysis::check::{Check, Presence};
use podpath_model::spec::TargetSpec;
use podpath_view as view;

pub use self::nodes::*;
use self::takes::Takes;
use super::{Common, Exit, Format, answer, node, plugin::Plugin, print, saving::Saving, signals::Signals, why};

#[derive(Args)]
pub struct Options {
    /// Also connect to this, beyond the cluster: ADDRESS:PORT, a DNS NAME:PORT, or a URL's host and port
    target: Option<String>,
    /// Start two plain pods on each node to test from, and remove them afterwards
    #[arg(long, help_heading = super::plugin::HEADING)]
    test_pods: bool,
    #[command(flatten)]
    saving: Saving,
}

impl Options {
    fn outside(&self) -> Result<Option<TargetSpec>> {
        match self.target.as_deref().map(why::parse_target).transpose()? {
            Some(target @ (TargetSpec::Address(_) | TargetSpec::Host { .. })) if !target.is_ping() => Ok(Some(target)),
            Some(target) => bail!(
                "{target} is not an address or a DNS name with a port, such as example.com:443. `why POD {target}` \
                 tests something in the cluster"
            ),
            None => Ok(None),
        }
    }
}

pub async fn run(options: &Options, common: &Common, plugin: Option<&mut Plugin<'_>>) -> Result<Exit> {
    let (outside, output) = (options.outside()?, options.saving.prepare()?);
    if options.test_pods && plugin.is_none() {
        bail!("only `kubectl podpath check` can start pods");
    }
    let mut signals = if plugin.is_some() { Signals::catch()? } else { Signals::default() };
    let mut takes = Takes::new(output);
    let work = async {
        let mut nodes = match plugin {
            Some(plugin) => plugin.check(options.test_pods).await?,
            None => node::check(common).await?,
        };
        run::check(&mut *nodes, outside.as_ref(), &common.namespaces_to_check(), &mut takes).await
    };
    let check = signals.complete(work).await?;

    if !takes.go_to_stdout() {
        print(&match common.format {
            Format::Json => view::check::json(&check),
            Format::Markdown => view::check::markdown(&check),
            Format::Junit => view::check::junit(&check),
            _ => view::check::text(&check, answer::width(), common.verbose),
        })?;
    }
    takes.save()?;
    Ok(exit(&check))
}

fn exit(check: &Check) -> Exit {
    let has_gaps = !check.problems.is_empty()
        || check.nodes.iter().any(|node| matches!(node.presence, Presence::Failed(_)))
        || !check.has_tested_pods();
    match answer::exit(check.problems.iter().flat_map(|problem| &problem.findings)) {
        Exit::Healthy if has_gaps => Exit::CannotTell,
        exit => exit,
    }
}
