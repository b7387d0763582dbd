//! How many packets of failing flows each place has dropped.

use std::time::Duration;

use foldhash::HashMap;
use podpath_model::{DropCounter, IfIndex, NetnsId, Point, Time};

use super::{End, FailureKind, Flow, Path, drop_kind};

const KEEP: Duration = Duration::from_secs(3600);
const MAX_PLACES: usize = 10_000;

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct DropPlace {
    pub netns: Option<NetnsId>,
    pub device: Option<IfIndex>,
    /// The kernel's reason, or else its function.
    pub reason: Option<String>,
}

#[derive(Clone, Copy, Debug, Default)]
pub struct DropCount {
    pub packets: u64,
    pub last: Time,
}

impl DropCount {
    fn add(&mut self, more: Self) {
        *self = Self { packets: self.packets.saturating_add(more.packets), last: self.last.max(more.last) };
    }
}

#[derive(Default)]
pub struct Losses(HashMap<DropPlace, DropCount>);

impl Losses {
    /// Call it after the path has been added to the flow.
    pub(super) fn note(&mut self, flow: &mut Flow, path: &Path) {
        let last = path.last();
        let is_its_failure = flow
            .active_failure()
            .is_some_and(|failure| failure.kind == FailureKind::Dropped && failure.path.last().point == last.point);
        if path.end == End::Dropped && is_its_failure {
            // The kernel reports only some of a flow's drops, each with the total so far.
            self.raise(
                &mut flow.dropped,
                path,
                DropCount { packets: last.counts.map_or(1, |counts| counts.packets), last: last.time },
            );
        }
    }

    /// Adds the drops that came after the last one reported.
    pub(super) fn complete(&mut self, flow: &mut Flow, DropCounter { after, packets, .. }: DropCounter) {
        if let Some(failure) = flow.failure.as_ref().filter(|_| flow.dropped.last == after) {
            self.raise(&mut flow.dropped, &failure.path, DropCount { packets, last: after });
        }
    }

    fn raise(&mut self, of_flow: &mut DropCount, path: &Path, total: DropCount) {
        let Point::Drop(site) = &path.last().point else { return };
        let added = DropCount { packets: total.packets.saturating_sub(of_flow.packets), ..total };
        of_flow.add(added);
        let reason = drop_kind::reason(site).or(site.function.as_deref());
        if self.0.len() < MAX_PLACES {
            let place =
                DropPlace { netns: path.last_netns(), device: path.last().device, reason: reason.map(str::to_owned) };
            self.0.entry(place).or_default().add(added);
        }
    }

    pub(super) fn forget_old(&mut self, now: Time) {
        self.0.retain(|_, count| now.since(count.last) < KEEP);
    }

    pub fn iter(&self) -> impl Iterator<Item = (&DropPlace, DropCount)> {
        self.0.iter().map(|(place, count)| (place, *count))
    }
}
