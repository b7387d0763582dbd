//! `why` on a node: makes connections from a pod's network namespace, and traces them.
//!
//! `plan` decides what to try, and `script` tries it on a thread of its own inside that namespace. The [`Probe`] turns
//! what the script does into records, and brings it the analysis's answers. So the loop that reads a live trace also
//! drives `why`.

mod attempt;
pub(crate) mod dns;
mod link;
mod lookup;
pub(crate) mod ping;
mod plan;
mod script;
pub(crate) mod segments;
mod size;
pub(crate) mod sockets;
mod tcp_info;
mod tls;
mod web;

use std::thread::JoinHandle;

use anyhow::{Context, Result};
use podpath_model::{
    AttemptId, AttemptStart, Demand, Endpoint, Filter, Header, Judgement, NetnsId, ObjectName, ProbeStep, Protocol,
    Record, Selection, Survey,
    spec::{TargetSpec, WhyRequest},
};
use tokio::sync::mpsc;

use self::{
    link::{Message, Question},
    plan::{Plan, ProbeSource},
    script::Script,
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

/// What `why` asks the analysis. Each answer is `None` while it is too early to say.
pub trait Analyst {
    fn survey(&mut self, netns: NetnsId, protocol: Protocol, target: Endpoint) -> Option<Survey>;

    fn judge(&self, attempt: AttemptId) -> Option<Judgement>;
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
                let request = &node.settle(request, pod.as_ref(), &addresses).await?;
                let probe = Probe::start(node, ProbeSource { label, pod, netns, addresses }, request).await?;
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

pub struct Probe {
    live: Live,
    notices: Vec<String>,
    messages: mpsc::UnboundedReceiver<Message>,
    script: Option<JoinHandle<()>>,
    /// Records that the consumer has yet to see.
    backlog: Vec<Record>,
    questions: Vec<Question>,
    has_ended: bool,
}

impl Probe {
    async fn start(mut node: LocalNode, source: ProbeSource, request: &WhyRequest) -> Result<Self> {
        let plan = Plan::new(&mut node, &source, request).await?;
        let mut notices = vec![format!("tracing {} -> {} on {}", source.label, plan.title, node.state().name)];
        notices.extend(plan.skipped);

        let own = node.state().netns(source.netns.id).context("the pod went away")?;
        let selection = Selection {
            addresses: Some(own.addresses.iter().map(|held| held.address.addr().into()).collect()),
            // An empty list would admit every port. Each connection adds its own to this one.
            ports: vec![1],
            protocols: Vec::new(),
            follow_all: true,
        };
        let header = node.header(Filter::default());
        let capture = Capture::start(Capacity::FEW_CONNECTIONS)?;
        let mut live = Live::start(header, capture, node, Interest::Connection(selection));
        let mut backlog = Vec::new();
        live.read(|record| backlog.push(record));

        let (messages, script) = Script::spawn(plan.test, source, request.clone());
        Ok(Self { live, notices, messages, script: Some(script), backlog, questions: Vec::new(), has_ended: false })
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

    /// Acts on the script's messages, or waits until it is time for the next [`Self::read`].
    pub async fn ready(&mut self) -> Result<()> {
        /// The kernel's events are read after this many messages, so that many backends do not fill its ring.
        const MAX_MESSAGES: usize = 8;
        let mut messages = Vec::new();
        tokio::select! {
            _ = self.messages.recv_many(&mut messages, MAX_MESSAGES) => {}
            () = self.live.ready() => return Ok(()),
        }
        anyhow::ensure!(!messages.is_empty(), "the test stopped before it had an answer");
        messages.into_iter().try_for_each(|message| self.act(message))
    }

    fn act(&mut self, message: Message) -> Result<()> {
        match message {
            Message::RunsOn(thread) => self.live.capture().observe_thread(thread),
            Message::Step(step) => self.backlog.push(Record::Probe(step)),
            Message::Begin(start, traced) => {
                self.live.follow(start.local_port);
                self.backlog.push(Record::Probe(ProbeStep::Attempt(AttemptStart { started: capture::now(), ..start })));
                let _ = traced.send(());
            }
            Message::End { local_port } => self.live.capture().admit_port(local_port, false),
            Message::Relay(relay) => self.live.capture().admit_relay(relay),
            Message::Ask(question) => self.questions.push(question),
            Message::Finish(result) => {
                result?;
                self.backlog.push(Record::Probe(ProbeStep::Done));
                self.has_ended = true;
            }
        }
        Ok(())
    }

    /// Hands over what has been done and seen since the last call. The last record of all is [`ProbeStep::Done`].
    pub fn read(&mut self, mut sink: impl FnMut(Record)) {
        self.backlog.drain(..).for_each(&mut sink);
        if !self.has_ended {
            self.live.read(sink);
        }
    }

    pub fn serve(&mut self, demands: Vec<Demand>) {
        self.live.serve(demands);
    }

    /// Lets the script go on wherever the analysis has an answer for it.
    pub fn consult(&mut self, analyst: &mut impl Analyst) {
        let questions = std::mem::take(&mut self.questions).into_iter();
        self.questions = questions.filter_map(|question| question.put_to(analyst)).collect();
    }
}

/// The script's sockets and timers must go before the runtime does.
impl Drop for Probe {
    fn drop(&mut self) {
        self.messages.close();
        let _ = self.script.take().map(JoinHandle::join);
    }
}
