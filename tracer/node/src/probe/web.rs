//! The TLS handshake and the one GET of a URL.

use std::{io, sync::Arc, time::Duration};

use podpath_model::{WebCheck, WebFailure, WebStage, spec::WebRequest};
use tokio::{
    io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt},
    net::TcpStream,
    time::{Instant, sleep, timeout, timeout_at},
};
use tokio_rustls::rustls;

use super::{tcp_info::TcpInfo, tls::Peer};

/// No more of a response is read.
const MAX_RESPONSE_BYTES: usize = 64 << 10;
const MAX_HEADERS: usize = 128;
/// A body of no stated length may be a stream, so a pause of this long ends it.
const STREAM_PAUSE: Duration = Duration::from_millis(200);
/// Linux can hold an acknowledgement back for this long.
const DELAYED_ACK: Duration = Duration::from_millis(50);

const SILENCE: WebFailure = WebFailure::Silence { was_acknowledged: false };

/// `limit` is the time for each stage.
pub async fn get(stream: &mut TcpStream, request: &WebRequest, limit: Duration) -> io::Result<WebCheck> {
    let mut exchange =
        Exchange { request, limit, stage: WebStage::Tls, peer: Arc::default(), check: WebCheck::default() };
    let result = if request.is_tls { exchange.over_tls(stream).await } else { exchange.http(stream).await };
    let mut failure = result.err();
    if let Some(WebFailure::Silence { was_acknowledged }) = &mut failure {
        let info = TcpInfo::of(stream)?;
        *was_acknowledged = info.is_acknowledged();
        // The ACK of a FIN has the server's sequence number, which tells the trace whether it has sent more than came.
        let _ = stream.shutdown().await;
        sleep(info.patience() + DELAYED_ACK).await;
    }
    Ok(WebCheck { failure: failure.map(|failure| (exchange.stage, failure)), ..exchange.check })
}

struct Exchange<'a> {
    request: &'a WebRequest,
    limit: Duration,
    stage: WebStage,
    peer: Arc<Peer>,
    check: WebCheck,
}

impl Exchange<'_> {
    async fn over_tls(&mut self, stream: &mut TcpStream) -> Result<(), WebFailure> {
        let started = Instant::now();
        let connected = timeout(self.limit, self.peer.connect(stream, &self.request.host)).await;
        self.check.certificate = self.peer.certificate();
        let mut stream = connected.map_err(|_| SILENCE)?.map_err(|error| self.failure(&error))?;
        self.check.tls_time = Some(started.elapsed());
        match self.peer.flaw(&self.request.host) {
            Some(flaw) => Err(flaw),
            None => self.http(&mut stream).await,
        }
    }

    async fn http(&mut self, stream: &mut (impl AsyncRead + AsyncWrite + Unpin)) -> Result<(), WebFailure> {
        self.stage = WebStage::Response;
        let WebRequest { authority, path, .. } = self.request;
        let request = format!(
            "GET {path} HTTP/1.1\r\nHost: {authority}\r\nUser-Agent: podpath\r\nAccept: */*\r\nConnection: close\r\n\r\n"
        );
        let sent = Instant::now();
        let send = async { stream.write_all(request.as_bytes()).await.and(stream.flush().await) };
        timeout(self.limit, send).await.map_err(|_| SILENCE)?.map_err(|error| self.failure(&error))?;

        let mut stream = stream.take(MAX_RESPONSE_BYTES as u64);
        let mut received = Vec::new();
        let head = loop {
            if self.read(&mut stream, &mut received, sent + self.limit).await? == 0 {
                return Err(if stream.limit() == 0 {
                    WebFailure::OtherProtocol
                } else {
                    self.failure(&io::ErrorKind::UnexpectedEof.into())
                });
            }
            self.check.first_byte_time.get_or_insert_with(|| sent.elapsed());
            if let Some(head) = Head::take(&mut received)? {
                break head;
            }
        };
        self.check.status = Some(head.status);
        self.check.is_from_proxy = head.is_from_proxy;

        // The headers fit in a small packet. It is the body that meets a small MTU on the way back.
        self.stage = WebStage::Body;
        let deadline = Instant::now() + self.limit;
        while stream.limit() > 0 && head.body_length.is_none_or(|length| received.len() < length) {
            let pause = if head.body_length.is_some() { self.limit } else { STREAM_PAUSE };
            match self.read(&mut stream, &mut received, Instant::now() + pause).await {
                Ok(1..) if Instant::now() >= deadline => break,
                Ok(1..) => {}
                _ if head.body_length.is_none() => break,
                Ok(0) => return Err(WebFailure::Closed),
                Err(failure) => return Err(failure),
            }
        }
        Ok(())
    }

    async fn read(
        &self,
        stream: &mut (impl AsyncRead + Unpin),
        into: &mut Vec<u8>,
        deadline: Instant,
    ) -> Result<usize, WebFailure> {
        into.reserve(MAX_RESPONSE_BYTES / 4);
        timeout_at(deadline, stream.read_buf(into)).await.map_err(|_| SILENCE)?.map_err(|error| self.failure(&error))
    }

    fn failure(&self, error: &io::Error) -> WebFailure {
        // In TLS 1.3 a server misses the client's certificate only after the client has finished.
        let wants_certificate = self.peer.wants_certificate() && self.stage != WebStage::Body;
        match error.get_ref().and_then(|inner| inner.downcast_ref()) {
            Some(&rustls::Error::AlertReceived(alert)) => {
                WebFailure::TlsDeclined { alert: Some(alert.into()), wants_certificate }
            }
            Some(rustls::Error::InvalidMessage(_)) => WebFailure::OtherProtocol,
            Some(_) => WebFailure::TlsDeclined { alert: None, wants_certificate },
            None if wants_certificate => WebFailure::TlsDeclined { alert: None, wants_certificate },
            None if error.kind() == io::ErrorKind::UnexpectedEof => WebFailure::Closed,
            None if matches!(error.kind(), io::ErrorKind::ConnectionReset | io::ErrorKind::BrokenPipe) => {
                WebFailure::Reset
            }
            None => SILENCE,
        }
    }
}

/// What matters of a response's status line and headers.
#[derive(Debug, PartialEq, Eq)]
struct Head {
    status: u16,
    body_length: Option<usize>,
    is_from_proxy: bool,
}

impl Head {
    /// Takes the head off the start of the bytes, once it is whole. Interim responses are passed over.
    fn take(received: &mut Vec<u8>) -> Result<Option<Self>, WebFailure> {
        loop {
            let mut headers = [httparse::EMPTY_HEADER; MAX_HEADERS];
            let mut response = httparse::Response::new(&mut headers);
            let (length, headers) = match response.parse(received) {
                Ok(httparse::Status::Partial) => return Ok(None),
                Ok(httparse::Status::Complete(length)) => (length, &response.headers[..]),
                // The status counts even if a header is odd.
                Err(_) => (received.len(), &[][..]),
            };
            let status = response.code.ok_or(WebFailure::OtherProtocol)?;
            let header = |name: &str| {
                let found = headers.iter().find(|header| header.name.eq_ignore_ascii_case(name))?;
                str::from_utf8(found.value).ok()
            };
            let is_envoys = header("server").is_some_and(|server| server.ends_with("envoy"));
            let head = Self {
                status,
                body_length: match status {
                    204 | 304 => Some(0),
                    _ => header("content-length").and_then(|length| length.trim().parse().ok()),
                },
                // Envoy adds that header to what it has had from the application.
                is_from_proxy: header("l5d-proxy-error").is_some()
                    || is_envoys && status >= 400 && header("x-envoy-upstream-service-time").is_none(),
            };
            received.drain(..length);
            if !matches!(status, 100 | 102 | 103) {
                return Ok(Some(head));
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn head(text: &str) -> Result<Option<Head>, WebFailure> {
        Head::take(&mut text.as_bytes().to_vec())
    }

    #[test]
    fn a_proxys_own_error_is_told_from_one_that_it_passes_on() {
        let own = "HTTP/1.1 503 Service Unavailable\r\nserver: istio-envoy\r\n";
        let is_from_proxy = |more: &str| head(&format!("{own}{more}\r\n")).unwrap().unwrap().is_from_proxy;
        assert_eq!(["", "X-Envoy-Upstream-Service-Time: 3\r\n"].map(is_from_proxy), [true, false]);
    }

    #[test]
    fn another_protocols_greeting_is_no_response() {
        assert_eq!(head("SSH-2.0-OpenSSH\r\n"), Err(WebFailure::OtherProtocol));
    }

    proptest! {
        #![proptest_config(podpath_model::seeded!())]

        #[test]
        fn a_head_is_found_wherever_it_is_cut(cut in 0..70_usize, length: u16) {
            let text = format!("HTTP/1.1 103 Hints\r\n\r\nHTTP/1.1 200 OK\r\nContent-Length: {length:05}\r\n\r\nbody      ");
            let mut received = text.as_bytes()[..cut].to_vec();
            let early = Head::take(&mut received).unwrap();
            received.extend(&text.as_bytes()[cut..]);
            let found = early.or_else(|| Head::take(&mut received).unwrap());
            prop_assert_eq!(found, Some(Head { status: 200, body_length: Some(length.into()), is_from_proxy: false }));
            prop_assert!(received.starts_with(b"body"));
        }

        #[test]
        fn any_bytes_are_a_head_or_not_yet_or_another_protocol(mut bytes: Vec<u8>) {
            prop_assert!(matches!(Head::take(&mut bytes), Ok(_) | Err(WebFailure::OtherProtocol)));
        }
    }
}
