//! The tabs. A new one is listed here, and is given its pane in `layout`.

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Tab {
    #[default]
    Flows,
    Path,
    Finding,
    Compare,
    Node,
    Time,
    Dns,
}

impl Tab {
    /// In the order of the header and of the number keys.
    pub const ALL: [Self; 7] =
        [Self::Flows, Self::Path, Self::Finding, Self::Compare, Self::Node, Self::Time, Self::Dns];

    pub fn title(self) -> &'static str {
        match self {
            Self::Flows => "Flows",
            Self::Path => "Path",
            Self::Finding => "Finding",
            Self::Compare => "Compare",
            Self::Node => "Node",
            Self::Time => "Time",
            Self::Dns => "DNS",
        }
    }

    /// Whether the tab is about the selected flow alone, so that the selection must not move under the reader.
    pub fn shows_one_flow(self) -> bool {
        matches!(self, Self::Path | Self::Finding | Self::Compare | Self::Time)
    }

    pub fn for_digit(digit: char) -> Option<Self> {
        Self::ALL.get(digit.to_digit(10)?.checked_sub(1)? as usize).copied()
    }

    pub fn index(self) -> usize {
        self as usize
    }

    pub fn next(self) -> Self {
        Self::ALL[(self.index() + 1) % Self::ALL.len()]
    }

    pub fn previous(self) -> Self {
        Self::ALL[(self.index() + Self::ALL.len() - 1) % Self::ALL.len()]
    }
}
