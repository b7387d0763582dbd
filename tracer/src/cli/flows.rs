//! `podpath [FILTER]`: live flows.

use std::{collections::BTreeSet, time::Duration};

use anyhow::Result;
use clap::Args;
use podpath_analysis::Cluster;
use podpath_model::{NodeState, Tier, spec::TraceOptions};
use podpath_view as view;
use podpath_view::counted;

use super::{
    Common, Exit, Format,
    filter::FilterOptions,
    lines::Lines,
    live_screen::{self, Retester},
    node, notice, parse_duration,
    plugin::Plugin,
    screen,
    session::{Recording, Session},
    signals::Signals,
    source::Source,
};

#[derive(Args, Default, PartialEq)]
pub struct Options {
    /// Stop after this long
    #[arg(long, value_parser = parse_duration, value_name = "TIME")]
    pub duration: Option<Duration>,
    /// Without the TUI, print a line for each healthy flow too
    #[arg(long)]
    pub all: bool,
    /// Watch every device all the time, and not only when a flow is in trouble. It costs the node more
    #[arg(long)]
    always_follow: bool,
    /// The plugin's `why` gives this to the servers' nodes, to test the way back.
    #[arg(long, hide = true)]
    echo_size_tests: bool,
    #[command(flatten)]
    filter: FilterOptions,
}

/// A live trace that has started, and has been announced.
pub struct Trace {
    pub session: Session,
    pub cluster: Cluster,
    pub signals: Signals,
    pub retester: Retester,
}

impl Options {
    /// Returns once every node is tracing. `lists_healthy_flows` makes each answered flow a finding too.
    pub async fn start(
        &self,
        common: &Common,
        plugin: Option<&mut Plugin<'_>>,
        recording: Option<Recording>,
        lists_healthy_flows: bool,
    ) -> Result<Trace> {
        let filter = self.filter.parse(&common.namespace)?;
        let options = TraceOptions { always_follows: self.always_follow, echoes: self.echo_size_tests };
        let mut signals = Signals::catch()?;
        let starting = async {
            Ok(match plugin {
                Some(plugin) => {
                    let remote = plugin.trace(filter, options, self.duration).await?;
                    (Retester::Cluster(remote.pods()), Box::new(remote) as Box<dyn Source>)
                }
                None => (Retester::Node(common.clone().into()), node::trace(&filter, options, common).await?),
            })
        };
        let (retester, source) = signals.complete(starting).await?;

        let mut cluster = source.cluster();
        if lists_healthy_flows {
            cluster.members.iter_mut().for_each(|member| member.analysis.announce_healthy_flows());
        }
        let mut session = Session::new(source, recording)?;
        session.read(&mut cluster)?;
        // The plugin waits for these first records, and a recording that is killed at once should have them.
        if let Some(recorder) = &mut session.recorder {
            recorder.flush()?;
        }
        session.source.take_notices().into_iter().for_each(notice);
        announce(&cluster);
        Ok(Trace { session, cluster, signals, retester })
    }
}

fn announce(cluster: &Cluster) {
    let describe = |state: &NodeState| {
        let hooks = match (&state.coverage.tc_devices[..], state.coverage.tier) {
            ([], _) => "tracepoints".to_owned(),
            (devices, Tier::CountingByTc) => format!("tc on {}", counted(devices.len() as u32, "device")),
            (devices, _) => format!("tc on {}, tracepoints elsewhere", devices.join(" ")),
        };
        format!("{} ({}; {hooks})", state.name, counted(state.pods.len() as u32, "pod"))
    };
    let states = || cluster.members.iter().map(|member| &member.analysis.state);
    let nodes: Vec<_> = states().map(describe).collect();
    notice(format_args!("tracing {} on {}", cluster.members[0].analysis.filter, nodes.join(", ")));
    let notes: BTreeSet<_> = states().flat_map(|state| view::coverage_notes(&state.coverage.missing, 0)).collect();
    notes.into_iter().for_each(notice);
}

pub async fn run(options: &Options, common: &Common, plugin: Option<&mut Plugin<'_>>) -> Result<Exit> {
    if common.format == Format::Text && screen::is_available() {
        let recording = Recording { output: None, limits: live_screen::RECENT_PAST };
        live_screen::run(options.start(common, plugin, Some(recording), false).await?, options.duration).await?;
        return Ok(Exit::Healthy);
    }
    let Trace { mut session, cluster, mut signals, .. } = options.start(common, plugin, None, options.all).await?;
    let mut lines = Lines::new(cluster, Some(common.format));
    signals.run(options.duration, session.run(&mut lines, |_, lines| lines.is_stdout_closed)).await?;
    lines.finish(&mut session, &mut signals).await?;
    if let Some(finding) = lines.tell_if_nothing_matched() {
        lines.print_line(&finding)?;
    }
    Ok(Exit::Healthy)
}
