//! kube-proxy: what its rules must have, and how they and IPVS turn a Service's traffic away.

use foldhash::HashSet;
use podpath_model::{
    Action, Chain, Condition, Endpoint, Field, FirewallBackend, FirewallRule, FirewallTable, NodeState, ObjectName,
    Pod, Ruleset, Service, ServiceEntry, TableFamily, VirtualService, connection_state,
};

use super::Gap;
use crate::{
    Address, Culprit, Datapath, Diagnosis, Effect, Fact, Mode, NextCheck, Note, Program, RuleOwner, RulePurpose,
    SnatPurpose,
    case::{Case, MatchedRule, NodeCase},
    doctor,
    firewall::{self, CandidateRule, Reach, owner},
    flow::DropKind,
};

const MAX_PODS_TO_CHECK: usize = 3;

/// How the names start of the chains that pick a Service's backend, and of those for its traffic from outside.
const BALANCING_CHAINS: [&str; 2] = ["KUBE-SVC-", "service-"];
const EXTERNAL_CHAINS: [&str; 2] = ["KUBE-EXT-", "external-"];
/// They mark a connection for masquerading.
const MARKING_CHAINS: [&str; 2] = ["KUBE-MARK-MASQ", "mark-for-masquerade"];

/// Why one of kube-proxy's rules turns a packet away.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Refusal {
    NoEndpoints,
    NoLocalEndpoints,
    NoSuchPort,
    /// No Service has the address.
    Unallocated,
    SourceRanges,
}

/// The kubelet also makes chains that begin with `KUBE-`.
pub fn recognise(state: &NodeState) -> Option<Datapath> {
    let is_own = |table: &&FirewallTable| table.name == "kube-proxy" || table.chain("KUBE-SERVICES").is_some();
    let by_rules = || {
        let table = super::node_rules(state)?.tables.iter().find(is_own)?;
        Some(if table.backend == FirewallBackend::Nftables { Mode::Nftables } else { Mode::Iptables })
    };
    let mode = super::devices_named(state, "kube-ipvs").next().map(|_| Mode::Ipvs).or_else(by_rules)?;
    Some(Datapath { program: Program::KubeProxy, mode: Some(mode) })
}

/// In IPVS mode, these chains reject the ports that a Service address does not have, and enforce the source ranges.
const IPVS_PORT_FILTER: &str = "KUBE-IPVS-FILTER";
const IPVS_SOURCE_FILTER: &str = "KUBE-SOURCE-RANGES-FIREWALL";

/// `None` unless it is a rule of kube-proxy's about a Service.
pub fn refusal(rule: &MatchedRule) -> Option<Refusal> {
    let candidate = &rule.candidate;
    if candidate.owner() != Some(RuleOwner::KubeProxy) {
        return None;
    }
    let passed = |name: &str| candidate.chains.iter().any(|chain| chain.name == name);
    let comment = candidate.rule?.1.comment.as_deref().unwrap_or_default();
    // In nftables mode, Services are the elements of verdict maps, each with the Service's name as its comment.
    let is_in_map = candidate.element.is_some_and(|element| element.comment.is_some());
    Some(if passed("KUBE-PROXY-FIREWALL") || passed("firewall-check") {
        Refusal::SourceRanges
    } else if passed(IPVS_PORT_FILTER) || passed("cluster-ips-check") {
        if candidate.rejects() { Refusal::NoSuchPort } else { Refusal::Unallocated }
    } else if comment.ends_with("has no local endpoints") || is_in_map && !candidate.rejects() {
        Refusal::NoLocalEndpoints
    } else if comment.ends_with("has no endpoints") || is_in_map {
        Refusal::NoEndpoints
    } else {
        return None;
    })
}

/// The rule that dropped the packet, if it did so for this reason.
pub fn refused_for<'c, 'a>(case: &'c Case<'a>, reason: Refusal) -> Option<&'c MatchedRule<'a>> {
    case.firewall().rule().filter(|rule| refusal(rule) == Some(reason))
}

/// The rules of IPVS mode test ipsets, which a snapshot may lack. The virtual services tell what those hold.
pub fn fits_ipvs(case: &Case, candidate: &CandidateRule) -> bool {
    let Some(snapshot) = case.node_snapshot().filter(|snapshot| snapshot.virtual_services.value().is_some()) else {
        return true;
    };
    let tuple = case.last().packet.tuple;
    let is_served = || snapshot.virtual_service(tuple.protocol, tuple.dst).is_some();
    match candidate.chains.last().map(|chain| chain.name.as_str()) {
        Some(IPVS_PORT_FILTER) => case.state.is_ipvs_address(tuple.dst.address) && !is_served(),
        Some(IPVS_SOURCE_FILTER) => is_served(),
        _ => true,
    }
}

/// The bit with which kube-proxy asks for masquerading. A flag can change it.
pub fn masquerade_mark(ruleset: &Ruleset) -> u32 {
    const DEFAULT: u32 = 0x4000;
    let chains = ruleset.tables.iter().filter_map(|table| MARKING_CHAINS.iter().find_map(|name| table.chain(name)));
    let mut actions = chains.flat_map(|chain| &chain.rules).flat_map(|rule| &rule.actions);
    actions
        .find_map(|action| if let Action::SetMark { flip, .. } = *action { Some(flip) } else { None })
        .unwrap_or(DEFAULT)
}

/// Whether any Service's rules ask for this kind of masquerading. Other implementations have other means.
pub fn asks_for_masquerade(ruleset: &Ruleset, purpose: SnatPurpose) -> bool {
    let starts: &[&str] = if purpose == SnatPurpose::Hairpin { &["KUBE-SEP-", "endpoint-"] } else { &EXTERNAL_CHAINS };
    let chains = ruleset.tables.iter().flat_map(|table| &table.chains);
    let mut rules =
        chains.filter(|chain| starts.iter().any(|start| chain.name.starts_with(start))).flat_map(|chain| &chain.rules);
    rules.any(|rule| owner::target(rule).is_some_and(|chain| MARKING_CHAINS.contains(&chain)))
}

/// The accepts that are missing among those which get Service traffic past a FORWARD policy of DROP.
pub fn forward_gaps<'a>(ruleset: &Ruleset, table: &'a FirewallTable) -> Vec<Gap<'a>> {
    let Some(chain) = table.chain("KUBE-FORWARD") else { return Vec::new() };
    let needed = [
        (RulePurpose::AcceptServiceTraffic, Field::Mark, masquerade_mark(ruleset)),
        (RulePurpose::AcceptEstablished, Field::ConnectionState, connection_state::ESTABLISHED),
    ];
    let gap = |(purpose, field, bits): (_, _, u32)| {
        let has_bits = Condition::equals(field, &[0; 4], Some(&bits.to_ne_bytes()), true);
        let rule =
            FirewallRule { conditions: vec![has_bits], actions: vec![Action::Accept], ..FirewallRule::default() };
        Gap { owner: RuleOwner::KubeProxy, chain: &chain.name, purpose, rule }
    };
    needed.into_iter().filter(|(_, field, _)| !chain.rules.iter().any(|rule| rule.accepts_by(field))).map(gap).collect()
}

/// An address and port of a Service, with the backends that its chains lead to.
pub struct ServiceRule {
    pub service: Service,
    pub backends: Vec<Endpoint>,
    pub family: TableFamily,
}

/// Those that are meant to be translated. A Service without endpoints has a rule that rejects instead.
pub fn service_rules(ruleset: &Ruleset) -> Vec<ServiceRule> {
    let backend = |action: &Action| match *action {
        Action::Dnat { address, port } => Some(Endpoint { address: address?, port: port? }),
        _ => None,
    };
    let mut rules = Vec::new();
    for table in &ruleset.tables {
        let reach = Reach::of(table);
        for (service, action) in table.service_entries() {
            let chain = action.and_then(firewall::target).and_then(|name| table.chain(name));
            let actions = chain.map_or(Vec::from_iter(action), |chain| reach.actions(chain));
            let backends: Vec<_> = actions.iter().copied().filter_map(backend).collect();
            let is_refused = actions.iter().any(|action| matches!(action, Action::Drop | Action::Reject));
            if !backends.is_empty() || chain.is_some_and(|chain| is_for_service(&chain.name)) && !is_refused {
                rules.push(ServiceRule { service, backends, family: table.family });
            }
        }
    }
    rules
}

fn is_for_service(chain: &str) -> bool {
    BALANCING_CHAINS.iter().chain(&EXTERNAL_CHAINS).any(|start| chain.starts_with(start))
}

/// The chains of a Service whose ClusterIP, or whose NodePort and external addresses, no rule is for any more.
pub fn chains_without_entry(ruleset: &Ruleset) -> Vec<(ObjectName, &Chain)> {
    let is_cluster_ip = |service: &Service| matches!(service.entry, ServiceEntry::ClusterIp(_));
    let entries = ruleset.tables.iter().flat_map(FirewallTable::service_entries);
    let listed: HashSet<_> =
        entries.map(|(service, _)| (is_cluster_ip(&service), service.name, service.port_name)).collect();
    let chains = || ruleset.tables.iter().flat_map(|table| &table.chains).filter(|chain| !chain.rules.is_empty());
    // In a large cluster kube-proxy leaves comments out, and deletes a Service's chains some time after its rules.
    if chains().any(|chain| chain.name.starts_with("KUBE-SEP-") && chain.service_port().is_none()) {
        return Vec::new();
    }
    let mut unlisted = Vec::new();
    for chain in chains().filter(|chain| is_for_service(&chain.name)) {
        let is_internal = BALANCING_CHAINS.iter().any(|start| chain.name.starts_with(start));
        if let Some((name, port_name)) = chain.service_port()
            && !listed.contains(&(is_internal, name.clone(), port_name))
        {
            unlisted.push((name, &**chain));
        }
    }
    unlisted
}

/// The IPVS virtual service that a request was for, if the node dropped it.
pub fn virtual_service<'a>(case: &Case<'a>) -> Option<&'a VirtualService> {
    if case.drop_kind().is_none() || !case.is_request() || case.netns() != case.state.node.id {
        return None;
    }
    let tuple = case.last().packet.tuple;
    case.node_snapshot()?.virtual_service(tuple.protocol, tuple.dst)
}

/// The node turned the packet away because it has no endpoint for the Service. The API may know why.
pub fn without_endpoints(case: &Case) -> Option<Diagnosis> {
    let rejected = Effect::Rejected { place: case.place() };
    if let Some(service) = virtual_service(case)
        && case.drop_kind() == Some(DropKind::Netfilter)
        && service.backends.is_empty()
    {
        let address = Address::of(service.endpoint, service.protocol);
        let culprit = Culprit::IpvsService { protocol: service.protocol, address };
        return Some(Diagnosis::from_state(case.verdict(), culprit).so(rejected).note(Note::IpvsMayBeLocal));
    }
    let rule = refused_for(case, Refusal::NoEndpoints)?;
    let diagnosis = rule.blame(case, Culprit::Service { service: case.flow.asked_for() });
    Some(diagnosis.so(rejected).note(rule.note()).note(case.error_reply()))
}

/// The same rejection, blamed on what the API shows to be behind it.
pub fn blame_instead(rejection: Diagnosis, culprit: Culprit) -> Diagnosis {
    Diagnosis { culprit, notes: Vec::new(), ..rejection }
}

/// A Service loses its endpoints when its pods are cut off, and those may be on this node.
pub fn point_to_cut_off_pods(state: &NodeState, service: &ObjectName, mut diagnosis: Diagnosis) -> Diagnosis {
    let Some(node) = NodeCase::of(state) else { return diagnosis };
    let is_in_namespace = |pod: &&Pod| pod.name.as_ref().is_some_and(|name| name.namespace == service.namespace);
    let has_fault = |pod: &&Pod| !doctor::faults_of_pod(node, pod).is_empty();
    for pod in state.pods.iter().filter(is_in_namespace).filter(has_fault).take(MAX_PODS_TO_CHECK) {
        diagnosis =
            diagnosis.quick_fix(NextCheck::Why { pod: pod.label() }).inferred(Fact::PodHasOwnFault(pod.label()));
    }
    diagnosis
}
