//! From patterns to causes: which examples are traced, and how their findings and `doctor`'s add up.

use std::{
    cmp::Reverse,
    collections::{BTreeMap, BTreeSet},
    mem::discriminant,
};

use podpath_model::{
    Endpoint, Kind, NodeState, Protocol,
    connectivity::Probe,
    spec::{PodSpec, TargetSpec, WhyRequest},
};

use super::{Check, Pattern, Place, Symptom, Test, TestKind};
use crate::{Class, Confidence, Finding, causes, rank};

/// Each takes a few seconds.
const MAX_EXAMPLES: usize = 8;
/// `doctor`'s findings are fetched from this many of the nodes that have a cause. The others only count.
const MAX_EXAMINED_FOR_A_CAUSE: usize = 3;
/// The nodes of a Service's backends that are traced beside the client's.
const MAX_SERVER_NODES: usize = 3;
/// How often a connection that meets loss is made again while it is traced.
const TRIES_FOR_LOSS: u16 = 25;

/// A failed test that is to be traced.
pub struct Example {
    pub request: WhyRequest,
    /// The client's comes first. podpath runs on each.
    pub nodes: Vec<usize>,
    pub pattern: Pattern,
    /// Patterns of the same form on other nodes, for which there is no time.
    alike: Vec<Pattern>,
}

/// An example, with its finding or the reason that it has none.
pub type Traced = (Example, Result<Finding, String>);

#[derive(Default)]
pub struct Problem {
    /// They have one cause, and each its own culprit or node. There is none if the trace failed or showed no fault.
    pub findings: Vec<Finding>,
    /// Why there is no finding.
    pub remark: Option<String>,
    /// The nodes where a trace or the node's state shows the cause.
    pub nodes: BTreeSet<usize>,
    /// Those that were traced.
    pub patterns: Vec<Pattern>,
    pub alike: Vec<Pattern>,
}

impl Check {
    /// One for each form of pattern first, and then further ones while there is room.
    pub fn examples(&self, api: &NodeState) -> Vec<Example> {
        let mut forms: Vec<(_, Vec<Pattern>)> = Vec::new();
        for pattern in self.patterns() {
            let client = self.node_of_client(self.simplest(&pattern));
            let node = match pattern.place {
                Place::Node(node, _) => node,
                Place::Host(host, _) => self.hosts[host].node.unwrap_or(client),
                _ => client,
            };
            let faults = self.nodes[node].inventory().map(|inventory| &inventory.faults);
            let form = (pattern.symptom, discriminant(&pattern.place), pattern.is_across_nodes, pattern.kind, faults);
            match forms.iter_mut().find(|(known, _)| *known == form) {
                Some((_, patterns)) => patterns.push(pattern),
                None => forms.push((form, vec![pattern])),
            }
        }
        let mut room = MAX_EXAMPLES.saturating_sub(forms.len());
        let mut examples = Vec::new();
        for (_, mut patterns) in forms {
            let more = if patterns.len() - 1 <= room { patterns.len() - 1 } else { 0 };
            room -= more;
            let mut alike = patterns.split_off(1 + more);
            examples.extend(patterns.into_iter().map(|pattern| self.example(pattern, std::mem::take(&mut alike), api)));
        }
        examples
    }

    /// Only so many of [`Self::examples`] are traced.
    pub const MAX_TRACED: usize = MAX_EXAMPLES;

    /// A pod's test, if there is one, since pods are what people ask about.
    fn simplest(&self, pattern: &Pattern) -> &Test {
        let tests = pattern.tests.iter().map(|&test| &self.tests[test]);
        let simplest = tests.min_by_key(|test| (self.hosts[test.from].role == super::Role::Node, test.kind));
        simplest.expect("a pattern has a test")
    }

    fn example(&self, pattern: Pattern, alike: Vec<Pattern>, api: &NodeState) -> Example {
        let test = self.simplest(&pattern);
        let ping = |address| TargetSpec::Address(Endpoint { address, port: 0 });
        let target = match (&test.probe, test.server()) {
            (Probe::Named { name, port }, _) => TargetSpec::Host { name: name.clone(), port: *port },
            // A firewall that closes the listener's port is not what failed the ping.
            (Probe::Node(server), _) if pattern.symptom == Symptom::Unreachable => ping(server.ip()),
            (&Probe::UnattendedNode(address), _) => ping(address),
            (&Probe::UnattendedPod(address), _) if pattern.symptom != Symptom::Unreachable => ping(address),
            (_, server) => TargetSpec::Address(server.expect("only a name has none").into()),
        };
        let [dns, api_server] = self.well_known(api);
        let (protocol, backends) = match test.kind {
            TestKind::Dns if test.server().is_some_and(|server| dns.cluster_ips.contains(&server)) => {
                (Protocol::Udp, dns.backends)
            }
            TestKind::Dns | TestKind::DnsReplica => (Protocol::Udp, Vec::new()),
            TestKind::ApiServer => (Protocol::Tcp, api_server.backends),
            _ => (Protocol::Tcp, Vec::new()),
        };
        let backends = backends.into_iter().filter(|backend| backend.is_ipv4() == test.source.is_ipv4());
        let backends: Vec<Endpoint> = backends.map(Into::into).collect();

        let node_of = |backend: &Endpoint| {
            let pod = api.api_cache.holder(Kind::Pod, backend.address).and_then(|pod| api.api_cache.pod(pod));
            let node = api.api_cache.holder(Kind::Node, backend.address).map(|node| &*node.name);
            let name = pod.and_then(|pod| pod.node.as_deref()).or(node)?;
            self.nodes.iter().position(|node| node.name == name)
        };
        let client = self.node_of_client(test);
        let servers: BTreeSet<_> =
            self.hosts[test.to].node.into_iter().chain(backends.iter().filter_map(node_of)).collect();
        let servers = servers.into_iter().filter(|&node| node != client && self.nodes[node].inventory().is_some());
        let count = if pattern.symptom == Symptom::Loss { TRIES_FOR_LOSS } else { 1 };
        Example {
            request: WhyRequest {
                backends,
                count,
                ..WhyRequest::new(PodSpec::Address(test.source), Some(target), protocol)
            },
            nodes: [client].into_iter().chain(servers.take(MAX_SERVER_NODES)).collect(),
            pattern,
            alike,
        }
    }

    /// The nodes whose state shows a fault, and whose findings are worth fetching.
    pub fn nodes_to_examine(&self) -> BTreeSet<usize> {
        self.nodes_by_fault().into_values().flat_map(|nodes| nodes.into_iter().take(MAX_EXAMINED_FOR_A_CAUSE)).collect()
    }

    fn nodes_by_fault(&self) -> BTreeMap<&str, Vec<usize>> {
        let mut by_fault = BTreeMap::<_, Vec<_>>::new();
        for (index, node) in self.nodes.iter().enumerate() {
            let faults = node.inventory().into_iter().flat_map(|inventory| &inventory.faults);
            faults.for_each(|fault| by_fault.entry(fault.as_str()).or_default().push(index));
        }
        by_fault
    }

    /// Fills [`Self::problems`]. `examined` has the findings of `doctor`.
    pub fn conclude(&mut self, mut traced: Vec<Traced>, examined: Vec<Finding>, api: &NodeState) {
        traced.sort_by_key(|(_, result)| Reverse(result.as_ref().map(|finding| finding.confidence).ok()));
        let mut problems: Vec<Problem> = Vec::new();
        for (Example { pattern, alike, .. }, result) in traced {
            let position = match result.and_then(|finding| self.weigh(&pattern, finding, api)) {
                // The API may not have the policy, as with a CNI's own kinds. Its enforcer has still shown its intent.
                Ok(finding) if *finding.cause == causes::network_policy::CAUSE => {
                    pattern.tests.iter().for_each(|&test| self.tests[test].is_denied = true);
                    let remark = Some("A NetworkPolicy denies the like on another node.".to_owned());
                    problems.extend((!alike.is_empty()).then(|| Problem { remark, alike, ..Problem::default() }));
                    continue;
                }
                Ok(finding) => self.add_finding(&mut problems, finding),
                Err(remark) => {
                    problems.push(Problem { remark: Some(remark), ..Problem::default() });
                    problems.len() - 1
                }
            };
            problems[position].patterns.push(pattern);
            problems[position].alike.extend(alike);
        }
        for finding in examined.into_iter().filter(|finding| finding.verdict.is_failure()) {
            self.add_finding(&mut problems, finding);
        }
        for (cause, nodes) in self.nodes_by_fault() {
            let has_cause =
                |problem: &&mut Problem| problem.findings.first().is_some_and(|first| first.cause.id == cause);
            match problems.iter_mut().find(has_cause) {
                Some(problem) => problem.nodes.extend(nodes),
                None => problems.push(Problem {
                    remark: Some(format!("The state showed {cause} at first, and did not when it was read again.")),
                    nodes: nodes.into_iter().collect(),
                    ..Problem::default()
                }),
            }
        }
        problems.sort_by_key(|problem| {
            let failed: usize = problem.patterns.iter().chain(&problem.alike).map(|pattern| pattern.tests.len()).sum();
            (
                problem.findings.is_empty(),
                problem.findings.first().map(rank),
                Reverse(problem.nodes.len()),
                Reverse(failed),
            )
        });
        self.problems = problems;
    }

    /// Passes on a finding that explains the pattern, and says why another does not.
    fn weigh(&self, pattern: &Pattern, mut finding: Finding, api: &NodeState) -> Result<Finding, String> {
        let test = self.simplest(pattern);
        let is_unattended = matches!(test.probe, Probe::UnattendedPod(_) | Probe::UnattendedNode(_));
        let is_closed_port = is_unattended && *finding.cause == causes::nothing_listens::CAUSE;
        if finding.verdict == crate::Verdict::Delivered || is_closed_port {
            return Err("It got through when it was traced, so the fault comes and goes.".to_owned());
        }
        if matches!(test.probe, Probe::Listener(_)) && *finding.cause == causes::nothing_listens::CAUSE {
            return Err(
                "It arrives where podpath's listener is not, so something else has that address too.".to_owned()
            );
        }
        let knows_policies = api.api_cache.is_listed(Kind::NetworkPolicy, "");
        if is_unattended && !knows_policies && finding.cause.class == Class::Unexplained {
            return Err(format!(
                "It leaves {} in order, and gets no answer. A NetworkPolicy at the far end may well mean that, and \
                 only the API or `kubectl podpath check` can tell.",
                finding.node
            ));
        }
        if let Some(server) = test.server().filter(|_| test.kind <= TestKind::OtherNode) {
            finding.advice.without_port(server.port());
        }
        Ok(finding)
    }

    /// Returns the place of the problem that has it now.
    fn add_finding(&self, problems: &mut Vec<Problem>, finding: Finding) -> usize {
        // One trace can prove what another only suspects.
        let has_culprit = |problem: &Problem| problem.findings.iter().any(|known| known.culprit == finding.culprit);
        if let Some(position) =
            problems.iter().position(has_culprit).filter(|_| finding.confidence == Confidence::Suspected)
        {
            return position;
        }
        let has_cause = |problem: &Problem| problem.findings.first().is_some_and(|first| first.cause == finding.cause);
        let position = problems.iter().position(has_cause).unwrap_or_else(|| {
            problems.push(Problem::default());
            problems.len() - 1
        });
        let problem = &mut problems[position];
        problem.nodes.extend(self.nodes.iter().position(|node| node.name == finding.node));
        if problem.findings.iter().all(|known| known.fault_key() != finding.fault_key()) {
            problem.findings.push(finding);
        }
        position
    }
}
