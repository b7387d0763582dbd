//! The state of the screen, and how it catches up with the shared state before each frame.

use std::sync::Arc;

use podpath_analysis::{Cluster, Finding, playback::Position};
use podpath_model::Tuple;

use super::{
    Reply, Request, SharedState, Theme,
    panes::{dns::DnsOverview, node::NodeOverview, path::PathPane, status::Status},
    rows::{Counterpart, Cursor, FlowRows, Row, Summary},
    tab::Tab,
    widgets::Viewport,
};
use crate::sheet::Tone;

pub struct Selected {
    pub row: Row,
    pub summary: Summary,
    /// `None` if the flow has expired during a pause.
    pub tuple: Option<Tuple>,
    /// `None` if the flow expired during a pause before it was selected.
    pub finding: Option<Arc<Finding>>,
    /// A flow to the same destination with the opposite outcome. It is looked for only while the Compare tab is open.
    counterpart: Option<Arc<Finding>>,
}

/// A message that replaces the key hints until the next key is pressed.
pub struct Notice {
    pub tone: Tone,
    pub text: String,
}

pub struct Screen {
    pub(super) theme: Theme,

    // What the user has chosen.
    pub(super) tab: Tab,
    pub(super) shows_help: bool,
    pub(super) is_typing: bool,
    pub(super) is_paused: bool,
    pub(super) cursor: Cursor,
    pub(super) path: PathPane,
    pub(super) table_viewport: Viewport,
    /// For whichever page is open: the help, or a tab that scrolls.
    pub(super) page_viewport: Viewport,

    // The exchange with the thread that feeds the screen.
    pub(super) requests: Vec<Request>,
    pub(super) notice: Option<Notice>,
    pub(super) is_why_running: bool,
    /// What `why` has found. It is shown instead of the selected flow's finding.
    why_finding: Option<Arc<Finding>>,

    // Copies of the shared state, so that a frame is drawn without its lock.
    pub(super) rows: FlowRows,
    pub(super) selected: Option<Selected>,
    pub(super) status: Status,
    pub(super) replay: Option<Position>,
    pub(super) nodes: Vec<NodeOverview>,
    pub(super) dns: Option<DnsOverview>,
    counterpart: Counterpart,
}

impl Screen {
    pub fn new(theme: Theme) -> Self {
        Self {
            theme,
            tab: Tab::default(),
            shows_help: false,
            is_typing: false,
            is_paused: false,
            cursor: Cursor::default(),
            path: PathPane::default(),
            table_viewport: Viewport::default(),
            page_viewport: Viewport::default(),
            requests: Vec::new(),
            notice: None,
            is_why_running: false,
            why_finding: None,
            rows: FlowRows::default(),
            selected: None,
            status: Status::default(),
            replay: None,
            nodes: Vec::new(),
            dns: None,
            counterpart: Counterpart::default(),
        }
    }

    /// Hands over the user's requests, and copies all that the next frame needs.
    pub fn refresh(&mut self, shared: &mut SharedState) {
        shared.requests.append(&mut self.requests);
        for reply in shared.replies.drain(..) {
            self.show_reply(reply);
        }
        self.status = Status::of(&shared.cluster);
        self.replay = shared.position.clone();
        if !self.is_paused {
            self.rows.update(&mut shared.cluster);
        }
        self.selected = self.select(&shared.cluster);
        if self.tab == Tab::Node && (!self.is_paused || self.nodes.is_empty()) {
            self.nodes = shared.cluster.members.iter().map(|member| NodeOverview::of(&member.analysis)).collect();
        }
        if self.tab == Tab::Dns && (!self.is_paused || self.dns.is_none()) {
            self.dns = Some(DnsOverview::of(&shared.cluster));
        }
    }

    fn select(&mut self, cluster: &Cluster) -> Option<Selected> {
        let previous = self.selected.take();
        let row = self.cursor.locate(&self.rows, self.tab.shows_one_flow())?;
        let summary = self.rows.summary(row)?;
        let id = summary.lead;
        let previous = previous.filter(|previous| previous.summary.lead == id);
        if previous.is_none() && self.why_finding.is_none() {
            self.path.reset_selection();
        }
        let finding = match previous.and_then(|previous| previous.finding) {
            Some(finding) if self.is_paused => Some(finding),
            _ => cluster.describe(id),
        };
        let counterpart = if self.tab == Tab::Compare { self.counterpart.find(&self.rows, id) } else { None };
        Some(Selected {
            row,
            summary,
            tuple: cluster.flow(id).map(|flow| flow.tuple),
            finding,
            counterpart: counterpart.and_then(|other| cluster.describe(other)),
        })
    }

    fn show_reply(&mut self, reply: Reply) {
        match reply {
            Reply::Done(text) => self.notify(Tone::Good, text),
            Reply::Failed(text) => {
                self.is_why_running = false;
                self.notify(Tone::Bad, text);
            }
            Reply::Answer(finding) => {
                self.go_to(Tab::Finding);
                self.is_why_running = false;
                self.why_finding = Some(finding);
                self.path.reset_selection();
                self.notify(
                    Tone::Strong,
                    "This is the connection that `why` has just made. Esc goes back to the flows.",
                );
            }
        }
    }

    pub(super) fn notify(&mut self, tone: Tone, text: impl Into<String>) {
        self.notice = Some(Notice { tone, text: text.into() });
    }

    pub(super) fn go_to(&mut self, tab: Tab) {
        if tab.shows_one_flow() && !self.tab.shows_one_flow() && self.replay.is_none() {
            self.requests.push(Request::Follow);
        }
        self.tab = tab;
        self.shows_help = false;
        self.page_viewport = Viewport::default();
        self.path.set_evidence_open(false);
        self.nodes.clear();
        self.dns = None;
        self.counterpart = Counterpart::default();
        if tab == Tab::Flows && self.why_finding.take().is_some() {
            self.path.reset_selection();
        }
    }

    /// The finding that the Compare tab sets beside [`Self::finding`].
    pub(super) fn counterpart(&self) -> Option<Arc<Finding>> {
        let selected = self.selected.as_ref()?;
        let Some(why) = &self.why_finding else { return selected.counterpart.clone() };
        // `why` may have fared differently from the flow that it was run for, for example after a fix.
        let is_opposite = |other: &&Arc<Finding>| {
            other.destination == why.destination && other.verdict.is_failure() != why.verdict.is_failure()
        };
        selected.finding.iter().chain(&selected.counterpart).find(is_opposite).cloned()
    }

    /// The finding that the tabs show.
    pub(super) fn finding(&self) -> Option<Arc<Finding>> {
        self.why_finding.clone().or_else(|| self.selected.as_ref()?.finding.clone())
    }
}
