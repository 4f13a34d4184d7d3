//! Turns a config into open devices and filled guest memory. This needs no KVM, so bad input is
//! refused before anything starts.

use std::fs::File;
use std::path::Path;
use std::sync::{Arc, mpsc};

use ringlet_devices::balloon::Balloon;
use ringlet_devices::console::TerminalSize;
use ringlet_devices::roles;
use ringlet_devices::vsock::Connector;
use ringlet_sandbox::{Access, Rule, syscalls};
use ringlet_state::snapshot::Placement;
use ringlet_virtqueue::Layout;

use super::builder::Origin;
use super::machine::{InitialState, Start, VmResources};
use super::payload::Payload;
use super::supervisor::{Request, device_event_sink};
use super::thread_scope::ThreadScope;
use super::vsock::VsockConnector;
use super::warm::CacheEntry;
use crate::arch::{Feature, Kernel};
use crate::config::{Console, Ring, Source, Transport, VmConfig};
use crate::device_manager::{DeviceOpener, RateLimiters, pmem_ranges, reset_scratch_disk};
use crate::error::{Context, Error, Result, invalid};
use crate::migration::Incoming;
use crate::passt::Passt;
use crate::{guest, host, kernel};

/// A VM that is checked and loaded, and holds its files, but has not touched KVM.
pub struct PreparedVm {
    /// With the defaults filled in.
    pub(crate) config: VmConfig,
    pub(super) placement: Placement,
    pub(super) resources: VmResources,
    pub(super) payload: Payload,
    pub(super) initial: InitialState,
    /// Where a warm start found its snapshot, or will save one.
    pub(super) warm_cache: Option<CacheEntry>,
    /// The sender of a migration, which waits for the start.
    pub(super) incoming: Option<Arc<Incoming>>,
    pub(super) vsock: Option<Connector>,
    pub(super) balloon: Option<Balloon>,
    pub(super) console_size: Option<Arc<TerminalSize>>,
    pub(super) rate_limiters: RateLimiters,
    /// Console files keep their contents until the start is certain.
    pub(super) files_to_truncate: Vec<Arc<File>>,
    /// The paths that the devices will open or remove later.
    rules: Vec<Rule>,
    /// The two ends of the supervisor's inbox.
    pub(super) requests: mpsc::Sender<Request>,
    pub(super) inbox: mpsc::Receiver<Request>,
    pub(super) threads: ThreadScope,
}

/// Fills in the default kernel, which may take a download.
fn choose_kernel(config: &mut VmConfig) -> Result<Source> {
    if let Some(kernel) = config.payload.firmware.as_ref().or(config.payload.kernel.as_ref()) {
        return Ok(kernel.clone());
    }
    let path = kernel::built().map_or_else(kernel::distribution, Ok)?;
    Ok(config.payload.kernel.insert(Source::from_path(path)).clone())
}

/// Checks the kernel or the firmware, and decides what depends on it.
fn inspect_payload(config: &mut VmConfig) -> Result<()> {
    if let Some(path) = &config.payload.firmware {
        let unusable = Error::unusable("the firmware", path);
        let image = Kernel::new(path, Ok(path.open().map_err(&unusable)?));
        if !image.is_ok_and(|image| image.is_firmware()) {
            return Err(unusable(std::io::Error::other(
                "it is no ELF file with a PVH entry point; give EDK2's CLOUDHV.fd, or hypervisor-fw",
            )));
        }
        config.payload.is_firmware = true;
        return Ok(());
    }
    let path = config.payload.kernel.take().or_else(|| kernel::built().map(Source::from_path));
    let kernel = path.as_ref().map(|path| Kernel::new(path, path.open())).transpose()?;
    config.payload.kernel = path;
    let is_ringlets = kernel.as_ref().is_some_and(Kernel::is_ringlets);
    config.hotplug &= is_ringlets || Feature::StandardHotplug.exists();
    // Another kernel may have no driver for virtio-mmio.
    let prefers_mmio = config.suits_mmio() && is_ringlets;
    config.transport.get_or_insert(if prefers_mmio { Transport::Mmio } else { Transport::Pci });
    config.payload.is_firmware = kernel.is_some_and(|kernel| kernel.is_firmware())
        && config.transport() == Transport::Pci
        && config.payload.initramfs.is_none()
        && !config.has_agent();
    Ok(())
}

/// Opens every device but the consoles, in the order of their slots. Returns the balloon.
fn open_devices(
    opener: &mut DeviceOpener,
    config: &mut VmConfig,
    origin: &Origin,
) -> Result<Option<Balloon>> {
    // A saved guest used its pmem images as raw ones, whatever it has written to their first sectors.
    let was_raw = matches!(origin, Origin::Snapshot(_) | Origin::Migration(_));
    opener.is_restore = was_raw;
    for disk in &mut config.disks {
        opener.add_disk(disk)?;
    }
    for pmem in &config.pmem {
        if !opener.has(&pmem.id) {
            opener.add_pmem(&pmem.clone().force_raw(pmem.raw || was_raw))?;
        }
    }
    if let Some(root) = &config.root {
        opener.add_root(root, config)?;
    }
    if let Some(disk) = config.scratch_disk() {
        opener.add_scratch_disk(disk)?;
    }
    for share in &config.shares {
        opener.add_share(share)?;
    }
    if let Some(setup) = &mut opener.agent_setup {
        setup.configure(&config.guest);
    }
    for network in &mut config.networks {
        opener.add_network(network)?;
    }
    if config.rng.enabled {
        opener.add_rng(&config.rng.source)?;
    }
    if let Some(vsock) = &config.vsock {
        opener.add_vsock(vsock)?;
    }
    for device in &config.passthrough {
        opener.add_passthrough(device)?;
    }
    if config.transport() == Transport::Mmio {
        opener.drivers.push(guest::MMIO_DRIVER);
    }
    if config.hotplug {
        opener.drivers.extend(guest::HOTPLUG_DRIVERS);
    }
    config.balloon.map(|balloon| opener.add_balloon(&balloon)).transpose()
}

impl PreparedVm {
    pub(super) fn new(config: VmConfig, origin: Origin) -> Result<Self> {
        let (requests, inbox) = mpsc::channel();
        let threads = ThreadScope::new(config.sandbox, requests.clone());
        threads.enter(|| Self::open(config, &origin, requests, inbox, threads.clone()))
    }

    fn open(
        mut config: VmConfig,
        origin: &Origin,
        requests: mpsc::Sender<Request>,
        inbox: mpsc::Receiver<Request>,
        threads: ThreadScope,
    ) -> Result<Self> {
        config.hotplug &= config.transport() == Transport::Pci;
        // The disk would take the name, such as vda, under which the caller expects to find an added one.
        config.scratch.take_if(|disk| disk.is_default && config.hotplug);
        let mut snapshot = None;
        let mut incoming = None;
        match origin {
            Origin::Snapshot(saved) => config.inherit(snapshot.insert(saved.clone()).config())?,
            Origin::Migration(offered) => {
                config.inherit(incoming.insert(offered.clone()).offer.config.clone())?
            }
            Origin::Boot | Origin::Warm => {}
        }
        let is_restore = snapshot.is_some() || incoming.is_some();
        for path in config.temporary_images().map(|path| path.display()) {
            // A boot after the API's shutdown must not fall back on the original's own image.
            if !is_restore {
                invalid!("this VM's copy of {path} has ended with it; restore its snapshot again");
            }
            tracing::info!(
                "the guest writes to a temporary copy of {path}, which ends with the VM"
            );
        }
        let is_warm_start = matches!(origin, Origin::Warm);
        let has_agent = config.has_agent();
        let uses_daemons = config.uses_daemons();
        if is_warm_start && (!has_agent || uses_daemons) {
            invalid!(
                "a warm start is for a VM that takes commands and has no daemon; use a snapshot"
            );
        }
        if !config.passthrough.is_empty() && !matches!(origin, Origin::Boot) {
            invalid!("a snapshot has no device of the host; add that once the VM runs");
        }
        config.check()?;
        // A bad kernel is reported before any device is opened.
        if !is_restore {
            inspect_payload(&mut config)?;
            config.has_console_size = true;
            config.cpus.has_hotplug |= config.cpus.max() > config.cpus.count;
        }
        let mut warm_cache = None;
        if is_warm_start {
            choose_kernel(&mut config)?;
            snapshot = warm_cache.insert(CacheEntry::of(&config)?).open().map(Arc::new);
            if let Some(saved) = &snapshot {
                config.inherit(saved.config())?;
            }
        }
        config.memory.shared.get_or_insert(uses_daemons);
        if has_agent {
            config.vsock.get_or_insert_default();
        }
        config.assign_ids()?;

        let placement = match (&snapshot, &incoming) {
            (Some(saved), _) => saved.placement(),
            (_, Some(incoming)) => incoming.offer.placement.clone(),
            (None, None) => Placement::default(),
        };
        let mut opener = DeviceOpener::new(&config, placement, device_event_sink(requests.clone()));
        opener.is_warm_start = is_warm_start;
        if let Some(saved) = &snapshot {
            opener.restored_images = saved.restore_images(&config)?;
        }
        let received =
            incoming.as_ref().map(|incoming| incoming.receive(&config, &mut opener)).transpose()?;
        let balloon = open_devices(&mut opener, &mut config, origin)?;
        let mem = opener.add_mem(&config.memory)?;
        if let Some(saved) = &snapshot
            && let Err(error) = saved.check_images(&opener.devices)
        {
            let Some(entry) = &warm_cache else { return Err(error) };
            entry.log_rejection(&error);
            reset_scratch_disk(&opener.devices, &config)?;
            snapshot = None;
        }

        // The default kernel comes this late because it may take a download.
        let kernel = choose_kernel(&mut config)?;
        let cpus = config.cpus.count as u8;
        let pmem_end = opener.pmem_allocator().end(config.hotplug);
        // The console comes later, but its driver must be in the initramfs.
        if config.console != Console::Off {
            opener.drivers.push(guest::CONSOLE_DRIVER);
        }
        let agent = opener.agent_setup.take().map(|setup| (setup, opener.drivers.clone()));
        let mut payload = Payload::new(&config, kernel, agent, pmem_end)?;
        let initial = match (snapshot, received) {
            (_, Some((memory, state))) => {
                InitialState { memory, start: Start::Migration(state.into()) }
            }
            (Some(saved), _) => InitialState {
                memory: saved.memory(&config.memory, &pmem_ranges(&opener.devices))?,
                start: Start::Restore(saved),
            },
            (None, None) => payload.load(&config.memory, cpus)?,
        };

        // Last, so that a VM which is refused creates no console file.
        let serial = opener.add_consoles(&mut config)?;
        config.make_paths_absolute();
        let ring = match config.ring {
            Ring::Packed => Layout::Packed,
            Ring::Split => Layout::Split,
        };
        Ok(Self {
            placement: Placement { pmem_end: Some(pmem_end), ..opener.placement },
            resources: VmResources {
                cpus,
                cpu_config: config.cpus.clone(),
                transport: config.transport(),
                ring,
                devices: opener.devices,
                protection: Arc::default(),
                pmem_end,
                serial,
                mem,
                has_watchdog: config.watchdog,
                firmware_ram_size: config.payload.is_firmware.then_some(config.memory.size),
                relays: opener.relays,
            },
            config,
            payload,
            initial,
            warm_cache,
            incoming,
            vsock: opener.vsock,
            balloon,
            console_size: opener.console_size,
            rate_limiters: opener.rate_limiters,
            // On restore, append to the console files: they hold the output from before the snapshot.
            files_to_truncate: if is_restore { Vec::new() } else { opener.console_files },
            rules: opener.rules,
            requests,
            inbox,
            threads,
        })
    }

    /// Like [`Vm::vsock`](crate::Vm::vsock), for listeners that must be there before the guest starts.
    pub fn vsock(&self) -> Result<VsockConnector> {
        VsockConnector::of(self.vsock.as_ref())
    }

    #[cfg(feature = "api")]
    pub(crate) fn is_restore(&self) -> bool {
        !matches!(self.initial.start, Start::Boot(_))
    }

    pub(crate) fn passt(&self) -> Option<&Passt> {
        self.resources.devices.values().find_map(|device| device.passt.as_ref())
    }

    /// Releases everything but the user network, for a copy of this VM on an emulated host.
    pub(crate) fn into_passt(self) -> Option<Passt> {
        self.resources.devices.into_values().find_map(|device| device.passt)
    }

    /// Confines the calling thread permanently, with every thread that it starts from now on. This is
    /// for a program that has no other thread yet, and nothing left to do but run this VM.
    ///
    /// It can then start no program and open no network socket. Of all files it keeps only what the
    /// VM needs, the `readable` paths and the `writable` ones, with everything below them.
    pub fn confine_process(&self, readable: &[&Path], writable: &[&Path]) -> Result<()> {
        let rules: Vec<_> = (self.rules().into_iter())
            .chain(readable.iter().map(|path| Rule::new(path, Access::Read)))
            .chain(writable.iter().map(|path| Rule::new(path, Access::Write)))
            .collect();
        roles::confine_process(syscalls::ALL, Some(&rules)).context("confine the process")
    }

    /// The paths that the VM has yet to use.
    pub(crate) fn rules(&self) -> Vec<Rule> {
        (self.rules.iter().cloned().chain(host::rules()))
            .chain(self.payload.unopened().into_iter().map(|path| Rule::new(path, Access::Read)))
            .chain(self.payload.modules.iter().map(guest::ModuleServer::rule))
            .chain(self.warm_cache.iter().map(|entry| Rule::new(entry.directory(), Access::Write)))
            .collect()
    }

    /// The size of guest RAM in bytes.
    pub fn memory_size(&self) -> u64 {
        self.config.memory.requested_size()
    }
}
