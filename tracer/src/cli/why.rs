//! `podpath why POD TARGET`.

use std::{net::IpAddr, thread, time::Duration};

use anyhow::{Context, Result};
use clap::Args;

use super::{Common, Exit, Format, notice, parse_duration, print};
use crate::{
    capture::{self, Selection},
    diagnose::{self, Analysis, Finding, Inquiry, Patience, Verdict},
    live::{self, Connection, Interest, Live, Origin, Survey},
    spec::{PodSpec, TargetSpec},
    trace::{Attempt, Protocol, SocketOutcome},
    view,
};

const POLL_INTERVAL: Duration = Duration::from_millis(5);
/// Prose is hard to read in longer lines.
const MAX_WIDTH: u16 = 120;

#[derive(Args)]
pub struct Options {
    /// NAMESPACE/NAME (the start of the name will do), an address, node, netns:NAME_OR_PATH or pid:N
    pod: String,
    /// ADDRESS:PORT, [V6]:PORT, NAMESPACE/SERVICE[:PORT], pod/NAMESPACE/NAME:PORT or a URL
    target: String,
    /// Send a datagram in place of a TCP handshake; to port 53, a DNS query
    #[arg(long)]
    udp: bool,
    /// How long to wait for an answer [default: 3s, or 5s while a neighbour is being resolved]
    #[arg(long, value_parser = parse_duration, value_name = "TIME")]
    timeout: Option<Duration>,
}

pub fn run(options: &Options, common: &Common) -> Result<Exit> {
    let pod: PodSpec = options.pod.parse().with_context(|| format!("bad pod {:.80}", options.pod))?;
    let target: TargetSpec =
        options.target.parse().with_context(|| format!("bad target {:.80}", without_credentials(&options.target)))?;
    let mut exit = Exit::CannotTell;
    // The answer is printed before the probes are detached, which takes a while.
    investigate(common.survey()?, &pod, &target, options, |finding| {
        exit = match finding.verdict {
            Verdict::Delivered => Exit::Healthy,
            Verdict::Unknown => Exit::CannotTell,
            _ => Exit::Failure,
        };
        let width = ratatui::crossterm::terminal::size().map_or(MAX_WIDTH, |(columns, _)| columns.min(MAX_WIDTH));
        print(&match common.format {
            Format::Text => view::text::page(finding, width.into(), common.verbose),
            Format::Json => view::json::document(finding),
        })
    })?;
    Ok(exit)
}

/// A pasted URL may hold a password.
fn without_credentials(target: &str) -> &str {
    target.rsplit('@').next().unwrap_or(target)
}

fn investigate(
    mut survey: Survey,
    pod: &PodSpec,
    target: &TargetSpec,
    options: &Options,
    mut answer: impl FnMut(&Finding) -> Result<bool>,
) -> Result<bool> {
    let protocol = if options.udp { Protocol::Udp } else { Protocol::Tcp };
    let origin = live::locate(&mut survey, pod)?;
    let state = survey.state();
    let no_address =
        |source, has_namespace| diagnose::without_address(state, (source, target.to_string()), protocol, has_namespace);
    let (source, netns) = match origin {
        Origin::Namespace { label, netns } => (label, netns),
        Origin::NoSandbox { name } => return answer(&no_address(name.to_string(), false)),
    };
    let own = state.netns(netns.id).context("the pod went away")?;
    let reachable: Vec<IpAddr> = own.reachable_addresses().collect();
    if reachable.is_empty() && !matches!(target, TargetSpec::Address(endpoint) if endpoint.address.is_loopback()) {
        return answer(&no_address(source, true));
    }
    let target = target.resolve(state, protocol, &reachable)?;

    let mut connection =
        Connection::prepare(&netns, protocol, target).with_context(|| format!("cannot open a socket in {source}"))?;
    let selection = Selection {
        addresses: Some(own.addresses.iter().map(|held| held.address.addr().into()).collect()),
        ports: vec![connection.local_port],
        protocols: vec![protocol],
        follow_all: true,
    };
    let mut live = Live::start(survey, Interest::Connection(selection))?;
    notice(format_args!("tracing {source} -> {target} ({protocol}) on {}", live.state().name));

    let attempt = Attempt {
        source,
        netns: netns.id,
        protocol,
        local_port: connection.local_port,
        target,
        outcome: SocketOutcome::Waiting,
    };
    drop(netns);
    let mut inquiry = Inquiry::new(attempt, Patience::new(options.timeout), capture::now());
    let mut analysis = Analysis::default();
    connection.send();
    loop {
        inquiry.attempt.outcome = connection.outcome().clone();
        live.read(|record| analysis.apply(record));
        if let Some(finding) = inquiry.conclude(&analysis) {
            return answer(&finding);
        }
        thread::sleep(POLL_INTERVAL);
    }
}
