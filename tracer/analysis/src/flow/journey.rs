//! Everything seen of one packet. Bridges copy packets and offloads cut them up, so it is a tree.

use std::{sync::Arc, time::Duration};

use podpath_model::{HookResult, PacketEvent, Point, Time};
use smallvec::SmallVec;

use super::{
    Decision,
    identity::{self, Checkpoint},
};

/// A copy or a segment shows up at once. Only the packet's own buffer waits in queues.
const COPY_WINDOW: Duration = Duration::from_millis(100);
/// A bridge with 250 ports floods this many copies, at several points each.
const MAX_STEPS: usize = 2048;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct JourneyId(pub u64);

#[derive(Clone, Debug)]
pub struct PathStep {
    pub event: Arc<PacketEvent>,
    /// For a netfilter hook.
    pub verdict: Option<HookResult>,
    /// The handles of the nftables rules that acted in that hook, in order.
    pub rules: Vec<u64>,
    /// The decision that its socket made before this step.
    pub route_before: Option<Box<Decision>>,
    /// The decision that followed this step.
    pub route_after: Option<Box<Decision>>,
    pub(super) parent: Option<usize>,
    /// What comes after this step, unless a later event shows otherwise.
    pub(super) unseen_arrival: Option<Arc<PacketEvent>>,
}

impl PathStep {
    pub(super) fn new(parent: Option<usize>, event: Arc<PacketEvent>) -> Self {
        Self {
            event,
            verdict: None,
            rules: Vec::new(),
            route_before: None,
            route_after: None,
            parent,
            unseen_arrival: None,
        }
    }
}

#[derive(Debug, Default)]
pub struct Journey {
    /// In the order seen, so each comes after its parent.
    pub steps: Vec<PathStep>,
}

impl Journey {
    pub fn last_time(&self) -> Time {
        self.steps.last().map_or_else(Time::default, |step| step.event.time)
    }

    /// From a step back to the first.
    pub fn ancestry(&self, index: usize) -> impl Iterator<Item = usize> {
        std::iter::successors(Some(index), |&index| self.steps[index].parent)
    }

    pub fn add(&mut self, parent: Option<usize>, event: Arc<PacketEvent>) -> usize {
        self.steps.push(PathStep::new(parent, event));
        self.steps.len() - 1
    }

    /// Whether the buffer last seen at step `tip` still holds this packet.
    pub fn continues(&self, tip: usize, next: &PacketEvent) -> bool {
        let last = &self.steps[tip].event;
        (next.followed || identity::is_distinct(&next.packet))
            && identity::same_packet(last, next)
            && self.may_follow(tip, next)
    }

    /// The step that `next`, in a buffer of its own, is a clone or a segment of.
    pub fn origin_of_copy(&self, next: &PacketEvent) -> Option<usize> {
        if self.steps.iter().any(|step| step.event.buffer == next.buffer && step.event.packet == next.packet) {
            return None;
        }
        let is_drop = matches!(next.point, Point::Drop(_));
        self.recent_steps(next).find(|&index| {
            let last = &self.steps[index].event;
            let is_segment = identity::contains(&last.packet, &next.packet) && next.packet.ttl <= last.packet.ttl;
            // Another packet with the same headers may have been dropped, and must not pass for a harmless clone.
            let is_clone = identity::same_packet(last, next)
                && !identity::contains(&next.packet, &last.packet)
                && (!is_drop || identity::is_distinct(&next.packet));
            let comes_next = match (&last.point, &next.point) {
                (Point::Transmit(_), Point::Receive(_)) => true,
                (_, Point::Receive(_)) => last.netns == next.netns && next.ingress == last.device,
                // Two transmissions are siblings, unless the first was the node's own frame into a bridge or a tunnel.
                (Point::Transmit(_), Point::Transmit(_)) => {
                    is_segment
                        || last.packet.tunnel != next.packet.tunnel
                        || last.frame.is_some_and(|frame| frame.src == frame.device)
                }
                _ => last.netns == next.netns,
            };
            (is_segment || is_clone) && comes_next && self.may_follow(index, next)
        })
    }

    /// The step whose packet GRO merged into `next`.
    pub fn merged_into(&self, next: &PacketEvent) -> Option<usize> {
        let tip = self.recent_steps(next).next()?;
        let last = &self.steps[tip].event;
        let is_merge = matches!(next.point, Point::Receive(_)) && identity::contains(&next.packet, &last.packet);
        (is_merge && next.packet.ttl == last.packet.ttl && self.may_follow(tip, next)).then_some(tip)
    }

    /// Newest first.
    fn recent_steps(&self, next: &PacketEvent) -> impl Iterator<Item = usize> {
        (0..self.steps.len()).rev().take_while(|&index| next.time.since(self.steps[index].event.time) < COPY_WINDOW)
    }

    fn may_follow(&self, parent: usize, next: &PacketEvent) -> bool {
        let (first, last) = (&self.steps[0].event, &self.steps[parent].event);
        let checkpoint = Checkpoint::of(next);
        let has_passed = match next.point {
            // Bridge netfilter runs a hook twice.
            Point::Netfilter { .. } => Checkpoint::of(first) == checkpoint,
            _ => {
                !matches!(first.point, Point::Receive(_)) && Checkpoint::entry_of(first) == checkpoint
                    || self.ancestry(parent).any(|index| Checkpoint::of(&self.steps[index].event) == checkpoint)
            }
        };
        // A drop that names no namespace may lie beyond the device that the packet left by.
        let is_out_of_sight = next.netns.is_none()
            && matches!(last.point, Point::Transmit(_))
            && self.steps[parent].unseen_arrival.is_none();
        self.steps.len() < MAX_STEPS && !has_passed && !is_out_of_sight && !matches!(last.point, Point::Drop(_))
    }

    /// The leaves of the tree: where the packet, or one of its copies, was last seen.
    pub fn ends(&self) -> impl Iterator<Item = usize> {
        let mut is_end: SmallVec<[_; 32]> = SmallVec::from_elem(true, self.steps.len());
        for step in &self.steps {
            let Some(parent) = step.parent else { continue };
            let is_dropped_copy =
                matches!(step.event.point, Point::Drop(_)) && step.event.buffer != self.steps[parent].event.buffer;
            is_end[parent] &= is_dropped_copy;
        }
        (0..self.steps.len()).filter(move |&index| is_end[index])
    }
}
