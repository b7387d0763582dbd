//! `podpath doctor`.

use anyhow::Result;

use super::{Common, Exit};
use crate::{capture, diagnose};

pub fn run(common: &Common) -> Result<Exit> {
    let findings = diagnose::examine(&common.survey()?.inspected_state());
    common.answer_all(&findings, Some(&capture::features()))
}
