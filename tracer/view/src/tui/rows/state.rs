//! What a row says of its flows in one word.

use podpath_analysis::{Verdict, flow::Health};

use crate::sheet::Tone;

/// From worst to best. A group shows the worst state among its flows.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum State {
    Dropped,
    Lost,
    Refused,
    /// The flow is failing, and its finding is not ready yet.
    Failing,
    Degraded,
    Unknown,
    /// It was failing a while ago, and nothing shows whether it still would.
    Failed,
    Recovered,
    Answered,
    Closed,
    Waiting,
    OneWay,
    Expected,
    Dismissed,
}

/// Rows are ordered by this first, whichever column they are sorted by.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Severity {
    Failing,
    Unknown,
    Past,
    Healthy,
    Harmless,
}

impl State {
    pub fn of(health: Health, verdict: Option<Verdict>) -> Self {
        match (health, verdict) {
            (Health::Failing, Some(Verdict::Dropped)) => Self::Dropped,
            (Health::Failing, Some(Verdict::Lost)) => Self::Lost,
            (Health::Failing, Some(Verdict::Refused)) => Self::Refused,
            (Health::Failing, Some(Verdict::Unknown)) => Self::Unknown,
            (Health::Failing, Some(Verdict::Degraded)) | (Health::Degraded, _) => Self::Degraded,
            (Health::Failing, _) => Self::Failing,
            (Health::Expected, _) => Self::Expected,
            (Health::Recovered, _) => Self::Recovered,
            (_, Some(Verdict::Degraded)) => Self::Degraded,
            (Health::Waiting, _) => Self::Waiting,
            (Health::Answered, _) => Self::Answered,
            (Health::OneWay, _) => Self::OneWay,
            (Health::Closed, _) => Self::Closed,
        }
    }

    pub fn severity(self) -> Severity {
        match self {
            Self::Dropped | Self::Lost | Self::Refused | Self::Failing | Self::Degraded => Severity::Failing,
            Self::Unknown => Severity::Unknown,
            Self::Failed | Self::Recovered => Severity::Past,
            Self::Answered | Self::Closed | Self::Waiting | Self::OneWay => Severity::Healthy,
            Self::Expected | Self::Dismissed => Severity::Harmless,
        }
    }

    pub fn is_failing(self) -> bool {
        self.severity() == Severity::Failing
    }

    /// Whether it has gone wrong, now or earlier.
    pub fn is_troubled(self) -> bool {
        self.severity() < Severity::Healthy || self == Self::Dismissed
    }

    /// Whether the flow is known to work in both directions.
    pub fn is_working(self) -> bool {
        matches!(self, Self::Answered | Self::Closed)
    }

    pub fn label(self) -> &'static str {
        match self {
            Self::Dropped => "DROPPED",
            Self::Lost => "LOST",
            Self::Refused => "REFUSED",
            Self::Failing => "FAILING",
            Self::Unknown => "UNKNOWN",
            Self::Failed => "failed",
            Self::Dismissed => "dismissed",
            Self::Recovered => "recovered",
            Self::Answered => "answered",
            Self::Closed => "closed",
            Self::Waiting => "waiting",
            Self::OneWay => "one-way",
            Self::Expected => "expected",
            Self::Degraded => "DEGRADED",
        }
    }

    pub fn tone(self) -> Tone {
        match self.severity() {
            Severity::Failing => Tone::Bad,
            Severity::Unknown => Tone::Doubtful,
            Severity::Past | Severity::Harmless => Tone::Faint,
            Severity::Healthy if self.is_working() => Tone::Good,
            Severity::Healthy => Tone::Plain,
        }
    }
}
