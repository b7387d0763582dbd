//! `podpath doctor`.

use anyhow::Result;
use podpath_model::{ProbeStep, Record};
use podpath_node::capture;

use super::{Common, Exit, minutes::ProbeSession, session::Saving};

pub fn run(saving: &Saving, common: &Common) -> Result<Exit> {
    let (output, watcher) = (saving.prepare()?, common.local_watcher()?);
    let mut minutes = ProbeSession::new(ProbeSession::header(&watcher, output))?;
    watcher
        .state_with_snapshot()
        .records()
        .into_iter()
        .chain([Record::Tick(capture::now())])
        .for_each(|record| minutes.apply(record));
    [ProbeStep::Examination, ProbeStep::Done].into_iter().for_each(|step| minutes.note(step));
    minutes.close(|findings| common.answer_all(findings, Some(&capture::features())))
}
