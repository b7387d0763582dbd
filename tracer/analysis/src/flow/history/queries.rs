//! Matches the DNS queries on one socket with their replies, by id.

use std::{sync::Arc, time::Duration};

use podpath_model::{DnsCode, DnsMessage, Time};

use super::{Direction, FailureKind, Flow, REPLY_TIMEOUT, SymptomKind, Wait};
use crate::flow::Path;

/// A resolver that asks again after this long has given up on its first query. The kernel's copies come at once.
const GIVES_UP_AFTER: Duration = Duration::from_secs(1);
/// A shared socket goes on, so a query without an answer is put aside after this long.
const FORGET_AFTER: Duration = Duration::from_secs(10);
const MAX_OPEN: usize = 256;

#[derive(Clone, Debug, Default)]
pub struct Queries {
    /// Oldest first.
    open: Vec<Query>,
    replies_seen: u64,
    /// The first event of the latest of those, since a path that grows is recorded again.
    last_reply: Time,
    /// How many more the kernel has counted.
    replies_unseen: u64,
    last_query: Time,
    /// What has become of queries since the flow table last took these.
    pub(in crate::flow) results: Vec<QueryResult>,
}

#[derive(Clone, Debug)]
struct Query {
    message: Arc<DnsMessage>,
    wait: Wait,
    is_counted_as_lost: bool,
}

#[derive(Clone, Debug)]
pub struct QueryResult {
    pub time: Time,
    pub query: Arc<DnsMessage>,
    /// The reply's code, and how long it took. `None` if none came.
    pub reply: Option<(DnsCode, Duration)>,
}

impl Query {
    fn count_as_lost(&mut self) -> Option<QueryResult> {
        let is_new = !std::mem::replace(&mut self.is_counted_as_lost, true);
        is_new.then(|| QueryResult { time: self.wait.since, query: self.message.clone(), reply: None })
    }
}

impl Queries {
    pub(super) fn is_open(&self, id: u16) -> bool {
        self.open.iter().any(|query| query.message.id == id)
    }
}

impl Flow {
    /// Takes a query that is not known to be lost.
    pub(super) fn ask(&mut self, path: &Arc<Path>, message: &Arc<DnsMessage>) {
        let (queries, time) = (self.queries.get_or_insert_default(), path.first().time);
        let is_new = time > queries.last_query;
        queries.last_query = queries.last_query.max(time);
        let mut abandoned = None;
        if let Some(known) = queries.open.iter_mut().find(|known| known.message.id == message.id) {
            if time.since(known.wait.latest) >= GIVES_UP_AFTER {
                abandoned = Some(known.wait.path.clone());
                queries.results.extend(known.count_as_lost());
            }
            known.wait.repeat(path);
        } else if is_new && queries.open.len() < MAX_OPEN {
            queries.open.push(Query { message: message.clone(), wait: Wait::of(path), is_counted_as_lost: false });
        }
        // `why` judges its own queries.
        if let Some(path) = abandoned.filter(|_| self.landmarks.is_none() && self.active_failure().is_none()) {
            self.fail(FailureKind::of_silence(&path), Direction::Request, path, None);
        }
        self.wait_for_oldest_query();
    }

    pub(super) fn lose_query(&mut self, path: &Path, message: &Arc<DnsMessage>) {
        let queries = self.queries.get_or_insert_default();
        let known = queries.open.extract_if(.., |query| query.message.id == message.id).next();
        if known.is_none_or(|known| !known.is_counted_as_lost) {
            queries.results.push(QueryResult { time: path.first().time, query: message.clone(), reply: None });
        }
    }

    pub(super) fn abandon_queries(&mut self) {
        if let Some(queries) = &mut self.queries {
            queries.results.extend(queries.open.drain(..).filter_map(|mut query| query.count_as_lost()));
        }
    }

    pub(super) fn answer(&mut self, path: &Path, id: u16, code: DnsCode) {
        let (queries, time) = (self.queries.get_or_insert_default(), path.first().time);
        queries.replies_seen += u64::from(time > queries.last_reply);
        queries.last_reply = queries.last_reply.max(time);
        let Some(Query { message, wait, .. }) = queries.open.extract_if(.., |query| query.message.id == id).next()
        else {
            return;
        };
        let reply = Some((code, path.last().time.since(wait.latest)));
        queries.results.push(QueryResult { time: wait.latest, query: message.clone(), reply });
        // The socket works again, and those queries have had their finding.
        queries.open.retain(|older| !(older.is_counted_as_lost && older.wait.since + REPLY_TIMEOUT < wait.since));
        if code.is_error() {
            self.show(SymptomKind::DnsError { query: message, code }, time);
        } else {
            self.end_symptom(|known| known.time + GIVES_UP_AFTER < time);
        }
        self.wait_for_oldest_query();
    }

    /// Returns when the next query is overdue.
    pub(super) fn review_queries(&mut self, now: Time) -> Option<Time> {
        let queries = self.queries.as_mut()?;
        let unseen = self.reply.counts.packets.saturating_sub(queries.replies_seen);
        // A reply that was only counted may have been the answer to any query before it.
        if unseen > std::mem::replace(&mut queries.replies_unseen, unseen) {
            queries.open.retain(|query| Some(query.wait.since) > self.reply.last_packet);
        }
        let overdue = queries.open.iter_mut().filter(|query| query.wait.since + REPLY_TIMEOUT <= now);
        queries.results.extend(overdue.filter_map(Query::count_as_lost));
        if queries.last_reply + FORGET_AFTER > now {
            queries.open.retain(|query| query.wait.latest + FORGET_AFTER > queries.last_query);
        }
        let next =
            queries.open.iter().find(|query| !query.is_counted_as_lost).map(|query| query.wait.since + REPLY_TIMEOUT);
        if queries.open.is_empty() {
            queries.open = Vec::new();
        }
        self.wait_for_oldest_query();
        next
    }

    /// A wait for a packet that is no DNS query stays.
    fn wait_for_oldest_query(&mut self) {
        let oldest = self.queries.as_ref().and_then(|queries| queries.open.first());
        if oldest.is_some() || self.request.wait.as_ref().is_some_and(|wait| wait.path.dns().is_some()) {
            self.request.wait = oldest.map(|query| query.wait.clone());
        }
    }
}
