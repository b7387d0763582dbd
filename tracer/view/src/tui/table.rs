//! The table of flows.

use std::num::NonZeroU32;

use foldhash::HashSet;
use podpath_analysis::flow::SLOTS;
use podpath_model::Time;
use textwrap::core::display_width;

use super::{
    board::{FlowRows, Grouping, Labels, Order},
    grid,
    listing::{Listing, Row, Totals},
};
use crate::sheet::{Line, Tone};

/// What it takes a pass over all flows to know of a row, and so is worked out only for those in sight.
#[derive(Default)]
struct Makeup {
    activity: [u32; SLOTS],
    /// The different sources, destinations, backends and causes.
    kinds: [HashSet<NonZeroU32>; 4],
    last: [Option<NonZeroU32>; 4],
}

/// More than this many are shown as this many and a plus.
const MAX_KINDS: usize = 999;

pub struct Table<'a> {
    pub board: &'a FlowRows,
    pub listing: &'a Listing,
    /// By each node's own clock.
    pub now: &'a [Time],
}

struct Column {
    title: &'static str,
    /// It is left out on narrower screens.
    from_width: usize,
    order: Option<Order>,
    is_number: bool,
    /// `None` for those that share what the others leave.
    width: Option<usize>,
}

const fn column(
    title: &'static str,
    from_width: usize,
    order: Option<Order>,
    is_number: bool,
    width: Option<usize>,
) -> Column {
    Column { title, from_width, order, is_number, width }
}

const COLUMNS: [Column; 11] = [
    column("STATE", 0, None, false, Some(7)),
    column("FLOWS", 0, None, true, Some(6)),
    column("SOURCE", 0, Some(Order::Source), false, None),
    column("DESTINATION", 0, Some(Order::Destination), false, None),
    column("BACKEND", 100, None, false, None),
    column("PKTS", 70, Some(Order::Packets), true, Some(5)),
    column("BYTES", 116, Some(Order::Bytes), true, Some(6)),
    column("RETX", 108, Some(Order::Retransmissions), true, Some(5)),
    column("SETUP", 116, Some(Order::Handshake), true, Some(6)),
    column("TREND", 78, None, false, Some(SLOTS / 2)),
    column("CAUSE", 0, None, false, None),
];
/// From this width on, the sparkline has every slot.
const ROOMY: usize = 140;

impl Table<'_> {
    /// The heading, and these rows.
    pub fn lines(&self, visible: std::ops::Range<usize>, selected: usize, width: usize) -> Vec<Line> {
        let rows = &self.listing.rows[visible.clone()];
        let is_open = |index: usize| self.listing.rows.get(index + 1).is_some_and(|next| next.member.is_some());
        let cells = rows.iter().zip(self.makeups(rows)).zip(visible.clone());
        let cells: Vec<_> =
            cells.map(|((&row, makeup), index)| self.cells(row, &makeup, is_open(index), width >= ROOMY)).collect();
        let heading = COLUMNS.map(|column| {
            (Tone::Strong, format!("{}{}", column.title, if column.order == Some(self.board.order) { "▾" } else { "" }))
        });
        let widths = self.widths(&cells, width, 1);
        let gap = if self.widths(&cells, width, 2) == widths { "  " } else { " " };
        let line = |cells: &[(Tone, String); 11], is_selected: bool| {
            let shown = cells.iter().zip(&COLUMNS).zip(widths).filter(|(_, width)| *width > 0).map(
                |(((tone, text), column), width)| {
                    let text = if column.is_number { format!("{text:>width$}") } else { grid::fit(text, width) };
                    (*tone, text + gap)
                },
            );
            let line: Line =
                [(Tone::Plain, if is_selected { "> " } else { "  " }.to_owned())].into_iter().chain(shown).collect();
            if is_selected {
                vec![(
                    Tone::Selected,
                    grid::fit(line.iter().map(|(_, text)| &**text).collect::<String>().trim_end(), width),
                )]
            } else {
                line
            }
        };
        [line(&heading, false)]
            .into_iter()
            .chain(cells.iter().zip(visible).map(|(cells, index)| line(cells, index == selected)))
            .collect()
    }

    /// 0 for a column that is left out. The widest of those that share gives way first.
    fn widths(&self, cells: &[[(Tone, String); 11]], total: usize, gap: usize) -> [usize; 11] {
        let mut widths = std::array::from_fn(|index| match COLUMNS[index] {
            Column { from_width, order, .. } if total < from_width && order != Some(self.board.order) => 0,
            Column { title: "FLOWS", .. } if total < ROOMY && cells.iter().all(|cells| cells[index].1.is_empty()) => 0,
            Column { title, width, .. } => {
                let widest = cells.iter().map(|cells| display_width(&cells[index].1)).max().unwrap_or(0);
                widest.max(width.unwrap_or(title.len() + 1))
            }
        });
        let used = |widths: &[usize; 11]| {
            2 + widths.iter().filter(|&&width| width > 0).map(|width| width + gap).sum::<usize>() - gap
        };
        let shared = || (0..COLUMNS.len()).filter(|&index| COLUMNS[index].width.is_none());
        // The cause is worth a few more columns than a name.
        while used(&widths) > total
            && let Some(index) = shared()
                .filter(|&index| widths[index] > 4)
                .max_by_key(|&index| widths[index] + if index == 10 { 0 } else { 4 })
        {
            widths[index] -= 1;
        }
        widths
    }

    fn makeups(&self, rows: &[Row]) -> Vec<Makeup> {
        let mut makeups: Vec<_> = rows.iter().map(|_| Makeup::default()).collect();
        let mut add = |position: usize, index: usize| {
            let (Some((place, entry)), makeup) = (self.board.entries.get_index(index), &mut makeups[position]) else {
                return;
            };
            let activity = entry.details.activity.until(self.now[place.node]);
            makeup.activity.iter_mut().zip(activity).for_each(|(sum, packets)| *sum = sum.saturating_add(packets));
            for ((kinds, last), hash) in makeup.kinds.iter_mut().zip(&mut makeup.last).zip(entry.details.hashes) {
                if std::mem::replace(last, hash) != hash && kinds.len() <= MAX_KINDS {
                    kinds.extend(hash);
                }
            }
        };
        let mut positions = vec![None; self.board.groups.slots.len()];
        for (position, &row) in rows.iter().enumerate() {
            match self.listing.totals(self.board, row) {
                Totals { flows: 1, lead, .. } => add(position, lead as usize),
                _ => positions[row.group as usize] = Some(position as u16),
            }
        }
        for (index, &group) in self.listing.groups_of_entries.iter().enumerate() {
            positions.get(group as usize).into_iter().flatten().for_each(|&position| add(position.into(), index));
        }
        makeups
    }

    fn cells(&self, row: Row, makeup: &Makeup, is_open: bool, is_roomy: bool) -> [(Tone, String); 11] {
        let totals = self.listing.totals(self.board, row);
        let lead = &self.board.entries[totals.lead as usize];
        let Labels { source, destination, backend, cause, .. } = &*lead.details.labels;
        let name = |kind: usize, own: &str, plural: &str| match makeup.kinds[kind].len() {
            ..=1 => own.to_owned(),
            count @ ..=MAX_KINDS => format!("{count} {plural}"),
            _ => format!("{MAX_KINDS}+ {plural}"),
        };
        let (tone, state) = lead.state.label();
        let flows = match (row.member, totals.flows) {
            (Some(_), _) => "│".to_owned(),
            (None, 1) => String::new(),
            (None, flows) => format!("{} {}", grid::number(flows.into()), if is_open { "▾" } else { "▸" }),
        };
        let mut cause = name(3, &cause.map_or("", |cause| cause.0).replace('-', " "), "causes");
        if totals.failing > 0 && totals.failing < totals.flows && self.board.grouping != Grouping::Cause {
            cause = format!("{} of {}: {cause}", totals.failing, totals.flows);
        }
        let plain = |text| (Tone::Plain, text);
        [
            (tone, state.to_owned()),
            plain(flows),
            plain(name(0, source, "sources")),
            plain(name(1, destination, "destinations")),
            plain(name(2, backend, "backends")),
            plain(grid::number(totals.packets)),
            plain(grid::number(totals.bytes)),
            plain(if totals.retransmissions == 0 {
                String::new()
            } else {
                grid::number(totals.retransmissions.into())
            }),
            plain(totals.handshake().map(grid::duration).unwrap_or_default()),
            (
                if lead.state.is_failing() { tone } else { Tone::Faint },
                sparkline(&makeup.activity, if is_roomy { 1 } else { 2 }),
            ),
            (tone, cause),
        ]
    }
}

fn sparkline(activity: &[u32], slots_per_bar: usize) -> String {
    // A taller bar would touch the row above.
    const BARS: [char; 6] = ['▁', '▂', '▃', '▄', '▅', '▆'];
    let sums: Vec<u64> =
        activity.chunks(slots_per_bar).map(|slots| slots.iter().copied().map(u64::from).sum()).collect();
    // A packet or two should not look like a flood.
    let highest = sums.iter().copied().max().unwrap_or(0).max(BARS.len() as u64 * 2);
    sums.iter()
        .map(|&sum| if sum == 0 { ' ' } else { BARS[((sum * BARS.len() as u64).div_ceil(highest) - 1) as usize] })
        .collect()
}
