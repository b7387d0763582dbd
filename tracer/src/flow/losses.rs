//! How many packets of failing flows each place has dropped.

use std::time::Duration;

use foldhash::HashMap;

use super::{End, FailureKind, Flow, Path, drops};
use crate::trace::{IfIndex, NetnsId, Point, Time};

const KEEP: Duration = Duration::from_secs(3600);
const MAX_PLACES: usize = 10_000;

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct DropPlace {
    pub netns: Option<NetnsId>,
    pub device: Option<IfIndex>,
    /// Or else the function.
    pub reason: String,
}

#[derive(Clone, Copy, Debug, Default)]
pub struct DropCount {
    pub packets: u64,
    pub last: Time,
}

#[derive(Default)]
pub struct Losses(HashMap<DropPlace, DropCount>);

impl Losses {
    /// `flow` has taken the path in.
    pub(super) fn note(&mut self, flow: &mut Flow, path: &Path) {
        let last = path.last();
        let Point::Drop(site) = &last.point else { return };
        let is_its_failure = flow
            .active_failure()
            .is_some_and(|failure| failure.kind == FailureKind::Dropped && failure.path.last().point == last.point);
        if path.end != End::Dropped || !is_its_failure || self.0.len() >= MAX_PLACES {
            return;
        }
        // The kernel reports only some of a flow's drops, each with the total so far.
        let total = last.counts.map_or(1, |counts| counts.packets).max(flow.dropped);
        let reason =
            drops::reason(site).map(|reason| reason.name).or(site.function.as_deref()).unwrap_or("no reason given");
        let count = self
            .0
            .entry(DropPlace { netns: path.last_netns(), device: last.device, reason: reason.to_owned() })
            .or_default();
        count.packets = count.packets.saturating_add(total - std::mem::replace(&mut flow.dropped, total));
        count.last = count.last.max(last.time);
    }

    pub(super) fn forget_old(&mut self, now: Time) {
        self.0.retain(|_, count| now.since(count.last) < KEEP);
    }

    pub fn iter(&self) -> impl Iterator<Item = (&DropPlace, DropCount)> {
        self.0.iter().map(|(place, count)| (place, *count))
    }
}
