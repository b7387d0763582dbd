//! The table of flows. Only the rows in sight are built.

use podpath_analysis::flow::SLOTS;
use ratatui::{
    buffer::Buffer,
    layout::Rect,
    text::Span,
    widgets::{Sparkline, StatefulWidget, Widget},
};

use crate::{
    sheet::Tone,
    tui::{
        format::{age, duration, number},
        rows::{FlowRows, Grouping, Order, Row, State, Summary},
        theme::{span, style},
        widgets::{Column, Grid, Viewport},
    },
};

pub const HEADER_HEIGHT: u16 = 1;
/// From this width on, the trend has a bar for every slot, and the FLOWS column stays even while it is empty.
const WIDE_SCREEN: u16 = 150;

#[derive(Clone, Copy, PartialEq, Eq)]
enum Field {
    State,
    Flows,
    Share,
    Source,
    Destination,
    Backend,
    Packets,
    Bytes,
    Retransmits,
    ConnectTime,
    FirstSeen,
    LastSeen,
    Trend,
    Cause,
}

impl Field {
    /// From left to right, each with the least width of a screen that has room for it.
    const ALL: [(Self, u16); 14] = [
        (Self::State, 0),
        (Self::Flows, 0),
        (Self::Share, 0),
        (Self::Source, 0),
        (Self::Destination, 0),
        (Self::Backend, 130),
        (Self::Packets, 110),
        (Self::Bytes, 160),
        (Self::Retransmits, 120),
        (Self::ConnectTime, 110),
        (Self::FirstSeen, 100),
        (Self::LastSeen, 70),
        (Self::Trend, 90),
        (Self::Cause, 0),
    ];

    fn sorted_by(order: Order) -> Option<Self> {
        match order {
            Order::Newest => None,
            Order::Source => Some(Self::Source),
            Order::Destination => Some(Self::Destination),
            Order::Packets => Some(Self::Packets),
            Order::Bytes => Some(Self::Bytes),
            Order::Retransmits => Some(Self::Retransmits),
            Order::ConnectTime => Some(Self::ConnectTime),
        }
    }

    fn column(self, is_sorted: bool, trend_width: usize) -> Column {
        let title = |title: &str| if is_sorted { format!("{title}▾") } else { title.to_owned() };
        match self {
            Self::State => Column::whole("STATE").min_width("answered".len()),
            Self::Flows => Column::number("FLOWS"),
            Self::Share => Column::number("FAIL"),
            Self::FirstSeen => Column::number("FIRST"),
            Self::LastSeen => Column::number("LAST"),
            Self::Source => Column::name(title("SOURCE")),
            Self::Destination => Column::name(title("DESTINATION")),
            Self::Backend => Column::name("BACKEND"),
            Self::Packets => Column::number(title("PKTS")),
            Self::Bytes => Column::number(title("BYTES")),
            Self::Retransmits => Column::number(title("RETX")),
            Self::ConnectTime => Column::number(title("CONNECT")),
            Self::Trend => Column::whole("TREND").min_width(trend_width),
            Self::Cause => Column::name("CAUSE").head_start(4),
        }
    }
}

pub struct FlowTable<'a> {
    pub rows: &'a FlowRows,
    /// The position of the selected row.
    pub selected: usize,
}

struct VisibleRow {
    row: Row,
    summary: Summary,
}

impl StatefulWidget for FlowTable<'_> {
    type State = Viewport;

    fn render(self, area: Rect, buffer: &mut Buffer, viewport: &mut Viewport) {
        let positions =
            viewport.reveal(self.selected, self.rows.row_count(), area.height.saturating_sub(HEADER_HEIGHT));
        let visible: Vec<_> = positions.clone().filter_map(|position| self.visible_row(position)).collect();
        let fields = self.fields(&visible, area.width);
        let trend_width = if area.width >= WIDE_SCREEN { SLOTS } else { SLOTS / 2 };
        let sorted = Field::sorted_by(self.rows.order());
        let columns: Vec<_> = fields.iter().map(|&field| field.column(Some(field) == sorted, trend_width)).collect();
        let cells = visible.iter().map(|row| fields.iter().map(|&field| self.cell(field, row)).collect());
        let selected = self.selected.saturating_sub(positions.start);
        let grid = Grid::new(columns, cells.collect()).select(selected);

        let area = viewport.render_scrollbar(HEADER_HEIGHT, area, buffer);
        grid.render(0, area, buffer);
        if let Some(column) = fields.iter().position(|&field| field == Field::Trend) {
            for (index, (row, cell)) in visible.iter().zip(grid.column_area(column, area).rows()).enumerate() {
                self.sparkline(&row.summary, trend_width, index == selected).render(cell, buffer);
            }
        }
    }
}

impl FlowTable<'_> {
    fn visible_row(&self, position: usize) -> Option<VisibleRow> {
        let row = self.rows.row_at(position)?;
        Some(VisibleRow { row, summary: self.rows.summary(row)? })
    }

    /// The columns that a screen of this width has. The sorted column is always among them.
    fn fields(&self, visible: &[VisibleRow], width: u16) -> Vec<Field> {
        let has_groups =
            visible.iter().any(|visible| visible.summary.totals.connections > 1 || visible.row.member.is_some());
        let is_shown = |&(field, from_width): &(Field, u16)| match field {
            Field::Flows => has_groups || width >= WIDE_SCREEN,
            Field::Share => visible.iter().any(|visible| visible.summary.state.is_troubled()) || width >= WIDE_SCREEN,
            _ => width >= from_width || Some(field) == Field::sorted_by(self.rows.order()),
        };
        Field::ALL.into_iter().filter(is_shown).map(|(field, _)| field).collect()
    }

    fn cell(&self, field: Field, VisibleRow { row, summary }: &VisibleRow) -> Span<'static> {
        let labels = self.rows.labels(summary);
        let distinct = summary.distinct;
        let by_workload = row.member.is_none() && !matches!(self.rows.grouping(), Grouping::Pod | Grouping::None);
        let text = match field {
            Field::State => return span(summary.state.tone(), summary.state.label()),
            Field::Cause => return span(summary.state.tone(), self.cause(summary)),
            Field::Flows if row.member.is_some() => return span(Tone::Faint, "│"),
            Field::Flows if summary.totals.connections == 1 => String::new(),
            // A recording has summed these, so there are no flows to list.
            Field::Flows if summary.flows == 1 => format!("{}  ", number(summary.totals.connections)),
            Field::Flows => {
                format!(
                    "{} {}",
                    number(summary.totals.connections),
                    if self.rows.is_open(row.group) { "▾" } else { "▸" }
                )
            }
            Field::Share => {
                let share = self.rows.failing_share(summary).filter(|_| row.member.is_none());
                return span(summary.state.tone(), share.map(|share| format!("{share}%")).unwrap_or_default());
            }
            Field::Source if by_workload => name_or_count(&labels.workloads[0], distinct.workloads[0], "sources"),
            Field::Source => name_or_count(&labels.source, distinct.sources, "sources"),
            Field::Destination if by_workload => {
                name_or_count(&labels.workloads[1], distinct.workloads[1], "destinations")
            }
            Field::Destination => name_or_count(&labels.destination, distinct.destinations, "destinations"),
            Field::FirstSeen => age(self.rows.time.since(summary.first_seen)),
            Field::LastSeen => age(self.rows.time.since(summary.last_seen)),
            Field::Backend => name_or_count(labels.backend.as_deref().unwrap_or(""), distinct.backends, "backends"),
            Field::Packets => number(summary.totals.packets),
            Field::Bytes => number(summary.totals.bytes),
            Field::Retransmits if summary.totals.retransmits == 0 => String::new(),
            Field::Retransmits => number(summary.totals.retransmits),
            Field::ConnectTime => summary.connect_time.map(|times| duration(times.p95)).unwrap_or_default(),
            // The sparkline is drawn over this cell.
            Field::Trend => String::new(),
        };
        span(if summary.state.tone() == Tone::Faint { Tone::Faint } else { Tone::Plain }, text)
    }

    fn cause(&self, summary: &Summary) -> String {
        if summary.state == State::Expected {
            return "pod starting or gone".to_owned();
        }
        let id = self.rows.labels(summary).cause.unwrap_or("");
        let cause = name_or_count(&id.replace('-', " "), summary.distinct.causes, "causes");
        let has_healthy_flows = matches!(self.rows.grouping(), Grouping::Service | Grouping::Pod);
        let is_mixed = has_healthy_flows && summary.failing > 0 && summary.failing < summary.flows;
        if is_mixed { format!("{} of {}: {cause}", summary.failing, summary.totals.connections) } else { cause }
    }

    fn sparkline(&self, summary: &Summary, bars: usize, is_selected: bool) -> Sparkline<'static> {
        /// In eighths of a cell. A taller bar would touch the row above.
        const TALLEST_BAR: u64 = 6;
        /// The scale goes at least this high, so that a packet or two do not look like a flood.
        const MIN_PEAK: u64 = 12;

        let slots = summary.totals.trend.until(self.rows.now());
        let packets: Vec<u64> =
            slots.chunks(SLOTS / bars).map(|slots| slots.iter().copied().map(u64::from).sum()).collect();
        let peak = packets.iter().copied().fold(MIN_PEAK, u64::max);
        let tone = match summary.state.is_failing() {
            _ if is_selected => Tone::Selected,
            true => Tone::Bad,
            false => Tone::Faint,
        };
        // Rounding up keeps a single packet visible.
        let heights = packets.iter().map(|packets| (packets * TALLEST_BAR).div_ceil(peak));
        Sparkline::default().data(heights).max(8).style(style(tone))
    }
}

/// The name that all of a row's flows have, or else how many different ones they have.
fn name_or_count(name: &str, distinct: usize, plural: &str) -> String {
    if distinct > 1 { format!("{} {plural}", number(distinct as u64)) } else { name.to_owned() }
}
