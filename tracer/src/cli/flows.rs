//! `podpath [FILTER]`: live flows.

use std::{
    io::{self, IsTerminal},
    sync::{
        Mutex,
        atomic::{AtomicBool, Ordering},
    },
    thread,
    time::Duration,
};

use anyhow::{Context, Result};
use clap::Args;
use tokio::{
    signal::unix::{SignalKind, signal},
    time::{self, MissedTickBehavior},
};

use super::{Common, Exit, Format, filter::FilterOptions, notice, parse_duration, print};
use crate::{
    diagnose::{Analysis, Finding},
    live::{Depth, Interest, Live},
    view::{self, Repeats},
};

const POLL_INTERVAL: Duration = Duration::from_millis(20);
/// After the order to stop, packets already seen get this many more polls to become findings.
const LAST_POLLS: usize = 3;

#[derive(Args, Default, PartialEq)]
pub struct Options {
    /// Stop after this long
    #[arg(long, value_parser = parse_duration, value_name = "TIME")]
    duration: Option<Duration>,
    /// When piped, print a line for each healthy flow too
    #[arg(long)]
    all: bool,
    #[command(flatten)]
    filter: FilterOptions,
}

pub fn run(options: &Options, common: &Common) -> Result<Exit> {
    let mut survey = common.survey()?;
    let filter = options.filter.resolve(&mut survey)?;
    let mut live = Live::start(survey, Interest::Flows(filter.clone()))?;
    let mut analysis = Analysis::new(filter);
    let is_interactive = common.format == Format::Text && io::stdout().is_terminal();
    if options.all && !is_interactive {
        analysis.announce_healthy_flows();
    }
    live.read(|record| analysis.apply(record));

    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let signals = runtime
        .block_on(async { [SignalKind::interrupt(), SignalKind::terminate(), SignalKind::hangup()].map(signal) });
    let [mut interrupt, mut terminate, mut hangup] =
        signals.map(|listener| listener.expect("these signals can be caught"));
    announce(&live, &options.filter.describe());

    let (analysis, stop) = (Mutex::new(analysis), AtomicBool::new(false));
    let mut session = Session {
        live,
        analysis: &analysis,
        depth: Depth::default(),
        repeats: Repeats::default(),
        has_reported_loss: false,
    };
    let format = (!is_interactive).then_some(common.format);
    thread::scope(|scope| {
        let screen =
            is_interactive.then(|| scope.spawn(|| view::tui::run(&analysis, options.filter.describe(), &stop)));
        let traced = runtime.block_on(async {
            let mut polls = time::interval(POLL_INTERVAL);
            polls.set_missed_tick_behavior(MissedTickBehavior::Delay);
            let mut deadline = std::pin::pin!(time::sleep(options.duration.unwrap_or(Duration::MAX)));
            loop {
                tokio::select! {
                    _ = polls.tick() => {
                        if !session.poll(format)? || screen.as_ref().is_some_and(|screen| screen.is_finished()) {
                            return Ok(());
                        }
                    }
                    () = &mut deadline => break,
                    _ = interrupt.recv() => break,
                    _ = terminate.recv() => break,
                    _ = hangup.recv() => break,
                }
            }
            for _ in 0..LAST_POLLS {
                time::sleep(POLL_INTERVAL).await;
                session.poll(format)?;
            }
            anyhow::Ok(())
        });
        stop.store(true, Ordering::Relaxed);
        let shown =
            screen.map_or(Ok(()), |screen| screen.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)));
        traced.and(shown.context("cannot use the terminal; pipe the output for plain lines"))
    })?;
    let lost = analysis.lock().expect("the screen has ended").state.lost_events;
    if lost > 0 {
        notice(format_args!("{lost} events were lost in all"));
    }
    Ok(Exit::Healthy)
}

fn announce(live: &Live, filter: &str) {
    let state = live.state();
    let hooks = match &state.coverage.tc_devices[..] {
        [] => "tracepoints".to_owned(),
        devices => format!("tc on {}, tracepoints elsewhere", devices.join(" ")),
    };
    let what = if filter.is_empty() { "all traffic" } else { filter };
    notice(format_args!("tracing {what} on {} ({} pods; {hooks})", state.name, state.pods.len()));
    view::coverage_notes(&state.coverage.missing, 0).into_iter().for_each(notice);
}

struct Session<'a> {
    live: Live,
    analysis: &'a Mutex<Analysis>,
    depth: Depth,
    repeats: Repeats,
    has_reported_loss: bool,
}

impl Session<'_> {
    /// Prints new findings in `format`, if any. Returns false once nobody reads them.
    fn poll(&mut self, format: Option<Format>) -> Result<bool> {
        let mut analysis = self.analysis.lock().expect("the screen did not panic");
        self.live.read(|record| analysis.apply(record));
        let (news, now, last_loss) = (analysis.take_news(), analysis.state.now, analysis.state.last_loss);
        self.live.inspect(analysis.take_requests());
        drop(analysis);
        if let Some(deep) = self.depth.update(news.iter().any(|finding| finding.cause.is_general()), now) {
            self.live.set_deep(deep);
        }
        let Some(format) = format else { return Ok(true) };
        if last_loss.is_some() && !std::mem::replace(&mut self.has_reported_loss, true) {
            notice("events are being lost; a filter would lighten the load");
        }
        let line: fn(&Finding) -> String = if format == Format::Json { view::json::line } else { view::text::line };
        for finding in news.iter().filter(|finding| self.repeats.is_news(finding, now)) {
            if !print(&line(finding))? {
                return Ok(false);
            }
        }
        Ok(true)
    }
}
