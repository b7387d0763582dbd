//! When live tracing pays for the deep probes: after a failure that is not yet explained, until it has happened again.

use std::{collections::BTreeSet, net::IpAddr, time::Duration};

use podpath_model::{PacketEvent, Point, Time};

/// Long enough for the next retransmission of a stalled handshake.
const STAY: Duration = Duration::from_secs(5);
/// So that failures that never end keep them attached for a small share of the time.
const REST: Duration = Duration::from_secs(55);

#[derive(Debug, PartialEq)]
pub enum Step {
    Attach,
    /// So that the failing flows need not wait for their turn.
    FollowAnew,
    Detach,
}

#[derive(Default)]
enum Phase {
    #[default]
    Detached,
    Attaching,
    Attached {
        since: Time,
    },
}

#[derive(Default)]
pub struct Depth {
    phase: Phase,
    /// The senders whose next drop is waited for.
    awaited: BTreeSet<IpAddr>,
    rests_until: Time,
}

impl Depth {
    pub fn ask_about(&mut self, senders: impl IntoIterator<Item = IpAddr>, now: Time) {
        if now >= self.rests_until {
            self.awaited.extend(senders);
        }
    }

    pub fn note(&mut self, event: &PacketEvent) {
        if matches!(self.phase, Phase::Attached { since } if since < event.time)
            && matches!(event.point, Point::Drop(_))
            && event.followed
        {
            self.awaited.remove(&event.packet.tuple.src.address);
        }
    }

    /// `is_settled` if the last step has taken effect.
    pub fn next_step(&mut self, is_settled: bool, now: Time) -> Option<Step> {
        let step;
        (self.phase, step) = match self.phase {
            Phase::Detached if !self.awaited.is_empty() => (Phase::Attaching, Step::Attach),
            Phase::Attaching if is_settled => (Phase::Attached { since: now }, Step::FollowAnew),
            Phase::Attached { since } if self.awaited.is_empty() || now.since(since) >= STAY => {
                self.awaited.clear();
                self.rests_until = now + REST;
                (Phase::Detached, Step::Detach)
            }
            _ => return None,
        };
        Some(step)
    }
}

#[cfg(test)]
mod tests {
    use podpath_model::{Content, Protocol, testing::*};

    use super::{Step::*, *};

    /// From second 2 on, a failure is reported every second. `is_repeated` if its sender's drops go on too.
    fn steps(is_repeated: bool) -> Vec<(u64, Step)> {
        let (mut depth, packet) =
            (Depth::default(), packet(tuple(Protocol::Udp, "10.0.0.1:5", "10.0.0.2:6"), Content::Udp, 8));
        let step = |second| {
            let now = Time::default() + Duration::from_secs(second);
            depth.ask_about([packet.tuple.src.address], now);
            depth.note(&PacketEvent {
                time: now,
                followed: is_repeated,
                ..event(NODE, UPLINK, dropped(None, None), packet)
            });
            Some((second, depth.next_step(true, now)?))
        };
        (2..64).filter_map(step).collect()
    }

    #[test]
    fn the_probes_go_once_the_drop_has_been_seen_again_and_return_a_minute_later() {
        assert_eq!(
            steps(true),
            [(2, Attach), (3, FollowAnew), (4, Detach), (59, Attach), (60, FollowAnew), (61, Detach)]
        );
    }

    #[test]
    fn they_wait_only_so_long() {
        assert_eq!(steps(false), [(2, Attach), (3, FollowAnew), (8, Detach), (63, Attach)]);
    }
}
