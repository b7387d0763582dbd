//! Names that the pod's resolver cannot turn into addresses.

use std::net::SocketAddr;

use podpath_model::{Endpoint, Lookup};

use crate::{Cause, Finding, Verdict, finding::Explanation};

pub const NO_SUCH_NAME: Cause = Cause("dns-no-such-name");
const SERVER_ERROR: Cause = Cause("dns-server-error");

/// Turns the finding of the last query, which was delivered, into that of the lookup.
pub fn refused(query: &mut Finding, name: &str, server: Endpoint, result: &Lookup) {
    let source = &query.source;
    let backend = query.backend.as_deref().and_then(|backend| backend.split(' ').next()?.parse::<SocketAddr>().ok());
    let answered_by = backend.map_or(server.address, |backend| backend.ip());
    let explanation = match result {
        Lookup::Resolved { .. } | Lookup::Undelivered => return,
        Lookup::NoSuchName(tried) => {
            let summary = format!(
                "{source} cannot resolve {name}: its DNS server {server} answers, and has no address for {}.",
                tried.join(", ")
            );
            Explanation::new(Verdict::NoPath, NO_SUCH_NAME, summary).now(
                "Check the name and its namespace. A headless Service has no address while none of its pods is ready.",
            )
        }
        Lookup::Error(code) => Explanation::new(
            Verdict::NoPath,
            SERVER_ERROR,
            format!("{source} cannot resolve {name}: its DNS server {server} answers with {code}."),
        )
        .now("Read the DNS server's log, and check on its node that it can reach the API.")
        .now(format!("podpath why {answered_by}")),
    };
    query.adopt(explanation);
    query.headline = format!("{name} does not resolve");
}
