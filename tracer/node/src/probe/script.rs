//! The steps of a test: which connections are made, and which at the same time.

use std::{
    net::IpAddr,
    pin::pin,
    thread::{self, JoinHandle},
    time::Duration,
};

use anyhow::{Context, Result, bail};
use futures::future::try_join_all;
use nix::{sched::CloneFlags, unistd::gettid};
use podpath_model::{Endpoint, Lookup, MAX_BACKENDS, ProbeStep, Survey, sample_across_nodes, spec::WhyRequest};
use tokio::{
    runtime::Handle,
    sync::mpsc,
    time::{sleep, timeout},
};

use super::{
    attempt::{Attempt, Outcome},
    link::{Link, Message},
    plan::{ProbeSource, Test},
};

const ROUND_INTERVAL: Duration = Duration::from_millis(200);
/// With a high `--count`, fewer backends are tried, so that there are about this many connections at most.
const MAX_CONNECTIONS: usize = 5000;
/// Once the target itself has failed, the other attempts get this long to end.
const AFTER_FAILURE: Duration = Duration::from_millis(100);
/// One lost SYN may be chance, so that connection is made this many more times.
const RETRIES: u16 = 2;

pub struct Script {
    pub(super) link: Link,
    pub(super) source: ProbeSource,
    pub(super) request: WhyRequest,
}

impl Script {
    /// The thread ends when the test does, or when the receiver is closed.
    pub fn spawn(
        test: Test,
        source: ProbeSource,
        request: WhyRequest,
    ) -> (mpsc::UnboundedReceiver<Message>, JoinHandle<()>) {
        let (sender, receiver) = mpsc::unbounded_channel();
        let runtime = Handle::current();
        let thread = thread::spawn(move || {
            let script = Self { link: Link::new(sender), source, request };
            script.link.send(Message::RunsOn(gettid()));
            runtime.block_on(async {
                tokio::select! {
                    result = script.run(test) => script.link.send(Message::Finish(result)),
                    () = script.link.closed() => {}
                }
            });
        });
        (receiver, thread)
    }

    async fn run(&self, test: Test) -> Result<()> {
        nix::sched::setns(&self.source.netns, CloneFlags::CLONE_NEWNET)
            .with_context(|| format!("cannot enter the network namespace of {}", self.source.label))?;
        match test {
            Test::Connect(attempt) => _ = self.test(attempt, &self.request.backends).await?,
            Test::ConnectByName(target) => _ = self.connect_by_name(&target).await?,
            Test::UnlistedService { target, label, not_found } => {
                if let Some(Lookup::NoSuchName(_)) = self.connect_by_name(&target).await? {
                    bail!("{not_found} (DNS has no address for {} either)", target.name);
                }
                self.link.note(ProbeStep::Service { label, protocol: target.protocol, port: target.port });
            }
            Test::Basics { pod, attempts } => {
                try_join_all(attempts.into_iter().map(|attempt| self.test(attempt, &[]))).await?;
                self.link.note(ProbeStep::Checkup { pod });
            }
        }
        Ok(())
    }

    pub(super) async fn survey(&self, attempt: &Attempt) -> Result<Survey> {
        self.link.survey(self.source.netns.id, attempt.protocol, attempt.target).await
    }

    /// Tries a target and what is behind it, as often as was asked. Returns whether the target itself has failed.
    ///
    /// `known_backends` are for a node whose rules name none.
    pub(super) async fn test(&self, mut plain: Attempt, known_backends: &[Endpoint]) -> Result<bool> {
        let mut survey = self.survey(&plain).await?;
        if survey.backends.is_empty() {
            survey.backends = known_backends.iter().map(|&backend| (backend, None)).collect();
        }
        plain.is_redirected = survey.is_redirected;
        let mut others = self.to_backends(&plain, &survey);
        if plain.is_redirected && !self.request.is_handshake_only {
            let past_proxy = |exemption| Attempt { exemption: Some(exemption), is_redirected: false, ..plain.clone() };
            others.extend(survey.exemption.map(past_proxy));
            if plain.question.is_none() {
                let own = self.own_address(plain.target.address.is_ipv6());
                self.link.send(Message::Relay(own.map(|address| Endpoint { address, port: 0 })));
            }
        }

        let with_second_syns_retried = async |attempt: Attempt| {
            let outcome = self.attempt(attempt.clone()).await?;
            if outcome.needed_second_syn && !outcome.is_failure {
                try_join_all((1..=RETRIES).map(|round| self.attempt(Attempt { round, ..attempt.clone() }))).await?;
            }
            anyhow::Ok(outcome.is_failure)
        };
        if self.request.count == 1 && !self.request.is_handshake_only {
            let others = try_join_all(others.into_iter().map(&with_second_syns_retried));
            return with_others(with_second_syns_retried(plain), others).await;
        }
        let round = async |round: u16| {
            sleep(ROUND_INTERVAL * round.into()).await;
            let all = [&plain].into_iter().chain(&others);
            let outcomes: Vec<Outcome> =
                try_join_all(all.map(|attempt| self.attempt(Attempt { round, ..attempt.clone() }))).await?;
            anyhow::Ok(outcomes[0].is_failure)
        };
        Ok(try_join_all((0..self.request.count).map(round)).await?.contains(&true))
    }

    /// An attempt for each backend that `plain` might not get to.
    pub(super) fn to_backends(&self, plain: &Attempt, survey: &Survey) -> Vec<Attempt> {
        let listed = survey.backends.len();
        let is_needed = if survey.is_redirected { survey.exemption.is_some() } else { listed > 1 };
        if !is_needed || self.request.is_handshake_only {
            return Vec::new();
        }
        let sample =
            sample_across_nodes(&survey.backends, MAX_BACKENDS.min(MAX_CONNECTIONS / usize::from(self.request.count)));
        if sample.len() < listed {
            self.link.note(ProbeStep::Sampled { target: plain.target, listed: listed as u32 });
        }
        let direct = |target| Attempt {
            target,
            backend_of: Some(plain.target),
            exemption: survey.exemption,
            is_redirected: false,
            ..plain.clone()
        };
        sample.into_iter().filter(|&backend| backend != plain.target).map(direct).collect()
    }

    pub(super) fn own_address(&self, is_ipv6: bool) -> Option<IpAddr> {
        self.source.addresses.iter().copied().find(|own| own.is_ipv6() == is_ipv6)
    }
}

/// Runs both at once, and does not wait long for the others if `main` returns that it has failed.
pub async fn with_others<T>(
    main: impl Future<Output = Result<bool>>,
    others: impl Future<Output = Result<T>>,
) -> Result<bool> {
    let (mut main, mut others) = (pin!(main), pin!(others));
    let has_failed = tokio::select! {
        biased;
        has_failed = &mut main => has_failed?,
        result = &mut others => return result.and(main.await),
    };
    if has_failed {
        timeout(AFTER_FAILURE, others).await.ok().transpose()?;
    } else {
        others.await?;
    }
    Ok(has_failed)
}
