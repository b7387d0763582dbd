//! `why POD [TARGET]`, on a node and in the plugin.

use std::{net::SocketAddr, time::Duration};

use anyhow::{Context, Result, ensure};
use clap::Args;
use podpath_model::{
    Protocol, Selector,
    spec::{PodSpec, TargetSpec, WebRequest, WhyRequest},
};
use podpath_view as view;

use super::{
    Common, Exit, Format,
    answer::{self, Answer},
    node, notice, parse_duration, parse_pod,
    plugin::Plugin,
    saving::Saving,
    signals::Signals,
};

#[derive(Args)]
pub struct Options {
    /// NAMESPACE/NAME (the start of the name will do), an address or node/NAME. On a node also node,
    /// netns:NAME_OR_PATH or pid:N; in the plugin also deploy/NAME, sts/NAME, ds/NAME, from:apiserver or from:here
    #[arg(required_unless_present = "selector")]
    pod: Option<String>,
    /// [NAMESPACE/]SERVICE[:PORT], ADDRESS:PORT, [V6]:PORT, a DNS NAME:PORT, a URL to GET, or pod/NAME, deploy/NAME or
    /// node/NAME with a :PORT. An address, a pod or a node with no port is pinged
    /// [default: the pod's gateway, DNS and the API server]
    target: Option<String>,
    /// In place of POD: one of the pods with these labels
    #[arg(short = 'l', long, value_name = "LABELS")]
    selector: Option<Selector>,
    /// Send a UDP packet in place of a TCP handshake; to port 53, a DNS query
    #[arg(long)]
    udp: bool,
    /// How long to wait for a reply [default: 3s, or 5s while a neighbour is being resolved]
    #[arg(long, value_parser = parse_duration, value_name = "TIME")]
    timeout: Option<Duration>,
    /// Make the test N times, five a second, and show loss and latency for each hop. Some servers count
    /// connections without data against their client
    #[arg(short, long, value_name = "N", default_value = "1", value_parser = clap::value_parser!(u16).range(1..=1000))]
    count: u16,
    /// Make one connection to TARGET itself: no other backend, no full-size packet, and no request for a URL
    #[arg(long)]
    handshake_only: bool,
    /// The plugin passes these to the node.
    #[arg(long, hide = true, value_delimiter = ',')]
    backends: Vec<SocketAddr>,
    #[arg(long, hide = true)]
    expect_echoes: bool,
    #[command(flatten)]
    saving: Saving,
}

impl Options {
    /// With `-l`, the first argument is the TARGET. A finding that is about all of a pod's traffic has `any` for one.
    fn target(&self) -> Option<&str> {
        let target = if self.selector.is_some() { &self.pod } else { &self.target };
        target.as_deref().filter(|target| *target != "any")
    }

    fn request(&self, common: &Common) -> Result<WhyRequest> {
        ensure!(self.selector.is_none() || self.target.is_none(), "give either POD or -l");
        let pod = match self.selector.clone() {
            Some(selector) => PodSpec::Labels { namespace: None, selector },
            None => parse_pod(self.pod.as_deref().unwrap_or_default())?,
        };
        let target = self.target().map(parse_target).transpose()?;
        ensure!(
            !self.udp || target.as_ref().is_some_and(|target| !target.is_ping()),
            "--udp needs a TARGET with a port"
        );
        let mut web = self.target().filter(|_| !self.udp).and_then(WebRequest::of_target);
        if let Some(web) = web.as_mut().filter(|_| common.briefed) {
            let path = common.briefings.0.borrow().url_path.clone();
            *web = WebRequest::of_target(&(web.origin() + &path)).context("the URL's path is not valid")?;
        }
        let request = WhyRequest {
            timeout: self.timeout,
            web,
            expects_echoes: self.expect_echoes,
            count: self.count,
            is_handshake_only: self.handshake_only,
            backends: self.backends.iter().copied().map(Into::into).collect(),
            ..WhyRequest::new(pod, target, if self.udp { Protocol::Udp } else { Protocol::Tcp })
        };
        Ok(request.with_default_namespace(common.default_namespace()))
    }
}

pub fn parse_target(text: &str) -> Result<TargetSpec> {
    // A pasted URL may hold a password, which must not be repeated.
    let shown = text.rsplit('@').next().unwrap_or(text);
    text.parse().with_context(|| format!("bad target {shown:.80}"))
}

pub async fn run(options: &Options, common: &Common, plugin: Option<&mut Plugin<'_>>) -> Result<Exit> {
    let request = options.request(common)?;
    let output = options.saving.prepare()?;
    // Only the plugin has anything to clean up. On a node, the kernel detaches the probes of a process that dies.
    let mut signals = if plugin.is_some() { Signals::catch()? } else { Signals::default() };
    let work = async {
        let source = match plugin {
            Some(plugin) => plugin.why(request).await?,
            None => node::why(&request, common).await?,
        };
        Answer::collect(source, output, |text| notice(text)).await
    };
    let answer = signals.complete(work).await?;

    let findings = &answer.findings;
    let text = if options.target().is_some() {
        let finding = findings.first().context("the test ended without a finding")?;
        match common.format {
            Format::Json => view::json::finding(finding),
            _ => view::text::page(finding, answer::width(), common.verbose),
        }
    } else {
        match common.format {
            Format::Json => view::json::list(findings, None),
            _ => view::text::list(findings, None, answer::width(), common.verbose),
        }
    };
    answer.finish(&text)
}
