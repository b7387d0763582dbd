//! How each server answers first requests. One slow or silent connection says little, since clients also poll.

use std::time::Duration;

use foldhash::HashMap;
use podpath_model::{Endpoint, NodeState, Time};

use super::{Flow, SymptomKind};

const SLOW: Duration = Duration::from_secs(1);
const SLOW_IN_A_ROW: u32 = 3;
/// A request that has been acknowledged for this long gets no response.
const SILENT: Duration = Duration::from_secs(5);
const MAX_SERVERS: usize = 20_000;

#[derive(Default)]
struct Responses {
    latest: Time,
    slow_in_a_row: u32,
}

#[derive(Default)]
pub struct Servers(HashMap<Endpoint, Responses>);

impl Flow {
    pub fn is_slow(&self) -> bool {
        self.think_time() >= Some(SLOW)
    }
}

impl Servers {
    /// Gives the flow its symptom, if it has one. Returns when to look again.
    pub fn review(&mut self, flow: &mut Flow, state: &NodeState) -> Option<Time> {
        let responded = flow.summed.map(|_| flow.last_seen).or(flow.reply.counts.first_data);
        match responded {
            Some(time) if !flow.is_response_counted => {
                flow.is_response_counted = true;
                flow.end_symptom(|known| matches!(known.kind, SymptomKind::NoResponse { .. }));
                self.count_response(flow, time);
                None
            }
            None if flow.awaits_response() => self.await_response(flow, state),
            _ => None,
        }
    }

    fn count_response(&mut self, flow: &mut Flow, time: Time) {
        if self.0.len() >= MAX_SERVERS && !self.0.contains_key(&flow.destination()) {
            return;
        }
        let responses = self.0.entry(flow.destination()).or_default();
        responses.latest = responses.latest.max(time);
        let slow = flow.think_time().filter(|_| flow.is_slow());
        responses.slow_in_a_row = if slow.is_some() { responses.slow_in_a_row.saturating_add(1) } else { 0 };
        if let Some(think_time) = slow.filter(|_| responses.slow_in_a_row >= SLOW_IN_A_ROW) {
            flow.show(SymptomKind::SlowResponse(think_time), time);
        }
    }

    fn await_response(&self, flow: &mut Flow, state: &NodeState) -> Option<Time> {
        let asked = flow.request.counts.first_data?;
        // A client that goes on sending needs no response.
        let due = flow.request.last_packet? + SILENT;
        if state.now < due {
            return Some(due);
        }
        let latest = self.0.get(&flow.destination()).map(|responses| responses.latest);
        if latest < Some(asked) && state.blind_spot(flow.tuples(), asked, &[]).is_none() {
            flow.show(SymptomKind::NoResponse { has_answered_others: latest.is_some() }, due);
        }
        None
    }

    pub fn forget_idle(&mut self, now: Time, after: Duration) {
        self.0.retain(|_, responses| now.since(responses.latest) < after);
    }
}
