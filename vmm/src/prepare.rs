//! Turns a configuration into devices and a loaded kernel or snapshot.

use std::fs::File;
use std::path::Path;
use std::sync::{Arc, mpsc};

use ringlet_devices::balloon::Balloon;
use ringlet_devices::roles;
use ringlet_devices::vsock::Connector;
use ringlet_sandbox::{Access, Rule, syscalls};
use ringlet_virtqueue::Layout;

use crate::config::{Init, Origin, Source, VmConfig};
use crate::devices::Devices;
use crate::error::Doing;
use crate::machine::boot::Kernel;
use crate::machine::{Hardware, Start, pmem_of};
use crate::passt::Passt;
use crate::payload::Payload;
use crate::supervisor::Order;
use crate::thread_scope::ThreadScope;
use crate::{Result, Ring, Vm, VsockConnector, guest, warm};

/// A VM that is checked and loaded, and holds its files, but has not touched KVM.
pub struct PreparedVm {
    pub(crate) hardware: Hardware,
    pub(crate) payload: Payload,
    pub(crate) start: Start,
    /// Where a warm start has its snapshot, or is to leave one.
    pub(crate) cache: Option<warm::Entry>,
    pub(crate) vsock: Option<Connector>,
    pub(crate) balloon: Option<Balloon>,
    /// With the defaults filled in.
    pub(crate) config: VmConfig,
    /// Files to empty once the start is certain.
    pub(crate) logs: Vec<Arc<File>>,
    /// What the devices will open or remove later.
    rules: Vec<Rule>,
    pub(crate) orders: Orders,
    pub(crate) threads: ThreadScope,
}

type Orders = (mpsc::Sender<Order>, mpsc::Receiver<Order>);

impl VmConfig {
    fn choose_kernel(&mut self) -> Result<Source> {
        let default = || crate::kernel::built().map_or_else(crate::kernel::distribution, Ok);
        let kernel = self.kernel.take().map_or_else(|| default().map(Source::at), Ok)?;
        Ok(self.kernel.insert(kernel).clone())
    }
}

impl PreparedVm {
    pub(crate) fn new(config: VmConfig) -> Result<Self> {
        let orders = mpsc::channel();
        let threads = ThreadScope::new(config.sandbox, orders.0.clone());
        threads.enter(|| Self::open(config, orders, threads.clone()))
    }

    fn open(mut config: VmConfig, orders: Orders, threads: ThreadScope) -> Result<Self> {
        let mut snapshot = None;
        if let Origin::Snapshot(saved) = config.origin.clone() {
            config.inherit(snapshot.insert(saved).vm.config.to_config())?;
        }
        config.check()?;
        if let (Some(kernel), None) = (&config.kernel, &snapshot) {
            Kernel::open(kernel)?;
        }
        let mut cache = None;
        if let Origin::Warm = config.origin {
            config.choose_kernel()?;
            snapshot = cache.insert(warm::Entry::of(&config)?).open().map(Arc::new);
            snapshot.iter().try_for_each(|it| config.inherit(it.vm.config.to_config()))?;
        }
        let uses_daemons = config.uses_daemons();
        config.memory.shared.get_or_insert(uses_daemons);
        if let Init::Agent(_) = config.init {
            config.vsock.get_or_insert_default();
        }
        config.name_devices()?;
        let mut devices = Devices::new(&config, orders.0.clone());
        // A saved guest had its images as raw ones, whatever it has written to them.
        let was_raw = matches!(config.origin, Origin::Snapshot(_));
        for disk in &config.disks {
            devices.add_disk(&disk.clone().force_raw(disk.image.raw || was_raw))?;
        }
        for pmem in &config.pmem {
            devices.add_pmem(&pmem.clone().force_raw(pmem.raw || was_raw))?;
        }
        if let Init::Agent(root) = &config.init {
            devices.add_root(root, &config)?;
        }
        config.shares.iter().try_for_each(|share| devices.add_share(share))?;
        config.networks.iter_mut().try_for_each(|network| devices.add_network(network))?;
        devices.add_rng(&config.entropy_source)?;
        config.vsock.iter().try_for_each(|vsock| devices.add_vsock(vsock))?;
        config.passthrough.iter().try_for_each(|device| devices.add_passthrough(device))?;
        if config.hotplug {
            devices.drivers.extend([guest::DISK_DRIVER, guest::NETWORK_DRIVER]);
            devices.drivers.extend(guest::PMEM_DRIVERS);
        }
        let balloon = config.balloon.map(|it| devices.add_balloon(&it)).transpose()?;
        if let Some(Err(error)) =
            snapshot.as_ref().map(|saved| saved.check_images(&devices.attached))
        {
            let Some(cache) = &cache else { return Err(error) };
            cache.reject(&error);
            snapshot = None;
        }

        // The default kernel comes late, since it may take a download.
        let (kernel, end_of_pmem, cpus) =
            (config.choose_kernel()?, devices.end_of_pmem(config.hotplug), config.cpus as u8);
        let agent = devices.plan.take().map(|plan| (plan, devices.drivers.clone()));
        let mut payload = Payload::new(&config, kernel, agent, end_of_pmem);
        let start = match snapshot {
            Some(it) => Start::Restore(it.memory(&config.memory, &pmem_of(&devices.attached))?, it),
            None => Start::Boot(payload.software()?.load(&config.memory, cpus)?),
        };

        let serial = devices.add_consoles(&config)?;
        (config.places, config.end_of_pmem) = (devices.places, Some(end_of_pmem));
        config.anchor_paths();
        let ring = match config.ring {
            Ring::Packed => Layout::Packed,
            Ring::Split => Layout::Split,
        };
        Ok(Self {
            hardware: Hardware {
                cpus,
                timing: config.timing.clone(),
                ring,
                devices: devices.attached,
                protection: Arc::default(),
                end_of_pmem,
                serial,
            },
            payload,
            start,
            cache,
            vsock: devices.vsock,
            balloon,
            config,
            logs: devices.logs,
            rules: devices.rules,
            orders,
            threads,
        })
    }

    /// Like [`Vm::vsock`], for listeners that must be there before the guest starts.
    pub fn vsock(&self) -> Result<VsockConnector> {
        VsockConnector::of(self.vsock.as_ref())
    }

    pub(crate) fn passt(&self) -> Option<&Passt> {
        self.hardware.devices.values().find_map(|it| it.passt.as_ref())
    }

    /// Confines the calling thread for good, with every thread that it starts from now on. That is
    /// for a program that has no other thread yet, and nothing left to do but run this VM.
    ///
    /// It can then start no program and open no network socket. Of all files it keeps only what the
    /// VM needs, the `readable` paths and the `writable` ones, with everything below them.
    pub fn confine_process(&self, readable: &[&Path], writable: &[&Path]) -> Result<()> {
        let rules: Vec<_> = (self.rules().into_iter())
            .chain(readable.iter().map(|path| Rule::new(path, Access::Read)))
            .chain(writable.iter().map(|path| Rule::new(path, Access::Write)))
            .collect();
        roles::confine_process(syscalls::ALL, Some(&rules)).doing("confine the process")
    }

    /// The paths that the VM has yet to use. This is no part of the library's interface.
    #[doc(hidden)]
    pub fn rules(&self) -> Vec<Rule> {
        (self.rules.iter().cloned().chain(crate::host::rules()))
            .chain(self.payload.unopened().into_iter().map(|it| Rule::new(it, Access::Read)))
            .chain(self.cache.iter().map(|it| Rule::new(it.directory(), Access::Write)))
            .collect()
    }

    /// For the command's REST server. This is no part of the library's interface.
    #[cfg(feature = "cli")]
    #[doc(hidden)]
    pub fn config_as_json(&self) -> serde_json::Value {
        self.config.to_json()
    }

    /// Starts the VM. One that takes commands is ready for them on return.
    pub fn start(self) -> Result<Vm> {
        self.threads.clone().enter(|| Vm::start(self, false))
    }

    /// The same, but the VM is [paused](Vm::pause) on return. Only one that has to boot in order to
    /// take commands has run at all.
    pub fn start_paused(self) -> Result<Vm> {
        self.threads.clone().enter(|| Vm::start(self, true))
    }
}
