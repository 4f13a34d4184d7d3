//! Opens the devices that a configuration asks for.

mod consoles;
mod network;
mod pmem;
mod storage;

use std::collections::BTreeMap;
use std::fs::File;
use std::path::Path;
use std::sync::{Arc, mpsc};

use ringlet_devices::rng::Rng;
use ringlet_devices::vsock::Connector;
use ringlet_devices::{GuestDevice, balloon};
use ringlet_sandbox::{self as sandbox, Rule};
use ringlet_vfio::Location;
use ringlet_vhost_user::frontend::{Kind, Remote};

use crate::config::{Init, Origin, Place, Places, VmConfig};
use crate::error::{Doing, invalid};
use crate::guest::{self, Plan};
use crate::machine::{Attached, Backend};
use crate::pci::MAX_DEVICES;
use crate::supervisor::Order;
use crate::{Balloon, Device, Error, Passthrough, Result};

/// A VM's devices, while they are being opened.
pub struct Devices {
    /// By their slots.
    pub attached: BTreeMap<u8, Attached>,
    /// Those of earlier devices too.
    pub places: Places,
    /// Files to empty once the start is certain.
    pub logs: Vec<Arc<File>>,
    /// The way to the vsock device, if that is in this process.
    pub vsock: Option<Connector>,
    /// What the agent must know of the devices, if the guest has it.
    pub plan: Option<Plan>,
    /// The drivers that the devices need.
    pub drivers: Vec<&'static str>,
    /// What the devices will open or remove later.
    pub rules: Vec<Rule>,
    /// Fixed once a guest knows it.
    end_of_pmem: Option<u64>,
    ram_size: u64,
    has_agent: bool,
    is_warm_start: bool,
    orders: mpsc::Sender<Order>,
}

impl Devices {
    /// The loss of a daemon is reported to `orders`.
    pub fn new(config: &VmConfig, orders: mpsc::Sender<Order>) -> Self {
        let (attached, logs, vsock, plan, drivers, rules) = Default::default();
        let (places, end_of_pmem, ram_size) =
            (config.places.clone(), config.end_of_pmem, config.memory.size);
        let has_agent = matches!(config.init, Init::Agent(_));
        let is_warm_start = matches!(config.origin, Origin::Warm);
        Self {
            attached,
            places,
            logs,
            vsock,
            plan,
            drivers,
            rules,
            end_of_pmem,
            ram_size,
            has_agent,
            is_warm_start,
            orders,
        }
    }

    fn add(&mut self, id: &str, device: impl GuestDevice + 'static) -> Result<&mut Attached> {
        self.give_slot(id, Backend::Virtio(Arc::new(device)))
    }

    /// Puts a device where it was, or else in the first slot that is free.
    fn give_slot(&mut self, id: &str, backend: Backend) -> Result<&mut Attached> {
        let mut slots = 1..=MAX_DEVICES as u8;
        let slot = match self.places.get(id) {
            Some(place) => slots.find(|&it| it == place.slot && !self.attached.contains_key(&it)),
            None => slots.find(|&slot| self.places.values().all(|it| it.slot != slot)),
        };
        let Some(slot) = slot else { invalid!("the VM has no slot for {id:?}") };
        self.places.entry(id.into()).or_insert(Place { slot, memory: None });
        let attached = Attached { id: id.into(), backend, pmem: None, passt: None };
        Ok(self.attached.entry(slot).or_insert(attached))
    }

    pub fn add_any(&mut self, device: &mut Device) -> Result<()> {
        match device {
            Device::Disk(it) => self.add_disk(it),
            Device::Pmem(it) => self.add_pmem(it),
            Device::Share(it) => self.add_share(it),
            Device::Network(it) => self.add_network(it),
            Device::Vsock(it) => self.add_vsock(it),
            Device::Passthrough(it) => self.add_passthrough(it),
        }
    }

    pub fn add_passthrough(&mut self, device: &Passthrough) -> Result<()> {
        let location =
            Location::find(&device.path).map_err(Error::passing_through(device.path.display()))?;
        let files = [ringlet_vfio::CONTAINER.into(), location.group_file()];
        self.rules.extend(files.map(|path| Rule::new(path, sandbox::Access::Write)));
        self.rules.push(Rule::new(ringlet_vfio::GROUPS, sandbox::Access::List));
        self.give_slot(&device.id, Backend::Host(location)).map(drop)
    }

    pub fn add_rng(&mut self, source: &Path) -> Result<()> {
        let rng = Rng::open(source).map_err(Error::unusable("the entropy source", source))?;
        self.add("__rng", rng).map(drop)
    }

    fn connect(&self, socket: &Path, kind: Kind) -> Result<Remote> {
        let (orders, path) = (self.orders.clone(), socket.to_owned());
        let on_loss = move |source| {
            let _ = orders.send(Order::Failed(Error::DaemonLost { socket: path, source }));
        };
        Remote::connect(socket, kind, on_loss)
            .map_err(Error::unusable("a vhost-user socket", socket))
    }

    pub fn add_balloon(&mut self, config: &Balloon) -> Result<balloon::Balloon> {
        let balloon = balloon::Balloon::new(config.options).doing("create the balloon")?;
        balloon.resize(config.size);
        self.add("__balloon", balloon.clone())?;
        self.drivers.push(guest::BALLOON_DRIVER);
        Ok(balloon)
    }
}
