//! Lists the programs of netkit devices, which aya cannot query.

use std::io;

use foldhash::HashMap;
use nix::libc;
use podpath_model::{IfIndex, Link, LinkKind, TcProgram};

use crate::kernel::error::cannot_read;

const BPF_PROG_QUERY: libc::c_int = 16;
/// These run on what the primary end sends, and on what its peer sends.
const BPF_NETKIT_PRIMARY: u32 = 54;
const BPF_NETKIT_PEER: u32 = 55;
/// The kernel attaches no more in one direction.
const MAX_PROGRAMS: usize = 64;

/// The `query` member of `union bpf_attr`.
#[repr(C)]
#[derive(Default)]
struct Query {
    ifindex: u32,
    attach_type: u32,
    flags: [u32; 2],
    program_ids: u64,
    count: u32,
    padding: u32,
    other_lists: [u64; 3],
    revision: u64,
}

/// The peer's programs see what comes in from the pod, so they count as the device's ingress. The links must be those
/// of the calling thread's namespace.
pub fn netkit_programs(links: &[Link]) -> io::Result<Vec<TcProgram>> {
    let mut attached = Vec::new();
    for link in links.iter().filter(|link| link.kind == LinkKind::Netkit) {
        for (attach_type, on_ingress) in [(BPF_NETKIT_PEER, true), (BPF_NETKIT_PRIMARY, false)] {
            let ids = program_ids(link.index, attach_type).map_err(cannot_read("the netkit programs"))?;
            attached.extend(ids.into_iter().map(|id| (link.index, on_ingress, id)));
        }
    }
    if attached.is_empty() {
        return Ok(Vec::new());
    }
    let loaded = aya::programs::loaded_programs().flatten();
    let names: HashMap<_, _> =
        loaded.map(|program| (program.id(), program.name_as_str().unwrap_or_default().to_owned())).collect();
    let named = |(device, on_ingress, id)| Some(TcProgram { device, on_ingress, name: names.get(&id)?.clone() });
    Ok(attached.into_iter().filter_map(named).collect())
}

fn program_ids(device: IfIndex, attach_type: u32) -> io::Result<Vec<u32>> {
    let mut ids = vec![0; MAX_PROGRAMS];
    let program_ids = ids.as_mut_ptr() as u64;
    let mut query =
        Query { ifindex: device.0, attach_type, program_ids, count: MAX_PROGRAMS as u32, ..Query::default() };
    // SAFETY: the kernel writes only to `query`, and to at most `count` entries of `ids`.
    if unsafe { libc::syscall(libc::SYS_bpf, BPF_PROG_QUERY, &raw mut query, size_of::<Query>()) } == 0 {
        ids.truncate(query.count as usize);
        return Ok(ids);
    }
    let error = io::Error::last_os_error();
    match error.raw_os_error() {
        // It is a pair's peer end, or has just been deleted.
        Some(libc::EACCES | libc::ENODEV) => Ok(Vec::new()),
        _ => Err(error),
    }
}
