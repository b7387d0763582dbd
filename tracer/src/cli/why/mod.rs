//! `podpath why POD [TARGET]`.

mod prober;

use std::{net::IpAddr, path::Path, time::Duration};

use anyhow::{Context, Result, bail};
use clap::Args;

use self::prober::Prober;
use super::{Common, Exit, notice, parse_duration};
use crate::{
    diagnose::{self, Finding, Patience},
    kube::Resolver,
    live::{self, Origin, Survey, dns},
    node::NetnsHandle,
    spec::{PodSpec, SpecError, TargetSpec},
    trace::{Endpoint, Protocol},
};

#[derive(Args)]
pub struct Options {
    /// NAMESPACE/NAME (the start of the name will do), an address, node, netns:NAME_OR_PATH or pid:N
    pod: String,
    /// ADDRESS:PORT, [V6]:PORT, NAMESPACE/SERVICE[:PORT], pod/NAMESPACE/NAME:PORT, a DNS NAME:PORT or a URL
    /// [default: the pod's gateway, DNS and the API Service]
    target: Option<String>,
    /// Send a datagram in place of a TCP handshake; to port 53, a DNS query
    #[arg(long, requires = "target")]
    udp: bool,
    /// How long to wait for an answer [default: 3s, or 5s while a neighbour is being resolved]
    #[arg(long, value_parser = parse_duration, value_name = "TIME")]
    timeout: Option<Duration>,
}

/// The pod that asks.
struct Asker {
    survey: Survey,
    label: String,
    netns: NetnsHandle,
    addresses: Vec<IpAddr>,
    patience: Patience,
}

pub fn run(options: &Options, common: &Common) -> Result<Exit> {
    let pod: PodSpec = options.pod.parse().with_context(|| format!("bad pod {:.80}", options.pod))?;
    // A pasted URL may hold a password.
    let parse = |text: &str| {
        text.parse::<TargetSpec>()
            .with_context(|| format!("bad target {:.80}", text.rsplit('@').next().unwrap_or(text)))
    };
    let target = options.target.as_deref().map(parse).transpose()?;
    let protocol = if options.udp { Protocol::Udp } else { Protocol::Tcp };

    let mut survey = common.survey()?;
    let origin = live::locate(&mut survey, &pod)?;
    let no_address = |source, has_namespace| {
        let finding = diagnose::without_address(
            survey.state(),
            (source, target.as_ref().map_or("any".to_owned(), ToString::to_string)),
            protocol,
            has_namespace,
        );
        if target.is_some() { common.answer(&finding) } else { common.answer_all(&[finding], None) }
    };
    let (label, netns) = match origin {
        Origin::Namespace { label, netns } => (label, netns),
        Origin::NoSandbox { name } => return no_address(name.to_string(), false),
    };
    let addresses: Vec<_> =
        survey.state().netns(netns.id).context("the pod went away")?.reachable_addresses().collect();
    if addresses.is_empty() && !matches!(target, Some(TargetSpec::Address(endpoint)) if endpoint.address.is_loopback())
    {
        return no_address(label, true);
    }
    let asker = Asker { survey, label, netns, addresses, patience: Patience::new(options.timeout) };
    match target {
        Some(target) => asker.ask(&target, protocol, common),
        None => asker.check_basics(common),
    }
}

impl Asker {
    // In both, the answer is printed before the prober detaches its probes, which takes a while.
    fn ask(self, target: &TargetSpec, protocol: Protocol, common: &Common) -> Result<Exit> {
        if let TargetSpec::Host { name, port } = target
            && let Some(resolver) = self.resolver()
        {
            let mut prober = self.start(&format!("{target} ({protocol})"))?;
            return common.answer(&prober.connect_by_name(&resolver, name, protocol, *port)?);
        }
        let endpoint = match target.resolve(self.survey.state(), protocol, &self.addresses) {
            Ok(endpoint) => endpoint,
            Err(error) => return self.ask_unlisted(target, protocol, error, common),
        };
        let unasked = if matches!(target, TargetSpec::Host { .. }) {
            "; DNS settings not found, so DNS is not asked"
        } else {
            ""
        };
        let mut prober = self.start(&format!("{endpoint} ({protocol}{unasked})"))?;
        common.answer(&prober.connect(protocol, endpoint)?)
    }

    /// No rule names a headless Service, or any Service under IPVS or Cilium, but DNS does.
    fn ask_unlisted(self, target: &TargetSpec, protocol: Protocol, error: SpecError, common: &Common) -> Result<Exit> {
        let Some(((name, port), resolver)) = target.in_dns(self.survey.state()).zip(self.resolver()) else {
            return Err(error.into());
        };
        let mut prober = self.start(&format!("{target} ({protocol}, by DNS)"))?;
        let mut finding = prober.connect_by_name(&resolver, &name, protocol, port)?;
        if finding.cause == diagnose::NO_SUCH_NAME {
            bail!("{error} (DNS has no address for {name} either)");
        }
        if finding.destination.ends_with(&format!(":{port}")) && finding.protocol == protocol {
            let address = std::mem::replace(&mut finding.destination, target.to_string());
            finding.backend.get_or_insert(address);
        }
        common.answer(&finding)
    }

    /// The gateway is checked from state, since most CNIs' gateways answer nothing, and by the packets that cross it.
    fn check_basics(self, common: &Common) -> Result<Exit> {
        let service = |name: &str, protocol| {
            name.parse::<TargetSpec>().ok()?.resolve(self.survey.state(), protocol, &self.addresses).ok()
        };
        let own_server = self.resolver().map(|resolver| Endpoint { address: resolver.servers[0], port: dns::PORT });
        let checks = [
            ("DNS", Protocol::Udp, own_server.or_else(|| service("kube-system/kube-dns:53", Protocol::Udp))),
            ("the API Service", Protocol::Tcp, service("default/kubernetes", Protocol::Tcp)),
        ];
        if checks.iter().all(|(.., target)| target.is_none()) {
            bail!("neither the pod's DNS settings nor kube-proxy's rules say where DNS and the API are. Give a TARGET");
        }
        let (faults, label) = (diagnose::examine(&self.survey.inspected_state()), self.label.clone());
        let mut prober = self.start("DNS and the API Service")?;
        let mut findings: Vec<Finding> = Vec::new();
        for (what, protocol, target) in checks {
            match target {
                Some(target) => findings.push(prober.connect(protocol, target)?),
                None => notice(format_args!("not checked: {what}, whose address is not on record here")),
            }
        }
        common.answer_all(&diagnose::rank(&label, findings, faults), None)
    }

    fn resolver(&self) -> Option<Resolver> {
        let (survey, netns) = (&self.survey, self.netns.id);
        if netns == survey.state().node.id {
            return Resolver::read(&survey.host, Path::new("/etc"));
        }
        let name = survey.state().pod_in(netns).and_then(|pod| pod.name.as_ref());
        let sandbox = survey
            .sandboxes()
            .map(|(sandbox, _)| sandbox)
            .find(|sandbox| name.is_some() && sandbox.pod.as_ref() == name);
        Resolver::of(&survey.host, netns, sandbox.map(|sandbox| &*sandbox.id))
    }

    fn start(self, target: &str) -> Result<Prober> {
        let announcement = format!("tracing {} -> {target} on {}", self.label, self.survey.state().name);
        let prober = Prober::start(self.survey, self.netns, self.label, self.patience)?;
        notice(announcement);
        Ok(prober)
    }
}
