//! `podpath [FILTER]`: live flows.

use std::{
    path::PathBuf,
    sync::{Arc, Mutex},
    thread,
    time::{Duration, SystemTime},
};

use anyhow::Result;
use clap::Args;
use podpath_analysis::{Analysis, Cluster};
use podpath_node::{
    capture::{Capacity, Capture},
    live::{Interest, Live},
};
use podpath_recording::{Limits, Output, Recorder};
use podpath_view::tui::{Reply, Request, SharedState};

use super::{
    Common, Exit, Format,
    filter::FilterOptions,
    lines::Lines,
    notice, parse_duration, plugin, screen,
    session::{self, Session, Source},
    ticker::{Ticker, stop_if},
    why,
};

/// What the key that saves can reach back to. It outlasts a crashing pod's back-off.
const RECENT_PAST: Limits = Limits { bytes: 8_000_000, window: Some(Duration::from_secs(6 * 60)) };

#[derive(Args, Default, PartialEq)]
pub struct Options {
    /// Stop after this long
    #[arg(long, value_parser = parse_duration, value_name = "TIME")]
    pub duration: Option<Duration>,
    /// Without the TUI, print a line for each healthy flow too
    #[arg(long)]
    all: bool,
    #[command(flatten)]
    pub filter: FilterOptions,
}

impl Options {
    /// Returns once it is tracing.
    pub fn start(
        &self,
        common: &Common,
        recording: Option<(Option<Output>, Limits)>,
        has_screen: bool,
    ) -> Result<(Session, Cluster, Ticker)> {
        let mut ticker = Ticker::new()?;
        let (source, headers, mut cluster) = if common.is_plugin {
            let (remote, fleet) = plugin::trace(self, common, &mut ticker)?;
            let (headers, cluster) = (remote.headers(), remote.cluster());
            (Source::Cluster(remote, fleet), headers, cluster)
        } else {
            let capture = thread::spawn(|| Capture::start(Capacity::WHOLE_NODE));
            let mut watcher = common.watcher()?;
            let filter = self.filter.resolve(&common.namespace, &mut watcher)?;
            let header = session::header(&watcher, filter.clone());
            let cluster = Analysis::new(&header).into();
            let live =
                Live::start(capture.join().expect("it does not panic")?, watcher, Interest::Flows(filter.clone()));
            (Source::Node(live.into()), vec![header], cluster)
        };
        let recorder = recording.map(|(output, room)| Recorder::new(&headers, output, room)).transpose()?;
        let mut session = Session { source, recorder };
        if self.all && !has_screen {
            cluster.members.iter_mut().for_each(|member| member.analysis.announce_healthy_flows());
        }
        session.poll(&mut cluster);
        session.recorder.iter_mut().try_for_each(Recorder::flush)?;
        session.announce(&cluster.members[0].analysis.filter, &cluster);
        Ok((session, cluster, ticker))
    }
}

pub fn run(options: &Options, common: &Common) -> Result<Exit> {
    if common.format == Format::Text && screen::is_available() {
        return show(options, common).map(|()| Exit::Healthy);
    }
    let (session, cluster, mut ticker) = options.start(common, None, false)?;
    let mut lines = Lines::new(session, cluster, Some(common.format));
    ticker.run(options.duration, || lines.poll().and_then(|()| stop_if(lines.is_unread)))?;
    lines.finish(&mut ticker).map(|()| Exit::Healthy)
}

fn show(options: &Options, common: &Common) -> Result<()> {
    let (mut session, cluster, ticker) = options.start(common, Some((None, RECENT_PAST)), true)?;
    let mut saved = Vec::new();
    let place = match &cluster.members[..] {
        [only] => only.analysis.state.name.clone(),
        _ => "cluster".to_owned(),
    };
    // Its pods are deleted once the terminal is back.
    let _fleet = if let Source::Cluster(_, fleet) = &session.source { Some(fleet.clone()) } else { None };
    let saved_names = &mut saved;
    let beat = move |shared_desk: &Arc<Mutex<SharedState>>| {
        let mut desk = shared_desk.lock().expect("the screen did not panic");
        session.poll(&mut desk.cluster);
        let requests = std::mem::take(&mut desk.requests);
        desk.replies.extend(session.take_complaints()?.into_iter().map(Reply::Failed));
        drop(desk);
        session.write()?;
        for request in requests {
            let (shared, common) = (shared_desk.clone(), common.clone());
            let reply = move |reply: Result<Reply>| {
                let reply = reply.unwrap_or_else(|error| Reply::Failed(format!("{error:#}")));
                shared.lock().iter_mut().for_each(|desk| desk.replies.push(reply.clone()));
            };
            match request {
                Request::Why(tuple) if let Source::Cluster(remote, _) = &session.source => {
                    let ask =
                        plugin::again(tuple, remote, &shared_desk.lock().expect("the screen did not panic").cluster);
                    thread::spawn(move || reply(ask().map(Reply::Answer)));
                }
                Request::Why(tuple) => _ = thread::spawn(move || reply(why::again(tuple, &common).map(Reply::Answer))),
                Request::Save => reply(
                    save(&mut session, &place)
                        .map(|name| Reply::Done(format!("Saved the recent past as {}", saved_names.push_mut(name)))),
                ),
                Request::Move(_) => {}
            }
        }
        Ok(())
    };
    let shown = screen::run(SharedState::new(cluster, None), ticker, options.duration, beat);
    saved.iter().for_each(|name| notice(format_args!("wrote {name}")));
    shown
}

/// In the current folder, under a name that is free.
fn save(session: &mut Session, place: &str) -> Result<String> {
    let node: String =
        place.chars().filter(|&letter| letter.is_ascii_alphanumeric() || letter == '-').take(40).collect();
    let time = humantime::format_rfc3339_seconds(SystemTime::now()).to_string().replace(['-', ':'], "");
    let path: PathBuf = std::path::absolute(format!("podpath-{node}-{time}.gz"))?;
    let mut output = Output::new(&path, false)?;
    session.recorder.iter_mut().try_for_each(|recorder| recorder.save(&mut output))?;
    Ok(output.name())
}
