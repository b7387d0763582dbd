//! What a server, a proxy or a DNS server has done with a connection that opened.

use std::time::{Duration, SystemTime};

use podpath_analysis::{Address, ApplicationProblem, Finding, Mesh, NamedAddress, Outcome};
use podpath_model::{Certificate, WebCheck, WebFailure, WebStage};

use super::{listed, timing};

fn web(finding: &Finding) -> Option<&WebCheck> {
    finding.tried.as_ref()?.web.as_ref()
}

/// What was sent, or was being read.
pub fn stage(stage: WebStage) -> &'static str {
    match stage {
        WebStage::Tls => "the TLS handshake",
        WebStage::Response => "the request",
        WebStage::Body => "the response's body",
    }
}

/// For a finding's first line.
pub fn failed_stage(finding: &Finding) -> String {
    let failed = web(finding).and_then(|web| web.failure.as_ref());
    failed.map_or("connected, then failed".to_owned(), |(at, _)| format!("connected, then {} failed", stage(*at)))
}

pub fn problem(finding: &Finding, server: &NamedAddress, at: WebStage, problem: ApplicationProblem) -> String {
    let (web, stage) = (web(finding), stage(at));
    let certificate = web.and_then(|web| web.certificate.as_ref());
    let what = match problem {
        ApplicationProblem::Hangs if at == WebStage::Body => "began its response, and then stopped".to_owned(),
        ApplicationProblem::Hangs => format!("accepted the connection, and does not answer {stage}"),
        ApplicationProblem::Slow => match finding.outcome {
            Outcome::SlowResponse(time) => format!("is slow: it takes {} to respond", timing::duration(time)),
            _ => "is slow".to_owned(),
        },
        ApplicationProblem::Resets => format!("reset the connection during {stage}"),
        ApplicationProblem::Closes => format!("closed the connection during {stage}"),
        ApplicationProblem::ErrorStatus => match web.and_then(|web| web.status) {
            Some(status) => format!("answers with HTTP {status}"),
            None => "answers with an error".to_owned(),
        },
        ApplicationProblem::OtherProtocol if at == WebStage::Tls => "answers, but not with TLS".to_owned(),
        ApplicationProblem::OtherProtocol => "answers, but not with HTTP/1.1".to_owned(),
        ApplicationProblem::DeclinesTls => match web.and_then(|web| web.failure.as_ref()) {
            Some((_, WebFailure::TlsDeclined { alert: Some(number), .. })) => {
                format!("ended the TLS handshake with alert {number}{}", alert(*number))
            }
            _ => "speaks TLS in a way that podpath does not".to_owned(),
        },
        ApplicationProblem::WantsClientCertificate => {
            "wants a client certificate, which podpath does not have".to_owned()
        }
        ApplicationProblem::CertificateOutOfDate => match certificate.and_then(expiry) {
            Some(time) if time < finding.wall_time => format!("has a certificate that expired on {}", date(time)),
            _ => "has a certificate that is not valid now, by this node's clock".to_owned(),
        },
        ApplicationProblem::CertificateForOthers => {
            let names = certificate.map(|certificate| listed(certificate.names.iter())).unwrap_or_default();
            format!("has a certificate for {names}, and not for the name in the URL")
        }
    };
    format!("The application at {server} {what}")
}

fn alert(number: u8) -> &'static str {
    match number {
        40 => " (handshake failure)",
        70 => " (protocol version)",
        80 => " (internal error)",
        112 => " (unrecognized name)",
        _ => "",
    }
}

/// `None` also for a date that cannot be written.
pub fn expiry(certificate: &Certificate) -> Option<SystemTime> {
    const YEAR_10000: u64 = 253_402_300_800;
    certificate
        .expires
        .filter(|&seconds| seconds < YEAR_10000)
        .map(|seconds| SystemTime::UNIX_EPOCH + Duration::from_secs(seconds))
}

pub fn date(time: SystemTime) -> String {
    humantime::format_rfc3339_seconds(time).to_string()[..10].to_owned()
}

pub fn proxy_name(mesh: Option<Mesh>) -> &'static str {
    match mesh {
        Some(Mesh::Istio) => "Istio's sidecar",
        Some(Mesh::Linkerd) => "Linkerd's sidecar",
        None => "a local proxy",
    }
}

pub fn redirect(place: &str, address: Option<Address>, mesh: Option<Mesh>, is_inbound: bool) -> String {
    let proxy = proxy_name(mesh);
    match address {
        Some(address) if is_inbound => {
            format!("A rule in the server's pod {place} redirects the connection to {proxy} at {address}")
        }
        Some(address) => format!("A rule in {place} redirects the connection to {proxy} at {address}"),
        None => format!("A rule in {place} may have redirected the connection to {proxy}"),
    }
}

pub fn proxy_ended(web: &WebCheck) -> String {
    match (web.status, &web.failure) {
        (Some(status), _) => format!("The proxy answered with HTTP {status} itself, not the application."),
        (None, failure) => {
            let stage = stage(failure.as_ref().map_or(WebStage::Response, |(at, _)| *at));
            format!("The proxy accepted it, and ended it during {stage}; the application has not answered.")
        }
    }
}

pub fn dns_server(server: Address, replica: Option<&NamedAddress>, code: Option<&str>) -> String {
    let who = match replica {
        Some(replica) if replica.address != server => format!("The replica {replica} of the DNS server {server}"),
        Some(replica) => format!("The DNS server {replica}"),
        None => format!("The DNS server {server}"),
    };
    match code {
        Some("NOERROR" | "NXDOMAIN") => format!("{who} has no address for the name, and another replica has one"),
        Some(code) => format!("{who} answers with {code}"),
        None => format!("{who} got the query, and does not answer"),
    }
}

pub fn dns_upstream(replica: &NamedAddress, address: Option<Address>, code: Option<&str>) -> String {
    let upstream = address.map(|address| format!(" {address}")).unwrap_or_default();
    let result = code.map_or("gets no answer".to_owned(), |code| format!("gets {code}"));
    format!("The upstream{upstream} of the DNS server {replica} fails: a name outside the cluster {result}")
}
