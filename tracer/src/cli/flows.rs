//! `podpath [FILTER]`: live flows.

use std::{
    path::PathBuf,
    sync::{Arc, Mutex},
    thread,
    time::{Duration, SystemTime},
};

use anyhow::Result;
use clap::Args;

use super::{
    Common, Exit, Format,
    filter::FilterOptions,
    lines::Lines,
    notice, parse_duration, screen,
    session::{self, Session},
    ticker::{Ticker, stop_if},
    why,
};
use crate::{
    diagnose::{Analysis, Cluster},
    live::{Interest, Live},
    recording::{Output, Recorder, Room},
    view::tui::{Desk, Reply, Request},
};

/// What the key that saves can reach back to. It outlasts a crashing pod's back-off.
const RECENT_PAST: Room = Room { bytes: 8_000_000, window: Some(Duration::from_secs(6 * 60)) };

#[derive(Args, Default, PartialEq)]
pub struct Options {
    /// Stop after this long
    #[arg(long, value_parser = parse_duration, value_name = "TIME")]
    pub duration: Option<Duration>,
    /// Without the TUI, print a line for each healthy flow too
    #[arg(long)]
    all: bool,
    #[command(flatten)]
    filter: FilterOptions,
}

impl Options {
    /// Returns once it is tracing.
    pub fn start(
        &self,
        common: &Common,
        recording: Option<(Option<Output>, Room)>,
        has_screen: bool,
    ) -> Result<(Session, Cluster, Ticker)> {
        let mut survey = common.survey()?;
        let filter = self.filter.resolve(&mut survey)?;
        let header = recording.as_ref().map(|_| session::header(&survey, filter.clone()));
        let (live, ticker) = (Live::start(survey, Interest::Flows(filter.clone()))?, Ticker::new()?);
        let recorder =
            header.zip(recording).map(|(header, (output, room))| Recorder::new(header, output, room)).transpose()?;
        let (mut session, mut analysis) = (Session::new(live, recorder), Analysis::new(filter.clone()));
        if self.all && !has_screen {
            analysis.announce_healthy_flows();
        }
        let mut cluster = analysis.into();
        session.poll(&mut cluster);
        session.recorder.iter_mut().try_for_each(Recorder::flush)?;
        session.announce(&filter);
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
    let saved_names = &mut saved;
    let beat = move |shared: &Arc<Mutex<Desk>>| {
        let mut desk = shared.lock().expect("the screen did not panic");
        let (news, now, requests) =
            (session.poll(&mut desk.cluster), desk.cluster.now, std::mem::take(&mut desk.requests));
        drop(desk);
        session.adapt(&news, now);
        session.write()?;
        for request in requests {
            let (shared, common) = (shared.clone(), common.clone());
            let reply = move |reply: Result<Reply>| {
                let reply = reply.unwrap_or_else(|error| Reply::Failed(format!("{error:#}")));
                shared.lock().iter_mut().for_each(|desk| desk.replies.push(reply.clone()));
            };
            match request {
                Request::Why(tuple) => _ = thread::spawn(move || reply(why::again(tuple, &common).map(Reply::Answer))),
                Request::Save => reply(
                    save(&mut session)
                        .map(|name| Reply::Done(format!("Saved the recent past as {}", saved_names.push_mut(name)))),
                ),
                Request::Move(_) => {}
            }
        }
        Ok(())
    };
    let shown = screen::run(Desk::new(cluster, None), ticker, options.duration, beat);
    saved.iter().for_each(|name| notice(format_args!("wrote {name}")));
    shown
}

/// In the current folder, under a name that is free.
fn save(session: &mut Session) -> Result<String> {
    let node: String = session
        .live
        .state()
        .name
        .chars()
        .filter(|&letter| letter.is_ascii_alphanumeric() || letter == '-')
        .take(40)
        .collect();
    let time = humantime::format_rfc3339_seconds(SystemTime::now()).to_string().replace(['-', ':'], "");
    let path: PathBuf = std::path::absolute(format!("podpath-{node}-{time}.gz"))?;
    let mut output = Output::new(&path, false)?;
    session.recorder.iter_mut().try_for_each(|recorder| recorder.save(&mut output))?;
    Ok(output.name())
}
