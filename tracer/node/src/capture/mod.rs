//! Loads the kernel programs, attaches them and reads their events. No other module uses aya.

mod btf;
mod cast;
mod clock;
mod counters;
mod decode;
mod device_hooks;
mod dns;
mod drop_reasons;
mod error;
mod features;
mod loss;
mod maps;
mod netkit;
mod plan;
mod pod_ends;
mod probes;
mod tcx;

use std::{
    collections::BTreeSet,
    fs,
    os::unix::fs::MetadataExt,
    sync::mpsc::{self, RecvTimeoutError},
    thread,
    time::Duration,
};

use aya::{
    EbpfLoader,
    maps::{MapData, RingBuf},
};
use aya_log::EbpfLogger;
use ipnet::IpNet;
use nix::{
    sys::{
        prctl,
        resource::{RLIM_INFINITY, Resource, setrlimit},
    },
    unistd::Pid,
};
use podpath_ebpf::{layout::Layout, table::WAYS};
use podpath_model::{Coverage, Endpoint, KernelProbe, MissingProbe, NodeState, Point, Record, Selection, Time};

use self::{
    btf::Btf,
    cast::Cast,
    counters::CounterReader,
    decode::{Decoder, Event},
    error::BTF_PATH,
    loss::Loss,
    maps::{Controls, Plain},
    plan::HookPlan,
    probes::Probes,
};
pub use self::{
    clock::{clock, now},
    error::CaptureError,
    features::features,
    netkit::netkit_programs,
    tcx::tcx_programs,
};
use crate::{kernel::Symbols, kube::CgroupId};

static PROGRAMS: &[u8] = aya::include_bytes_aligned!(concat!(env!("OUT_DIR"), "/programs.o"));

/// The most that one read takes, so that it ends even in a flood. It is more than the ring buffer holds.
const MAX_EVENTS_PER_READ: usize = 100_000;

/// How often the devices' hooks are checked.
const CHECK_INTERVAL: Duration = Duration::from_secs(1);

/// The kernel allocates and clears the maps in advance, so their sizes are paid for at every start.
#[derive(Clone, Copy)]
pub struct Capacity {
    event_bytes: u32,
    counters: u32,
}

impl Capacity {
    pub const WHOLE_NODE: Self = Self { event_bytes: 8 << 20, counters: 1 << 16 };
    pub const FEW_CONNECTIONS: Self = Self { event_bytes: 2 << 20, counters: 1 << 13 };
}

/// Attaching blocks for tens of milliseconds, so another thread does it.
type Job = Box<dyn FnOnce(&mut Probes) + Send>;

pub struct Capture {
    events: RingBuf<MapData>,
    loss: Loss,
    controls: Controls,
    decoder: Decoder,
    counters: CounterReader,
    logger: EbpfLogger<&'static dyn log::Log>,
    jobs: mpsc::Sender<Job>,
    unfinished_jobs: usize,
    /// The attaching thread sends the coverage after each job and each check, with how many jobs it has just done.
    outcomes: mpsc::Receiver<(Coverage, usize)>,
    coverage: Coverage,
    has_tcx: bool,
}

impl Capture {
    /// Loads the programs and attaches the basic probes. They report nothing until [`Self::configure`].
    pub fn start(capacity: Capacity) -> Result<Self, CaptureError> {
        // Direct reads only save time, so podpath does without them if the kernel refuses, as it does with its JIT off.
        Self::load(capacity, true).or_else(|error| match error {
            CaptureError::Refused(_) => {
                log::debug!("loading the programs again, without direct reads: {error}");
                Self::load(capacity, false)
            }
            _ => Err(error),
        })
    }

    fn load(capacity: Capacity, may_cast: bool) -> Result<Self, CaptureError> {
        // With huge pages, the memory that is needed only for starting would stay resident after it is freed.
        let _ = prctl::set_thp_disable(true);
        log::debug!("reading the kernel's types at {:?}", now());
        let file = fs::read(BTF_PATH).inspect_err(|error| log::debug!("cannot read {BTF_PATH}: {error}"));
        let file = file.map_err(|_| CaptureError::NoBtf)?;
        let btf = Btf::parse(&file).ok_or(CaptureError::BadBtf)?;
        let has_drop_reasons = features::has_drop_reasons(&btf);
        let layout =
            Layout::resolve(|path| btf.bit_offset(path), has_drop_reasons).map_err(CaptureError::MissingField)?;
        let cast = Cast::find(&btf).filter(|_| may_cast);
        let layout = Layout { cast_type: cast.map_or(0, |cast| cast.struct_id), ..layout };
        let (has_tcx, decoder) = (features::has_tcx(&btf), Decoder::new(&btf));
        // aya reads the types twice more. Each copy is large, so it is freed before the next is made.
        drop(btf);
        drop(file);
        mimalloc::collect(true);

        // Linux 5.10 charges maps to this limit. If it cannot be lifted, the load says so.
        let _ = setrlimit(Resource::RLIMIT_MEMLOCK, RLIM_INFINITY, RLIM_INFINITY);
        log::debug!("creating the maps");
        let log_level = log::max_level() as u8;
        let linked = cast.map(|cast| cast.link(PROGRAMS));
        let mut programs = EbpfLoader::new()
            .btf(None)
            .map_max_entries("EVENTS", capacity.event_bytes)
            .map_max_entries("COUNTERS", capacity.counters)
            .map_max_entries("BUCKETS", capacity.counters / WAYS)
            .map_max_entries("ADMITTED", capacity.counters / 2)
            .override_global("LAYOUT", &Plain(layout), true)
            .override_global(aya_log::LEVEL, &log_level, true)
            .load(linked.as_deref().map_or(PROGRAMS, bytemuck::cast_slice))
            .map_err(|error| CaptureError::from_aya(&error))?;
        drop(linked);

        let (jobs, inbox) = mpsc::channel::<Job>();
        let (outbox, outcomes) = mpsc::channel();
        let events = maps::take(&mut programs, "EVENTS");
        let mut loss = Loss::new(&mut programs);
        let controls = Controls::new(&mut programs, capacity.counters / WAYS);
        let counters = CounterReader::new(&mut programs);
        let logger = EbpfLogger::init(&mut programs).expect("the log map is built in");
        mimalloc::collect(true);
        let kernel_types = aya::Btf::from_sys_fs().map_err(|_| CaptureError::BadBtf)?;
        let mut probes = Probes::attach(programs, kernel_types, has_tcx, missing_drop_details(has_drop_reasons))?;
        if cast.is_some() && !probes.has_loaded_all {
            return Err(CaptureError::Refused("one did not load".to_owned()));
        }
        mimalloc::collect(true);
        loss.drop_program = probes.drop_program();
        thread::spawn(move || {
            loop {
                let done = match inbox.recv_timeout(CHECK_INTERVAL).map(|job| job(&mut probes)) {
                    Ok(()) => 1,
                    Err(RecvTimeoutError::Timeout) => 0,
                    Err(RecvTimeoutError::Disconnected) => return,
                };
                probes.check_hooks();
                let _ = outbox.send((probes.coverage(), done));
            }
        });
        let coverage = Coverage::default();
        Ok(Self {
            events,
            loss,
            controls,
            decoder,
            counters,
            logger,
            jobs,
            unfinished_jobs: 0,
            outcomes,
            coverage,
            has_tcx,
        })
    }

    /// Tells the programs which namespaces, devices and flows to report. `pod_addresses` are those of the pods that are
    /// selected, if not all are. With `always_follows`, the tracepoints stay attached.
    pub fn configure(
        &mut self,
        state: &NodeState,
        selection: &Selection,
        pod_addresses: Option<&BTreeSet<IpNet>>,
        always_follows: bool,
    ) {
        let plan = if always_follows {
            HookPlan::following(state, pod_addresses.unwrap_or(&BTreeSet::new()))
        } else {
            HookPlan::counting(state, pod_addresses, self.has_tcx)
        };
        self.controls.select(selection);
        self.controls.set_tunnels(&state.node.links);
        self.decoder.node = state.node.clone();
        let untraced_pods = self.controls.set_namespaces(state.node.id, state.pod_namespaces());
        self.submit(move |probes| {
            probes.untraced_pods = untraced_pods;
            probes.set_plan(plan);
        });
    }

    /// Adds a port to those of the selection, or takes it out again.
    pub fn admit_port(&mut self, port: u16, is_admitted: bool) {
        self.controls.change(|settings| settings.set_port(port, is_admitted));
    }

    /// Also reports the connections that a proxy or a DNS server starts from this address. The port is the UDP port
    /// that it serves, or 0.
    pub fn admit_relay(&mut self, relay: Option<Endpoint>) {
        self.controls.change(|settings| {
            settings.relay = relay.map_or(bytemuck::zeroed(), |relay| relay.address.into());
            settings.relay_port = relay.map_or(0, |relay| relay.port.into());
        });
    }

    /// Attaches or detaches the route, netfilter and VXLAN probes.
    pub fn set_deep(&mut self, deep: bool) {
        self.controls.change(|settings| settings.observe_routes = deep.into());
        self.submit(move |probes| probes.set_deep(deep));
    }

    /// Attaches the devices' tracepoints, or lets them go again.
    pub fn set_following(&mut self, is_wanted: bool) {
        self.submit(move |probes| probes.set_following(is_wanted));
    }

    /// Makes the programs follow the next packet of every flow.
    pub fn follow_anew(&mut self) {
        self.controls.change(|settings| settings.follow_again_from = clock::to_kernel(now()));
    }

    /// From now on, reads each flow's counter this long after its last event.
    pub fn read_counters_after(&mut self, delay: Duration) {
        self.counters.delay = delay;
    }

    /// Whether everything asked for is attached.
    pub fn is_settled(&self) -> bool {
        self.unfinished_jobs == 0
    }

    /// Reports the route lookups that this thread's sockets make.
    pub fn observe_thread(&mut self, thread: Pid) {
        let Ok(namespace) = fs::metadata("/proc/self/ns/pid") else {
            return log::debug!("cannot open podpath's pid namespace, so its own route lookups are not observed");
        };
        let (major, minor) = (nix::sys::stat::major(namespace.dev()), nix::sys::stat::minor(namespace.dev()));
        self.controls.change(|settings| {
            // The kernel's own encoding of a device number.
            settings.pid_namespace = [major << 20 | minor, namespace.ino()];
            settings.probing_thread = thread.as_raw().unsigned_abs();
        });
    }

    fn submit(&mut self, job: impl FnOnce(&mut Probes) + Send + 'static) {
        self.jobs.send(Box::new(job)).expect("the attaching thread outlives the capture");
        self.unfinished_jobs += 1;
    }

    /// Waits until everything asked for is attached.
    pub fn settle(&mut self) -> Coverage {
        while self.unfinished_jobs > 0
            && let Ok((coverage, done)) = self.outcomes.recv()
        {
            (self.coverage, self.unfinished_jobs) = (coverage, self.unfinished_jobs - done);
        }
        self.coverage.clone()
    }

    /// Passes on what has happened since the last call, and ends with a tick. A packet that was sent from the node's own
    /// namespace comes with the cgroup of its socket.
    pub fn read(&mut self, mut sink: impl FnMut(Record, Option<CgroupId>)) {
        let time = now();
        for (coverage, done) in self.outcomes.try_iter() {
            self.unfinished_jobs -= done;
            if coverage != self.coverage {
                self.coverage = coverage.clone();
                sink(Record::Coverage(coverage), None);
            }
        }
        let mut is_quiet = true;
        for _ in 0..MAX_EVENTS_PER_READ {
            let Some(event) = self.events.next().map(|bytes| self.decoder.read(&bytes)) else { break };
            is_quiet = false;
            let mut cgroup = None;
            match &event {
                Event::Packet(packet, _) => {
                    self.counters.note(packet);
                    cgroup = CgroupId::new(packet.cgroup);
                }
                Event::Eviction(eviction) => self.counters.note_eviction(eviction),
                _ => {}
            }
            self.decoder.decode(&event, |record| {
                if let (Event::Packet(raw, _), Record::Packet(decoded)) = (&event, &record)
                    && matches!(&decoded.point, Point::Drop(site) if site.frees_spare_copy())
                {
                    self.controls.ignore_drop_site(raw.location, raw.detail);
                }
                sink(record, cgroup)
            });
        }
        let evicted = self.counters.read_due(time, |record| sink(record, None));
        if let Some(lost) = self.loss.take(is_quiet, &evicted) {
            sink(Record::Lost(lost), None);
        }
        self.logger.flush();
        // Whole milliseconds take less room in a recording.
        sink(Record::Tick(Time(time.0 - time.0 % 1_000_000)), None);
    }
}

/// What the drop probe cannot tell on this kernel.
fn missing_drop_details(has_drop_reasons: bool) -> Vec<MissingProbe> {
    let mut missing = Vec::new();
    if !has_drop_reasons {
        let why = "this kernel gives none, so they are inferred from the kernel function".to_owned();
        missing.push(MissingProbe { probe: KernelProbe::DropReasons, why });
    }
    if !Symbols::addresses_are_visible() {
        let why = "kernel.kptr_restrict hides the kernel's symbols".to_owned();
        missing.push(MissingProbe { probe: KernelProbe::DropPlaces, why });
    }
    missing
}

#[cfg(test)]
mod tests {
    use object::{Object, ObjectSection};

    use super::*;

    #[test]
    fn the_embedded_object_has_btf_and_no_dwarf() {
        let object = object::File::parse(PROGRAMS).unwrap();
        let sections: Vec<_> = object.sections().map(|section| section.name().unwrap()).collect();
        assert!(sections.contains(&".BTF") && sections.contains(&".BTF.ext"), "{sections:?}");
        assert!(sections.iter().all(|name| !name.contains(".debug_")), "{sections:?}");
    }
}
