//! Keeps the selection on its flow or group while rows move.

use std::mem;

use podpath_analysis::FlowRef;

use super::{FlowRows, GroupKey, Row};

#[derive(Default)]
pub struct Cursor {
    position: usize,
    /// `None` until the user moves. The top row is selected until then, so that a new failure shows by itself.
    anchor: Option<Anchor>,
    /// How far the user has moved since the last frame.
    pending_steps: isize,
}

/// What the selection follows.
#[derive(Clone, Copy)]
struct Anchor {
    flow: FlowRef,
    /// Set if the user chose a row of several flows. The selection follows `flow` once that group is gone.
    group: Option<GroupKey>,
}

impl Cursor {
    pub fn position(&self) -> usize {
        self.position
    }

    pub fn step(&mut self, rows: isize) {
        self.pending_steps = self.pending_steps.saturating_add(rows);
    }

    /// Goes back to selecting whichever row is on top.
    pub fn follow_top(&mut self) {
        self.anchor = None;
    }

    pub fn follow(&mut self, rows: &FlowRows, row: Row) {
        self.anchor = rows
            .summary(row)
            .map(|summary| Anchor { flow: summary.lead, group: (summary.flows > 1).then_some(row.group) });
    }

    /// Finds the selected row after the rows have changed. With `stay`, the selection stops following the top row.
    pub fn locate(&mut self, rows: &FlowRows, stay: bool) -> Option<Row> {
        let steps = mem::take(&mut self.pending_steps);
        let found = match self.anchor {
            Some(anchor) => anchor.position(rows),
            None => Some(0),
        };
        let last = rows.row_count().checked_sub(1)?;
        self.position = found.unwrap_or(self.position).saturating_add_signed(steps).min(last);
        let row = rows.row_at(self.position)?;
        if steps != 0 || found.is_none() || (stay && self.anchor.is_none()) {
            self.follow(rows, row);
        }
        Some(row)
    }
}

impl Anchor {
    fn position(self, rows: &FlowRows) -> Option<usize> {
        self.group.and_then(|group| rows.group_position(group)).or_else(|| rows.flow_position(self.flow))
    }
}
