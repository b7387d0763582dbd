//! Tells the failures that any pod's start and end bring with them from those that need mending.

use std::time::Duration;

use podpath_model::{LinkKind, NodeState, PodEvent};

use crate::flow::{self, Failure, FailureKind, Flow, Symptom, SymptomKind};

/// Probes may be refused for this long after a pod has come.
const STARTING: Duration = Duration::from_secs(60);
/// A pod's process ends this much before its namespace does.
pub const STOPPING: Duration = Duration::from_secs(5);
/// Clients may use a gone pod's address for as long as DNS answers are cached.
const ADDRESS_LINGERS: Duration = Duration::from_secs(30);
/// A Service should have stopped picking a pod before it went. It gets this long after that.
const SERVICE_LAGS: Duration = Duration::from_secs(2);
/// podpath learns that a pod has gone up to this much later.
const NEWS_LAGS: Duration = Duration::from_secs(1);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Standing {
    Expected,
    /// It is expected if the pod is gone within [`STOPPING`], or turns out by then to have just come.
    ExpectedIfStopping,
    Real,
}

pub fn standing(state: &NodeState, flow: &Flow) -> Standing {
    let (sent, is_refused_probe, is_cut_off) = match (&flow.failure, flow.symptom()) {
        (Some(failure), _) => {
            (failure.path.first().time, is_from_kubelet(state, flow) && found_no_listener(failure), false)
        }
        (_, Some(Symptom { kind: SymptomKind::Reset(reset), time, .. })) => (*time, false, !reset.is_foreign()),
        (_, Some(symptom)) => (symptom.time, false, false),
        (None, None) => return Standing::Real,
    };
    let server = flow.destination().address;
    // A process that ends refuses probes, and resets the requests that it has not read.
    let may_be_stopping = is_refused_probe || is_cut_off;
    let is_expected = match state.turnover.latest(server) {
        Some((PodEvent::Came, came)) => is_refused_probe && sent.since(came) < STARTING,
        Some((PodEvent::Went, went)) => {
            let is_picked_anew = flow.backend.is_some() && flow.first_seen.since(went) > SERVICE_LAGS;
            went.since(sent) < if may_be_stopping { STOPPING } else { NEWS_LAGS }
                && sent.since(went) < ADDRESS_LINGERS
                && !is_picked_anew
        }
        None => false,
    };
    if is_expected {
        Standing::Expected
    } else if may_be_stopping && (state.pod_at(server).is_some() || is_refused_probe && may_be_new_pod(state, flow)) {
        Standing::ExpectedIfStopping
    } else {
        Standing::Real
    }
}

/// The kubelet can probe a pod before podpath has read its namespace. The reset then comes from a bridge, from a veth
/// that has no address as an uplink would, or from a device that is not known yet either.
fn may_be_new_pod(state: &NodeState, flow: &Flow) -> bool {
    let Some(device) = flow.failure.as_ref().and_then(|failure| failure.answer.as_ref()?.first().device) else {
        return false;
    };
    let has_address = state.node.reachable_addresses().any(|own| state.node.holder_of(own) == Some(device));
    state.node.link(device).is_none_or(|link| link.kind == LinkKind::Bridge || link.peer.is_some() && !has_address)
}

/// Probes come from the node itself, and go straight to the pod.
fn is_from_kubelet(state: &NodeState, flow: &Flow) -> bool {
    flow.backend.is_none() && flow.parties.source.is_none() && state.node.owns(flow.tuple.src.address)
}

fn found_no_listener(failure: &Failure) -> bool {
    let is_reset = failure.answer.as_ref().is_some_and(|answer| answer.first().packet.segment().is_some());
    flow::found_no_tcp_socket(failure.path.last()) || failure.kind == FailureKind::Refused && is_reset
}

#[cfg(test)]
mod tests {
    use podpath_model::*;

    use crate::{flow::Health, testing::*};

    fn set_pods(stage: &mut Stage, pods: &[Pod]) {
        stage.apply(Record::Pods(pods.into()));
    }

    /// A SYN from that address to the pod, which has no listener.
    fn knock(stage: &mut Stage, from: &str) {
        let flow = tuple(Protocol::Tcp, from, &format!("{POD_ADDRESS}:8080"));
        stage.send(syn(flow), false, Some(dropped(Some("NO_SOCKET"), None)));
    }

    fn outcome(stage: &mut Stage) -> (usize, Vec<Health>) {
        stage.wait(7000);
        (stage.cluster.take_news().len(), stage.analysis().flows.iter().map(|flow| flow.health()).collect())
    }

    fn kubelet(stage: &Stage) -> String {
        format!("{}:40000", stage.analysis().state.node.reachable_addresses().next().unwrap())
    }

    fn with_new_pod() -> Stage {
        let mut stage = Stage::new("cart");
        let pods = stage.analysis().state.pods.clone();
        set_pods(&mut stage, &[]);
        stage.wait(100);
        set_pods(&mut stage, &pods);
        stage
    }

    #[test]
    fn only_the_nodes_probes_may_be_refused_and_only_while_the_pod_starts() {
        for (age, is_probe, expected) in [(1000, true, true), (61_000, true, false), (1000, false, false)] {
            let mut stage = with_new_pod();
            stage.wait(age);
            let from = if is_probe { kubelet(&stage) } else { "10.0.2.7:40000".to_owned() };
            knock(&mut stage, &from);
            let wanted = if expected { (0, vec![Health::Expected]) } else { (1, vec![Health::Failing]) };
            assert_eq!(outcome(&mut stage), wanted, "after {age} ms from {from}");
        }
    }

    #[test]
    fn a_refused_probe_is_expected_if_the_pod_then_goes() {
        let mut stage = Stage::new("cart");
        let from = kubelet(&stage);
        knock(&mut stage, &from);
        stage.wait(2000);
        set_pods(&mut stage, &[]);
        assert_eq!(outcome(&mut stage), (0, vec![Health::Expected]));
    }

    #[test]
    fn a_gone_pods_address_is_excused_for_half_a_minute_but_not_a_service_that_still_picks_it() {
        for (since, by_service, is_expected) in [(10_000, false, true), (40_000, false, false), (10_000, true, false)] {
            let mut stage = Stage::new("cart");
            stage.wait(100);
            set_pods(&mut stage, &[]);
            stage.wait(since);
            let to_pod = tuple(Protocol::Tcp, "10.0.2.7:40000", &format!("{POD_ADDRESS}:8080"));
            let original = tuple(Protocol::Tcp, "10.0.2.7:40000", "10.96.0.1:80");
            let conntrack = by_service.then_some(Conntrack { original, reply: to_pod.reversed(), is_reply: false });
            let time = stage.analysis().state.now;
            let drop = event(NODE, UPLINK, dropped(Some("NEIGH_FAILED"), None), syn(to_pod));
            stage.apply(Record::Packet(PacketEvent { time, conntrack, ..drop }.into()));
            assert_eq!(outcome(&mut stage).0 == 0, is_expected, "after {since} ms, by a Service: {by_service}");
        }
    }
}
