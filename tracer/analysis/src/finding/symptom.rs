//! What a finding says of a connection that lost no packet, or of one DNS query.

use std::time::Duration;

use podpath_model::{DnsCode, DnsMessage, RecordType};
use serde::Serialize;

use crate::flow::Pause;

#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct DnsQuery {
    pub name: Option<String>,
    #[serde(rename = "type")]
    pub record_type: Option<RecordType>,
    /// `None` if no reply came.
    pub code: Option<DnsCode>,
}

impl DnsQuery {
    pub(crate) fn of(query: &DnsMessage, code: Option<DnsCode>) -> Self {
        Self { name: query.name.clone(), record_type: query.record_type, code }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct IdleTime {
    pub duration: Duration,
    /// It began before the trace did.
    pub is_at_least: bool,
}

impl From<Pause> for IdleTime {
    fn from(pause: Pause) -> Self {
        Self { duration: pause.duration(), is_at_least: pause.began_earlier }
    }
}

#[derive(Clone, Debug)]
pub enum SymptomNote {
    /// New connections between the same ends may have worked since.
    Idle {
        time: IdleTime,
        others_work: bool,
    },
    ResolverStalls,
    QueryReachedServer,
    /// The server is on no traced node.
    OrRepliesAreLost,
    MayNeedNoResponse,
    /// The network's round trip, beside the server's slow response.
    RoundTrip(Duration),
    /// The size of the packet that is sent again and again.
    OnlyLargeStalls(u32),
}

#[derive(Clone, Debug)]
pub enum SymptomTask {
    InspectQueue(super::Device),
    SendKeepAlives(IdleTime),
    FindWhyItDoesNotRead,
    FindWhyItIsSlow,
    AskOneAtATime,
    MeasurePathMtu,
}
