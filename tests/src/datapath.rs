//! Loads the stand-in eBPF CNI of `tests/datapath` on a node.

use std::{
    collections::BTreeMap,
    fs::File,
    net::{IpAddr, Ipv4Addr},
    os::fd::{AsFd, AsRawFd},
    path::Path,
};

use anyhow::{Context, Result, bail};
use aya::{
    Ebpf, EbpfLoader,
    maps::HashMap,
    programs::{
        CgroupAttachMode, CgroupSockAddr, LinkOrder, SchedClassifier, TcAttachType,
        tc::{TcAttachOptions, qdisc_add_clsact},
    },
};
use nix::{errno::Errno, ifaddrs::getifaddrs, libc, net::if_::if_nametoindex};
use serde::Deserialize;

use crate::{
    namespace::Namespace,
    pods::{Pod, Wiring},
};

static PROGRAMS: &[u8] = aya::include_bytes_aligned!(env!("BPF_PROGRAMS"));

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Datapath {
    /// Without one, the routing is native.
    tunnel: Option<String>,
    peer_node: Ipv4Addr,
    peer_pods: Ipv4Addr,
    /// Packets go into pods by `bpf_redirect_peer`, and out of the NIC by `bpf_redirect_neigh`.
    #[serde(default)]
    has_host_routing: bool,
    /// The backend of each ClusterIP. The ports are 80 and 8080.
    #[serde(default)]
    services: BTreeMap<Ipv4Addr, Ipv4Addr>,
}

impl Datapath {
    /// Attaches the programs in the calling thread's namespace. Like Cilium's, they go last in tcx, or become classic
    /// filters on kernels without it. Each pod comes with the name of its namespace.
    pub fn attach(&self, pods: &[(&str, &Pod)]) -> Result<Ebpf> {
        let tunnel_index = self.tunnel.as_deref().map(if_nametoindex).transpose()?.unwrap_or(0);
        let mut programs = EbpfLoader::new()
            .override_global("PEER_NODE", &self.peer_node.to_bits(), true)
            .override_global("PEER_PODS", &self.peer_pods.to_bits(), true)
            .override_global("TUNNEL_DEVICE", &tunnel_index, true)
            .override_global("HAS_HOST_ROUTING", &u32::from(self.has_host_routing), true)
            .override_global("HOST_MAC", &mac_of("cilium_host")?, true)
            .override_global("HOST_PEER_DEVICE", &if_nametoindex("cilium_net")?, true)
            .load(PROGRAMS)?;

        let mut endpoints: HashMap<_, u32, [u8; 16]> = programs.map_mut("ENDPOINTS").context("no map")?.try_into()?;
        for &(netns, pod) in pods {
            let IpAddr::V4(address) = pod.addresses[0] else { bail!("the programs know only IPv4") };
            let index = if_nametoindex(pod.veth.as_str())?.to_ne_bytes();
            let macs = [Namespace(netns).enter(|| mac_of("eth0"))?, mac_of(&pod.veth)?];
            let entry: [u8; 16] = [&index, macs.as_flattened()].concat()[..].try_into()?;
            endpoints.insert(address.to_bits(), entry, 0)?;
        }

        let mut backends: HashMap<_, u32, u32> = programs.map_mut("BACKENDS").context("no map")?.try_into()?;
        for (service, backend) in &self.services {
            backends.insert(service.to_bits(), backend.to_bits(), 0)?;
        }

        let from_pod = load(&mut programs, "cil_from_container")?;
        for (_, pod) in pods {
            match pod.wiring {
                Wiring::Netkit => attach_to_netkit_peer(from_pod, &pod.veth)?,
                _ => attach(from_pod, &pod.veth, TcAttachType::Ingress)?,
            }
        }
        attach(load(&mut programs, "cil_from_host")?, "cilium_host", TcAttachType::Egress)?;
        if let Some(tunnel) = &self.tunnel {
            attach(load(&mut programs, "cil_from_overlay")?, tunnel, TcAttachType::Ingress)?;
        }
        if self.has_host_routing {
            attach(load(&mut programs, "cil_from_netdev")?, "eth0", TcAttachType::Ingress)?;
        }
        Ok(programs)
    }
}

fn mac_of(device: &str) -> Result<[u8; 6]> {
    let mut addresses = getifaddrs()?.filter(|found| found.interface_name == device);
    addresses.find_map(|found| found.address?.as_link_addr()?.addr()).with_context(|| format!("{device} has no MAC"))
}

fn load<'a>(programs: &'a mut Ebpf, name: &'static str) -> Result<&'a mut SchedClassifier> {
    let program: &mut SchedClassifier = programs.program_mut(name).context(name)?.try_into()?;
    program.load()?;
    Ok(program)
}

fn attach(program: &mut SchedClassifier, device: &str, direction: TcAttachType) -> Result<()> {
    qdisc_add_clsact(device)?;
    Ok(program.attach(device, direction).map(drop)?)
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
    let program = load(&mut programs, "cil_from_container")?;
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

/// Attaches a socket load balancer for the processes of a cgroup. Only a VM may name the root cgroup.
pub fn balance_sockets(cgroup: &Path) -> Result<Ebpf> {
    let mut programs = Ebpf::load(PROGRAMS)?;
    let program: &mut CgroupSockAddr = programs.program_mut("cil_sock4_connect").context("no program")?.try_into()?;
    program.load()?;
    program.attach(File::open(cgroup)?, CgroupAttachMode::Single)?;
    Ok(programs)
}
