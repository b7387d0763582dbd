//! What `why` learns over a connection, beyond whether it opens.

use std::{net::IpAddr, time::Duration};

use serde::Serialize;

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Check {
    /// How many more SYNs the handshake needed.
    SynRepeated(u32),
    Size(SizeCheck),
    Web(WebCheck),
    Dns(DnsAnswer),
}

/// Sizes count from the IP header on.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct SizeCheck {
    /// The largest packet that the client would send.
    pub full: u32,
    pub result: SizeResult,
    /// How packets of a size fared on their way from the server. Set if its node has echoed the test, or else if its
    /// largest packets do not fit the uplink, and a ping's reply has stood in for them.
    pub way_back: Option<(u32, WayBack)>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum SizeResult {
    Passed,
    /// An ICMP error asked for smaller packets, and those passed.
    Discovered {
        mtu: u32,
    },
    Lost {
        size: u32,
        largest_passed: u32,
    },
    /// The peer has closed, or ignores even a small one of the test's packets.
    Untested,
    /// Nothing after the handshake was acknowledged, not even a FIN.
    Stalled,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum WayBack {
    Passed,
    Lost,
    /// The server answers no ping.
    Untested,
    /// The small echo came, and the large one did not.
    EchoLost,
}

/// One GET. It has nothing of the URL's path, or of the response but its status.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct WebCheck {
    pub tls_time: Option<Duration>,
    pub certificate: Option<Certificate>,
    /// From the request.
    pub first_byte_time: Option<Duration>,
    pub status: Option<u16>,
    /// The response's headers show that a mesh's proxy made it, and no application.
    pub is_from_proxy: bool,
    pub failure: Option<(WebStage, WebFailure)>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum WebStage {
    Tls,
    /// From the request to the end of the response's headers.
    Response,
    Body,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum WebFailure {
    /// Nothing more came. `was_acknowledged` says that the peer's kernel has all that was sent.
    Silence {
        was_acknowledged: bool,
    },
    Reset,
    Closed,
    /// What came is not TLS, or not HTTP.
    OtherProtocol,
    /// The server ended the TLS handshake with the alert of this number. `None` if it offers nothing that podpath has.
    TlsDeclined {
        alert: Option<u8>,
        wants_certificate: bool,
    },
    CertificateOutOfDate,
    CertificateForOthers,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Certificate {
    /// The first few of its DNS names.
    pub names: Vec<String>,
    /// In seconds since 1970.
    pub expires: Option<u64>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct DnsAnswer {
    pub name: String,
    pub is_ipv6: bool,
    /// As `dig` spells it.
    pub code: String,
    /// The first, if there is any.
    pub address: Option<IpAddr>,
    pub time: Duration,
    /// Whose fault it is, if this is not an answer that the pod could use.
    pub fault: Option<DnsFault>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum DnsFault {
    Server,
    /// The name is outside the cluster.
    Upstream,
}
