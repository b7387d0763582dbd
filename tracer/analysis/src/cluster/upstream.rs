//! Follows a DNS server's own query, when a name outside the cluster has failed and the server is on a traced node.

use std::{sync::Arc, time::Duration};

use podpath_model::Protocol;

use super::Cluster;
use crate::{
    Address, Class, Culprit, Finding, LegKind,
    case::Case,
    explain,
    flow::{Direction, Failure, Flow},
};

/// The server's query is this close in time to the finding, which waits for silence.
const WINDOW: Duration = Duration::from_secs(10);

impl Cluster {
    /// If the upstream query has a culprit of its own, that is the finding. Otherwise it names the upstream.
    pub(super) fn with_upstream(&self, node: usize, finding: Arc<Finding>) -> Arc<Finding> {
        self.follow_upstream(node, &finding).map_or(finding, Arc::new)
    }

    fn follow_upstream(&self, node: usize, own: &Finding) -> Option<Finding> {
        let Culprit::DnsUpstream { replica, .. } = &own.culprit else { return None };
        let member = self.members.iter().find(|member| member.analysis.state.hosts(replica.address.ip))?;
        let (state, flows) = (&member.analysis.state, &member.analysis.flows);
        let then = member.offset.own(self.members[node].offset.common(own.time));
        let is_query = |flow: &&Flow| {
            let is_dns = flow.tuple.protocol == Protocol::Udp || matches!(flow.tuple.dst.port, 53 | 853);
            is_dns
                && flow.tuple.src.address == replica.address.ip
                && Some(flow.tuple.src.port) != replica.address.port
                && flow.last_seen + WINDOW > then
                && flow.first_seen < then + WINDOW
        };
        // A server's other upstreams may work, so one that has not answered comes first.
        let is_unanswered = |flow: &Flow| flow.active_failure().is_some() || flow.reply.last_packet.is_none();
        let query = flows
            .iter()
            .filter(is_query)
            .max_by_key(|flow| (is_unanswered(flow), flow.failure.is_some(), std::cmp::Reverse(flow.id)))?;
        let mut finding = own.clone();
        if let Culprit::DnsUpstream { address, .. } = &mut finding.culprit {
            *address = Some(Address::of(query.destination(), query.tuple.protocol));
        }
        if !is_unanswered(query) {
            return Some(finding);
        }
        let failure = query
            .failure
            .clone()
            .or_else(|| Some(Failure::of_silence(Direction::Request, query.request.path.clone()?)))?;
        let upstream = explain::failure(Case::new(state, flows, query, &failure));
        if upstream.cause.class == Class::Root {
            return Some(Finding {
                lookup: finding.lookup,
                tried: finding.tried,
                leg: Some(LegKind::Upstream),
                ..upstream
            });
        }
        finding.ruled_out = upstream.ruled_out;
        Some(finding)
    }
}
