//! The keys, and what the words on the screen mean.

use super::{grid, status::Status};
use crate::{
    sheet,
    sheet::{Line, Tone},
};

const KEYS: [(&str, &str); 10] = [
    ("j k, arrows", "move; PgUp, PgDn, g and G go further"),
    ("Enter", "open a group, a flow's path or a hop"),
    ("Esc", "go back, or clear the search"),
    ("Tab, 1 to 5", "go to another tab"),
    ("/", "search; every word must match, and !word must not"),
    ("s", "sort by the next column"),
    ("b", "group by cause, Service or pod, or not at all"),
    ("a", "list every hop of the path"),
    ("?", "this help"),
    ("q, Ctrl-C", "quit"),
];
const LIVE_KEYS: [(&str, &str); 3] = [
    ("Space, p", "pause the table; tracing goes on"),
    ("w", "run `why` for the selected flow: one new connection"),
    ("S", "save the last six minutes as a recording"),
];
const REPLAY_KEYS: [(&str, &str); 5] = [
    ("Space, p", "play or pause"),
    ("Left, Right", "seek 5 seconds; [ and ] a minute, < and > to either end"),
    (", and .", "step to the packets before or after"),
    ("N and n", "go to the finding before or after"),
    ("- and +", "play slower or faster"),
];
const WORDS: [(&str, &str); 5] = [
    ("DROPPED", "a traced kernel discarded it"),
    ("LOST", "it left the node, and nothing came back"),
    ("REFUSED", "a reset or an ICMP error answered it"),
    ("mended", "it failed, and has got through since"),
    ("SETUP", "from the first packet to its answer"),
];

pub fn lines(status: &Status, width: usize) -> Vec<Line> {
    let own: &[_] = if status.position.is_some() { &REPLAY_KEYS } else { &LIVE_KEYS };
    let rows = KEYS.iter().chain(own).chain([&("", "")]).chain(&WORDS);
    let mut lines = grid::columns(
        rows.map(|(key, meaning)| vec![(Tone::Strong, format!("  {key}")), (Tone::Plain, (*meaning).to_owned())])
            .collect(),
    );
    lines.push(Vec::new());
    let notes = sheet::coverage_notes(&status.missing, status.lost_events);
    lines.extend(notes.iter().flat_map(|note| sheet::wrap(note, width)).map(|note| vec![(Tone::Faint, note)]));
    lines
}
