//! Sorts sightings into journeys, one for each packet.

use std::{
    collections::{BTreeMap, BTreeSet, VecDeque},
    hash::Hash,
    sync::Arc,
    time::Duration,
};

use foldhash::HashMap;

use super::{
    Decision, End, Path, drops,
    identity::Stamp,
    journey::{Journey, JourneyId},
};
use crate::trace::{BufferId, HookCall, HookVerdict, NodeState, Point, RouteStep, Sighting, Time, Tuple};

/// A journey is handed on once nothing has been added to it for this long.
pub const SETTLE: Duration = Duration::from_millis(20);
/// How long a journey stays open: one that seems finished, and one that may be waiting for a neighbour.
const LINGER: Duration = Duration::from_millis(200);
const LINGER_IN_TRANSIT: Duration = Duration::from_secs(8);
const MAX_OPEN: usize = 20_000;
/// More than one tick can bring.
const MAX_UNSETTLED: usize = 200_000;
/// Of journeys that look alike, only the newest few are considered.
const MAX_ALIKE: usize = 64;
const MAX_SOCKET_ROUTES: usize = 64;
const MAX_RULES_OF_HOOK: usize = 32;

type StepRef = (JourneyId, usize);

#[derive(Default)]
pub struct Tracker {
    next_id: u64,
    open: BTreeMap<JourneyId, Journey>,
    unsettled: BTreeSet<JourneyId>,
    /// When to close which journey, and how many steps it had then.
    closing: BTreeSet<(Time, JourneyId, usize)>,
    /// The steps at which each buffer was last seen. After GRO it stands for several packets.
    by_buffer: HashMap<BufferId, Vec<StepRef>>,
    by_stamp: Index<Stamp>,
    by_tuple: Index<Tuple>,
    hook_calls: HashMap<HookCall, StepRef>,
    socket_routes: VecDeque<Decision>,
}

impl Tracker {
    pub fn sight(&mut self, sighting: Arc<Sighting>) {
        if drops::is_spare_copy(&sighting) {
            return;
        }
        let mut parents: Vec<_> = self.parents_of(&sighting).into_iter().map(|(id, step)| (id, Some(step))).collect();
        // Where the kernel does not say who freed it, a clone is taken for a sniffer's.
        let is_clone = |&(id, step): &(JourneyId, Option<usize>)| {
            step.is_some_and(|step| self.open[&id].steps[step].sighting.buffer != sighting.buffer)
        };
        if drops::is_unexplained(&sighting) && parents.iter().any(is_clone) {
            return;
        }
        if parents.is_empty() {
            if sighting.netns.is_none() {
                self.by_buffer.remove(&sighting.buffer);
                return;
            }
            self.next_id += 1;
            parents.push((JourneyId(self.next_id), None));
        }
        let tips = parents.into_iter().map(|(id, parent)| (id, self.add(id, parent, sighting.clone()))).collect();
        self.by_buffer.insert(sighting.buffer, tips);
        while self.open.len() > MAX_OPEN
            && let Some(&oldest) =
                self.open.keys().next().filter(|id| !self.unsettled.contains(id) || self.open.len() > MAX_UNSETTLED)
        {
            self.close(oldest);
        }
    }

    fn parents_of(&self, sighting: &Sighting) -> Vec<StepRef> {
        let tips = self.by_buffer.get(&sighting.buffer).into_iter().flatten().copied();
        let mut parents: Vec<_> = tips.filter(|(id, tip)| self.open[id].continues(*tip, sighting)).collect();
        for id in self.by_tuple.newest_first(&sighting.packet.tuple) {
            if parents.iter().all(|(joined, _)| *joined != id) {
                parents.extend(self.open[&id].merged_into(sighting).map(|tip| (id, tip)));
            }
        }
        if parents.is_empty() {
            let mut alike = self
                .by_stamp
                .newest_first(&Stamp::of(&sighting.packet))
                .chain(self.by_tuple.newest_first(&sighting.packet.tuple));
            parents.extend(alike.find_map(|id| Some((id, self.open[&id].origin_of_copy(sighting)?))));
        }
        parents
    }

    fn add(&mut self, id: JourneyId, parent: Option<usize>, sighting: Arc<Sighting>) -> usize {
        self.unsettled.insert(id);
        self.by_stamp.insert(Stamp::of(&sighting.packet), id);
        self.by_tuple.insert(sighting.packet.tuple, id);
        let journey = self.open.entry(id).or_default();
        let index = journey.add(parent, sighting);
        let sighting = &journey.steps[index].sighting;
        if let Point::Netfilter { call, .. } = sighting.point {
            self.hook_calls.insert(call, (id, index));
        }
        let only_hooks_before = || {
            journey
                .ancestry(index)
                .skip(1)
                .all(|at| matches!(journey.steps[at].sighting.point, Point::Netfilter { .. }))
        };
        if matches!(sighting.point, Point::Transmit(_) | Point::Drop(_))
            && sighting.ingress.is_none()
            && only_hooks_before()
        {
            let is_for_it = |route: &&Decision| {
                route.key.dst == sighting.packet.tuple.dst.address
                    && route.netns.is_none_or(|netns| Some(netns) == sighting.netns)
            };
            journey.steps[index].route_before = self.socket_routes.iter().rfind(is_for_it).cloned().map(Box::new);
        }
        index
    }

    pub fn judge(&mut self, verdict: HookVerdict) {
        if let Some((id, index)) = self.hook_calls.remove(&verdict.call)
            && let Some(journey) = self.open.get_mut(&id)
        {
            journey.steps[index].verdict = Some(verdict.result);
            self.unsettled.insert(id);
        }
    }

    pub fn note_rule(&mut self, buffer: BufferId, handle: u64) {
        for (id, tip) in self.by_buffer.get(&buffer).into_iter().flatten() {
            let step = self.open.get_mut(id).map(|journey| &mut journey.steps[*tip]);
            // Once the hook has returned, the rules are another hook's: one beyond the uplink, perhaps.
            if let Some(step) =
                step.filter(|step| matches!(step.sighting.point, Point::Netfilter { .. }) && step.verdict.is_none())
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
        for &(id, tip) in self.by_buffer.get(&buffer).into_iter().flatten() {
            let Some(journey) = self.open.get_mut(&id) else { continue };
            let at_device =
                |&index: &usize| matches!(journey.steps[index].sighting.point, Point::Receive(_) | Point::Transmit(_));
            let Some(index) = journey.ancestry(tip).find(at_device) else { continue };
            // Later decisions are for look-alikes that the kernel did not follow.
            match &mut journey.steps[index].route_after {
                Some(decision) => _ = decision.extend(step),
                first => *first = Some(Box::new(Decision::begin(step))),
            }
            self.unsettled.insert(id);
        }
    }

    /// The paths that have changed and come to rest, oldest first. One that changes again comes again.
    pub fn settled(&mut self, state: &NodeState) -> Vec<Path> {
        let mut paths = Vec::new();
        for id in self.unsettled.extract_if(.., |id| state.now.since(self.open[id].last_time()) >= SETTLE) {
            let journey = &self.open[&id];
            let path = Path::of(id, journey, state);
            let in_transit = path.as_ref().is_some_and(|path| path.end == End::InTransit);
            self.closing.insert((
                state.now + if in_transit { LINGER_IN_TRANSIT } else { LINGER },
                id,
                journey.steps.len(),
            ));
            paths.extend(path);
        }
        while let Some(&(due, id, steps)) = self.closing.first()
            && due <= state.now
        {
            self.closing.pop_first();
            if self.open.get(&id).is_some_and(|journey| journey.steps.len() == steps) {
                self.close(id);
            }
        }
        paths
    }

    fn close(&mut self, id: JourneyId) {
        self.unsettled.remove(&id);
        for step in self.open.remove(&id).unwrap_or_default().steps {
            let sighting = step.sighting;
            self.by_stamp.remove(&Stamp::of(&sighting.packet), id);
            self.by_tuple.remove(&sighting.packet.tuple, id);
            remove_from(&mut self.by_buffer, &sighting.buffer, |(owner, _)| *owner == id);
            if let Point::Netfilter { call, .. } = sighting.point {
                self.hook_calls.remove(&call);
            }
        }
    }
}

/// The open journeys that share a key.
struct Index<K>(HashMap<K, Vec<JourneyId>>);

impl<K> Default for Index<K> {
    fn default() -> Self {
        Self(HashMap::default())
    }
}

impl<K: Hash + Eq> Index<K> {
    fn insert(&mut self, key: K, id: JourneyId) {
        let ids = self.0.entry(key).or_default();
        if !ids.contains(&id) {
            ids.drain(..ids.len().saturating_sub(MAX_ALIKE - 1));
            ids.push(id);
        }
    }

    fn remove(&mut self, key: &K, id: JourneyId) {
        remove_from(&mut self.0, key, |other| *other == id);
    }

    fn newest_first(&self, key: &K) -> impl Iterator<Item = JourneyId> + use<'_, K> {
        self.0.get(key).into_iter().flatten().rev().copied()
    }
}

fn remove_from<K: Hash + Eq, T>(lists: &mut HashMap<K, Vec<T>>, key: &K, is_removed: impl Fn(&T) -> bool) {
    if let Some(list) = lists.get_mut(key) {
        list.retain(|item| !is_removed(item));
        if list.is_empty() {
            lists.remove(key);
        }
    }
}

#[cfg(test)]
mod tests;
