//! Keeps the selection on its flow or group while rows move.

use podpath_analysis::FlowRef;

use super::{
    board::FlowRows,
    listing::{Listing, Row},
};

#[derive(Default)]
pub struct Cursor {
    pub row: usize,
    /// Until the user moves, the top row is selected, so that a new failure shows by itself.
    anchor: Option<Anchor>,
    pending_rows: isize,
}

#[derive(Clone, Copy)]
struct Anchor {
    flow: FlowRef,
    /// If a row of several flows was chosen.
    group: Option<u64>,
}

impl Cursor {
    pub fn step(&mut self, rows: isize) {
        self.pending_rows = self.pending_rows.saturating_add(rows);
    }

    pub fn release(&mut self) {
        self.anchor = None;
    }

    /// `hold` keeps the selection on its flow even if the user has not moved.
    pub fn settle(&mut self, board: &FlowRows, listing: &Listing, hold: bool) -> Option<Row> {
        let rows = std::mem::take(&mut self.pending_rows);
        let found = self.anchor.map_or(Some(0), |anchor| anchor.row(board, listing));
        self.row = found.unwrap_or(self.row).saturating_add_signed(rows).min(listing.rows.len().checked_sub(1)?);
        let row = listing.rows[self.row];
        if rows != 0 || found.is_none() || hold && self.anchor.is_none() {
            self.hold(board, listing, row);
        }
        Some(row)
    }

    pub fn hold(&mut self, board: &FlowRows, listing: &Listing, row: Row) {
        let totals = listing.totals(board, row);
        self.anchor = Some(Anchor {
            flow: totals.place(board),
            group: (totals.flows > 1).then(|| board.groups.slots[row.group as usize].key),
        });
    }
}

impl Anchor {
    fn row(self, board: &FlowRows, listing: &Listing) -> Option<usize> {
        let find = |group, member| listing.rows.iter().position(|&row| row == Row { group, member });
        let of_group = self.group.and_then(|key| find(board.groups.number(key)?, None));
        of_group.or_else(|| {
            let (index, _, entry) = board.entries.get_full(&self.flow)?;
            find(entry.group?, Some(index as u32)).or_else(|| find(entry.group?, None))
        })
    }
}
