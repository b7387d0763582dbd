//! The order of the rows.

use std::{cmp::Reverse, sync::Arc, time::Duration};

use podpath_analysis::FlowRef;
use podpath_model::Time;

use super::{Flows, Summary, state::Severity};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Order {
    #[default]
    Newest,
    Source,
    Destination,
    Packets,
    Bytes,
    Retransmits,
    ConnectTime,
}

impl Order {
    pub fn next(self) -> Self {
        match self {
            Self::Newest => Self::Source,
            Self::Source => Self::Destination,
            Self::Destination => Self::Packets,
            Self::Packets => Self::Bytes,
            Self::Bytes => Self::Retransmits,
            Self::Retransmits => Self::ConnectTime,
            Self::ConnectTime => Self::Newest,
        }
    }

    pub fn name(self) -> &'static str {
        match self {
            Self::Newest => "age",
            Self::Source => "source",
            Self::Destination => "destination",
            Self::Packets => "packets",
            Self::Bytes => "bytes",
            Self::Retransmits => "retransmits",
            Self::ConnectTime => "connect time",
        }
    }

    pub fn key(self, row: &Summary, flows: &Flows) -> SortKey {
        let value = match self {
            // Rows that go on failing must not change places, and of those that have stopped the latest matters most.
            Self::Newest if row.state.severity() == Severity::Past => SortValue::Moment(Reverse(row.last_seen)),
            Self::Newest => SortValue::Moment(Reverse(row.first_seen)),
            Self::Source => SortValue::Name(flows[&row.lead].labels.source.clone()),
            Self::Destination => SortValue::Name(flows[&row.lead].labels.destination.clone()),
            Self::Packets => SortValue::Count(Reverse(row.totals.packets)),
            Self::Bytes => SortValue::Count(Reverse(row.totals.bytes)),
            Self::Retransmits => SortValue::Count(Reverse(row.totals.retransmits)),
            Self::ConnectTime => SortValue::Time(Reverse(row.connect_time.map(|times| times.p95))),
        };
        SortKey { severity: row.state.severity(), value, lead: Reverse(row.lead) }
    }
}

/// Failing rows come first, then the sorted column decides, and then the newest row comes first.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct SortKey {
    severity: Severity,
    value: SortValue,
    lead: Reverse<FlowRef>,
}

impl SortKey {
    pub fn lead(&self) -> FlowRef {
        self.lead.0
    }
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum SortValue {
    Moment(Reverse<Time>),
    Name(Arc<str>),
    Count(Reverse<u64>),
    Time(Reverse<Option<Duration>>),
}

/// A sorted set that also finds a key's position, and the key at a position, in logarithmic time.
pub type SortedKeys = indexset::BTreeSet<SortKey>;

pub fn sorted_keys() -> SortedKeys {
    // An insertion shifts the rest of its node, and new rows usually go in at the front.
    SortedKeys::with_maximum_node_size(128)
}
