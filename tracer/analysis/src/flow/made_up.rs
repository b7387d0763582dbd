//! Flows whose packets were never sent, so that the causes can look at a dry run as they do at real traffic.

use std::sync::Arc;

use podpath_model::{NodeState, PacketEvent, Tuple};

use super::{
    Direction, End, Flow, FlowId, Path,
    journey::{Journey, JourneyId},
};

impl Path {
    /// There must be at least one event.
    pub(crate) fn made_of(events: Vec<PacketEvent>, end: End) -> Self {
        let mut journey = Journey::default();
        events.into_iter().for_each(|event| _ = journey.add(None, event.into()));
        Self { journey: JourneyId(0), steps: journey.steps.into(), end }
    }
}

impl Flow {
    pub(crate) fn made_up(tuple: Tuple, state: &NodeState) -> Self {
        Self::new(FlowId(0), tuple, state.now)
    }

    pub(crate) fn add_made_up(&mut self, direction: Direction, path: &Arc<Path>, state: &NodeState) {
        self.record(direction, path, state);
        self.name_parties(state);
    }
}
