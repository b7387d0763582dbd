//! `why` on a node: makes connections from a pod's network namespace, and traces them.
//!
//! `plan` decides what to try. `script` tries it step by step, as a task that asks the [`Probe`] for each action.
//! The probe only carries actions out and gives records, so the loop that reads a live trace also drives `why`.

mod connection;
mod dns;
mod plan;
mod script;

use anyhow::{Context, Result};
use podpath_model::{
    AttemptStart, Demand, Endpoint, Filter, Header, ObjectName, ProbeStep, Protocol, Record, Selection, SocketOutcome,
    spec::{TargetSpec, WhyRequest},
};
use tokio::sync::{mpsc, oneshot};

use self::{
    connection::Connection,
    plan::{Plan, ProbeSource},
    script::{Action, Script},
};
use crate::{
    capture::{self, Capacity, Capture},
    live::{Interest, Live, LocalNode, Origin},
};

pub enum Started {
    Probing(Box<Probe>),
    /// The pod cannot send, so these records are all there is.
    NoAddress(Box<Header>, Vec<Record>),
}

/// Returns once every probe is attached. `last_warning` looks up why a pod is stuck, in its events.
pub async fn start(
    mut node: LocalNode,
    request: &WhyRequest,
    last_warning: impl AsyncFnOnce(&ObjectName) -> Option<String>,
) -> Result<Started> {
    let (label, pod, has_namespace) = match node.locate(&request.pod).await? {
        Origin::Namespace { label, pod, netns } => {
            let own = node.state().netns(netns.id).context("the pod went away")?;
            let addresses: Vec<_> = own.reachable_addresses().collect();
            let is_loopback = matches!(request.target, Some(TargetSpec::Address(to)) if to.address.is_loopback());
            if !addresses.is_empty() || is_loopback {
                let probe = Probe::start(node, ProbeSource { label, netns, addresses }, request).await?;
                return Ok(Started::Probing(probe.into()));
            }
            (label, pod, true)
        }
        Origin::NoSandbox { name } => (name.to_string(), Some(name), false),
    };
    node.await_api().await;
    let reason = match &pod {
        Some(pod) => last_warning(pod).await,
        None => None,
    };
    let mut records = node.watcher.take_records();
    records.push(Record::Tick(capture::now()));
    records.extend([request.no_address(label, has_namespace, reason), ProbeStep::Done].map(Record::Probe));
    Ok(Started::NoAddress(node.header(Filter::default()).into(), records))
}

/// It must stay on the thread that started it, since the kernel reports the route lookups of that thread only.
pub struct Probe {
    live: Live,
    source: ProbeSource,
    timeout: Option<std::time::Duration>,
    notices: Vec<String>,
    actions: mpsc::UnboundedReceiver<Action>,
    /// Records that the consumer has yet to see.
    backlog: Vec<Record>,
    attempt: Option<Attempt>,
    awaited_snapshot: Option<oneshot::Sender<()>>,
    has_ended: bool,
}

/// The connection that is waiting for its verdict.
struct Attempt {
    connection: Connection,
    /// The last outcome that was given as a record.
    reported: SocketOutcome,
    reply: oneshot::Sender<Option<Vec<u8>>>,
}

impl Probe {
    async fn start(mut node: LocalNode, source: ProbeSource, request: &WhyRequest) -> Result<Self> {
        let plan = Plan::new(&mut node, &source, request).await?;
        let mut notices = vec![format!("tracing {} -> {} on {}", source.label, plan.title, node.state().name)];
        notices.extend(plan.skipped);

        let own = node.state().netns(source.netns.id).context("the pod went away")?;
        let selection = Selection {
            addresses: Some(own.addresses.iter().map(|held| held.address.addr().into()).collect()),
            // An empty list would admit every port. Port 1 stands in until the first connection has its own.
            ports: vec![1],
            protocols: Vec::new(),
            follow_all: true,
        };
        let header = node.header(Filter::default());
        let capture = Capture::start(Capacity::ONE_CONNECTION)?;
        let mut live = Live::start(header, capture, node, Interest::Connection(selection));
        let mut backlog = Vec::new();
        live.read(|record| backlog.push(record));

        Ok(Self {
            actions: Script::spawn(plan.test, source.addresses.clone()),
            live,
            source,
            timeout: request.timeout,
            notices,
            backlog,
            attempt: None,
            awaited_snapshot: None,
            has_ended: false,
        })
    }

    pub fn header(&self) -> &Header {
        self.live.header()
    }

    /// What is being traced, and what is not checked.
    pub fn take_notices(&mut self) -> Vec<String> {
        std::mem::take(&mut self.notices)
    }

    pub fn has_ended(&self) -> bool {
        self.has_ended
    }

    /// Carries out the script's next action, or waits until it is time for the next [`Self::read`].
    pub async fn ready(&mut self) -> Result<()> {
        let action = tokio::select! {
            action = self.actions.recv() => action.context("the test stopped before it had an answer")?,
            () = self.live.ready() => return Ok(()),
        };
        match action {
            Action::Note(step) => self.backlog.push(Record::Probe(step)),
            Action::Exchange { protocol, target, datagram, reply } => self.send(protocol, target, &datagram, reply)?,
            Action::SnapshotNode(done) => {
                self.live.request_snapshot(self.live.state().node.id);
                self.awaited_snapshot = Some(done);
            }
            Action::Finish(result) => {
                result?;
                self.backlog.push(Record::Probe(ProbeStep::Done));
                self.has_ended = true;
            }
        }
        Ok(())
    }

    fn send(
        &mut self,
        protocol: Protocol,
        target: Endpoint,
        datagram: &[u8],
        reply: oneshot::Sender<Option<Vec<u8>>>,
    ) -> Result<()> {
        let mut connection = Connection::prepare(&self.source.netns, protocol, target)
            .with_context(|| format!("cannot open a socket in {}", self.source.label))?;
        let bound_port = connection.local_port;
        self.live.follow(protocol, bound_port);
        let started = capture::now();
        connection.send(datagram);
        // A socket that could not be bound has its port only now, so its first packet is not traced.
        if connection.local_port != bound_port {
            self.live.follow(protocol, connection.local_port);
        }
        self.backlog.push(Record::Probe(ProbeStep::Attempt(AttemptStart {
            source: self.source.label.clone(),
            netns: self.source.netns.id,
            protocol,
            local_port: connection.local_port,
            target,
            started,
            timeout: self.timeout,
        })));
        self.attempt = Some(Attempt { connection, reported: SocketOutcome::Waiting, reply });
        Ok(())
    }

    /// Hands over what has been done and seen since the last call. The last record of all is [`ProbeStep::Done`].
    pub fn read(&mut self, mut sink: impl FnMut(Record)) {
        self.backlog.drain(..).for_each(&mut sink);
        if self.has_ended {
            return;
        }
        if let Some(attempt) = &mut self.attempt
            && *attempt.connection.outcome() != attempt.reported
        {
            attempt.reported = attempt.connection.outcome().clone();
            sink(Record::Probe(ProbeStep::Outcome(attempt.reported.clone())));
        }
        self.live.read(|record| {
            if matches!(record, Record::Snapshot(_))
                && let Some(done) = self.awaited_snapshot.take()
            {
                let _ = done.send(());
            }
            sink(record);
        });
    }

    pub fn serve(&mut self, demands: Vec<Demand>) {
        self.live.serve(demands);
    }

    /// Takes the analysis's verdict on the current attempt, if there is one, and lets the script go on.
    pub fn conclude(&mut self, was_delivered: bool) {
        if let Some(attempt) = self.attempt.take() {
            let _ = attempt.reply.send(was_delivered.then_some(attempt.connection.reply));
        }
    }
}
