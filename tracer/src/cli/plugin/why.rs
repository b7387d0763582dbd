//! `kubectl podpath why`: the pod's node asks while the backends' nodes record.

use std::{
    net::IpAddr,
    sync::Arc,
    thread,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, anyhow, bail};
use podpath_analysis::{Cluster, Finding};
use podpath_cluster::{
    launch::AgentPod,
    remote::{Directory, Feed, PodRef, Remote, in_cluster},
};
use podpath_model::{Filter, Header, Kind, ProbeStep, Protocol, Record, Tuple, spec::TargetSpec};
use podpath_recording::Output;

use super::{
    fleet::{self, AgentPods, NODES_WITHOUT_ASKING, SHORT_DEADLINE},
    live::recording_arguments,
};
use crate::cli::{Common, Exit, minutes::ProbeSession, notice, session::POLL_INTERVAL, ticker::Ticker, why::Options};

/// A node that is told to stop still has its last findings to make.
const LAST_RECORDS: Duration = Duration::from_secs(10);

pub fn run(options: &Options, common: &Common) -> Result<Exit> {
    let (output, (client, home)) = (options.saving.prepare()?, fleet::connect(common)?);
    let question = PodRef::parse(&options.pod, &home).with_context(|| format!("bad pod {:.80}", options.pod))?;
    let (home, protocol) = (question.namespace().unwrap_or(home), options.protocol());
    let target = options.target()?.map(|target| target.within(&home));
    let (directory, api) = Directory::read(client, namespaces(&question, target.as_ref()), &home)?;
    let api_cache = Record::Api(directory.state.api_cache.changes());

    let (source, near, own) = match &question {
        PodRef::Node(name) => {
            ("node".to_owned(), directory.known_nodes(std::slice::from_ref(name))?.remove(0), &[][..])
        }
        _ => match directory.pod(&question)? {
            (name, pod) if let Some(node) = pod.node.clone().filter(|_| !pod.addresses.is_empty()) => {
                (name.to_string(), node, &pod.addresses[..])
            }
            (name, pod) => {
                let node = pod.node.clone().unwrap_or("no node".to_owned());
                let mut minutes = ProbeSession::new(
                    output.map(|output| (vec![Header { node: node.clone(), ..Header::default() }], output)),
                )?;
                [Record::Node { name: node, netns: Default::default() }, Record::Tick(Default::default())]
                    .into_iter()
                    .for_each(|record| minutes.apply(record));
                let (source, destination) =
                    (name.to_string(), target.as_ref().map_or("any".to_owned(), ToString::to_string));
                minutes.note(ProbeStep::NoAddress {
                    source,
                    destination,
                    protocol,
                    has_namespace: false,
                    reason: api.last_warning(name),
                });
                return minutes.answer(common, target.is_none());
            }
        },
    };
    let backends = match &target {
        Some(target) => directory.backends(target, &home, protocol),
        None => directory.backends(&"kube-system/kube-dns:53".parse()?, &home, Protocol::Udp),
    };
    let involved = if common.cluster.node.is_empty() {
        backends.iter().map(|(_, node)| node.clone()).collect()
    } else {
        common.cluster.node.clone()
    };
    let far = directory.known_nodes(&involved)?.into_iter().filter(|node| *node != near);
    let nodes: Vec<_> = [near.clone()].into_iter().chain(far).collect();

    let spelt = target.as_ref().map(|target| spell(target, &directory, protocol, own)).transpose()?;
    let flags = options
        .udp
        .then(|| "--udp".to_owned())
        .into_iter()
        .chain(options.timeout.map(|time| format!("--timeout={}ms", time.as_millis().max(1))));
    let asking = fleet::arguments("why", flags.chain(["--".to_owned(), source]).chain(spelt));
    let watching = watch(backends.iter().map(|(address, _)| *address).chain(own.iter().copied()));

    let (mut ticker, fleet) = (Ticker::new()?, AgentPods::new(directory.client.clone(), &home, common, SHORT_DEADLINE));
    let asker = near.clone();
    let start = move |node: &str, outpost: AgentPod| {
        Ok((outpost.clone(), (node != asker).then(|| Feed::start(outpost, &watching)).transpose()?))
    };
    let mut started = nodes.iter().zip(fleet.deploy(&nodes, &mut ticker, start)?);
    let (outpost, _) = started.next().context("there is no node")?.1.context(near)?;
    let witness = |(node, started): (_, Result<(_, _)>)| {
        started.inspect_err(|error| notice(format_args!("going on without {node}: {error:#}"))).ok()?.1
    };
    let witnesses = started.filter_map(witness).collect();
    let (mut minutes, complaints) =
        ticker.wait_for(move || inquire(outpost, &asking, witnesses, &api_cache, output))??;
    complaints.into_iter().for_each(notice);
    minutes.close(|findings| common.answer_why(findings, target.is_none()))
}

/// Those that the answer can need. None stands for all.
fn namespaces(question: &PodRef, target: Option<&TargetSpec>) -> Vec<String> {
    let of_target = match target {
        Some(TargetSpec::Address(_)) => return Vec::new(),
        Some(TargetSpec::Service { name, .. } | TargetSpec::Pod { name, .. }) => name.namespace(),
        Some(TargetSpec::Host { name, .. }) => name.split('.').nth(1),
        None => Some("default"),
    };
    let Some(own) = question.namespace() else { return Vec::new() };
    let others = of_target
        .into_iter()
        .chain(["kube-system"])
        .filter(|other| *other != own)
        .map(str::to_owned)
        .collect::<std::collections::BTreeSet<_>>();
    [own].into_iter().chain(others).collect()
}

/// As the pod's node can take it without the API.
fn spell(target: &TargetSpec, directory: &Directory, protocol: Protocol, own: &[IpAddr]) -> Result<String> {
    let api_cache = &directory.state.api_cache;
    match (target, target.resolve(&directory.state, protocol, own)) {
        (TargetSpec::Host { .. }, _) => Ok(target.to_string()),
        (_, Ok(endpoint)) => Ok(endpoint.to_string()),
        // It is headless, or may not be listed; the node asks DNS.
        (TargetSpec::Service { name, .. }, _)
            if !api_cache.is_listed(Kind::Service, name.namespace().unwrap_or_default())
                || api_cache.all(Kind::Service, None).any(|(found, _)| {
                    name.matches(found) && api_cache.services().all(|entry| entry.name != *found)
                }) =>
        {
            Ok(target.to_string())
        }
        (_, Err(error)) => Err(in_cluster(error)),
    }
}

fn watch(addresses: impl Iterator<Item = IpAddr>) -> Vec<String> {
    const MAX_ADDRESSES: usize = 200;
    let hosts: Vec<_> = addresses.map(Into::into).collect();
    recording_arguments(&Filter {
        hosts: if hosts.len() > MAX_ADDRESSES { Vec::new() } else { hosts },
        ..Filter::default()
    })
}

/// Also returns why any witness stopped early.
fn inquire(
    asker: AgentPod,
    arguments: &[String],
    mut witnesses: Vec<Feed>,
    api_cache: &Record,
    output: Option<Output>,
) -> Result<(ProbeSession, Vec<String>)> {
    // Their own findings are not the answer.
    witnesses.iter_mut().for_each(|witness| witness.add_to_state(Record::Probe(ProbeStep::Done)));
    witnesses.insert(0, Feed::start(asker, arguments)?);
    let mut remote = Remote::new(witnesses, api_cache, None);
    let mut minutes = ProbeSession::of_cluster(remote.cluster(), output.map(|output| (remote.headers(), output)))?;
    let mut stopped: Option<Instant> = None;
    while !remote.has_ended() && stopped.is_none_or(|time| time.elapsed() < LAST_RECORDS) {
        remote.read(|node, record| minutes.apply_at(node, record));
        minutes.write()?;
        if stopped.is_none() && remote.feeds[0].has_ended() {
            remote.stop();
            stopped = Some(Instant::now());
        }
        thread::sleep(POLL_INTERVAL);
    }
    match remote.feeds[0].complaint.take() {
        Some(complaint) => bail!("{}: {complaint}", remote.feeds[0].header.node),
        None => Ok((minutes, remote.take_complaints())),
    }
}

/// For a flow that was seen live. What it returns takes a while, and prints nothing.
pub fn again(
    Tuple { protocol, src, dst }: Tuple,
    remote: &Remote,
    cluster: &Cluster,
) -> impl FnOnce() -> Result<Arc<Finding>> + use<> {
    let mut outposts: Vec<_> = remote.feeds.iter().map(|feed| feed.outpost.clone()).collect();
    let asker = cluster
        .members
        .iter()
        .position(|member| member.analysis.state.hosts(src.address))
        .map(|node| outposts.remove(node));
    let api_cache = Record::Api(cluster.members[0].analysis.state.api_cache.changes());
    move || {
        let asker = asker.ok_or(anyhow!("{} is on none of the nodes that are traced", src.address))?;
        let watching = watch([src.address].into_iter());
        let witnesses = outposts
            .into_iter()
            .take(NODES_WITHOUT_ASKING)
            .filter_map(|outpost| Feed::start(outpost, &watching).ok())
            .collect();
        let rest = [src.address.to_string(), dst.to_string()]
            .into_iter()
            .chain((protocol == Protocol::Udp).then(|| "--udp".to_owned()));
        let (mut minutes, _) = inquire(asker, &fleet::arguments("why", rest), witnesses, &api_cache, None)?;
        minutes.cluster.finish();
        minutes.cluster.take_news().into_iter().next().context("it came to no conclusion")
    }
}
