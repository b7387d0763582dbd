//! Keeps a thousand connections that fail alike from printing a thousand lines.

use std::time::Duration;

use foldhash::HashMap;
use podpath_analysis::{Finding, RepeatKey, Verdict};
use podpath_model::Time;

/// The same finding is printed again after this long, to show that the failure goes on.
const QUIET: Duration = Duration::from_secs(30);

#[derive(Default)]
pub struct Repeats {
    printed: HashMap<RepeatKey, Time>,
    last_sweep: Time,
}

impl Repeats {
    pub fn is_news(&mut self, finding: &Finding, now: Time) -> bool {
        if now.since(self.last_sweep) >= QUIET {
            self.printed.retain(|_, printed| now.since(*printed) < QUIET);
            self.last_sweep = now;
        }
        // Healthy flows are printed only when asked for, and then each one.
        if finding.verdict == Verdict::Delivered {
            return true;
        }

        let printed = self.printed.entry(finding.repeat_key()).or_default();
        let is_news = *printed == Time::default() || now.since(*printed) >= QUIET;
        if is_news {
            *printed = now;
        }
        is_news
    }
}
