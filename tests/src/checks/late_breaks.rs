//! Connections that open and then go wrong, beside look-alikes that are no failure. Each has a port of its own.

use std::{
    collections::BTreeMap,
    io::{ErrorKind, Read, Write},
    net::{TcpListener, TcpStream},
    thread::{self, sleep},
    time::Duration,
};

use anyhow::{Context, Result, ensure};
use serde_json::{Value, json};
use socket2::SockRef;

use super::expect;
use crate::{lab::Lab, namespace::Namespace, podpath::Tracer};

const IDLE: Duration = Duration::from_secs(4);
/// Longer than podpath takes to call a connection stuck.
const STUCK: Duration = Duration::from_millis(6500);
const SLOW: Duration = Duration::from_millis(1200);

struct Port(u16, TcpListener);

/// The client's end, and the server's.
type Ends = (TcpStream, TcpStream);

impl Port {
    fn open(&self) -> Result<Ends> {
        let client = Namespace("cart").enter(|| Ok(TcpStream::connect(("10.0.2.20", self.0))?))?;
        client.set_read_timeout(Some(STUCK))?;
        Ok((client, self.1.accept()?.0))
    }

    fn open_and_ask(&self, think_time: Duration) -> Result<Ends> {
        let mut ends = self.open()?;
        ask(&mut ends, think_time).map(|()| ends)
    }

    /// The network does this to the client's packets from now on.
    fn meets(&self, action: &str) -> Result<()> {
        Namespace("vpc").shell(&format!("nft 'add rule inet vpc forward tcp dport {} {action}'", self.0)).map(drop)
    }
}

fn ask((client, server): &mut Ends, think_time: Duration) -> Result<()> {
    client.write_all(b"ask").and_then(|()| server.read_exact(&mut [0; 3]))?;
    sleep(think_time);
    Ok(server.write_all(b"yes").and_then(|()| client.read_exact(&mut [0; 3]))?)
}

fn must_get(client: &mut TcpStream, wanted: ErrorKind) -> Result<()> {
    let result = client.read(&mut [0]).map_err(|error| error.kind());
    ensure!(result == Err(wanted), "the client got {result:?}");
    Ok(())
}

fn reset(stream: TcpStream) -> Result<()> {
    Ok(SockRef::from(&stream).set_linger(Some(Duration::ZERO))?)
}

/// Sends a request on an open connection that the network has turned against.
fn send_into(port: &Port, pause: Duration, action: &str, bytes: usize, error: ErrorKind) -> Result<Vec<Ends>> {
    let mut ends = port.open_and_ask(Duration::ZERO)?;
    sleep(pause);
    port.meets(action)?;
    ends.0.write_all(&vec![0; bytes])?;
    must_get(&mut ends.0, error).map(|()| vec![ends])
}

/// It returns the connections that must stay open.
type Story = fn(&Port) -> Result<Vec<Ends>>;

fn failures() -> Vec<(Story, Value)> {
    const MOMENT: Duration = Duration::from_millis(200);
    vec![
        (
            |port| send_into(port, IDLE, "reject with tcp reset", 3, ErrorKind::ConnectionReset),
            json!({"cause": "idle-timeout", "verdict": "refused", "confidence": "inferred", "summary": ["idle for 4 s"], "fix": ["keep-alives"]}),
        ),
        (
            |port| send_into(port, IDLE, "drop", 3, ErrorKind::WouldBlock),
            json!({"cause": "idle-timeout", "verdict": "lost", "summary": ["idle for 4 s"], "never": ["security group"]}),
        ),
        (
            |port| send_into(port, MOMENT, "reject with tcp reset", 3, ErrorKind::ConnectionReset),
            json!({"cause": "reset-on-the-way", "summary": ["TTL"]}),
        ),
        (
            |port| send_into(port, MOMENT, "ip length > 1300 drop", 1400, ErrorKind::WouldBlock),
            json!({"cause": "mtu-black-hole"}),
        ),
        (|port| send_into(port, MOMENT, "drop", 1, ErrorKind::WouldBlock), json!({"cause": "no-reply"})),
        (
            |port| {
                let (mut client, mut server) = port.open()?;
                client.write_all(b"ask").and_then(|()| server.read_exact(&mut [0; 3]))?;
                reset(server)?;
                must_get(&mut client, ErrorKind::ConnectionReset).map(|()| Vec::new())
            },
            json!({"cause": "application-closes", "verdict": "refused"}),
        ),
        (
            |port| {
                let mut ends = port.open()?;
                ends.0.set_write_timeout(Some(IDLE))?;
                let sent = ends.0.write(&vec![0; 32 << 20])?;
                ensure!(sent < 32 << 20, "the window never filled");
                Ok(vec![ends])
            },
            json!({"cause": "zero-window", "verdict": "degraded", "culprit": {"receiver": ["10.0.2.20"]}}),
        ),
        (
            |port| {
                port.open_and_ask(Duration::ZERO)?;
                let mut ends = port.open()?;
                ends.0.write_all(b"ask")?;
                must_get(&mut ends.0, ErrorKind::WouldBlock).map(|()| vec![ends])
            },
            json!({"cause": "application-hangs", "verdict": "lost"}),
        ),
        (
            |port| (0..3).try_for_each(|_| port.open_and_ask(SLOW).map(drop)).map(|()| Vec::new()),
            json!({"cause": "slow-application", "verdict": "degraded", "summary": ["is slow", "not at fault"]}),
        ),
    ]
}

const HARMLESS: [Story; 6] = [
    // It is idle, and then goes on.
    |port| {
        let mut ends = port.open_and_ask(Duration::ZERO)?;
        sleep(IDLE);
        ask(&mut ends, Duration::ZERO).map(|()| vec![ends])
    },
    // A probe and a client that gives up end with a reset.
    |port| {
        reset(port.open()?.0)?;
        let (mut client, _server) = port.open()?;
        client.write_all(b"ask")?;
        sleep(SLOW);
        reset(client).map(|()| Vec::new())
    },
    // The server resets a connection that it has answered, once that is idle.
    |port| {
        let (_client, server) = port.open_and_ask(Duration::ZERO)?;
        sleep(IDLE);
        reset(server).map(|()| Vec::new())
    },
    // Some requests are slow.
    |port| [SLOW, SLOW, Duration::ZERO, SLOW].into_iter().map(|time| port.open_and_ask(time)).collect(),
    // A stream of log lines gets no response.
    |port| {
        let mut ends = port.open()?;
        for _ in 0..11 {
            ends.0.write_all(b"line")?;
            sleep(Duration::from_secs(1));
        }
        Ok(Vec::new())
    },
    // One client polls for long, while the server answers another.
    |port| {
        let mut polling = port.open()?;
        polling.0.write_all(b"ask")?;
        port.open_and_ask(Duration::ZERO).map(|_| vec![polling])
    },
];

pub fn each_has_its_cause() -> Result<()> {
    let _lab = Lab::build("eni")?;
    let stories = failures().into_iter().map(|(story, expected)| (story, Some(expected)));
    let stories: Vec<_> = (7001..).zip(stories.chain(HARMLESS.map(|story| (story, None)))).collect();
    let listen = |port| Namespace("orders").enter(|| Ok(Port(port, TcpListener::bind(("0.0.0.0", port))?)));
    let mut tracer = Tracer::record("n1", "")?;
    let _open = thread::scope(|scope| {
        let start = |&(port, (story, _)): &(u16, (Story, _))| scope.spawn(move || story(&listen(port)?).context(port));
        let running: Vec<_> = stories.iter().map(start).collect();
        running.into_iter().map(|story| story.join().expect("it does not panic")).collect::<Result<Vec<_>>>()
    })?;
    let expected: BTreeMap<_, _> = stories
        .iter()
        .filter_map(|(port, (_, expected))| Some((format!("10.0.2.20:{port}"), expected.clone()?)))
        .collect();
    expected.keys().try_for_each(|destination| tracer.await_finding(&json!({"destination": destination})).map(drop))?;
    for finding in tracer.finish()? {
        let wanted = finding["destination"].as_str().and_then(|destination| expected.get(destination));
        expect(&finding, wanted.cloned().unwrap_or(json!({"verdict": "delivered"})))?;
    }
    Ok(())
}
