//! Loads the stand-in eBPF CNI of `tests/datapath` on a node.

use std::{
    net::Ipv4Addr,
    os::fd::{AsFd, AsRawFd},
};

use anyhow::{Context, Result};
use aya::{
    Ebpf, EbpfLoader,
    programs::{
        CgroupAttachMode, CgroupSockAddr, LinkOrder, SchedClassifier, TcAttachType,
        tc::{TcAttachOptions, qdisc_add_clsact},
    },
};
use nix::{errno::Errno, libc, net::if_::if_nametoindex};
use serde::Deserialize;

static PROGRAMS: &[u8] = aya::include_bytes_aligned!(env!("BPF_PROGRAMS"));

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Datapath {
    tunnel: String,
    pod_device: String,
    peer_node: Ipv4Addr,
    peer_pods: Ipv4Addr,
    /// The pod's device is a netkit pair.
    #[serde(default)]
    is_netkit: bool,
}

impl Datapath {
    /// Attaches the programs in the calling thread's namespace. Like Cilium's, they go last in tcx, or become classic
    /// filters on kernels without it.
    pub fn attach(&self) -> Result<Ebpf> {
        let mut programs = EbpfLoader::new()
            .override_global("PEER_NODE", &self.peer_node.to_bits(), true)
            .override_global("PEER_PODS", &self.peer_pods.to_bits(), true)
            .override_global("TUNNEL_DEVICE", &if_nametoindex(self.tunnel.as_str())?, true)
            .override_global("POD_DEVICE", &if_nametoindex(self.pod_device.as_str())?, true)
            .load(PROGRAMS)?;
        for (name, device) in [("cil_from_lxc", &self.pod_device), ("cil_from_vxlan", &self.tunnel)] {
            let program: &mut SchedClassifier = programs.program_mut(name).context(name)?.try_into()?;
            program.load()?;
            if self.is_netkit && *device == self.pod_device {
                attach_to_netkit_peer(program, device)?;
                continue;
            }
            qdisc_add_clsact(device)?;
            program.attach(device, TcAttachType::Ingress)?;
        }
        Ok(programs)
    }
}

/// aya has no call for this. The program stays until the device goes.
fn attach_to_netkit_peer(program: &SchedClassifier, device: &str) -> Result<()> {
    const BPF_PROG_ATTACH: libc::c_int = 8;
    const BPF_NETKIT_PEER: u32 = 55;
    let request = [if_nametoindex(device)?, program.fd()?.as_fd().as_raw_fd().cast_unsigned(), BPF_NETKIT_PEER];
    // SAFETY: the kernel only reads the request, which is the start of `union bpf_attr`.
    Errno::result(unsafe { libc::syscall(libc::SYS_bpf, BPF_PROG_ATTACH, request.as_ptr(), size_of_val(&request)) })?;
    Ok(())
}

#[derive(Clone, Copy, Debug)]
pub enum Position {
    Classic,
    First,
    Last,
}

impl Position {
    pub fn available() -> Vec<Self> {
        let has_tcx = SchedClassifier::query_tcx("lo", TcAttachType::Ingress).is_ok();
        if has_tcx { vec![Self::Classic, Self::First, Self::Last] } else { vec![Self::Classic] }
    }
}

/// Denies port 5432 in both directions, and ends the chain for every other packet.
pub fn police(device: &str, position: Position) -> Result<Ebpf> {
    let mut programs = Ebpf::load(PROGRAMS)?;
    let program: &mut SchedClassifier = programs.program_mut("cil_from_lxc").context("cil_from_lxc")?.try_into()?;
    program.load()?;
    // This fails if an earlier call has added the qdisc.
    let _ = qdisc_add_clsact(device);
    for direction in [TcAttachType::Ingress, TcAttachType::Egress] {
        let options = match position {
            Position::Classic => TcAttachOptions::Netlink(Default::default()),
            Position::First => TcAttachOptions::TcxOrder(LinkOrder::first()),
            Position::Last => TcAttachOptions::TcxOrder(LinkOrder::last()),
        };
        program.attach_with_options(device, direction, options)?;
    }
    Ok(programs)
}

/// Attaches a socket load balancer. It affects the whole machine, so only a VM may call this.
pub fn balance_sockets() -> Result<Ebpf> {
    let mut programs = Ebpf::load(PROGRAMS)?;
    let program: &mut CgroupSockAddr = programs.program_mut("connect4").context("connect4")?.try_into()?;
    program.load()?;
    program.attach(std::fs::File::open("/sys/fs/cgroup")?, CgroupAttachMode::Single)?;
    Ok(programs)
}
