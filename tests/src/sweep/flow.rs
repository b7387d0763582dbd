//! The traffic that tells whether a change has broken anything.

use std::{
    fmt,
    io::{Read, Write},
    net::{SocketAddr, TcpStream},
    thread,
    time::Duration,
};

use anyhow::{Context, Result};
use serde::Deserialize;
use socket2::SockRef;

use crate::{namespace::Namespace, traffic};

/// A flow fails only if it fails with both timeouts, so that a busy machine breaks nothing.
const TIMEOUTS: [Duration; 2] = [Duration::from_millis(300), Duration::from_millis(1500)];
const BULK_BYTES: usize = 16 << 10;

/// A TCP connection to an echo server, written `NAMESPACE ADDRESS:PORT`.
#[derive(PartialEq, Deserialize)]
#[serde(try_from = "String")]
pub struct Flow {
    pub from: String,
    pub target: SocketAddr,
}

/// How far a flow gets. The worst comes first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Health {
    NoHandshake,
    NoSmallData,
    NoFullSizeData,
    Works,
}

impl TryFrom<String> for Flow {
    type Error = anyhow::Error;

    fn try_from(text: String) -> Result<Self> {
        let (from, target) = text.split_once(' ').context("a flow is NAMESPACE ADDRESS:PORT")?;
        Ok(Self { from: from.to_owned(), target: target.parse()? })
    }
}

impl Flow {
    pub fn send(&self, timeout: Duration) -> Result<Health> {
        Namespace(&self.from).enter(|| {
            let Ok(stream) = TcpStream::connect_timeout(&self.target, timeout) else { return Ok(Health::NoHandshake) };
            stream.set_read_timeout(Some(timeout))?;
            // A reset leaves nothing to be retransmitted into a later recording.
            SockRef::from(&stream).set_linger(Some(Duration::ZERO))?;
            if traffic::echo(&stream).is_err() {
                return Ok(Health::NoSmallData);
            }
            // A veth lets a batch of segments through whatever its MTU, so one segment goes alone first.
            let segment_bytes = SockRef::from(&stream).tcp_mss()? as usize;
            for length in [segment_bytes, BULK_BYTES] {
                let mut data = vec![0; length];
                if (&stream).write_all(&data).and_then(|()| (&stream).read_exact(&mut data)).is_err() {
                    return Ok(Health::NoFullSizeData);
                }
            }
            Ok(Health::Works)
        })
    }

    fn health(&self) -> Result<Health> {
        match self.send(TIMEOUTS[0])? {
            Health::Works => Ok(Health::Works),
            _ => self.send(TIMEOUTS[1]),
        }
    }
}

/// Sends all the flows at once.
pub fn health_of(flows: &[Flow]) -> Result<Vec<Health>> {
    thread::scope(|scope| {
        let senders: Vec<_> = flows.iter().map(|flow| scope.spawn(|| flow.health())).collect();
        senders.into_iter().map(|sender| sender.join().expect("sending does not panic")).collect()
    })
}

impl fmt::Display for Flow {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{} -> {}", self.from, self.target)
    }
}

impl fmt::Display for Health {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(match self {
            Self::NoHandshake => "no handshake",
            Self::NoSmallData => "no data",
            Self::NoFullSizeData => "no full-size data",
            Self::Works => "works",
        })
    }
}
