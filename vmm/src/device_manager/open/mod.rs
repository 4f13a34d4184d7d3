//! Opens the devices that a config asks for. This needs no KVM.

mod consoles;
mod network;
mod pmem;
mod scratch;
mod storage;

use std::collections::BTreeMap;
use std::fs::File;
use std::path::Path;
use std::sync::Arc;

use ringlet_bus::pci::MAX_DEVICES;
use ringlet_devices::fs::AgentRequest;
use ringlet_devices::rng::Rng;
use ringlet_devices::vsock::{Connector, Forward};
use ringlet_devices::{GuestDevice, balloon};
use ringlet_sandbox::{self as sandbox, Rule};
use ringlet_state::snapshot::{DevicePlacement, Placement};
use ringlet_vfio::Location;
use ringlet_vhost_user::frontend::{Kind, Remote};

pub use self::scratch::{reset_scratch_disk, temporary_file};
use super::{Backend, OpenDevice, OpenDevices};
use crate::config::{Balloon, Device, Passthrough, Reclaim, VmConfig};
use crate::error::{Context, Error, Result, invalid};
use crate::guest::{self, AgentSetup};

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
    /// How many disks the guest will find before the next.
    disk_count: usize,
    /// The host's sockets that are shared. The vsock device serves them, and so must be added later.
    shared_sockets: Vec<Forward>,
    ram_size: u64,
    has_agent: bool,
    events: DeviceEventSink,
}

impl DeviceOpener {
    pub fn new(config: &VmConfig, placement: Placement, events: DeviceEventSink) -> Self {
        Self {
            devices: OpenDevices::new(),
            placement,
            console_files: Vec::new(),
            vsock: None,
            agent_setup: None,
            drivers: Vec::new(),
            rules: Vec::new(),
            is_warm_start: false,
            restored_images: BTreeMap::new(),
            disk_count: 0,
            shared_sockets: Vec::new(),
            ram_size: config.memory.size,
            has_agent: config.has_agent(),
            events,
        }
    }

    fn add(&mut self, id: &str, device: impl GuestDevice + 'static) -> Result<&mut OpenDevice> {
        self.assign_slot(id, Backend::Virtio(Arc::new(device)))
    }

    /// Puts a device in the slot that the guest knows for it, or else in the first free one.
    fn assign_slot(&mut self, id: &str, backend: Backend) -> Result<&mut OpenDevice> {
        let placed = &mut self.placement.devices;
        let mut slots = 1..=MAX_DEVICES as u8;
        let slot = match placed.get(id) {
            Some(known) => {
                slots.find(|slot| *slot == known.slot && !self.devices.contains_key(slot))
            }
            None => slots.find(|&slot| placed.values().all(|other| other.slot != slot)),
        };
        let Some(slot) = slot else { invalid!("the VM has no slot for {id:?}") };
        placed.entry(id.into()).or_insert(DevicePlacement { slot, pmem: None });
        let device = OpenDevice { id: id.into(), backend, pmem: None, passt: None };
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
    fn connect(&self, socket: &Path, kind: Kind) -> Result<Remote> {
        let events = self.events.clone();
        let path = socket.to_owned();
        let on_loss =
            move |source| events(DeviceEvent::Failed(Error::DaemonLost { socket: path, source }));
        Remote::connect(socket, kind, on_loss)
            .map_err(Error::unusable("a vhost-user socket", socket))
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
