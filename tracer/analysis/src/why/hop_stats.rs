//! Loss and latency at each device, over repeated connections to one server.

use std::time::Duration;

use podpath_model::{IfIndex, NetnsId, Point, SocketOutcome};

use super::target::Judged;
use crate::{Analysis, Device, HopStats, flow::Direction, names::netns_name};

/// A device, and whether the packet went out by it.
type Stop = (Direction, NetnsId, IfIndex, bool);

/// What became of one connection's first packet, and of the answer to it.
struct Trip {
    /// With the time since the packet was sent.
    stops: Vec<(Stop, Duration)>,
    /// How often it was sent.
    tries: u32,
}

pub fn of(attempts: &[Judged], analysis: &Analysis) -> Vec<HopStats> {
    let trips: Vec<_> = attempts.iter().filter_map(|&one| trip(one, analysis)).collect();
    let sent: u32 = trips.iter().map(|trip| trip.tries).sum();
    let Some(longest) = trips.iter().max_by_key(|trip| trip.stops.len()) else { return Vec::new() };
    let stats = |&(stop, _): &(Stop, _)| {
        let (direction, netns, device, is_out) = stop;
        let passes =
            trips.iter().filter_map(|trip| Some((trip.tries, trip.stops.iter().find(|(other, _)| *other == stop)?.1)));
        // Each try is taken to get as far as the first, and one of them is answered.
        let passed: u32 =
            passes.clone().map(|(tries, _)| if direction == Direction::Request { tries } else { 1 }).sum();
        let mut times: Vec<_> =
            passes.filter(|&(tries, _)| tries == 1 || direction == Direction::Request).map(|(_, time)| time).collect();
        times.sort();
        HopStats {
            direction,
            place: netns_name(&analysis.state, netns),
            device: Device::of(&analysis.state, netns, device),
            is_out,
            loss: 1.0 - f64::from(passed) / f64::from(sent),
            times: times.last().map(|&worst| [times[0], times[times.len() / 2], worst]),
        }
    };
    longest.stops.iter().map(stats).collect()
}

fn trip(Judged { attempt, .. }: Judged, analysis: &Analysis) -> Option<Trip> {
    let flow = analysis.flows.get(attempt.flow?)?;
    let landmarks = flow.landmarks.as_ref()?;
    let sent = landmarks.request.as_ref()?.first().time;
    let mut stops = Vec::new();
    for (direction, path) in [(Direction::Request, &landmarks.request), (Direction::Reply, &landmarks.reply)] {
        for event in path
            .iter()
            .flat_map(|path| path.events())
            .filter(|event| matches!(event.point, Point::Receive(_) | Point::Transmit(_)))
        {
            let is_out = matches!(event.point, Point::Transmit(_));
            stops.extend(
                event
                    .netns
                    .zip(event.device)
                    .map(|(netns, device)| ((direction, netns, device, is_out), event.time.since(sent))),
            );
        }
    }
    let is_answered = attempt.outcome == SocketOutcome::Answered;
    let tries =
        if is_answered { attempt.checks.repeated_syns.saturating_add(1) } else { flow.tries(Direction::Request) };
    Some(Trip { stops, tries: tries.clamp(1, u8::MAX.into()) })
}
