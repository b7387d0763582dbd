//! The hooks of single devices: tc programs where they can be had, and otherwise a packet socket that takes no packet.

use std::{
    collections::{BTreeMap, BTreeSet},
    io,
    os::fd::AsRawFd,
    path::Path,
};

use anyhow::{Result, ensure};
use aya::{
    Ebpf,
    maps::{Array, MapData, ProgramArray},
    programs::{
        LinkOrder, SchedClassifier, SocketFilter, TcAttachType,
        tc::{SchedClassifierLink, TcAttachOptions},
    },
};
use nix::libc;
use podpath_ebpf::settings::{DEVICE_SLOTS, HOOK_SLOTS, device, hooked};
use podpath_model::IfIndex;
use socket2::{Domain, Socket, Type};

use super::{
    maps,
    plan::{Device, HookPlan, MAX_TC_DEVICES},
    pod_ends::PodEndTable,
};

/// Closing one waits for an RCU grace period, though it holds no lock.
const MAX_SOCKETS: usize = 16;
const TC_PROGRAMS: [(&str, TcAttachType); 2] =
    [("pp_tc_ingress", TcAttachType::Ingress), ("pp_tc_egress", TcAttachType::Egress)];

enum Hook {
    Tc { _links: Vec<SchedClassifierLink> },
    Socket(Socket),
}

pub struct DeviceHooks {
    has_tcx: bool,
    plan: HookPlan,
    hooks: BTreeMap<IfIndex, (String, Hook)>,
    /// The devices on which another tc program has gone in front of podpath's.
    contested: BTreeSet<IfIndex>,
    slots: Array<MapData, u32>,
    flags: Array<MapData, u32>,
    tunnels: maps::Set<u32>,
    pod_ends: PodEndTable,
    has_all_pod_ends: bool,
}

impl DeviceHooks {
    pub fn new(programs: &mut Ebpf, has_tcx: bool) -> Self {
        Self {
            has_tcx,
            plan: HookPlan::default(),
            hooks: BTreeMap::new(),
            contested: BTreeSet::new(),
            slots: maps::take(programs, "HOOKED"),
            flags: maps::take(programs, "DEVICES"),
            tunnels: maps::Set::new(programs, "TUNNELS"),
            pod_ends: PodEndTable::new(programs),
            has_all_pod_ends: true,
        }
    }

    pub fn tc_devices(&self) -> Vec<String> {
        self.hooks.values().filter(|(_, hook)| matches!(hook, Hook::Tc { .. })).map(|(name, _)| name.clone()).collect()
    }

    /// Whether they see all that enters the node without the receive tracepoint.
    pub fn cover_receiving(&self) -> bool {
        self.plan.covers_receiving && self.has_all_pod_ends && self.hooks.len() == self.plan.hooked.len()
    }

    /// Whether they need neither tracepoint.
    pub fn cover_sending(&self) -> bool {
        self.plan.covers_sending && self.tc_devices().len() == self.plan.hooked.len()
    }

    /// Takes the hooks off the devices that are no longer in the plan. [`Self::attach`] adds the new ones.
    pub fn set_plan(&mut self, plan: HookPlan) {
        self.tunnels.replace(&plan.tunnels);
        self.has_all_pod_ends = self.pod_ends.replace(&plan.pod_ends);
        let old = std::mem::replace(&mut self.plan, plan);
        for index in old.flags.keys().filter(|index| !self.plan.flags.contains_key(index)) {
            maps::succeeded(self.flags.set(index.0 % DEVICE_SLOTS, 0, 0));
        }
        for (index, flags) in &self.plan.flags {
            maps::succeeded(self.flags.set(index.0 % DEVICE_SLOTS, index.0 << device::BITS | flags, 0));
        }
        let wanted: BTreeSet<_> = self.plan.hooked.iter().map(|device| device.index).collect();
        self.contested.retain(|index| wanted.contains(index));
        for index in Vec::from_iter(self.hooks.keys().copied().filter(|index| !wanted.contains(index))) {
            self.detach(index);
        }
    }

    pub fn attach(&mut self, programs: &mut Ebpf) {
        for device in self.plan.hooked.clone() {
            let slot = device.index.0 % HOOK_SLOTS;
            if let Some((name, _)) = self.hooks.get_mut(&device.index) {
                *name = device.name;
            } else if self.hooks.keys().all(|other| other.0 % HOOK_SLOTS != slot)
                && let Some(hook) = self.best_hook(programs, &device)
            {
                maps::succeeded(self.slots.set(slot, hooked(device.index.0, matches!(hook, Hook::Tc { .. })), 0));
                self.hooks.insert(device.index, (device.name, hook));
            }
        }
    }

    fn best_hook(&self, programs: &mut Ebpf, device: &Device) -> Option<Hook> {
        let failed = |error: &anyhow::Error| log::debug!("cannot hook {:?}: {error:#}", device.name);
        let with_tc = self.tc_devices().len();
        if self.has_tcx
            && device.is_ethernet
            && with_tc < MAX_TC_DEVICES
            && !self.contested.contains(&device.index)
            && let Ok(hook) = attach_tc(programs, &device.name).inspect_err(failed)
        {
            return Some(hook);
        }
        let wants_socket = self.plan.covers_receiving && self.plan.hooked.len() <= with_tc + MAX_SOCKETS;
        wants_socket.then(|| open_socket(programs, device.index).inspect_err(failed).ok())?
    }

    fn detach(&mut self, index: IfIndex) {
        maps::succeeded(self.slots.set(index.0 % HOOK_SLOTS, 0, 0));
        if let Some((name, _)) = self.hooks.remove(&index) {
            log::debug!("taking the hooks off {name:?}");
        }
    }

    /// Drops the hooks that no longer see their device's packets, and returns whether there were any. Without the
    /// tracepoints, nothing in the kernel would notice.
    pub fn drop_broken(&mut self, programs: &Ebpf) -> bool {
        let mut broken = Vec::new();
        for (&index, (name, hook)) in &self.hooks {
            let is_working = match hook {
                Hook::Tc { .. } => {
                    let position = tc_position(programs, name);
                    self.contested.extend((position == Position::Behind).then_some(index));
                    position == Position::First
                }
                // The kernel leaves an error on it when its device goes down or away.
                Hook::Socket(socket) => matches!(socket.take_error(), Ok(None)),
            };
            if !is_working || self.slots.get(&(index.0 % HOOK_SLOTS), 0).is_ok_and(|entry| entry == 0) {
                broken.push(index);
            }
        }
        broken.iter().for_each(|&index| self.detach(index));
        !broken.is_empty()
    }
}

fn attach_tc(programs: &mut Ebpf, device: &str) -> Result<Hook> {
    log::debug!("attaching tc programs to {}", device.escape_debug());
    let attach = |(program, direction)| {
        let program: &mut SchedClassifier = programs.program_mut(program).expect("it is built in").try_into()?;
        if program.fd().is_err() {
            program.load()?;
        }
        // It goes first, because other programs may end the chain. A classic filter would outlive podpath.
        let id = program.attach_with_options(device, direction, TcAttachOptions::TcxOrder(LinkOrder::first()))?;
        Ok(program.take_link(id)?)
    };
    Ok(Hook::Tc { _links: TC_PROGRAMS.into_iter().map(attach).collect::<Result<_>>()? })
}

/// Where podpath's programs are in a device's chains. The worst comes last.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Position {
    /// Only those of other podpaths come before them.
    First,
    Behind,
    Absent,
}

fn tc_position(programs: &Ebpf, device: &str) -> Position {
    let position = |(name, direction)| {
        let own = programs.program(name)?.info().ok()?.id();
        let (_, chain) = SchedClassifier::query_tcx(device, direction).ok()?;
        let ahead = &chain[..chain.iter().position(|program| program.id() == own)?];
        let is_first = ahead.iter().all(|program| program.name_as_str() == Some(name));
        Some(if is_first { Position::First } else { Position::Behind })
    };
    TC_PROGRAMS.map(|program| position(program).unwrap_or(Position::Absent)).into_iter().fold(Position::First, Ord::max)
}

fn socket_filter<'a>(programs: &'a mut Ebpf, name: &str) -> Result<&'a mut SocketFilter> {
    let program: &mut SocketFilter = programs.program_mut(name).expect("it is built in").try_into()?;
    if program.fd().is_err() {
        program.load()?;
    }
    Ok(program)
}

/// The small program that a socket gets, which calls the real one.
fn socket_entry(programs: &mut Ebpf) -> Result<&mut SocketFilter> {
    let called = socket_filter(programs, "pp_socket")?.fd()?.try_clone()?;
    ProgramArray::try_from(programs.map_mut("SOCKET_PROGRAM").expect("it is built in"))?.set(0, &called, 0)?;
    socket_filter(programs, "pp_socket_entry")
}

fn open_socket(programs: &mut Ebpf, device: IfIndex) -> Result<Hook> {
    ensure!(Path::new("/proc/thread-self/net/packet").exists(), "a packet socket would load a kernel module");
    let program = socket_entry(programs)?;
    // Without a protocol it gets nothing until it is bound, and by then it has its filter.
    let socket = Socket::new(Domain::PACKET, Type::DGRAM, None)?;
    program.attach(&socket)?;
    ignore_outgoing(&socket)?;
    bind(&socket, device)?;
    Ok(Hook::Socket(socket))
}

/// The kernel would clone each packet that the device sends.
fn ignore_outgoing(socket: &Socket) -> io::Result<()> {
    let on: libc::c_int = 1;
    // SAFETY: the pointer and the length are those of `on`.
    let status = unsafe {
        let (value, length) = ((&raw const on).cast(), size_of_val(&on) as u32);
        libc::setsockopt(socket.as_raw_fd(), libc::SOL_PACKET, libc::PACKET_IGNORE_OUTGOING, value, length)
    };
    Ok(nix::Error::result(status).map(drop)?)
}

fn bind(socket: &Socket, device: IfIndex) -> io::Result<()> {
    let address = libc::sockaddr_ll {
        sll_family: libc::AF_PACKET as u16,
        sll_protocol: (libc::ETH_P_ALL as u16).to_be(),
        sll_ifindex: device.0.cast_signed(),
        sll_hatype: 0,
        sll_pkttype: 0,
        sll_halen: 0,
        sll_addr: [0; 8],
    };
    // SAFETY: the pointer and the length are those of `address`.
    let status = unsafe { libc::bind(socket.as_raw_fd(), (&raw const address).cast(), size_of_val(&address) as u32) };
    Ok(nix::Error::result(status).map(drop)?)
}
