//! `podpath doctor`.

use anyhow::Result;

use super::{Common, Exit, minutes::Minutes, session::Saving};
use crate::{
    capture,
    trace::{InquiryStep, Record},
};

pub fn run(saving: &Saving, common: &Common) -> Result<Exit> {
    let (output, survey) = (saving.prepare()?, common.local_survey()?);
    let mut minutes = Minutes::new(Minutes::header(&survey, output))?;
    survey
        .inspected_state()
        .records()
        .into_iter()
        .chain([Record::Tick(capture::now())])
        .for_each(|record| minutes.apply(record));
    [InquiryStep::Examination, InquiryStep::Done].into_iter().for_each(|step| minutes.note(step));
    minutes.close(|findings| common.answer_all(findings, Some(&capture::features())))
}
