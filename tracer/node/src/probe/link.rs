//! How the script talks to the probe, and through it to the kernel's filter and the analysis.

use std::cell::Cell;

use anyhow::Result;
use nix::unistd::Pid;
use podpath_model::{AttemptId, AttemptStart, Check, Endpoint, Judgement, NetnsId, ProbeStep, Protocol, Survey};
use tokio::sync::{mpsc, oneshot};

use super::Analyst;

pub enum Message {
    /// The kernel reports the route lookups of one thread's sockets.
    RunsOn(Pid),
    Step(ProbeStep),
    /// The reply says that the attempt's port is traced.
    Begin(AttemptStart, oneshot::Sender<()>),
    End {
        local_port: u16,
    },
    /// The proxy or DNS server whose own connections to trace from now on.
    Relay(Option<Endpoint>),
    Ask(Question),
    Finish(Result<()>),
}

pub enum Question {
    Survey { netns: NetnsId, protocol: Protocol, target: Endpoint, reply: oneshot::Sender<Survey> },
    Judge(AttemptId, oneshot::Sender<Judgement>),
}

impl Question {
    /// Gives the question back if it has to be asked again.
    pub fn put_to(self, analyst: &mut impl Analyst) -> Option<Self> {
        match self {
            Self::Survey { netns, protocol, target, reply } => match analyst.survey(netns, protocol, target) {
                Some(survey) => _ = reply.send(survey),
                None => return Some(Self::Survey { netns, protocol, target, reply }),
            },
            Self::Judge(attempt, reply) => match analyst.judge(attempt) {
                Some(judgement) => _ = reply.send(judgement),
                None if reply.is_closed() => {}
                None => return Some(Self::Judge(attempt, reply)),
            },
        }
        None
    }
}

pub struct Link {
    messages: mpsc::UnboundedSender<Message>,
    last_attempt: Cell<u32>,
}

/// An attempt whose packets are traced until this is dropped.
pub struct Traced<'a> {
    link: &'a Link,
    pub id: AttemptId,
    local_port: u16,
}

impl Link {
    pub fn new(messages: mpsc::UnboundedSender<Message>) -> Self {
        Self { messages, last_attempt: Cell::new(0) }
    }

    /// If the probe is gone, the message is dropped with its reply channel, and waiting on that ends the script.
    pub fn send(&self, message: Message) {
        let _ = self.messages.send(message);
    }

    pub fn note(&self, step: ProbeStep) {
        self.send(Message::Step(step));
    }

    /// Waits until the probe is gone.
    pub async fn closed(&self) {
        self.messages.closed().await;
    }

    /// Gives the attempt its number. The probe gives it its time.
    pub async fn begin(&self, start: AttemptStart) -> Result<Traced<'_>> {
        self.last_attempt.update(|last| last + 1);
        let traced = Traced { link: self, id: AttemptId(self.last_attempt.get()), local_port: start.local_port };
        let (reply, is_traced) = oneshot::channel();
        self.send(Message::Begin(AttemptStart { id: traced.id, ..start }, reply));
        is_traced.await?;
        Ok(traced)
    }

    pub async fn survey(&self, netns: NetnsId, protocol: Protocol, target: Endpoint) -> Result<Survey> {
        let (reply, survey) = oneshot::channel();
        self.send(Message::Ask(Question::Survey { netns, protocol, target, reply }));
        Ok(survey.await?)
    }

    /// Waits until the analysis has judged the attempt, with all that has been noted about it.
    pub async fn judgement(&self, attempt: AttemptId) -> Result<Judgement> {
        let (reply, judgement) = oneshot::channel();
        self.send(Message::Ask(Question::Judge(attempt, reply)));
        Ok(judgement.await?)
    }
}

impl Traced<'_> {
    pub fn note(&self, check: Check) {
        self.link.note(ProbeStep::Checked(self.id, check));
    }

    pub async fn judgement(&self) -> Result<Judgement> {
        self.link.judgement(self.id).await
    }
}

impl Drop for Traced<'_> {
    fn drop(&mut self) {
        self.link.send(Message::End { local_port: self.local_port });
    }
}
