//! The keys, what the words on the screen mean, and why probes are missing.

use podpath_model::MissingProbe;
use ratatui::layout::Rect;

use crate::{
    sheet::Tone,
    tui::{
        Screen,
        theme::{span, wrapped},
        widgets::{Column, Grid, Page},
    },
    words,
};

type Glossary = [(&'static str, &'static str)];

const KEYS: &Glossary = &[
    ("j, k, arrows", "Move. PgUp and PgDn move ten rows, g and G go to either end"),
    ("Enter", "Open a group, a flow's path or a hop's evidence"),
    ("Esc", "Go back, or clear the search"),
    ("Tab, 1 to 7", "Go to another tab"),
    ("/", "Search. Every word must match, and !word must not"),
    ("s", "Sort by the next column"),
    ("b", "Group by workload, by Service, by pod, not at all, or by culprit"),
    ("d", "Dismiss a failure that you know of, or bring it back"),
    ("a", "List every hop of the path"),
    ("?", "Show or hide this help"),
    ("q, Ctrl-C", "Quit"),
];
const LIVE_KEYS: &Glossary = &[
    ("Space, p", "Pause or resume the table. Tracing continues"),
    ("w", "Run `why` for the selected flow. This makes one connection"),
    ("S", "Save the last six minutes as a recording"),
];
const REPLAY_KEYS: &Glossary = &[
    ("Space, p", "Play or pause"),
    ("Left, Right", "Seek 5 seconds. [ and ] seek a minute, < and > to either end"),
    (", and .", "Step to the previous or next packets"),
    ("N and n", "Go to the previous or next finding"),
    ("- and +", "Play slower or faster"),
];
const STATES: &Glossary = &[
    ("DROPPED", "The kernel of a traced node dropped the packet"),
    ("LOST", "The packet left the node, and no reply came"),
    ("REFUSED", "The reply was a TCP reset or an ICMP error"),
    ("FAILING", "The flow is failing, and its finding is not ready yet"),
    ("DEGRADED", "The flow gets through, with loss or delay"),
    ("UNKNOWN", "podpath did not see enough to say what happened"),
    ("failed", "The flow failed over 15 seconds ago, and was not tried since"),
    ("recovered", "The flow failed, and it or a later one has got through since"),
    ("expected", "Its pod was starting, or had just gone"),
    ("answered", "Packets have gone in both directions"),
    ("closed", "The connection has ended"),
    ("waiting", "A reply is expected, and is not overdue yet"),
    ("one-way", "No reply came, and none was expected"),
];
const CONFIDENCE: &Glossary = &[
    ("proven", "A probe saw the culprit act on the packet"),
    ("inferred", "The culprit is in the node's state, and explains what was seen"),
    ("suspected", "The culprit fits what was seen, but so could something else"),
];
const COLUMNS: &Glossary = &[
    ("FAIL", "The share of the two workloads' connections that failed"),
    ("FIRST, LAST", "How long ago the row's trouble, or else its traffic, was seen"),
    ("PKTS, BYTES", "Packets and bytes, in both directions"),
    ("RETX", "Retransmits"),
    ("CONNECT", "From the first SYN, query or ping to its reply, at p95"),
    ("TREND", "Packets in the last 24 seconds"),
];
const TERM_WIDTH: usize = 12;

pub fn page(screen: &Screen, area: Rect) -> Page {
    let mut page = Page::new(area);
    let own_keys = if screen.replay.is_some() { REPLAY_KEYS } else { LIVE_KEYS };
    page.heading("Keys");
    page.grid(glossary(&[KEYS, own_keys].concat()));

    add_coverage(&mut page, &screen.status.missing_probes, screen.status.lost_events);
    page.heading("States");
    page.grid(glossary(STATES));
    page.heading("Confidence in a cause");
    page.grid(glossary(CONFIDENCE));
    page.heading("Columns");
    page.grid(glossary(COLUMNS));
    page
}

/// Adds a section on missing probes and lost events, if there are any.
pub fn add_coverage(page: &mut Page, missing_probes: &[MissingProbe], lost_events: u64) {
    let notes = words::coverage_notes(missing_probes, lost_events);
    if !notes.is_empty() {
        page.heading("What podpath could not see");
    }
    for note in notes {
        page.text(wrapped(Tone::Plain, &note, page.text_width()));
    }
}

fn glossary(entries: &Glossary) -> Grid {
    let rows = entries.iter().map(|(term, meaning)| vec![span(Tone::Strong, term), span(Tone::Plain, meaning)]);
    Grid::new([Column::whole("").min_width(TERM_WIDTH), Column::name("")], rows.collect())
}
