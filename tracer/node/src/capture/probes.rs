//! Attaches and detaches the programs. Every attachment is a file descriptor, so it ends with the process.

use std::{
    collections::BTreeMap,
    os::fd::{AsFd, AsRawFd, RawFd},
    thread,
};

use aya::{
    Btf, Ebpf,
    maps::{Array, MapData},
    programs::{
        BtfTracePoint, KProbe, LinkOrder, Program, ProgramError, RawTracePoint, SchedClassifier, TcAttachType,
        kprobe::KProbeLink,
        raw_trace_point::RawTracePointLink,
        tc::{SchedClassifierLink, TcAttachOptions},
        tp_btf::BtfTracePointLink,
    },
};
use podpath_ebpf::settings::{MAX_PODS, TC_SLOTS};
use podpath_model::{Coverage, IfIndex, KernelProbe, MissingProbe};

use super::{CaptureError, features, maps};

/// Each tcx attach and detach holds the RTNL lock for an RCU grace period, so only a few devices get one.
const MAX_TC_DEVICES: usize = 16;

#[derive(Clone, Copy)]
enum Site {
    Tracepoint(&'static str),
    /// A BTF tracepoint, whose program can load its arguments' fields directly.
    TypedTracepoint(&'static str),
    Function(&'static str),
}

struct Attachment {
    probe: KernelProbe,
    program: &'static str,
    site: Site,
    /// The site is in a module that a node may not use, such as IPv6, VXLAN or a part of nftables, so it may be absent.
    optional: bool,
}

const fn attachment(probe: KernelProbe, program: &'static str, site: Site, optional: bool) -> Attachment {
    Attachment { probe, program, site, optional }
}

/// Every path needs these, so they are always attached.
const BASIC: [Attachment; 3] = [
    attachment(KernelProbe::Drops, "pp_drop", Site::Tracepoint("kfree_skb"), false),
    attachment(KernelProbe::Devices, "pp_receive", Site::TypedTracepoint("netif_receive_skb"), false),
    attachment(KernelProbe::Devices, "pp_transmit", Site::TypedTracepoint("net_dev_queue"), false),
];

/// These slow every packet of the machine a little, so they are attached only while they are needed.
const DEEP: [Attachment; 16] = [
    attachment(KernelProbe::RouteTables, "pp_table4", Site::Tracepoint("fib_table_lookup"), false),
    attachment(KernelProbe::RouteTables, "pp_table6", Site::Tracepoint("fib6_table_lookup"), true),
    attachment(KernelProbe::RouteRules, "pp_rule4", Site::Function("fib4_rule_action"), false),
    attachment(KernelProbe::RouteRules, "pp_rule6", Site::Function("fib6_rule_action"), true),
    attachment(KernelProbe::Netfilter, "pp_nft_rule", Site::Function("nft_immediate_eval"), true),
    attachment(KernelProbe::Netfilter, "pp_nft_rule", Site::Function("nft_target_eval_xt"), true),
    attachment(KernelProbe::Netfilter, "pp_nft_rule", Site::Function("nft_reject_inet_eval"), true),
    attachment(KernelProbe::Netfilter, "pp_nft_rule", Site::Function("nft_reject_ipv4_eval"), true),
    attachment(KernelProbe::Netfilter, "pp_nft_rule", Site::Function("nft_reject_ipv6_eval"), true),
    attachment(KernelProbe::Netfilter, "pp_nft_rule", Site::Function("nft_lookup_eval"), true),
    attachment(KernelProbe::Netfilter, "pp_nft_rule", Site::Function("nft_nat_eval"), true),
    attachment(KernelProbe::Netfilter, "pp_nft_rule", Site::Function("nft_meta_set_eval"), true),
    // Attached after the rules' probes and detached before them, so that a hook that is seen has its rules seen too.
    attachment(KernelProbe::Netfilter, "pp_hook_leave", Site::Function("nf_hook_slow"), false),
    attachment(KernelProbe::Netfilter, "pp_hook_enter", Site::Function("nf_hook_slow"), false),
    attachment(KernelProbe::Vxlan, "pp_vxlan_xmit", Site::Function("vxlan_xmit"), true),
    attachment(KernelProbe::Vxlan, "pp_vxlan_rcv", Site::Function("vxlan_rcv"), true),
];

#[expect(dead_code, reason = "a link is held only to be dropped, which detaches it")]
enum Link {
    Tracepoint(RawTracePointLink),
    TypedTracepoint(BtfTracePointLink),
    Function(KProbeLink),
    Tc(SchedClassifierLink),
}

/// A device of the node that should get tc programs.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Watched {
    pub index: IfIndex,
    pub name: String,
    pub is_tunnel: bool,
    pub is_ethernet: bool,
}

pub struct Probes {
    programs: Ebpf,
    /// It is large, so it is kept only until the basic probes are attached.
    kernel_types: Option<Btf>,
    tc_slots: Array<MapData, u32>,
    tunnels: maps::Set,
    has_tcx: bool,
    has_kprobes: bool,
    basic: Vec<Link>,
    deep: Vec<Link>,
    devices: BTreeMap<IfIndex, (String, Vec<Link>)>,
    missing: Vec<MissingProbe>,
    /// How many pods' namespaces the programs ignore, because their map is full.
    pub untraced_pods: usize,
}

impl Probes {
    /// Attaches the basic probes. It fails only if none of them can be attached.
    pub fn attach(
        mut programs: Ebpf,
        kernel_types: Btf,
        has_tcx: bool,
        missing: Vec<MissingProbe>,
    ) -> Result<Self, CaptureError> {
        let mut probes = Self {
            kernel_types: Some(kernel_types),
            tc_slots: maps::take(&mut programs, "TC_DEVICES"),
            tunnels: maps::Set::new(&mut programs, "TUNNELS"),
            programs,
            has_tcx,
            has_kprobes: features::has_kprobes(),
            basic: Vec::new(),
            deep: Vec::new(),
            devices: BTreeMap::new(),
            missing,
            untraced_pods: 0,
        };
        probes.load_together(&BASIC, has_tcx);
        let mut failure = None;
        for attachment in &BASIC {
            match probes.try_attach(attachment) {
                Ok(link) => probes.basic.push(link),
                Err(error) => failure = Some(error),
            }
        }
        probes.kernel_types = None;
        if let Some(error) = failure.filter(|_| probes.basic.is_empty()) {
            return Err(error);
        }
        if !probes.has_kprobes {
            for probe in [KernelProbe::RouteRules, KernelProbe::Netfilter, KernelProbe::Vxlan] {
                probes.note_missing(probe, "this kernel has no kprobes".to_owned());
            }
        }
        Ok(probes)
    }

    pub fn coverage(&self) -> Coverage {
        let mut missing = self.missing.clone();
        if self.untraced_pods > 0 {
            let why = format!("in {} pods, because podpath traces at most {MAX_PODS} on a node", self.untraced_pods);
            missing.push(MissingProbe { probe: KernelProbe::Devices, why });
        }
        Coverage { missing, tc_devices: self.devices.values().map(|(name, _)| name.clone()).collect() }
    }

    pub fn set_deep(&mut self, deep: bool) {
        self.deep.drain(..).rev().for_each(drop);
        if deep && self.has_kprobes {
            self.load_together(&DEEP, false);
        }
        for attachment in DEEP.iter().filter(|_| deep) {
            if (self.has_kprobes || matches!(attachment.site, Site::Tracepoint(_)))
                && let Ok(link) = self.try_attach(attachment)
            {
                self.deep.push(link);
            }
        }
    }

    /// Moves the tc programs to these devices. The tracepoints cover any that cannot have them.
    pub fn watch(&mut self, wanted: &[Watched]) {
        self.tunnels.replace(&wanted.iter().filter(|device| device.is_tunnel).map(|device| device.index.0).collect());
        let slot = |index: &IfIndex| index.0 % TC_SLOTS;
        self.devices.retain(|index, (name, _)| {
            let keep = wanted.iter().any(|device| device.index == *index);
            if !keep {
                log::debug!("detaching tc programs from {name:?}, which is gone or no longer selected");
                maps::succeeded(self.tc_slots.set(slot(index), 0, 0));
            }
            keep
        });
        for Watched { index, name, .. } in wanted.iter().filter(|device| device.is_ethernet) {
            if let Some((known_name, _)) = self.devices.get_mut(index) {
                known_name.clone_from(name);
            } else if self.has_tcx
                && self.devices.len() < MAX_TC_DEVICES
                && self.devices.keys().all(|other| slot(other) != slot(index))
                && let Ok(links) = self
                    .attach_tc(name)
                    .inspect_err(|error| log::debug!("cannot attach tc programs to {name:?}: {error}"))
            {
                maps::succeeded(self.tc_slots.set(slot(index), index.0, 0));
                self.devices.insert(*index, (name.clone(), links));
            }
        }
    }

    /// The drop program's descriptor, which stays open as long as the probes exist.
    pub fn drop_program(&self) -> Option<RawFd> {
        Some(self.programs.program("pp_drop")?.fd().ok()?.as_fd().as_raw_fd())
    }

    /// The verifier takes tens of milliseconds for each program, and can check several at once. A program that fails
    /// here is loaded again when it is attached, which reports the error.
    fn load_together(&mut self, attachments: &[Attachment], with_tc: bool) {
        let kernel_types = self.kernel_types.as_ref();
        thread::scope(|scope| {
            for (name, program) in self.programs.programs_mut().filter(|(_, program)| program.fd().is_err()) {
                let site = attachments.iter().find(|attachment| attachment.program == name).map(|found| found.site);
                match (program, site, kernel_types) {
                    (Program::SchedClassifier(program), ..) if with_tc => scope.spawn(|| program.load()),
                    (Program::RawTracePoint(program), Some(_), _) => scope.spawn(|| program.load()),
                    (Program::KProbe(program), Some(_), _) => scope.spawn(|| program.load()),
                    (Program::BtfTracePoint(program), Some(Site::TypedTracepoint(site)), Some(types)) => {
                        scope.spawn(move || program.load(site, types))
                    }
                    _ => continue,
                };
            }
        });
    }

    fn attach_tc(&mut self, device: &str) -> Result<Vec<Link>, ProgramError> {
        log::debug!("attaching tc programs to {}", device.escape_debug());
        let attach = |(program, direction)| {
            let program: &mut SchedClassifier =
                self.programs.program_mut(program).expect("it is built in").try_into()?;
            if program.fd().is_err() {
                program.load()?;
            }
            // It goes first, because other programs may end the chain. A classic filter would outlive podpath.
            let id = program.attach_with_options(device, direction, TcAttachOptions::TcxOrder(LinkOrder::first()))?;
            program.take_link(id).map(Link::Tc)
        };
        [("pp_tc_ingress", TcAttachType::Ingress), ("pp_tc_egress", TcAttachType::Egress)]
            .into_iter()
            .map(attach)
            .collect()
    }

    fn try_attach(&mut self, attachment: &Attachment) -> Result<Link, CaptureError> {
        let (Site::Tracepoint(site) | Site::TypedTracepoint(site) | Site::Function(site)) = attachment.site;
        log::debug!("attaching {} to {site}", attachment.program);
        self.link(attachment).map_err(|error| {
            let site_is_absent = matches!(&error, ProgramError::SyscallError(call) if call.io_error.kind() == std::io::ErrorKind::NotFound);
            let error = CaptureError::from_aya(&error);
            let why = match &error {
                _ if site_is_absent => format!("this kernel has no {site}"),
                CaptureError::Refused(detail) => format!("{site}: {detail}"),
                _ => format!("{site}: not permitted"),
            };
            if !(attachment.optional && site_is_absent) {
                self.note_missing(attachment.probe, why);
            }
            error
        })
    }

    fn link(&mut self, attachment: &Attachment) -> Result<Link, ProgramError> {
        let program = self.programs.program_mut(attachment.program).expect("it is built in");
        let loaded = program.fd().is_ok();
        match attachment.site {
            Site::Tracepoint(name) => {
                let program: &mut RawTracePoint = program.try_into()?;
                if !loaded {
                    program.load()?;
                }
                let id = program.attach(name)?;
                program.take_link(id).map(Link::Tracepoint)
            }
            Site::TypedTracepoint(name) => {
                let program: &mut BtfTracePoint = program.try_into()?;
                if !loaded {
                    program.load(name, self.kernel_types.as_ref().expect("only basic probes are typed"))?;
                }
                let id = program.attach()?;
                program.take_link(id).map(Link::TypedTracepoint)
            }
            Site::Function(name) => {
                let program: &mut KProbe = program.try_into()?;
                if !loaded {
                    program.load()?;
                }
                let id = program.attach(name, 0)?;
                program.take_link(id).map(Link::Function)
            }
        }
    }

    fn note_missing(&mut self, probe: KernelProbe, why: String) {
        if !self.missing.iter().any(|missing| missing.probe == probe) {
            self.missing.push(MissingProbe { probe, why });
        }
    }
}
