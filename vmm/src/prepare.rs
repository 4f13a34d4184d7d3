//! Turns a configuration into devices and a loaded kernel or snapshot.

use std::fs::File;
use std::path::PathBuf;
use std::sync::{Arc, mpsc};

use ringlet_devices::balloon::Balloon;
use ringlet_devices::rng::Rng;
use ringlet_devices::vsock::Connector;
use ringlet_virtqueue::Layout;

use crate::config::{Init, Origin, VmConfig};
use crate::devices::Devices;
use crate::machine::boot::Kernel;
use crate::machine::{Hardware, Start};
use crate::passt::Passt;
use crate::payload::Payload;
use crate::supervisor::Event;
use crate::{Error, Result, Ring, Vm, VsockConnector, warm};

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
    pub(crate) passt: Option<Passt>,
    pub(crate) events: (mpsc::Sender<Event>, mpsc::Receiver<Event>),
}

impl VmConfig {
    fn choose_kernel(&mut self) -> Result<PathBuf> {
        let kernel = self.kernel.take().or_else(crate::kernel::built);
        Ok(self.kernel.insert(kernel.map_or_else(crate::kernel::distribution, Ok)?).clone())
    }
}

impl PreparedVm {
    pub(crate) fn new(mut config: VmConfig) -> Result<Self> {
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
        let events = mpsc::channel();
        let mut devices = Devices::new(config.memory.size, events.0.clone());
        config.disks.iter().try_for_each(|disk| devices.add_disk(disk))?;
        config.pmem.iter().try_for_each(|pmem| devices.add_pmem(pmem))?;
        if let Init::Agent(root) = &config.init {
            devices.add_root(root, uses_daemons)?;
            config.vsock.get_or_insert_default();
        }
        config.shares.iter().try_for_each(|share| devices.add_share(share))?;
        for (index, network) in config.networks.iter_mut().enumerate() {
            devices.add_network(index, network)?;
        }
        let rng = Rng::open(&config.entropy_source);
        devices.add(rng.map_err(Error::unusable("the entropy source", &config.entropy_source))?);
        let vsock = config.vsock.as_ref().map_or(Ok(None), |it| devices.add_vsock(it))?;
        let balloon = config.balloon.map(|it| devices.add_balloon(&it)).transpose()?;

        // The default kernel comes late, since it may take a download.
        let (kernel, end_of_pmem, cpus) =
            (config.choose_kernel()?, devices.end_of_pmem(), config.cpus as u8);
        let agent = devices.plan.take().map(|plan| (plan, devices.drivers.clone()));
        let mut payload = Payload::new(&config, kernel, agent, end_of_pmem);
        let start = match snapshot {
            Some(it) => Start::Restore(it.memory(&config.memory, &devices.pmem)?, it),
            None => Start::Boot(payload.software()?.load(&config.memory, cpus)?),
        };

        let serial = devices.add_consoles(&config)?;
        let ring = match config.ring {
            Ring::Packed => Layout::Packed,
            Ring::Split => Layout::Split,
        };
        Ok(Self {
            hardware: Hardware {
                cpus,
                timing: config.timing.clone(),
                ring,
                devices: devices.virtio,
                counted: devices.counted,
                protection: Arc::default(),
                pmem: devices.pmem,
                end_of_pmem,
                serial,
            },
            payload,
            start,
            cache,
            vsock,
            balloon,
            config,
            logs: devices.logs,
            passt: devices.passt,
            events,
        })
    }

    /// Like [`Vm::vsock`], for listeners that must be there before the guest starts.
    pub fn vsock(&self) -> Result<VsockConnector> {
        VsockConnector::of(self.vsock.as_ref())
    }

    /// For the command's REST server. This is no part of the library's interface.
    #[cfg(feature = "cli")]
    #[doc(hidden)]
    pub fn config_as_json(&self) -> serde_json::Value {
        self.config.to_json()
    }

    /// Starts the VM. One that takes commands is ready for them on return.
    pub fn start(self) -> Result<Vm> {
        Vm::start(self, false)
    }

    /// The same, but the VM is [paused](Vm::pause) on return. Only one that has to boot in order to
    /// take commands has run at all.
    pub fn start_paused(self) -> Result<Vm> {
        Vm::start(self, true)
    }
}
