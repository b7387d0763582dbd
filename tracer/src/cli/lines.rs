//! Live tracing without a screen: a line for each finding.

use std::time::Duration;

use anyhow::Result;
use podpath_analysis::{Cluster, Finding};
use podpath_view::{self as view, Repeats};

use super::{
    Format, notice, print,
    session::{Consumer, Session},
    signals::Signals,
};

/// After the order to stop, the failures that were already seen get this long to be explained.
const STOP_TIMEOUT: Duration = Duration::from_secs(4);

pub struct Lines {
    cluster: Cluster,
    /// `None` if the recording goes to stdout.
    format: Option<Format>,
    repeats: Repeats,
    pub failures: u64,
    has_reported_loss: bool,
    /// As after `| head`.
    pub is_stdout_closed: bool,
}

impl Consumer for Lines {
    fn with_cluster<T>(&mut self, work: impl FnOnce(&mut Cluster) -> T) -> T {
        work(&mut self.cluster)
    }

    fn update(&mut self, session: &mut Session) -> Result<()> {
        session.source.take_notices().into_iter().for_each(notice);
        if !self.has_reported_loss && self.lost_events() > 0 {
            self.has_reported_loss = true;
            notice("events are being lost; a filter would lighten the load");
        }
        self.print_new_findings()
    }
}

impl Lines {
    pub fn new(cluster: Cluster, format: Option<Format>) -> Self {
        let repeats = Repeats::default();
        Self { cluster, format, repeats, failures: 0, has_reported_loss: false, is_stdout_closed: false }
    }

    fn lost_events(&self) -> u64 {
        self.cluster.members.iter().map(|member| member.analysis.state.gaps.lost_events).fold(0, u64::saturating_add)
    }

    fn print_new_findings(&mut self) -> Result<()> {
        for finding in self.cluster.take_news() {
            if !self.repeats.is_news(&finding, self.cluster.now) {
                continue;
            }
            self.failures += u64::from(finding.verdict.is_failure());
            self.print_line(&finding)?;
        }
        Ok(())
    }

    pub fn print_line(&mut self, finding: &Finding) -> Result<()> {
        let line = match self.format {
            Some(Format::Json) => view::json::finding_line(finding),
            Some(_) => view::text::line(finding),
            None => return Ok(()),
        };
        self.is_stdout_closed |= !print(&line)?;
        Ok(())
    }

    /// If the filter has matched no packet, says so with what to do, and returns it as a finding.
    pub fn tell_if_nothing_matched(&self) -> Option<Finding> {
        let finding = self.cluster.nothing_matched().filter(|_| self.format.is_some())?;
        let advice = view::words::quick_fix(&finding);
        notice(format_args!("no packet has matched. {}", advice.first().map_or("", |line| line.text())));
        Some(finding)
    }

    /// Stops the trace, and prints the findings that were still to come. Another signal cuts the wait short.
    pub async fn finish(&mut self, session: &mut Session, signals: &mut Signals) -> Result<()> {
        session.source.stop();
        signals.run(Some(STOP_TIMEOUT), session.run(self, |_, _| false)).await?;
        self.cluster.finish();
        let lost = self.lost_events();
        if lost > 0 {
            notice(format_args!("{lost} events were lost in all"));
        }
        self.print_new_findings()
    }
}
