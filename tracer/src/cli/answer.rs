//! Prints findings in the format asked for, and gives the exit status that goes with them.

use std::io::{self, IsTerminal};

use anyhow::{Context, Result};
use podpath_analysis::{Finding, Verdict};
use podpath_model::Feature;
use podpath_view as view;
use ratatui::crossterm::terminal;

use super::{Common, Exit, Format, print};

/// Prose is hard to read in longer lines.
const MAX_WIDTH: u16 = 110;

pub fn width() -> usize {
    io::stdout()
        .is_terminal()
        .then(terminal::size)
        .and_then(Result::ok)
        // A serial console, or a terminal that nobody has sized, reports 0.
        .filter(|&(columns, _)| columns > 0)
        .map_or(MAX_WIDTH, |(columns, _)| columns.min(MAX_WIDTH))
        .into()
}

pub fn exit<'a>(findings: impl Iterator<Item = &'a Finding> + Clone) -> Exit {
    let has = |wanted: fn(Verdict) -> bool| findings.clone().any(|finding| wanted(finding.verdict));
    match (has(Verdict::is_failure), has(|verdict| verdict == Verdict::Unknown)) {
        (true, _) => Exit::Failure,
        (false, true) => Exit::CannotTell,
        (false, false) => Exit::Healthy,
    }
}

impl Common {
    pub(super) fn answer_why(&self, findings: &[Finding], is_list: bool) -> Result<Exit> {
        if is_list {
            return self.answer_all(findings, None);
        }
        let finding = findings.first().context("the pod has no address to ask from")?;
        print(&match self.format {
            Format::Json => view::json::document(finding),
            _ => view::text::page(finding, width(), self.verbose),
        })?;
        Ok(exit([finding].into_iter()))
    }

    pub(super) fn answer_all(&self, findings: &[Finding], kernel: Option<&[Feature]>) -> Result<Exit> {
        print(&match self.format {
            Format::Json => view::json::list(findings, kernel),
            _ => view::text::list(findings, kernel, width(), self.verbose),
        })?;
        Ok(exit(findings.iter()))
    }
}
