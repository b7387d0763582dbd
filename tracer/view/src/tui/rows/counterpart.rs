//! Finds the flow to compare another with: one to the same destination with the opposite outcome.

use podpath_analysis::FlowRef;

use super::{FlowEntry, FlowRows};

/// Remembers the last result, so that a frame looks only at the flows that have changed since.
#[derive(Default)]
pub struct Counterpart {
    /// The flow that was last asked about, and whether it was working then.
    subject: Option<(FlowRef, bool)>,
    found: Option<FlowRef>,
}

impl Counterpart {
    /// Call this after every update of `rows`, or start again from the default.
    pub fn find(&mut self, rows: &FlowRows, id: FlowRef) -> Option<FlowRef> {
        let flow = rows.flows.get(&id)?;
        let likeness_of = |other: FlowRef| likeness(flow, rows.flows.get(&other)?);
        let subject = Some((id, flow.state.is_working()));
        let is_still_valid = self.subject == subject && self.found.is_none_or(|found| likeness_of(found).is_some());

        if is_still_valid {
            for &other in &rows.updated_flows {
                if likeness_of(other) > self.found.and_then(likeness_of) {
                    self.found = Some(other);
                }
            }
        } else {
            // Among equals the newest flow wins, because it will keep its hops the longest.
            let candidates = rows.flows.iter().filter_map(|(&id, other)| Some((likeness(flow, other)?, id)));
            self.found = candidates.max().map(|(_, id)| id);
            self.subject = subject;
        }
        self.found
    }
}

#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct Likeness {
    has_same_backend: bool,
    has_same_source: bool,
}

/// `None` if `other` cannot be compared with `flow`.
fn likeness(flow: &FlowEntry, other: &FlowEntry) -> Option<Likeness> {
    let is_opposite = if flow.state.is_working() { other.state.is_troubled() } else { other.state.is_working() };
    if !is_opposite || !other.has_paths || other.labels.destination != flow.labels.destination {
        return None;
    }
    Some(Likeness {
        has_same_backend: other.labels.backend == flow.labels.backend,
        has_same_source: other.labels.source == flow.labels.source,
    })
}
