//! One connection, DNS query or ping, with all that is tested over it.

use std::{io, net::SocketAddr, time::Duration};

use anyhow::{Context, Result};
use nix::libc;
use podpath_model::{
    AttemptId, AttemptStart, Check, Endpoint, Exemption, ProbeStep, Protocol, SizeResult, SocketOutcome, Time,
};
use socket2::{Socket, Type};
use tokio::{
    net::TcpStream,
    time::{Instant, sleep, timeout},
};

use super::{
    dns::{Question, Reply},
    link::Traced,
    ping::Pinger,
    script::Script,
    segments::Segments,
    size, sockets,
    tcp_info::TcpInfo,
    web,
};

const DEFAULT_TIMEOUT: Duration = Duration::from_secs(3);
/// One lost datagram does not make a DNS server fail.
const QUERY_INTERVAL: Duration = Duration::from_secs(1);
/// A proxy gets this long to open its own connection.
const PROXY_WAIT: Duration = Duration::from_millis(200);
const MAX_REPLY_LENGTH: usize = 4096;

#[derive(Clone)]
pub struct Attempt {
    pub protocol: Protocol,
    pub target: Endpoint,
    pub round: u16,
    pub backend_of: Option<Endpoint>,
    pub exemption: Option<Exemption>,
    /// The pod's rules hand it to a proxy.
    pub is_redirected: bool,
    /// Without one, a UDP packet is empty, which is the least likely to mean anything to the listener.
    pub question: Option<Question>,
}

#[derive(Clone, Copy, Default)]
pub struct Outcome {
    pub is_failure: bool,
    pub needed_second_syn: bool,
}

impl Attempt {
    pub fn new(protocol: Protocol, target: Endpoint, question: Option<Question>) -> Self {
        Self { protocol, target, round: 0, backend_of: None, exemption: None, is_redirected: false, question }
    }
}

impl Script {
    /// Returns once the analysis has judged it.
    pub(super) async fn attempt(&self, attempt: Attempt) -> Result<Outcome> {
        let id = match attempt.protocol {
            Protocol::Tcp => {
                let tests_size = attempt.round == 0 && !self.request.is_handshake_only;
                return self.connect(&attempt, tests_size).await;
            }
            Protocol::Udp => self.send_datagram(&attempt).await?.0,
            _ => self.ping(&attempt).await?,
        };
        Ok(Outcome { is_failure: self.link.judgement(id).await?.is_failure, ..Outcome::default() })
    }

    async fn begin(&self, attempt: &Attempt, local_port: u16) -> Result<Traced<'_>> {
        let &Attempt { protocol, target, round, backend_of, exemption, .. } = attempt;
        let start = AttemptStart {
            source: self.source.label.clone(),
            netns: self.source.netns.id,
            protocol,
            local_port,
            target,
            started: Time::default(),
            timeout: self.request.timeout,
            id: AttemptId::default(),
            round,
            backend_of,
            exemption,
        };
        self.link.begin(start).await
    }

    /// Opens a socket and calls `connect`, whose result comes third.
    async fn dial(&self, attempt: &Attempt, kind: Type) -> Result<(Socket, Traced<'_>, io::Result<()>)> {
        let peer = attempt.target.address;
        let socket = sockets::open(peer, kind, None, attempt.exemption).with_context(|| self.no_socket())?;
        let connect = || match socket.connect(&SocketAddr::from(attempt.target).into()) {
            Err(error) if error.raw_os_error() == Some(libc::EINPROGRESS) => Ok(()),
            result => result,
        };
        let (traced, connected) = match sockets::take_port(&socket, peer).with_context(|| self.no_socket())? {
            // It has its port only once it connects, so its first packet is not traced.
            0 => {
                let connected = connect();
                (self.begin(attempt, if connected.is_ok() { sockets::port_of(&socket) } else { 0 }).await?, connected)
            }
            port => (self.begin(attempt, port).await?, connect()),
        };
        Ok((socket, traced, connected))
    }

    fn no_socket(&self) -> String {
        format!("cannot open a socket in {}", self.source.label)
    }

    /// Waits for the first answer, and tells the analysis of it. `None` if there is none, or the analysis has seen
    /// enough before it came.
    async fn answer<T>(
        &self,
        traced: &Traced<'_>,
        sent: io::Result<()>,
        answer: impl Future<Output = io::Result<T>>,
    ) -> Result<Option<T>> {
        let (outcome, answer) = match sent {
            Err(error) => (SocketOutcome::NotSent(error.into()), None),
            Ok(()) => tokio::select! {
                biased;
                answer = answer => match answer {
                    Ok(answer) => (SocketOutcome::Answered, Some(answer)),
                    Err(error) => (SocketOutcome::Failed(error.into()), None),
                },
                judgement = traced.judgement() => return judgement.map(|_| None),
            },
        };
        self.link.note(ProbeStep::Outcome(outcome, traced.id));
        Ok(answer)
    }

    async fn connect(&self, attempt: &Attempt, tests_size: bool) -> Result<Outcome> {
        let (socket, traced, sent) = self.dial(attempt, Type::STREAM).await?;
        let mut stream = TcpStream::from_std(socket.into())?;
        let mut outcome = Outcome::default();
        if self.answer(&traced, sent, handshake(&stream)).await?.is_some() {
            let repeats = TcpInfo::of(&stream)?.retransmissions();
            outcome.needed_second_syn = repeats > 0;
            if outcome.needed_second_syn {
                traced.note(Check::SynRepeated(repeats));
            }
            let limit = self.request.timeout.unwrap_or(DEFAULT_TIMEOUT);
            // Past the proxy, a server in the mesh would turn a request away for its lack of mutual TLS.
            let mut request =
                self.request.web.as_ref().filter(|_| attempt.exemption.is_none() && !self.request.is_handshake_only);
            if tests_size && !attempt.is_redirected {
                let judgement = traced.judgement().await?;
                if judgement.is_failure {
                    request = None;
                } else if let Some(handshake) = judgement.handshake {
                    let segments = Segments::new(handshake, attempt.exemption);
                    let check = size::check(&stream, &traced, segments, self.request.expects_echoes, limit).await?;
                    traced.note(Check::Size(check));
                    match check.result {
                        // Whatever minded the test's packets must not decide how the request fares.
                        SizeResult::Untested if request.is_some() => {
                            return Box::pin(self.connect(attempt, false)).await;
                        }
                        SizeResult::Lost { .. } | SizeResult::Stalled => request = None,
                        _ => {}
                    }
                }
            }
            if let Some(request) = request {
                traced.note(Check::Web(web::get(&mut stream, request, limit).await?));
            } else if attempt.is_redirected {
                sleep(PROXY_WAIT).await;
            }
        }
        outcome.is_failure = traced.judgement().await?.is_failure;
        Ok(outcome)
    }

    /// Returns as soon as a reply has come, without waiting for the analysis.
    pub(super) async fn send_datagram(&self, attempt: &Attempt) -> Result<(AttemptId, Option<Reply>)> {
        let datagram = attempt.question.as_ref().map(Question::query).transpose()?.unwrap_or_default();
        let (socket, traced, connected) = self.dial(attempt, Type::DGRAM).await?;
        let started = Instant::now();
        let sent = connected.and_then(|()| socket.send(&datagram)).map(drop);
        let socket = sockets::for_datagrams(socket)?;
        let reply = async {
            let mut reply = vec![0; MAX_REPLY_LENGTH];
            loop {
                match timeout(QUERY_INTERVAL, socket.recv(&mut reply)).await {
                    Ok(length) => return Ok((reply[..length?].to_vec(), started.elapsed())),
                    Err(_) if attempt.question.is_some() => _ = socket.send(&datagram).await?,
                    Err(_) => {}
                }
            }
        };
        let received = self.answer(&traced, sent, reply).await?;
        let reply =
            attempt.question.as_ref().zip(received).map(|(question, (bytes, time))| question.read(&bytes, time));
        if let Some(reply) = &reply {
            traced.note(Check::Dns(reply.answer.clone()));
        }
        Ok((traced.id, reply))
    }

    async fn ping(&self, attempt: &Attempt) -> Result<AttemptId> {
        let pinger = Pinger::new(attempt.target.address).with_context(|| self.no_socket())?;
        let traced = self.begin(attempt, pinger.id).await?;
        let sent = match pinger.connect() {
            Ok(()) => pinger.send(Pinger::USUAL_SIZE).await,
            failed => failed,
        };
        self.answer(&traced, sent, pinger.reply()).await?;
        Ok(traced.id)
    }
}

async fn handshake(stream: &TcpStream) -> io::Result<()> {
    stream.writable().await?;
    match stream.take_error()? {
        // A server that accepts and hangs up at once has still been reached.
        Some(error) if !matches!(error.kind(), io::ErrorKind::ConnectionReset | io::ErrorKind::BrokenPipe) => {
            Err(error)
        }
        _ => Ok(()),
    }
}
