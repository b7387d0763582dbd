//! `podpath why POD [TARGET]`.

mod prober;

use std::{net::IpAddr, path::Path, sync::Arc, time::Duration};

use anyhow::{Context, Result, bail};
use clap::Args;
use podpath_analysis as diagnose;
use podpath_analysis::Finding;
use podpath_model::{
    Endpoint, ObjectName, ProbeStep, Protocol, Record, Tuple,
    spec::{PodSpec, SpecError, TargetSpec},
};
use podpath_node::{
    capture,
    kernel::NetnsHandle,
    kube::Resolver,
    live,
    live::{NodeWatcher, Origin, dns},
};
use podpath_recording::Output;

use self::prober::Prober;
use super::{Common, Exit, minutes::ProbeSession, notice, parse_duration, session::Saving};

#[derive(Args)]
pub struct Options {
    /// NAMESPACE/NAME (the start of the name will do), an address, node, netns:NAME_OR_PATH or pid:N
    pub pod: String,
    /// ADDRESS:PORT, [V6]:PORT, NAMESPACE/SERVICE[:PORT], pod/NAMESPACE/NAME:PORT, a DNS NAME:PORT or a URL
    /// [default: the pod's gateway, DNS and the API Service]
    pub target: Option<String>,
    /// Send a datagram in place of a TCP handshake; to port 53, a DNS query
    #[arg(long, requires = "target")]
    pub udp: bool,
    /// How long to wait for an answer [default: 3s, or 5s while a neighbour is being resolved]
    #[arg(long, value_parser = parse_duration, value_name = "TIME")]
    pub timeout: Option<Duration>,
    #[command(flatten)]
    pub saving: Saving,
}

/// The pod that asks.
struct ProbeSource {
    watcher: NodeWatcher,
    label: String,
    netns: NetnsHandle,
    addresses: Vec<IpAddr>,
    timeout: Option<Duration>,
    output: Option<Output>,
}

impl Options {
    pub fn target(&self) -> Result<Option<TargetSpec>> {
        // A pasted URL may hold a password.
        let parse = |text: &str| {
            text.parse().with_context(|| format!("bad target {:.80}", text.rsplit('@').next().unwrap_or(text)))
        };
        self.target.as_deref().map(parse).transpose()
    }

    pub fn protocol(&self) -> Protocol {
        if self.udp { Protocol::Udp } else { Protocol::Tcp }
    }
}

pub fn run(options: &Options, common: &Common) -> Result<Exit> {
    let pod = match (
        options.pod.parse().with_context(|| format!("bad pod {:.80}", options.pod))?,
        common.namespace.first(),
    ) {
        (PodSpec::Name(name), Some(namespace)) => PodSpec::Name(name.within(namespace)),
        (pod, _) => pod,
    };
    let (target, protocol) = (options.target()?, options.protocol());
    let (output, mut watcher) = (options.saving.prepare()?, common.watcher()?);
    let (source, netns) = match live::locate(&mut watcher, &pod)? {
        Origin::Namespace { label, netns } => (label, Some(netns)),
        Origin::NoSandbox { name } => (name.to_string(), None),
    };
    let own = netns.as_ref().map(|netns| watcher.state().netns(netns.id).context("the pod went away")).transpose()?;
    let addresses: Vec<_> = own.iter().flat_map(|own| own.reachable_addresses()).collect();
    let (has_namespace, is_loopback) =
        (netns.is_some(), matches!(target, Some(TargetSpec::Address(endpoint)) if endpoint.address.is_loopback()));
    let Some(netns) = netns.filter(|_| !addresses.is_empty() || is_loopback) else {
        watcher.await_api();
        let name = source.split_once('/').map(|(namespace, name)| ObjectName::new(namespace, name));
        let reason = watcher.api.as_ref().zip(name).and_then(|(api, name)| api.last_warning(&name));
        let mut minutes = ProbeSession::new(ProbeSession::header(&watcher, output))?;
        watcher
            .take_records()
            .into_iter()
            .chain([Record::Tick(capture::now())])
            .for_each(|record| minutes.apply(record));
        let destination = target.as_ref().map_or("any".to_owned(), ToString::to_string);
        minutes.note(ProbeStep::NoAddress { source, destination, protocol, has_namespace, reason });
        return minutes.answer(common, target.is_none());
    };
    let asker = ProbeSource { watcher, label: source, netns, addresses, timeout: options.timeout, output };
    let mut prober = match &target {
        Some(target) => asker.ask(target, protocol)?,
        None => asker.check_basics()?,
    };
    // Before the prober detaches its probes, which takes a while.
    prober.minutes.answer(common, target.is_none())
}

/// For a flow that was seen live. It prints nothing.
pub fn again(Tuple { protocol, src, dst }: Tuple, common: &Common) -> Result<Arc<Finding>> {
    let mut watcher = common.watcher()?;
    let Origin::Namespace { label, netns } = live::locate(&mut watcher, &PodSpec::Address(src.address))? else {
        bail!("its pod is gone")
    };
    let mut prober = Prober::start(ProbeSource {
        watcher,
        label,
        netns,
        addresses: vec![src.address],
        timeout: None,
        output: None,
    })?;
    prober.connect(protocol, dst)?;
    Ok(prober.minutes.concluded().context("it came to no conclusion")?.clone().into())
}

impl ProbeSource {
    fn ask(mut self, target: &TargetSpec, protocol: Protocol) -> Result<Prober> {
        if let TargetSpec::Host { name, port } = target
            && let Some(resolver) = self.resolver()
        {
            let mut prober = self.start(&format!("{target} ({protocol})"))?;
            return prober.connect_by_name(&resolver, name, protocol, *port).map(|()| prober);
        }
        if target.resolve(self.watcher.state(), protocol, &self.addresses).is_err() {
            self.watcher.await_api();
        }
        let endpoint = match target.resolve(self.watcher.state(), protocol, &self.addresses) {
            Ok(endpoint) => endpoint,
            Err(error) => return self.ask_unlisted(target, protocol, error),
        };
        let unasked = if matches!(target, TargetSpec::Host { .. }) {
            "; DNS settings not found, so DNS is not asked"
        } else {
            ""
        };
        let mut prober = self.start(&format!("{endpoint} ({protocol}{unasked})"))?;
        prober.connect(protocol, endpoint).map(|()| prober)
    }

    /// No rule names a headless Service, or any Service under IPVS or Cilium, but DNS does.
    fn ask_unlisted(self, target: &TargetSpec, protocol: Protocol, error: SpecError) -> Result<Prober> {
        let Some(((name, port), resolver)) = target.in_dns(self.watcher.state()).zip(self.resolver()) else {
            return Err(error.into());
        };
        let mut prober = self.start(&format!("{target} ({protocol}, by DNS)"))?;
        prober.connect_by_name(&resolver, &name, protocol, port)?;
        if prober.minutes.concluded().is_some_and(|finding| finding.cause == diagnose::NO_SUCH_NAME) {
            bail!("{error} (DNS has no address for {name} either)");
        }
        prober.minutes.note(ProbeStep::Service { label: target.to_string(), protocol, port });
        Ok(prober)
    }

    /// The gateway is checked from state, since most CNIs' gateways answer nothing, and by the packets that cross it.
    fn check_basics(mut self) -> Result<Prober> {
        if self.watcher.state().services.is_empty() {
            self.watcher.await_api();
        }
        let service = |name: &str, protocol| {
            name.parse::<TargetSpec>().ok()?.resolve(self.watcher.state(), protocol, &self.addresses).ok()
        };
        let own_server = self.resolver().map(|resolver| Endpoint { address: resolver.servers[0], port: dns::PORT });
        let checks = [
            ("DNS", Protocol::Udp, own_server.or_else(|| service("kube-system/kube-dns:53", Protocol::Udp))),
            ("the API Service", Protocol::Tcp, service("default/kubernetes", Protocol::Tcp)),
        ];
        if checks.iter().all(|(.., target)| target.is_none()) {
            bail!("neither the pod's DNS settings nor kube-proxy's rules say where DNS and the API are. Give a TARGET");
        }
        let pod = self.label.clone();
        let mut prober = self.start("DNS and the API Service")?;
        prober.inspect_node();
        for (what, protocol, target) in checks {
            match target {
                Some(target) => prober.connect(protocol, target)?,
                None => notice(format_args!("not checked: {what}, whose address is not on record here")),
            }
        }
        prober.minutes.note(ProbeStep::Checkup { pod });
        Ok(prober)
    }

    fn resolver(&self) -> Option<Resolver> {
        let (watcher, netns) = (&self.watcher, self.netns.id);
        if netns == watcher.state().node.id {
            return Resolver::read(&watcher.host, Path::new("/etc"));
        }
        let name = watcher.state().pod_in(netns).and_then(|pod| pod.name.as_ref());
        let sandbox = watcher
            .sandboxes()
            .map(|(sandbox, _)| sandbox)
            .find(|sandbox| name.is_some() && sandbox.pod.as_ref() == name);
        Resolver::of(&watcher.host, netns, sandbox.map(|sandbox| &*sandbox.id))
    }

    fn start(self, target: &str) -> Result<Prober> {
        let announcement = format!("tracing {} -> {target} on {}", self.label, self.watcher.state().name);
        let prober = Prober::start(self)?;
        notice(announcement);
        Ok(prober)
    }
}
