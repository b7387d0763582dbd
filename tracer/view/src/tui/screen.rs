//! What the screen shows, and how it catches up with the desk.

use std::sync::Arc;

use foldhash::HashSet;
use podpath_analysis::{Finding, FlowRef};
use podpath_model::{Time, Tuple};

use super::{
    Reply, Request, SharedState, Theme,
    board::FlowRows,
    compare,
    cursor::Cursor,
    listing::{Listing, Row},
    node,
    path::PathPane,
    status::Status,
};
use crate::sheet::{Line, Tone};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Tab {
    Flows,
    Path,
    Finding,
    Compare,
    Node,
}

pub const TABS: [Tab; 5] = [Tab::Flows, Tab::Path, Tab::Finding, Tab::Compare, Tab::Node];

pub struct Selected {
    pub row: Row,
    pub place: FlowRef,
    /// These two are `None` if the flow has expired during a pause.
    pub tuple: Option<Tuple>,
    pub finding: Option<Arc<Finding>>,
    /// Only while they are being compared.
    pub counterpart: Option<Arc<Finding>>,
}

pub struct Screen {
    pub(super) theme: Theme,
    pub(super) tab: Tab,
    pub(super) is_helping: bool,
    pub(super) is_typing: bool,
    pub(super) is_paused: bool,

    pub(super) open_groups: HashSet<u64>,
    pub(super) cursor: Cursor,
    pub(super) first_visible: usize,
    pub(super) path: PathPane,
    /// Of the tabs that are just text.
    pub(super) scroll: usize,
    /// It takes the place of the keys until the next one is pressed.
    pub(super) notice: Option<(Tone, String)>,
    pub(super) requests: Vec<Request>,
    pub(super) is_asking: bool,
    /// What `why` has said. It stands in for the selected flow's finding.
    pub(super) answer: Option<Arc<Finding>>,
    pub(super) width: usize,

    pub(super) board: FlowRows,
    pub(super) listing: Listing,
    pub(super) selected: Option<Selected>,
    pub(super) status: Status,
    pub(super) node_lines: Vec<Line>,
    /// By each node's own clock.
    pub(super) now: Vec<Time>,
}

impl Screen {
    pub fn new(theme: Theme) -> Self {
        Self {
            theme,
            tab: Tab::Flows,
            is_helping: false,
            is_typing: false,
            is_paused: false,

            open_groups: HashSet::default(),
            cursor: Cursor::default(),
            first_visible: 0,
            path: PathPane::default(),
            scroll: 0,
            notice: None,
            requests: Vec::new(),
            is_asking: false,
            answer: None,
            width: 80,
            board: FlowRows::default(),
            listing: Listing::default(),
            selected: None,
            status: Status::default(),
            node_lines: Vec::new(),
            now: Vec::new(),
        }
    }

    /// Takes all that the next frame needs.
    pub fn refresh(&mut self, desk: &mut SharedState) {
        desk.requests.append(&mut self.requests);
        desk.replies.drain(..).for_each(|reply| self.take(reply));
        self.status = Status::of(desk);
        if !self.is_paused {
            self.board.update(&mut desk.cluster);
            self.now = desk.cluster.members.iter().map(|member| member.analysis.state.now).collect();
        }
        self.listing.rebuild(&self.board, &self.open_groups);
        let (cluster, before) = (&desk.cluster, self.selected.take());
        let row = self.cursor.settle(&self.board, &self.listing, !matches!(self.tab, Tab::Flows | Tab::Node));
        self.selected = row.map(|row| {
            let place = self.listing.totals(&self.board, row).place(&self.board);
            let before = before.filter(|before| before.place == place);
            if before.is_none() {
                self.path.selected = None;
            }
            let kept = before.and_then(|before| before.finding).filter(|_| self.is_paused);
            let counterpart = (self.tab == Tab::Compare)
                .then(|| cluster.describe(compare::counterpart(&self.board, place)?))
                .flatten();
            Selected {
                row,
                place,
                tuple: cluster.flow(place).map(|flow| flow.tuple),
                finding: kept.or_else(|| cluster.describe(place)),
                counterpart,
            }
        });
        if self.tab == Tab::Node && (!self.is_paused || self.node_lines.is_empty()) {
            self.node_lines =
                cluster.members.iter().flat_map(|member| node::lines(&member.analysis, self.width)).collect();
        }
    }

    fn take(&mut self, reply: Reply) {
        self.notice = Some(match reply {
            Reply::Done(text) => (Tone::Good, text),
            Reply::Failed(text) => {
                self.is_asking = false;
                (Tone::Bad, text)
            }
            Reply::Answer(finding) => {
                self.go_to(Tab::Finding);
                (self.answer, self.is_asking, self.path.selected) = (Some(finding), false, None);
                (Tone::Strong, "This is the connection that why has just made. Esc goes back to the flows".to_owned())
            }
        });
    }

    pub(super) fn go_to(&mut self, tab: Tab) {
        (self.tab, self.scroll, self.is_helping, self.path.is_open) = (tab, 0, false, false);
        self.node_lines.clear();
        if tab == Tab::Flows && self.answer.take().is_some() {
            self.path.selected = None;
        }
    }

    pub(super) fn finding(&self) -> Option<Arc<Finding>> {
        self.answer.clone().or_else(|| self.selected.as_ref()?.finding.clone())
    }
}
