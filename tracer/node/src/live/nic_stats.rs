//! Notices when an ENA's allowance counters rise.

use std::time::{Duration, Instant};

use foldhash::HashMap;
use podpath_model::{EnaAllowanceRise, IfIndex, LinkKind, Netns};

use crate::{capture, kernel};

const INTERVAL: Duration = Duration::from_secs(1);

#[derive(Default)]
pub struct NicStats {
    last_read: Option<Instant>,
    counters: HashMap<(IfIndex, String), u64>,
}

impl NicStats {
    /// The counters that have risen since they were last read.
    pub fn rises(&mut self, node: &Netns) -> Vec<EnaAllowanceRise> {
        if self.last_read.is_some_and(|last| last.elapsed() < INTERVAL) {
            return Vec::new();
        }
        self.last_read = Some(Instant::now());
        let before = std::mem::take(&mut self.counters);
        let mut rises = Vec::new();
        for link in node.links.iter().filter(|link| link.up && link.kind == LinkKind::Physical) {
            let counters = kernel::allowance_counters(&link.name)
                .inspect_err(|error| log::debug!("cannot read the NIC statistics of {:?}: {error}", link.name));
            for (counter, total) in counters.unwrap_or_default() {
                let key = (link.index, counter.clone());
                if let Some(&earlier) = before.get(&key).filter(|&&earlier| earlier < total) {
                    rises.push(EnaAllowanceRise {
                        time: capture::now(),
                        device: link.index,
                        counter,
                        packets: total - earlier,
                    });
                }
                self.counters.insert(key, total);
            }
        }
        rises
    }
}
