//! Decides when live tracing pays for the deep probes: from a failure that is not explained, until it happens again.

use std::{collections::BTreeSet, net::IpAddr, time::Duration};

use podpath_model::{PacketEvent, Point, Time};

/// Long enough for the next retransmission of a stalled handshake.
const MAX_ATTACHED: Duration = Duration::from_secs(5);
/// The pause between two attachments, so that an endless failure keeps the probes attached only briefly.
const COOL_DOWN: Duration = Duration::from_secs(55);

#[derive(Debug, PartialEq)]
pub enum Step {
    Attach,
    /// Follow the next packet of every flow, so that the failing flows need not wait to be sampled.
    FollowNextPackets,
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
pub struct DeepProbes {
    phase: Phase,
    /// The senders whose next drop is waited for.
    awaited: BTreeSet<IpAddr>,
    cool_down_ends: Time,
}

impl DeepProbes {
    pub fn request(&mut self, sender: IpAddr, now: Time) {
        if now >= self.cool_down_ends {
            self.awaited.insert(sender);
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

    /// `is_settled` says whether the last step has taken effect.
    pub fn next_step(&mut self, is_settled: bool, now: Time) -> Option<Step> {
        let step;
        (self.phase, step) = match self.phase {
            Phase::Detached if !self.awaited.is_empty() => (Phase::Attaching, Step::Attach),
            Phase::Attaching if is_settled => (Phase::Attached { since: now }, Step::FollowNextPackets),
            Phase::Attached { since } if self.awaited.is_empty() || now.since(since) >= MAX_ATTACHED => {
                self.awaited.clear();
                self.cool_down_ends = now + COOL_DOWN;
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
        let (mut probes, packet) =
            (DeepProbes::default(), packet(tuple(Protocol::Udp, "10.0.0.1:5", "10.0.0.2:6"), Content::Udp, 8));
        let step = |second| {
            let now = Time::default() + Duration::from_secs(second);
            probes.request(packet.tuple.src.address, now);
            probes.note(&PacketEvent {
                time: now,
                followed: is_repeated,
                ..event(NODE, UPLINK, dropped(None, None), packet)
            });
            Some((second, probes.next_step(true, now)?))
        };
        (2..64).filter_map(step).collect()
    }

    #[test]
    fn the_probes_go_once_the_drop_has_been_seen_again_and_return_a_minute_later() {
        assert_eq!(
            steps(true),
            [(2, Attach), (3, FollowNextPackets), (4, Detach), (59, Attach), (60, FollowNextPackets), (61, Detach)]
        );
    }

    #[test]
    fn the_probes_go_after_five_seconds_if_the_drop_is_not_seen_again() {
        assert_eq!(steps(false), [(2, Attach), (3, FollowNextPackets), (8, Detach), (63, Attach)]);
    }
}
