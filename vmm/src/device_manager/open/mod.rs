//! Opens the devices that a config asks for. This needs no KVM.

mod consoles;
mod network;
mod pmem;
mod rate_limiters;
mod scratch;
mod storage;

use std::collections::{BTreeMap, BTreeSet};
use std::fs::File;
use std::path::Path;
use std::sync::Arc;

use ringlet_bus::pci::{MAX_DEVICES, device_and_function, slots_of_device};
use ringlet_devices::console::TerminalSize;
use ringlet_devices::fs::AgentRequest;
use ringlet_devices::mem::Mem;
use ringlet_devices::rng::Rng;
use ringlet_devices::vsock::{Connector, Forward};
use ringlet_devices::{GuestDevice, balloon};
use ringlet_sandbox::{self as sandbox, Rule};
use ringlet_state::snapshot::{DevicePlacement, Placement};
use ringlet_vfio::Location;
use ringlet_vhost_user::frontend::{Kind, Remote};

pub use self::rate_limiters::RateLimiters;
pub use self::scratch::{reset_scratch_disk, temporary_file};
use super::{Backend, HostEnds, Inheritance, OpenDevice, OpenDevices};
use crate::config::{Balloon, Device, MemoryConfig, Passthrough, Reclaim, VmConfig};
use crate::error::{Context, Error, Result, invalid};
use crate::guest::{self, AgentSetup};
use crate::platform::Relay;

/// What an open device leaves to the supervisor.
pub enum DeviceEvent {
    /// The VM can't go on.
    Failed(Error),
    /// A file server needs the agent's help.
    AskAgent(AgentRequest),
}

pub type DeviceEventSink = Arc<dyn Fn(DeviceEvent) + Send + Sync>;

/// Opens devices one by one, and collects what the rest of the VM must know about them.
pub struct DeviceOpener {
    pub devices: OpenDevices,
    /// It includes the devices that the VM had before.
    pub placement: Placement,
    /// The output files of the serial port and the console.
    pub console_files: Vec<Arc<File>>,
    /// The threads behind consoles on pseudo-terminals and sockets.
    pub relays: Vec<Relay>,
    /// The virtio console's size.
    pub console_size: Option<Arc<TerminalSize>>,
    pub rate_limiters: RateLimiters,
    /// A saved guest knows its disks already, so they get no default format or serial number.
    pub is_restore: bool,
    /// The vsock device, if it is in this process.
    pub vsock: Option<Connector>,
    /// What the agent must do with the devices, if the guest has an agent.
    pub agent_setup: Option<AgentSetup>,
    /// The guest's kernel modules that the devices need.
    pub drivers: Vec<&'static str>,
    /// The paths that the devices will open or remove later, for the sandbox.
    pub rules: Vec<Rule>,
    /// A warm start's shares refuse a snapshot that knows files which have changed since.
    pub is_warm_start: bool,
    /// The temporary copies of a snapshot's images, by device id.
    pub restored_images: BTreeMap<String, File>,
    /// What a local migration has brought, which devices use in place of their paths and names.
    pub inheritance: Inheritance,
    /// Whether new network cards let the guest announce itself after a migration. That costs each a thread,
    /// so only a VM that is set up for an operator's changes has it.
    offers_announcement: bool,
    /// How many disks the guest will find before the next.
    disk_count: usize,
    /// The ids of the disks that can't be removed, and so can share a PCI device.
    permanent_disks: BTreeSet<String>,
    /// The host's sockets that are shared. The vsock device serves them, and so must be added later.
    shared_sockets: Vec<Forward>,
    ram_size: u64,
    pmem_start: u64,
    has_agent: bool,
    events: DeviceEventSink,
}

impl DeviceOpener {
    pub fn new(config: &VmConfig, placement: Placement, events: DeviceEventSink) -> Self {
        Self {
            devices: OpenDevices::new(),
            placement,
            console_files: Vec::new(),
            relays: Vec::new(),
            console_size: None,
            rate_limiters: RateLimiters::new(config),
            is_restore: false,
            vsock: None,
            agent_setup: None,
            drivers: Vec::new(),
            rules: Vec::new(),
            is_warm_start: false,
            restored_images: BTreeMap::new(),
            inheritance: Inheritance::default(),
            offers_announcement: config.hotplug && !config.has_agent(),
            disk_count: 0,
            permanent_disks: config.permanent_disks().map(|disk| disk.id.clone()).collect(),
            shared_sockets: Vec::new(),
            ram_size: config.memory.size,
            pmem_start: config.memory.pmem_start(),
            has_agent: config.has_agent(),
            events,
        }
    }

    fn add(&mut self, id: &str, device: impl GuestDevice + 'static) -> Result<&mut OpenDevice> {
        self.assign_slot(id, Backend::Virtio(Arc::new(device)))
    }

    /// The slot that the guest knows for a device, or else the first free one.
    fn find_slot(&self, id: &str) -> Option<u8> {
        let placed = &self.placement.devices;
        let is_permanent = self.permanent_disks.contains(id);
        if let Some(&DevicePlacement { slot, .. }) = placed.get(id) {
            let (device, function) = device_and_function(slot);
            let is_valid = device != 0 && (function == 0 || is_permanent);
            return (is_valid && !self.devices.contains_key(&slot)).then_some(slot);
        }
        let siblings = self.permanent_disks.iter().filter(|_| is_permanent);
        let shared = siblings.filter_map(|id| placed.get(id)).flat_map(|sibling| {
            let (device, _) = device_and_function(sibling.slot);
            slots_of_device(device)
        });
        let is_free = |slot: &u8| placed.values().all(|other| other.slot != *slot);
        shared.chain(1..=MAX_DEVICES as u8).find(is_free)
    }

    fn assign_slot(&mut self, id: &str, backend: Backend) -> Result<&mut OpenDevice> {
        let Some(slot) = self.find_slot(id) else { invalid!("the VM has no slot for {id:?}") };
        self.placement.devices.entry(id.into()).or_insert(DevicePlacement { slot, pmem: None });
        let is_multifunction = self.permanent_disks.contains(id);
        let device = OpenDevice {
            id: id.into(),
            backend,
            pmem: None,
            passt: None,
            disk: None,
            host_ends: HostEnds::default(),
            is_multifunction,
        };
        Ok(self.devices.entry(slot).or_insert(device))
    }

    pub fn add_any(&mut self, device: &mut Device) -> Result<()> {
        match device {
            Device::Disk(disk) => self.add_disk(disk),
            Device::Pmem(pmem) => self.add_pmem(pmem),
            Device::Share(share) => self.add_share(share),
            Device::Network(network) => self.add_network(network),
            Device::Vsock(vsock) => self.add_vsock(vsock),
            Device::Passthrough(device) => self.add_passthrough(device),
        }
    }

    pub fn add_passthrough(&mut self, device: &Passthrough) -> Result<()> {
        let location =
            Location::find(&device.path).map_err(Error::passing_through(device.path.display()))?;
        let files = [ringlet_vfio::CONTAINER.into(), location.group_file()];
        self.rules.extend(files.map(|path| Rule::new(path, sandbox::Access::Write)));
        self.rules.push(Rule::new(ringlet_vfio::GROUPS, sandbox::Access::List));
        self.assign_slot(&device.id, Backend::Vfio(location)).map(drop)
    }

    pub fn add_rng(&mut self, source: &Path) -> Result<()> {
        let rng = Rng::open(source).map_err(Error::unusable("the entropy source", source))?;
        self.add("__rng", rng).map(drop)
    }

    /// Connects to a vhost-user backend.
    fn connect(&mut self, id: &str, socket: &Path, kind: Kind) -> Result<Remote> {
        let events = self.events.clone();
        let path = socket.to_owned();
        let on_loss =
            move |source| events(DeviceEvent::Failed(Error::DaemonLost { socket: path, source }));
        let remote = match self.inheritance.daemons.remove(id) {
            Some(connection) => Remote::inherit(socket, kind, connection, on_loss),
            None => Remote::connect(socket, kind, on_loss),
        };
        remote.map_err(Error::unusable("a vhost-user socket", socket))
    }

    fn add_remote(&mut self, id: &str, remote: Remote) -> Result<()> {
        let daemon = remote.daemon();
        self.add(id, remote)?.host_ends.daemon = Some(daemon);
        Ok(())
    }

    /// Whether the device `id` is open already.
    pub fn has(&self, id: &str) -> bool {
        self.devices.values().any(|device| device.id == id)
    }

    /// Adds the virtio-mem device, if memory can be added at all.
    pub fn add_mem(&mut self, config: &MemoryConfig) -> Result<Option<Mem>> {
        let Some((region, usable_end)) = config.hotplug_region().zip(config.usable_end()) else {
            return Ok(None);
        };
        let mem = Mem::new(region);
        mem.request(config.hotplugged_size.unwrap_or(0), usable_end);
        self.add("__mem", mem.clone())?;
        self.drivers.push(guest::MEM_DRIVER);
        Ok(Some(mem))
    }

    pub fn add_balloon(&mut self, config: &Balloon) -> Result<balloon::Balloon> {
        let options = balloon::Options {
            deflate_on_oom: config.deflate_on_oom,
            free_page_reporting: config.free_page_reporting,
            reclaim: match config.reclaim {
                Reclaim::Eager => balloon::Reclaim::Eager,
                Reclaim::Lazy => balloon::Reclaim::Lazy,
            },
        };
        let balloon = balloon::Balloon::new(options).context("create the balloon")?;
        balloon.resize(config.size);
        self.add("__balloon", balloon.clone())?;
        self.drivers.push(guest::BALLOON_DRIVER);
        Ok(balloon)
    }
}
