//! A live trace: every record goes to the analysis and, if there is one, to the recorder.

use std::{collections::BTreeSet, path::PathBuf, sync::Arc, time::Duration};

use anyhow::{Result, ensure};
use bytesize::ByteSize;
use clap::Args;
use podpath_analysis::{Cluster, Finding, counted};
use podpath_cluster::remote::Remote;
use podpath_model::{Filter, Header, NodeState, Record, Versions};
use podpath_node::{
    capture,
    kernel::versions,
    live::{Live, NodeWatcher},
};
use podpath_recording::{Output, Recorder};
use podpath_view as view;

use super::{notice, plugin::AgentPods};

/// What GitHub takes as an attachment.
pub const ATTACHMENT_BYTES: u64 = 25_000_000;
pub const POLL_INTERVAL: Duration = Duration::from_millis(20);

/// `-o` and `--force`.
#[derive(Args)]
pub struct Saving {
    /// Write a recording to this file, or to stdout for -
    #[arg(short, long, value_name = "FILE")]
    pub output: Option<PathBuf>,
    /// Replace that file if it exists
    #[arg(long, requires = "output")]
    force: bool,
}

impl Saving {
    pub fn prepare(&self) -> Result<Option<Output>> {
        self.output.as_deref().map(|path| Output::new(path, self.force)).transpose()
    }
}

pub fn header(watcher: &NodeWatcher, filter: Filter) -> Header {
    let kernel = nix::sys::utsname::uname().map(|names| names.release().to_string_lossy().into_owned());
    let versions = Versions {
        podpath: env!("CARGO_PKG_VERSION").to_owned(),
        kernel: kernel.unwrap_or_default(),
        architecture: std::env::consts::ARCH.to_owned(),
        os_image: versions::os_image(&watcher.host),
        systemd: versions::systemd(&watcher.host),
        cni: versions::cni(&watcher.host),
    };
    Header { node: watcher.state().name.clone(), versions, clock: capture::clock(), filter, redacted: false }
}

/// Says what has been written, and what else people need to know to pass it on.
pub fn say_written(output: &Output, what: &str) {
    let name = output.name();
    let hint = match output.written {
        _ if output.is_stream => "",
        _ if output.stays_with_root => ". It belongs to root, so reading it takes sudo",
        size if size > ATTACHMENT_BYTES => ". That is more than GitHub takes as an attachment",
        _ if !name.ends_with(".gz") => ". GitHub takes it as an attachment once its name ends in .gz",
        _ => "",
    };
    notice(format_args!("wrote {name}: {what}, {}{hint}", ByteSize(output.written).display().si()));
}

pub enum Source {
    Node(Box<Live>),
    /// The fleet's pods go when it is dropped.
    Cluster(Remote, Arc<AgentPods>),
}

pub struct Session {
    pub source: Source,
    pub recorder: Option<Recorder>,
}

impl Session {
    pub fn announce(&self, filter: &Filter, cluster: &Cluster) {
        let describe = |state: &NodeState| {
            let hooks = match &state.coverage.tc_devices[..] {
                [] => "tracepoints".to_owned(),
                devices => format!("tc on {}, tracepoints elsewhere", devices.join(" ")),
            };
            format!("{} ({}; {hooks})", state.name, counted(state.pods.len() as u32, "pod"))
        };
        let states = || cluster.members.iter().map(|member| &member.analysis.state);
        notice(format_args!("tracing {filter} on {}", states().map(describe).collect::<Vec<_>>().join(", ")));
        let notes: BTreeSet<_> = states().flat_map(|state| view::coverage_notes(&state.coverage.missing, 0)).collect();
        notes.into_iter().for_each(notice);
    }

    /// Takes in what has happened, and returns the new findings. [`Self::write`] must follow.
    pub fn poll(&mut self, cluster: &mut Cluster) -> Vec<Arc<Finding>> {
        match &mut self.source {
            Source::Node(live) => {
                live.read(|record| apply(&mut self.recorder, cluster, 0, record));
                live.serve(cluster.members[0].analysis.take_demands());
            }
            Source::Cluster(remote, _) => remote.read(|node, record| apply(&mut self.recorder, cluster, node, record)),
        }
        cluster.take_news()
    }

    /// Why nodes have stopped, once each. It is an error when none is left.
    pub fn take_complaints(&mut self) -> Result<Vec<String>> {
        let Source::Cluster(remote, _) = &mut self.source else { return Ok(Vec::new()) };
        let complaints = remote.take_complaints();
        ensure!(complaints.is_empty() || !remote.has_ended(), "{}", complaints.join("; "));
        Ok(complaints)
    }

    /// Asks other nodes to stop. Returns whether all that there is to wait for has come.
    pub fn wind_down(&self, cluster: &Cluster) -> bool {
        match &self.source {
            Source::Node(..) => !cluster.members[0].analysis.is_explaining(),
            Source::Cluster(remote, _) => {
                remote.stop();
                remote.has_ended()
            }
        }
    }

    pub fn write(&mut self) -> Result<()> {
        self.recorder.iter_mut().try_for_each(Recorder::write)
    }
}

pub fn apply(recorder: &mut Option<Recorder>, cluster: &mut Cluster, node: usize, record: Record) {
    recorder.iter_mut().for_each(|recorder| recorder.push(node, &record));
    cluster.apply(node, record);
}
