//! Tests whether a connection's largest packets get through, and finds the path's MTU if they do not.

use std::{io, net::IpAddr, time::Duration};

use anyhow::Result;
use podpath_model::{SizeCheck, SizeResult, WayBack};
use socket2::SockRef;
use tokio::{
    net::TcpStream,
    time::{Instant, sleep},
};

use super::{link::Traced, ping::Pinger, segments::Segments, tcp_info::TcpInfo};

/// Of the packet that shows whether the peer acknowledges old segments at all.
const CONTROL_PAYLOAD: u32 = 8;
/// Each try waits twice as long as the one before. The verdict takes more tries than a step of the search.
const TRIES: u32 = 4;
const SEARCH_TRIES: u32 = 2;
/// The other node reads its events, and lets them settle, before it echoes. So does this one.
const ECHO_DELAY: Duration = Duration::from_millis(70);
/// Nothing wakes a program for a bare acknowledgement.
const POLL_INTERVAL: Duration = Duration::from_millis(2);

#[derive(PartialEq, Eq)]
enum Answer {
    Acknowledged,
    TooBig { mtu: u32 },
    Silence,
    Closed,
}

struct SizeTest<'a> {
    stream: &'a TcpStream,
    segments: Segments,
    opened: TcpInfo,
}

/// The connection's judgement must have its handshake. With `expects_echoes`, the server's node may be sending each
/// packet of the test back.
pub async fn check(
    stream: &TcpStream,
    traced: &Traced<'_>,
    segments: io::Result<Segments>,
    expects_echoes: bool,
    timeout: Duration,
) -> Result<SizeCheck> {
    let opened = TcpInfo::of(stream)?;
    let (full, largest_in, patience) = (opened.largest_out(), opened.largest_in(), opened.patience());
    let mut check = SizeCheck { full, result: SizeResult::Untested, way_back: None };
    let way_in = traced.judgement().await?.way_in;
    if let Ok(segments) = segments.inspect_err(|error| log::debug!("no raw socket for the full-size test: {error}")) {
        let mut test = SizeTest { stream, segments, opened };
        check.result = test.run(full, timeout).await?;
        if expects_echoes && way_in.is_some() && check.result == SizeResult::Passed {
            check.way_back = test.echoes(traced, full).await?.map(|way_back| (full, way_back));
        }
    }
    if let Some((server, _)) = way_in.filter(|&(_, fits)| largest_in > fits && check.way_back.is_none()) {
        check.way_back = Some((largest_in, way_back(server, largest_in, patience).await));
    }
    Ok(check)
}

/// A large ping goes out in fragments if it must, and its reply comes back whole if the server's MTU allows that.
async fn way_back(server: IpAddr, size: u32, patience: Duration) -> WayBack {
    let Ok(pinger) = Pinger::new(server) else { return WayBack::Untested };
    let is_answered = async |size| {
        for doublings in 0..TRIES {
            if let Ok(Ok(())) = tokio::time::timeout(patience * (1 << doublings), pinger.ping(size)).await {
                return true;
            }
        }
        false
    };
    if pinger.connect().is_err() || !is_answered(Pinger::USUAL_SIZE).await {
        WayBack::Untested
    } else if is_answered(size).await {
        WayBack::Passed
    } else {
        WayBack::Lost
    }
}

impl SizeTest<'_> {
    async fn run(&mut self, full: u32, timeout: Duration) -> io::Result<SizeResult> {
        let control = self.opened.headers_length() + CONTROL_PAYLOAD;
        match self.send(control, TRIES).await? {
            Answer::Acknowledged => {}
            Answer::Silence => return self.close(timeout).await,
            Answer::TooBig { .. } | Answer::Closed => return Ok(SizeResult::Untested),
        }
        let mut size = full;
        let passed = |size| if size == full { SizeResult::Passed } else { SizeResult::Discovered { mtu: size } };
        loop {
            match self.send(size, TRIES).await? {
                Answer::Acknowledged => return Ok(passed(size)),
                Answer::TooBig { mtu } if (control..size).contains(&mtu) => size = mtu,
                Answer::TooBig { .. } | Answer::Silence => break,
                Answer::Closed => return Ok(SizeResult::Untested),
            }
        }
        let (mut largest_passed, mut smallest_lost) = (control, size);
        while smallest_lost - largest_passed > 1 {
            let middle = largest_passed.midpoint(smallest_lost);
            match self.send(middle, SEARCH_TRIES).await? {
                Answer::Acknowledged => largest_passed = middle,
                Answer::TooBig { .. } | Answer::Silence => smallest_lost = middle,
                Answer::Closed => return Ok(SizeResult::Untested),
            }
        }
        // A path that has lost everything for a while, or since, is no black hole.
        Ok(if self.send(size, SEARCH_TRIES).await? == Answer::Acknowledged {
            passed(size)
        } else if self.send(largest_passed, TRIES).await? == Answer::Acknowledged {
            SizeResult::Lost { size, largest_passed }
        } else {
            SizeResult::Untested
        })
    }

    /// `None` if not even the small packet comes back, as when the server's node is not traced.
    async fn echoes(&mut self, traced: &Traced<'_>, full: u32) -> Result<Option<WayBack>> {
        let (mut waits, mut misses) = (0, 0);
        loop {
            waits += 1;
            sleep(self.opened.patience() + ECHO_DELAY * (misses + 1)).await;
            match traced.judgement().await?.largest_echo {
                Some(payload) if payload > CONTROL_PAYLOAD => return Ok(Some(WayBack::Passed)),
                Some(_) if misses == TRIES => return Ok(Some(WayBack::EchoLost)),
                // The next echo is smaller if an ICMP error has told the server's node the path's MTU.
                Some(_) if self.send(full, TRIES).await? == Answer::Acknowledged => misses += 1,
                None if waits < TRIES => {}
                _ => return Ok(None),
            }
        }
    }

    async fn send(&mut self, size: u32, tries: u32) -> io::Result<Answer> {
        let before = TcpInfo::of(self.stream)?;
        if !before.is_established() {
            return Ok(Answer::Closed);
        }
        for doublings in 0..tries {
            // The pod's own firewall or queue can fail the call. The trace then has the drop.
            if let Err(error) = self.segments.send(size - self.opened.headers_length()) {
                log::debug!("sending {size} bytes: {error}");
            }
            let backoff = if tries == TRIES { 1 << doublings } else { 1 };
            let deadline = Instant::now() + self.opened.patience() * backoff;
            loop {
                let is_late = Instant::now() >= deadline;
                let now = TcpInfo::of(self.stream)?;
                if !now.is_established() {
                    return Ok(Answer::Closed);
                } else if now.bare_segments() != before.bare_segments() {
                    return Ok(Answer::Acknowledged);
                } else if let Some(mtu) = self.segments.asked_mtu().filter(|&mtu| mtu < size) {
                    return Ok(Answer::TooBig { mtu });
                } else if is_late {
                    break;
                }
                sleep(POLL_INTERVAL).await;
            }
            self.segments.listen_for_errors()?;
        }
        Ok(Answer::Silence)
    }

    /// Some stacks and middleboxes ignore old segments. None ignores a FIN.
    async fn close(&self, timeout: Duration) -> io::Result<SizeResult> {
        let deadline = Instant::now() + timeout;
        let has_closed = SockRef::from(self.stream).shutdown(std::net::Shutdown::Write).is_err();
        while !has_closed && !TcpInfo::of(self.stream)?.is_acknowledged() {
            if Instant::now() >= deadline {
                return Ok(SizeResult::Stalled);
            }
            sleep(POLL_INTERVAL).await;
        }
        Ok(SizeResult::Untested)
    }
}
