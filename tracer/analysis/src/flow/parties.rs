//! Names a flow's ends.

use podpath_model::{Endpoint, NodeState, ObjectName};

use super::{Direction, Flow, Path};

/// Who the ends are, as far as this node knows. Names are kept after their owners are gone.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Parties {
    pub source: Option<ObjectName>,
    pub service: Option<ObjectName>,
    pub backend: Option<ObjectName>,
}

impl Flow {
    pub(super) fn name_parties(&mut self, state: &NodeState) {
        let (pod, destination) = (|endpoint: Endpoint| state.pod_name(endpoint.address).cloned(), self.destination());
        let Parties { source, service, backend } = &mut self.parties;
        if source.is_none() {
            *source = pod(self.tuple.src);
        }
        if service.is_none() {
            *service = state.service_at(self.tuple.protocol, self.tuple.dst).map(|service| service.name.clone());
        }
        if backend.is_none() {
            *backend = pod(destination);
        }
    }

    /// Names a hostNetwork pod by its socket. A transparent proxy can send from any address, so only the node's count.
    pub(super) fn name_sender(&mut self, direction: Direction, path: &Path, state: &NodeState) {
        let party = if direction == Direction::Request { &mut self.parties.source } else { &mut self.parties.backend };
        if party.is_none()
            && let Some(pod) = &path.first().sender
            && state.node.owns(path.first_tuple().src.address)
        {
            *party = Some(ObjectName::clone(pod));
        }
    }
}
