//! What recordings come to, in memory that does not grow with their length.

use std::{collections::BTreeMap, sync::Arc};

use foldhash::HashMap;
use podpath_model::{MissingProbe, Time, Versions};
use podpath_recording::{Ending, ReadError, StopReason};
use serde::Serialize;

use super::Timeline;
use crate::{
    Cause, Cluster, Datapath, DnsSummary, Finding, FlowSummary, Outcome, PairSummary, RepeatKey, Verdict, datapaths,
    flow::Health,
};

/// Findings with one cause and source are limited, so that a port scan leaves room for the one failure that matters.
const MAX_ALIKE_OF_SOURCE: usize = 100;
const MAX_FINDINGS: usize = 5000;
const BATCH_FLOWS: usize = 1024;

#[derive(Default)]
pub struct Report {
    pub recordings: Vec<About>,
    /// Root causes first.
    pub findings: Vec<Reported>,
    /// The connections that `why` made and that got through.
    pub passed: Vec<Arc<Finding>>,
    /// Findings for which there was no room.
    pub omitted: u64,
    pub flows: BTreeMap<Health, u64>,
    pub pairs: Vec<PairSummary>,
    pub dns: DnsSummary,
    /// When each finding's packet was last seen, with its place in `findings`.
    pub last_events: HashMap<Time, usize>,
}

pub struct Reported {
    /// The first of its kind, with the backends' counts of the last, and a queue's longest wait.
    pub finding: Arc<Finding>,
    /// How many between the same ends failed from the same fault.
    pub connections: u64,
}

#[derive(Serialize)]
pub struct About {
    pub node: String,
    pub started: String,
    pub seconds: f64,
    pub events: u64,
    pub lost_events: u64,
    pub filter: String,
    pub versions: Versions,
    pub datapaths: Vec<Datapath>,
    pub missing_probes: Vec<MissingProbe>,
    pub ending: Ending,
    pub stop_reason: Option<StopReason>,
    /// Entries, fields and variants that only a newer podpath understands.
    pub skipped_items: u64,
    /// How much of its start has only failing flows and a few healthy ones.
    pub thinned_seconds: f64,
    pub redacted: bool,
}

impl Report {
    /// Flows are handed to `take_flows` in batches, once they have ended or the recordings have.
    pub fn read(timeline: &Timeline, take_flows: Option<&mut dyn FnMut(Vec<FlowSummary>)>) -> Result<Self, ReadError> {
        Self::read_keeping(timeline, take_flows).map(|(report, _)| report)
    }

    /// Also returns the analysis as it ends.
    pub(super) fn read_keeping(
        timeline: &Timeline,
        mut take_flows: Option<&mut dyn FnMut(Vec<FlowSummary>)>,
    ) -> Result<(Self, Cluster), ReadError> {
        let (mut playback, mut cluster) = timeline.play()?;
        let (mut report, mut index, mut batch) = (Self::default(), Index::default(), Vec::new());
        cluster.keep_pairs();
        let mut has_more = true;
        while has_more {
            if let Some(take_flows) = &mut take_flows {
                batch.extend(cluster.take_departed());
                if batch.len() >= BATCH_FLOWS {
                    take_flows(std::mem::take(&mut batch));
                }
            }
            has_more = playback.step(&mut cluster, Time(u64::MAX), |_, _, _| {});
            cluster.take_news().into_iter().for_each(|finding| report.add(finding, &mut index));
        }
        playback.check()?;
        if let Some(take_flows) = take_flows {
            let mut rest = batch.into_iter().chain(cluster.take_departed()).chain(cluster.summaries()).peekable();
            while rest.peek().is_some() {
                take_flows(rest.by_ref().take(BATCH_FLOWS).collect());
            }
        }
        report.flows = cluster.census();
        // The connections of `why` are not the application's traffic.
        if cluster.members.iter().all(|member| member.analysis.probe_run.is_none()) {
            (report.pairs, report.dns) = (cluster.take_pairs(), cluster.dns());
        }
        // `why` has put its own in order, and they come before whatever else the other nodes saw.
        let runs = cluster.members.iter().filter_map(|member| member.analysis.probe_run.as_ref());
        let asked: Vec<_> = runs
            .flat_map(|run| &run.conclusions)
            .map(|asked| (&asked.finding.source, &asked.finding.destination))
            .collect();
        report.findings.sort_by_key(|Reported { finding, .. }| {
            (!asked.contains(&(&finding.source, &finding.destination))).then(|| crate::rank(finding))
        });
        report.last_events =
            report.findings.iter().enumerate().map(|(index, reported)| (reported.finding.time, index)).collect();
        for ((recording, stream), member) in timeline.recordings.iter().zip(&playback.streams).zip(&cluster.members) {
            let (header, state, (first, last)) =
                (&recording.header, &member.analysis.state, stream.span.unwrap_or_default());
            report.recordings.push(About {
                node: state.name.clone(),
                started: humantime::format_rfc3339_seconds(header.clock.wall(first)).to_string(),
                seconds: last.since(first).as_millis() as f64 / 1e3,
                events: stream.events,
                lost_events: state.gaps.lost_events,
                filter: if member.analysis.probe_run.is_some() {
                    "podpath why".to_owned()
                } else {
                    header.filter.to_string()
                },
                versions: header.versions.clone(),
                datapaths: datapaths::found(state),
                missing_probes: state.coverage.missing.clone(),
                ending: stream.end.map_or(Ending::Cut, |end| end.ending),
                stop_reason: stream.end.and_then(|end| end.stop_reason),
                skipped_items: stream.end.map_or(0, |end| end.skipped),
                thinned_seconds: header
                    .thinned
                    .map_or(0.0, |thinned| thinned.all_flows_from.since(first).as_millis() as f64 / 1e3),
                redacted: header.redacted,
            });
        }
        Ok((report, cluster))
    }

    fn add(&mut self, finding: Arc<Finding>, index: &mut Index) {
        if finding.verdict == Verdict::Delivered {
            return self.passed.extend((self.passed.len() < MAX_FINDINGS).then_some(finding));
        }
        let key = finding.repeat_key();
        if let Some(&known) = index.positions.get(&key) {
            let known = &mut self.findings[known];
            // Loss is measured again and again, and the latest figure rests on the most packets.
            if matches!(finding.outcome, Outcome::Loss(_)) {
                return known.finding = finding;
            }
            if let (&Outcome::Queued { wait, is_worsening }, &Outcome::Queued { wait: longest, .. }) =
                (&finding.outcome, &known.finding.outcome)
            {
                known.connections += u64::from(!is_worsening);
                if wait > longest {
                    Arc::make_mut(&mut known.finding).outcome = finding.outcome.clone();
                }
                return;
            }
            if !finding.backends.is_empty() {
                Arc::make_mut(&mut known.finding).backends.clone_from(&finding.backends);
            }
            return known.connections += 1;
        }
        // Once it is half full, there is room only for causes and sources that are new.
        let allowed = if self.findings.len() < MAX_FINDINGS / 2 { MAX_ALIKE_OF_SOURCE } else { 1 };
        let by_cause_and_source = (finding.cause, finding.source.clone());
        if self.findings.len() >= MAX_FINDINGS
            || index.by_cause_and_source.get(&by_cause_and_source).is_some_and(|&count| count >= allowed)
        {
            return self.omitted += 1;
        }
        *index.by_cause_and_source.entry(by_cause_and_source).or_default() += 1;
        index.positions.insert(key, self.findings.len());
        self.findings.push(Reported { finding, connections: 1 });
    }
}

#[derive(Default)]
struct Index {
    positions: HashMap<RepeatKey, usize>,
    by_cause_and_source: HashMap<(&'static Cause, String), usize>,
}
