//! Sorts events into journeys, one for each packet.

use std::{
    collections::{VecDeque, hash_map::Entry},
    hash::{BuildHasher, Hash},
    sync::Arc,
    time::Duration,
};

use foldhash::{HashMap, quality::RandomState};
use podpath_model::{BufferId, HookCall, HookVerdict, NodeState, PacketEvent, Point, RouteStep, SETTLE, Time};
use smallvec::SmallVec;

use super::{
    Decision, DropKind, End, Path, drops,
    identity::PacketFingerprint,
    journey::{Journey, JourneyId},
    serial::SerialMap,
};

/// How long a journey stays open: one that seems finished, and one that may be waiting for a neighbour.
const LINGER: Duration = Duration::from_millis(200);
const LINGER_IN_TRANSIT: Duration = Duration::from_secs(8);
const MAX_OPEN: usize = 20_000;
/// A bound on memory that is far above what one tick brings.
const MAX_UNSETTLED: usize = 200_000;
/// Of journeys that look alike, only the newest few are considered.
const MAX_ALIKE: usize = 64;
const MAX_SOCKET_ROUTES: usize = 64;
const MAX_RULES_OF_HOOK: usize = 32;

type StepRef = (JourneyId, usize);

#[derive(Default)]
struct Open {
    journey: Journey,
    keys: SmallVec<[u64; 4]>,
    is_unsettled: bool,
}

/// An event's keys among the journeys that look alike.
#[derive(Clone, Copy)]
struct Keys {
    fingerprint: u64,
    /// It finds the pieces that offloads cut and join, so a TCP segment without data has none.
    tuple: Option<u64>,
}

#[derive(Default)]
pub struct Tracker {
    next_id: u64,
    /// No journey below this one is open.
    oldest_id: u64,
    open: SerialMap<JourneyId, Open>,
    unsettled: Vec<JourneyId>,
    /// When to close which journey, and how many steps it had then: those that seem finished, and those in transit.
    closing: [VecDeque<(Time, JourneyId, usize)>; 2],
    /// The steps at which each buffer was last seen. After GRO it stands for several packets.
    by_buffer: HashMap<BufferId, SmallVec<[StepRef; 1]>>,
    /// By a hash of each fingerprint and each tuple that a journey has had.
    alike: HashMap<u64, SmallVec<[JourneyId; 2]>>,
    hasher: RandomState,
    hook_calls: HashMap<HookCall, StepRef>,
    socket_routes: VecDeque<Decision>,
}

impl Tracker {
    pub fn add_event(&mut self, event: Arc<PacketEvent>) {
        let drop_kind = DropKind::at(&event);
        if drop_kind == Some(DropKind::SpareCopy) || drops::is_spent_fragment(&event) {
            return;
        }
        let keys = Keys {
            fingerprint: self.hasher.hash_one(PacketFingerprint::of(&event.packet)),
            tuple: (event.packet.payload > 0 || event.packet.segment().is_none())
                .then(|| self.hasher.hash_one(event.packet.tuple)),
        };
        let parents = self.parents_of(&event, keys);
        // Where the kernel does not say who freed it, a clone is taken for a sniffer's.
        let is_clone = |&(id, step): &StepRef| self.open[&id].journey.steps[step].event.buffer != event.buffer;
        if drop_kind == Some(DropKind::Unexplained) && parents.iter().any(is_clone) {
            return;
        }
        let buffer = event.buffer;
        let tips = match parents[..] {
            [] if event.netns.is_none() => return drop(self.by_buffer.remove(&buffer)),
            [] => {
                self.next_id += 1;
                [self.add(JourneyId(self.next_id), None, event, keys)].into()
            }
            [(id, parent)] => [self.add(id, Some(parent), event, keys)].into(),
            _ => parents.into_iter().map(|(id, parent)| self.add(id, Some(parent), event.clone(), keys)).collect(),
        };
        self.by_buffer.insert(buffer, tips);
        while self.open.len() > MAX_OPEN {
            let oldest = JourneyId(self.oldest_id);
            if self.open.get(&oldest).is_some_and(|open| open.is_unsettled) && self.open.len() <= MAX_UNSETTLED {
                break;
            }
            self.close(oldest);
            self.oldest_id += 1;
        }
    }

    /// Notes where the event that was added last leads.
    pub fn add_unseen_arrival(&mut self, arrival: Arc<PacketEvent>) {
        for (id, tip) in self.by_buffer.get(&arrival.buffer).into_iter().flatten() {
            if let Some(open) = self.open.get_mut(id) {
                open.journey.steps[*tip].unseen_arrival = Some(arrival.clone());
            }
        }
    }

    fn parents_of(&self, event: &PacketEvent, keys: Keys) -> SmallVec<[StepRef; 1]> {
        let journey = |id| &self.open[&id].journey;
        let newest_first = |key| self.alike.get(&key).map_or(&[][..], SmallVec::as_slice).iter().rev().copied();
        let mut parents = SmallVec::<[StepRef; 1]>::new();
        for &(id, tip) in self.by_buffer.get(&event.buffer).map_or(&[][..], SmallVec::as_slice) {
            if journey(id).continues(tip, event) {
                parents.push((id, tip));
            }
        }
        if let Some(tuple) = keys.tuple.filter(|_| event.packet.payload > 0 && matches!(event.point, Point::Receive(_)))
        {
            for id in newest_first(tuple) {
                if parents.iter().all(|&(joined, _)| joined != id) {
                    parents.extend(journey(id).merged_into(event).map(|tip| (id, tip)));
                }
            }
        }
        let origin = |key| newest_first(key).find_map(|id| Some((id, journey(id).origin_of_copy(event)?)));
        if parents.is_empty()
            && let Some(origin) = origin(keys.fingerprint).or_else(|| origin(keys.tuple?))
        {
            parents.push(origin);
        }
        parents
    }

    /// Marks the journey as changed, so that its path is worked out again.
    fn unsettle(&mut self, id: JourneyId) -> Option<&mut Journey> {
        let open = self.open.get_mut(&id)?;
        self.unsettled.extend((!std::mem::replace(&mut open.is_unsettled, true)).then_some(id));
        Some(&mut open.journey)
    }

    fn add(&mut self, id: JourneyId, parent: Option<usize>, event: Arc<PacketEvent>, keys: Keys) -> StepRef {
        let Open { journey, keys: known, is_unsettled } = self.open.entry(id).or_default();
        self.unsettled.extend((!std::mem::replace(is_unsettled, true)).then_some(id));
        for key in std::iter::once(keys.fingerprint).chain(keys.tuple) {
            if !known.contains(&key) {
                known.push(key);
                let ids = self.alike.entry(key).or_default();
                if ids.len() == MAX_ALIKE {
                    ids.remove(0);
                }
                ids.push(id);
            }
        }
        let index = journey.add(parent, event);
        let event = &journey.steps[index].event;
        if let Point::Netfilter { call, .. } = event.point {
            self.hook_calls.insert(call, (id, index));
        }
        let only_hooks_before = || {
            journey.ancestry(index).skip(1).all(|at| matches!(journey.steps[at].event.point, Point::Netfilter { .. }))
        };
        if matches!(event.point, Point::Transmit(_) | Point::Drop(_)) && event.ingress.is_none() && only_hooks_before()
        {
            let is_for_it = |route: &&Decision| {
                route.key.dst == event.packet.tuple.dst.address
                    && route.netns.is_none_or(|netns| Some(netns) == event.netns)
            };
            journey.steps[index].route_before = self.socket_routes.iter().rfind(is_for_it).cloned().map(Box::new);
        }
        (id, index)
    }

    pub fn add_verdict(&mut self, verdict: HookVerdict) {
        if let Some((id, index)) = self.hook_calls.remove(&verdict.call)
            && let Some(journey) = self.unsettle(id)
        {
            journey.steps[index].verdict = Some(verdict.result);
        }
    }

    pub fn add_rule(&mut self, buffer: BufferId, handle: u64) {
        for (id, tip) in self.by_buffer.get(&buffer).into_iter().flatten() {
            let step = self.open.get_mut(id).map(|open| &mut open.journey.steps[*tip]);
            // Once the hook has returned, the rules are another hook's: one beyond the uplink, perhaps.
            if let Some(step) =
                step.filter(|step| matches!(step.event.point, Point::Netfilter { .. }) && step.verdict.is_none())
            {
                step.rules.drain(..step.rules.len().saturating_sub(MAX_RULES_OF_HOOK - 1));
                step.rules.push(handle);
            }
        }
    }

    pub fn route(&mut self, step: &RouteStep) {
        let Some(buffer) = step.buffer else {
            if !self.socket_routes.back_mut().is_some_and(|decision| decision.extend(step)) {
                self.socket_routes.push_back(Decision::begin(step));
                self.socket_routes.drain(..self.socket_routes.len().saturating_sub(MAX_SOCKET_ROUTES));
            }
            return;
        };
        for (id, tip) in self.by_buffer.get(&buffer).cloned().unwrap_or_default() {
            let Some(journey) = self.unsettle(id) else { continue };
            let at_device =
                |&index: &usize| matches!(journey.steps[index].event.point, Point::Receive(_) | Point::Transmit(_));
            let Some(index) = journey.ancestry(tip).find(at_device) else { continue };
            // A second decision at the same step is for another packet with the same addresses, and is left out.
            match &mut journey.steps[index].route_after {
                Some(decision) => _ = decision.extend(step),
                first => *first = Some(Box::new(Decision::begin(step))),
            }
        }
    }

    /// The paths that have had no new event for a moment, oldest first. A path that grows later is returned again.
    pub fn settled(&mut self, state: &NodeState) -> Vec<Path> {
        let mut paths = Vec::new();
        self.unsettled.sort_unstable();
        self.unsettled.retain(|&id| {
            let Some(open) = self.open.get_mut(&id) else { return false };
            open.is_unsettled = state.now.since(open.journey.last_time()) < SETTLE;
            if !open.is_unsettled {
                let path = Path::of(id, &open.journey, state);
                let in_transit = path.as_ref().is_some_and(|path| path.end == End::InTransit);
                let due = state.now + if in_transit { LINGER_IN_TRANSIT } else { LINGER };
                self.closing[usize::from(in_transit)].push_back((due, id, open.journey.steps.len()));
                paths.extend(path);
            }
            open.is_unsettled
        });
        for queue in 0..self.closing.len() {
            while let Some((_, id, steps)) = self.closing[queue].pop_front_if(|(due, ..)| *due <= state.now) {
                if self.open.get(&id).is_some_and(|open| open.journey.steps.len() == steps) {
                    self.close(id);
                }
            }
        }
        paths
    }

    fn close(&mut self, id: JourneyId) {
        let Some(Open { journey, keys, .. }) = self.open.remove(&id) else { return };
        keys.iter().for_each(|&key| remove_from(&mut self.alike, key, |other| *other == id));
        let mut last_buffer = None;
        for event in journey.steps.iter().map(|step| &step.event) {
            if last_buffer.replace(event.buffer) != Some(event.buffer) {
                remove_from(&mut self.by_buffer, event.buffer, |(owner, _)| *owner == id);
            }
            if let Point::Netfilter { call, .. } = event.point {
                self.hook_calls.remove(&call);
            }
        }
    }
}

fn remove_from<K: Hash + Eq, A: smallvec::Array>(
    lists: &mut HashMap<K, SmallVec<A>>,
    key: K,
    is_removed: impl Fn(&A::Item) -> bool,
) {
    if let Entry::Occupied(mut list) = lists.entry(key) {
        if list.get().iter().all(&is_removed) {
            list.remove();
        } else {
            list.get_mut().retain(|item| !is_removed(item));
        }
    }
}

#[cfg(test)]
mod tests;
