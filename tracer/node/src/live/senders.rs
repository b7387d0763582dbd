//! Names the pod that sent a packet from the node's own namespace, where its address does not tell.

use std::sync::Arc;

use podpath_model::Record;

use crate::{
    capture::Capture,
    kube::{CgroupId, Cgroups},
};

/// Reads the capture's records, in order, with each packet's `sender` filled in.
pub fn read_with_senders(capture: &mut Capture, cgroups: &mut Cgroups, mut sink: impl FnMut(Record)) {
    // Naming a new cgroup reads the disk. That waits until the ring buffer is drained, and so do the records after it.
    let mut waiting = Vec::new();
    capture.read(|record, cgroup| {
        if waiting.is_empty() && cgroup.is_none_or(|id| cgroups.is_cached(id)) {
            sink(with_sender(record, cgroup, cgroups));
        } else {
            waiting.push((record, cgroup));
        }
    });
    for (record, cgroup) in waiting {
        sink(with_sender(record, cgroup, cgroups));
    }
}

fn with_sender(mut record: Record, cgroup: Option<CgroupId>, cgroups: &mut Cgroups) -> Record {
    if let Record::Packet(event) = &mut record
        && let Some(id) = cgroup
    {
        Arc::make_mut(event).sender = cgroups.pod(id);
    }
    record
}
