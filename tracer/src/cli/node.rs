//! Wires podpath-node to the session, and the API server's names to podpath-node.

use anyhow::{Context, Result};
use podpath_analysis::{Analysis, Cluster};
use podpath_cluster::api::{Credentials, NodeApi};
use podpath_model::{
    ApiChange, AttemptId, Endpoint, Feature, Filter, Header, Judgement, NetnsId, Protocol, Record, Survey,
    spec::{FilterSpec, TraceOptions, WhyRequest},
};
use podpath_node::{
    capture, kube,
    live::{ApiUpdates, Live, LocalNode},
    probe::{self, Probe, Started},
};

use super::{
    Common, Exit,
    agent::Agent,
    check::Nodes,
    source::{Collected, Ready, Source},
};

pub async fn trace(filter: &FilterSpec, options: TraceOptions, common: &Common) -> Result<Box<dyn Source>> {
    let live =
        Live::trace(async || Ok(open_with_api(common).await?.0), filter, common.briefings.0.clone(), options).await?;
    Ok(Box::new(LiveSource { live, is_explaining: false }))
}

pub async fn why(request: &WhyRequest, common: &Common) -> Result<Box<dyn Source>> {
    let (node, api) = open_with_api(common).await?;
    start_why(node, request, Some(&api)).await
}

/// Runs `why` beside a live trace, with the names that the trace already has from the API server.
pub async fn why_with_names(request: &WhyRequest, names: &[ApiChange], common: &Common) -> Result<Box<dyn Source>> {
    let mut node = LocalNode::open(common.host_root.as_deref())?;
    node.use_api(ApiUpdates::fixed(names));
    start_why(node, request, None).await
}

async fn start_why(node: LocalNode, request: &WhyRequest, api: Option<&NodeApi>) -> Result<Box<dyn Source>> {
    Ok(match probe::start(node, request, async |pod| api?.last_warning(pod).await).await? {
        Started::Probing(probe) => probe,
        Started::NoAddress(header, records) => Box::new(Collected::new(vec![(*header, records)])),
    })
}

/// Also returns what this kernel lets podpath see.
pub fn doctor(common: &Common) -> Result<(Collected, Vec<Feature>)> {
    let node = LocalNode::open(common.host_root.as_deref())?;
    Ok((Collected::new(vec![(node.header(Filter::default()), node.examination())]), capture::features()))
}

pub async fn check(common: &Common) -> Result<Box<dyn Nodes>> {
    Ok(Box::new(Agent::new(open_with_api(common).await?.0, common).await))
}

pub async fn serve_plugin(common: &Common) -> Result<Exit> {
    Agent::new(open_with_api(common).await?.0, common).await.serve()
}

async fn open_with_api(common: &Common) -> Result<(LocalNode, NodeApi)> {
    let given = common.kubeconfig.as_deref().map(Credentials::from_path).transpose()?;
    let mut node = LocalNode::open(common.host_root.as_deref())?;
    let addresses = node.state().node.reachable_addresses().collect();
    let (api, changes) = match given {
        Some(given) => NodeApi::connect_with(given, addresses)
            .await
            .context("cannot use --kubeconfig. Without it, podpath takes its names from the node")?,
        None => NodeApi::connect(if common.no_api { Vec::new() } else { credentials_on(&node) }, addresses),
    };
    node.use_api(ApiUpdates::new(changes));
    Ok((node, api))
}

fn credentials_on(node: &LocalNode) -> Vec<Credentials> {
    let host = node.host();
    let mut candidates = Credentials::from_environment();
    for file in kube::kubeconfigs(host) {
        match Credentials::from_node_file(&file.text, &host.display("/"), |path| file.locate(host, path)) {
            Some(credentials) => candidates.push(credentials),
            None => log::debug!("{} is not a kubeconfig", file.path.display()),
        }
    }
    candidates
}

struct LiveSource {
    live: Live,
    /// Whether the analysis has seen a failure, and waits for the node's state to explain it.
    is_explaining: bool,
}

impl Source for LiveSource {
    fn headers(&self) -> Vec<Header> {
        vec![self.live.header().clone()]
    }

    fn ready(&mut self) -> Ready<'_> {
        Box::pin(async {
            self.live.ready().await;
            Ok(())
        })
    }

    fn read(&mut self, sink: &mut dyn FnMut(usize, Record)) -> Result<()> {
        self.live.read(|record| sink(0, record));
        Ok(())
    }

    fn serve(&mut self, cluster: &mut Cluster) {
        let analysis = &mut cluster.members[0].analysis;
        self.live.serve(analysis.take_demands());
        self.is_explaining = analysis.is_explaining();
    }

    fn stop(&mut self) {
        self.live.stop();
    }

    fn has_ended(&self) -> bool {
        self.live.has_stopped() && !self.is_explaining
    }
}

impl Source for Probe {
    fn headers(&self) -> Vec<Header> {
        vec![self.header().clone()]
    }

    fn ready(&mut self) -> Ready<'_> {
        Box::pin(Probe::ready(self))
    }

    fn read(&mut self, sink: &mut dyn FnMut(usize, Record)) -> Result<()> {
        Probe::read(self, |record| sink(0, record));
        Ok(())
    }

    fn serve(&mut self, cluster: &mut Cluster) {
        let analysis = &mut cluster.members[0].analysis;
        self.consult(&mut OwnAnalysis(analysis));
        Probe::serve(self, analysis.take_demands());
    }

    fn take_notices(&mut self) -> Vec<String> {
        Probe::take_notices(self)
    }

    fn has_ended(&self) -> bool {
        Probe::has_ended(self)
    }
}

struct OwnAnalysis<'a>(&'a mut Analysis);

impl probe::Analyst for OwnAnalysis<'_> {
    fn survey(&mut self, netns: NetnsId, protocol: Protocol, target: Endpoint) -> Option<Survey> {
        self.0.survey(netns, protocol, target)
    }

    fn judge(&self, attempt: AttemptId) -> Option<Judgement> {
        self.0.judge(attempt)
    }
}
