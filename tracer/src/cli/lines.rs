//! Live tracing without a screen: a line for each finding.

use std::{sync::Arc, time::Duration};

use anyhow::Result;
use podpath_analysis::{Cluster, Finding};
use podpath_view as view;
use podpath_view::Repeats;

use super::{
    Format, notice, print,
    session::{Session, Source},
    ticker::{Ticker, stop_if},
};

/// After the order to stop, packets already seen get the first time to become failures, and the second to be explained.
const LAST_PACKETS: Duration = Duration::from_millis(60);
const LAST_FINDINGS: Duration = Duration::from_secs(4);

pub struct Lines {
    pub session: Session,
    pub cluster: Cluster,
    /// `None` if stdout is taken.
    format: Option<Format>,
    repeats: Repeats,
    pub failures: u64,
    has_reported_loss: bool,
    /// Nobody reads them any more.
    pub is_unread: bool,
}

impl Lines {
    pub fn new(session: Session, cluster: Cluster, format: Option<Format>) -> Self {
        Self {
            session,
            cluster,
            format,
            repeats: Repeats::default(),
            failures: 0,
            has_reported_loss: false,
            is_unread: false,
        }
    }

    pub fn poll(&mut self) -> Result<()> {
        let news = self.session.poll(&mut self.cluster);
        self.session.write()?;
        self.session.take_complaints()?.into_iter().for_each(notice);
        if self.lost_events() > 0 && !std::mem::replace(&mut self.has_reported_loss, true) {
            notice("events are being lost; a filter would lighten the load");
        }
        self.print(&news)
    }

    fn lost_events(&self) -> u64 {
        self.cluster.members.iter().map(|member| member.analysis.state.lost_events).fold(0, u64::saturating_add)
    }

    fn print(&mut self, news: &[Arc<Finding>]) -> Result<()> {
        for finding in news.iter().filter(|finding| self.repeats.is_news(finding, self.cluster.now)) {
            self.failures += u64::from(finding.verdict.is_failure());
            self.is_unread |= match self.format {
                Some(Format::Json) => !print(&view::json::line(finding))?,
                Some(_) => !print(&view::text::line(finding))?,
                None => false,
            };
        }
        Ok(())
    }

    pub fn finish(&mut self, ticker: &mut Ticker) -> Result<()> {
        if let Source::Node(live) = &mut self.session.source {
            live.hurry();
        }
        ticker.run(Some(LAST_PACKETS), || self.poll().and_then(|()| stop_if(false)))?;
        ticker
            .run(Some(LAST_FINDINGS), || self.poll().and_then(|()| stop_if(self.session.wind_down(&self.cluster))))?;
        self.cluster.finish();
        let (news, lost) = (self.cluster.take_news(), self.lost_events());
        if lost > 0 {
            notice(format_args!("{lost} events were lost in all"));
        }
        self.print(&news)
    }
}
