//! Attaches and detaches the programs. Every attachment is a file descriptor, so it ends with the process.

use std::{
    os::fd::{AsFd, AsRawFd, RawFd},
    thread,
};

use aya::{
    Btf, Ebpf,
    maps::{Array, MapData},
    programs::{
        BtfTracePoint, KProbe, Program, ProgramError, RawTracePoint, kprobe::KProbeLink,
        raw_trace_point::RawTracePointLink, tp_btf::BtfTracePointLink,
    },
};
use podpath_ebpf::settings::{self, MAX_PODS};
use podpath_model::{Coverage, KernelProbe, MissingProbe, Tier};

use super::{
    CaptureError,
    device_hooks::DeviceHooks,
    features,
    maps::{self, Plain},
    plan::HookPlan,
};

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

const DROPS: Attachment = attachment(KernelProbe::Drops, "pp_drop", Site::Tracepoint("kfree_skb"), false);
/// It fires only where a qdisc has held a packet.
const QUEUES: Attachment = attachment(KernelProbe::Queues, "pp_dequeue", Site::Tracepoint("qdisc_dequeue"), false);
/// These two fire for every device of the machine, so they are attached only while the devices' own hooks are not enough.
const RECEIVE: Attachment =
    attachment(KernelProbe::Devices, "pp_receive", Site::TypedTracepoint("netif_receive_skb"), false);
const TRANSMIT: Attachment =
    attachment(KernelProbe::Devices, "pp_transmit", Site::TypedTracepoint("net_dev_queue"), false);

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
}

pub struct Probes {
    programs: Ebpf,
    /// It is large, so it is kept only until the typed tracepoints' programs are loaded.
    kernel_types: Option<Btf>,
    devices: DeviceHooks,
    tier: Tier,
    tier_map: Array<MapData, Plain<settings::Tier>>,
    /// How often following has resumed.
    epoch: u32,
    is_following_wanted: bool,
    has_kprobes: bool,
    drops: Option<Link>,
    queues: Option<Link>,
    receive: Option<Link>,
    transmit: Option<Link>,
    deep: Vec<Link>,
    missing: Vec<MissingProbe>,
    /// How many pods' namespaces the programs ignore, because their map is full.
    pub untraced_pods: usize,
    /// Whether the kernel has taken each of the programs that are loaded at the start.
    pub has_loaded_all: bool,
}

impl Probes {
    /// Attaches the drop probe and the devices' tracepoints. It fails only if none of them can be attached.
    pub fn attach(
        mut programs: Ebpf,
        kernel_types: Btf,
        has_tcx: bool,
        missing: Vec<MissingProbe>,
    ) -> Result<Self, CaptureError> {
        let mut probes = Self {
            kernel_types: Some(kernel_types),
            devices: DeviceHooks::new(&mut programs, has_tcx),
            tier: Tier::Following,
            tier_map: maps::take(&mut programs, "TIER"),
            epoch: 0,
            is_following_wanted: false,
            programs,
            has_kprobes: features::has_kprobes(),
            drops: None,
            queues: None,
            receive: None,
            transmit: None,
            deep: Vec::new(),
            missing,
            untraced_pods: 0,
            has_loaded_all: false,
        };
        probes.has_loaded_all = probes.load_together(&[DROPS, QUEUES, RECEIVE, TRANSMIT], has_tcx);
        match [DROPS, RECEIVE, TRANSMIT].map(|attachment| probes.try_attach(&attachment)) {
            [Err(_), Err(_), Err(error)] => return Err(error),
            links => [probes.drops, probes.receive, probes.transmit] = links.map(Result::ok),
        }
        probes.queues = probes.try_attach(&QUEUES).ok();
        probes.kernel_types = None;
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
        Coverage { missing, tc_devices: self.devices.tc_devices(), tier: self.tier }
    }

    /// The deep probes tell about the packets that the tracepoints follow, so they bring those with them.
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
        self.choose_tier();
    }

    pub fn set_following(&mut self, is_wanted: bool) {
        self.is_following_wanted = is_wanted;
        self.choose_tier();
    }

    pub fn set_plan(&mut self, plan: HookPlan) {
        self.devices.set_plan(plan);
        self.hook_devices();
    }

    /// Replaces the devices' hooks that have stopped working.
    pub fn check_hooks(&mut self) {
        if self.tier != Tier::Following && self.devices.drop_broken(&self.programs) {
            self.hook_devices();
        }
    }

    /// Attaching to a device takes a while, and the tracepoints cover it until then.
    fn hook_devices(&mut self) {
        self.choose_tier();
        self.devices.attach(&mut self.programs);
        self.choose_tier();
    }

    /// Keeps as few tracepoints as will do. The programs are told of a tier only while all its hooks are attached.
    fn choose_tier(&mut self) {
        let may_count = !self.is_following_wanted && self.deep.is_empty();
        // A tracepoint may have taken a device over.
        if may_count && self.tier == Tier::Following && self.devices.drop_broken(&self.programs) {
            self.devices.attach(&mut self.programs);
        }
        let tier = match (may_count && self.devices.cover_receiving(), self.devices.cover_sending()) {
            (false, _) => Tier::Following,
            (true, false) => Tier::CountingByTracepoint,
            (true, true) => Tier::CountingByTc,
        };
        if tier != self.tier {
            log::debug!("changing from {:?} to {tier:?}", self.tier);
            if tier != Tier::CountingByTc && self.transmit.is_none() {
                self.transmit = self.try_attach(&TRANSMIT).ok();
            }
            if tier == Tier::Following {
                self.receive = self.try_attach(&RECEIVE).ok();
                self.epoch += 1;
            }
        }
        self.tier = tier;
        let is_counting = (tier != Tier::Following).into();
        maps::succeeded(self.tier_map.set(0, Plain(settings::Tier { is_counting, epoch: self.epoch }), 0));
        self.receive.take_if(|_| tier != Tier::Following);
        self.transmit.take_if(|_| tier == Tier::CountingByTc);
    }

    /// The drop program's descriptor, which stays open as long as the probes exist.
    pub fn drop_program(&self) -> Option<RawFd> {
        Some(self.programs.program("pp_drop")?.fd().ok()?.as_fd().as_raw_fd())
    }

    /// The verifier takes tens of milliseconds for each program, and can check several at once. A program that fails
    /// here is loaded again when it is attached, which reports the error. Returns whether none failed.
    fn load_together(&mut self, attachments: &[Attachment], with_tc: bool) -> bool {
        let kernel_types = self.kernel_types.as_ref();
        thread::scope(|scope| {
            let mut loads = Vec::new();
            for (name, program) in self.programs.programs_mut().filter(|(_, program)| program.fd().is_err()) {
                let site = attachments.iter().find(|attachment| attachment.program == name).map(|found| found.site);
                loads.push(match (program, site, kernel_types) {
                    (Program::SchedClassifier(program), ..) if with_tc => scope.spawn(|| program.load()),
                    (Program::RawTracePoint(program), Some(_), _) => scope.spawn(|| program.load()),
                    (Program::KProbe(program), Some(_), _) => scope.spawn(|| program.load()),
                    (Program::BtfTracePoint(program), Some(Site::TypedTracepoint(site)), Some(types)) => {
                        scope.spawn(move || program.load(site, types))
                    }
                    _ => continue,
                });
            }
            loads.into_iter().all(|load| matches!(load.join(), Ok(Ok(()))))
        })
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
                    program.load(name, self.kernel_types.as_ref().ok_or(ProgramError::NotLoaded)?)?;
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
