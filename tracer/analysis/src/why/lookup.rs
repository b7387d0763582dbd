//! The answer for a target that was given by name: the lookup's failure, or else the worst of the target and the DNS
//! server's replicas.

use std::sync::Arc;

use podpath_model::{Endpoint, Lookup};

use super::{attempt::Attempt, checks, target, tried};
use crate::{
    Analysis, Basis, Conclusion, Destination, Evidence, Fact, Finding, Outcome, Tried, Verdict,
    case::ProbeCase,
    causes,
    explain::{self, Ends},
};

pub struct NameLookup {
    pub name: String,
    pub server: Endpoint,
    pub result: Lookup,
    /// Those that the pod's programs would have sent too.
    pub queries: Vec<Attempt>,
}

impl NameLookup {
    /// `targets` has the attempts at the name's address, and those at the server's replicas. `service` is what the user
    /// called the target, if that was no DNS name.
    pub fn conclude(
        self,
        targets: &[Vec<&Attempt>],
        conclude: impl Fn(&[&Attempt]) -> Option<Conclusion>,
        service: Option<String>,
        analysis: &Analysis,
    ) -> Option<Conclusion> {
        let is_target = |attempts: &&Vec<&Attempt>| attempts.iter().any(|attempt| attempt.start.is_plain());
        let replicas = targets.iter().find(|attempts| !is_target(attempts)).map_or(&[][..], Vec::as_slice);
        let mut answer = match &self.result {
            Lookup::Resolved { whole_name, address } => {
                let mut connection = conclude(targets.iter().find(is_target)?)?;
                let fact = Fact::Resolved { server: self.server, name: whole_name.clone(), address: *address };
                connection.finding.evidence.insert(0, Evidence { basis: Basis::Observed, fact });
                service.into_iter().for_each(|service| name_service(&mut connection.finding, service));
                let replica = (!replicas.is_empty() && !connection.finding.verdict.is_failure())
                    .then(|| conclude(replicas))
                    .flatten();
                match replica.filter(|replica| replica.finding.verdict.is_failure()) {
                    Some(replica) => self.of_replica(replica, whole_name, replicas, analysis),
                    None => connection,
                }
            }
            _ => self.failure(replicas, analysis)?,
        };
        let tried = Arc::make_mut(answer.finding.tried.get_or_insert_default());
        tried.names = self.queries.iter().filter_map(|query| query.checks.dns.clone()).collect();
        tried.sent = tried::sent(self.queries.iter().chain(targets.iter().flatten().copied()));
        Some(answer)
    }

    /// The name has resolved, and one replica has failed. If that one has answered for the cluster's own name, its
    /// silence about a name outside is its upstream's.
    fn of_replica(
        &self,
        mut replica: Conclusion,
        whole_name: &str,
        attempts: &[&Attempt],
        analysis: &Analysis,
    ) -> Conclusion {
        let to_same = attempts.iter().filter(|attempt| Some(checks::server(attempt)) == replica.finding.backend);
        let control = to_same.filter_map(|attempt| attempt.checks.dns.as_ref()).find(|answer| answer.fault.is_none());
        // That name is `kubernetes.default.svc.DOMAIN`.
        let domain = control.and_then(|control| control.name.splitn(4, '.').nth(3));
        if replica.finding.verdict == Verdict::Lost && domain.is_some_and(|domain| !whole_name.ends_with(domain)) {
            let finding = self.unresolved(replica.finding, &Lookup::UpstreamFails(None), analysis);
            replica = Conclusion { flow: None, finding };
        }
        replica.finding.lookup = Some(self.name.clone());
        replica
    }

    /// The query's path, with the lookup's result as the cause.
    fn unresolved(&self, query: Finding, result: &Lookup, analysis: &Analysis) -> Finding {
        let Finding { source, destination, protocol, backend, hops, tried, .. } = query;
        let case = ProbeCase::Lookup { name: &self.name, server: self.server, replica: backend.as_ref(), result };
        let (ends, diagnosed) = (Ends { source, destination, protocol }, causes::of_probe(&case));
        Finding {
            backend,
            hops,
            tried,
            ..explain::without_packet(&analysis.state, ends, Outcome::NameNotResolved, diagnosed)
        }
    }

    /// From the one query that tells why the name did not resolve.
    fn failure(&self, replicas: &[&Attempt], analysis: &Analysis) -> Option<Conclusion> {
        let queries: Vec<_> = self.queries.iter().collect();
        let queries = target::judged(&queries);
        let last_answered = queries.iter().rposition(|query| query.finding.verdict == Verdict::Delivered);
        let is_unanswered = matches!(self.result, Lookup::Undelivered | Lookup::UpstreamFails(None));
        // Of a query that reached no server, the failure at the first server is the answer.
        let query = queries.get(last_answered.map_or(0, |index| index + usize::from(is_unanswered)))?;
        let mut finding = query.finding.clone();
        // A query that was seen to be dropped has not waited for any upstream.
        let is_explained = matches!(self.result, Lookup::Undelivered)
            || matches!(finding.verdict, Verdict::Dropped | Verdict::Refused);
        if !is_explained {
            finding = self.unresolved(finding, &self.result, analysis);
        }
        finding.lookup = Some(self.name.clone());
        finding.backends.clear();
        let backends = tried::backends(&[replicas, &[query.attempt]].concat(), analysis);
        finding.tried = Some(Arc::new(Tried { backends, ..Tried::default() }));
        Some(Conclusion { flow: query.attempt.flow.filter(|_| is_explained), finding })
    }
}

/// The attempt went to an address that DNS gave for a Service.
fn name_service(finding: &mut Finding, service: String) {
    if let Destination::Address(resolved) = std::mem::replace(&mut finding.destination, Destination::AsTyped(service)) {
        finding.backend.get_or_insert(resolved);
    }
}
