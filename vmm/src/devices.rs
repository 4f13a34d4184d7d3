//! Opens the devices that a configuration asks for.

use std::collections::BTreeMap;
use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::fd::{AsFd, OwnedFd};
use std::path::Path;
use std::sync::{Arc, mpsc};

use rangemap::RangeSet;
use ringlet_devices::balloon;
use ringlet_devices::block::{self, Block, Image, ImageOptions};
use ringlet_devices::fs::{self, Access, Fs, IdMap, VersionTable};
use ringlet_devices::net::{Net, Nic, Stream, Tap};
use ringlet_devices::pmem::{self, MappedImage, Writes};
use ringlet_devices::rng::Rng;
use ringlet_devices::sandbox::{self, Rule};
use ringlet_devices::vsock::{self, Connector};
use ringlet_devices::{GuestDevice, console};
use ringlet_vfio::Location;
use ringlet_vhost_user::frontend::{Kind, Remote};
use ringlet_vhost_user::kernel;
use ringlet_virtqueue::DeviceMemory;

use crate::config::{Connection, Place, Places, Source, Target, VmConfig};
use crate::error::{Doing, invalid};
use crate::guest::{self, Plan};
use crate::machine::layout::{self, GIB, MIB};
use crate::machine::{Attached, Backend, Ends, PmemRange};
use crate::passt::{self, Passt};
use crate::pci::MAX_DEVICES;
use crate::supervisor::Order;
use crate::{
    Balloon, Cache, Console, Device, Disk, Error, Network, Passthrough, Pmem, Result, Root, Share,
    Vsock,
};

const ROOT: &str = "the root";
/// Linux spends a byte of RAM on keeping track of this many bytes of pmem.
const PMEM_PER_RAM: u64 = 64;
/// The most room that is kept for pmem to come, since a guest's addresses are limited.
const MAX_SPARE_PMEM: u64 = 64 * GIB;
const ROOT_ID: &str = "__root";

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
    orders: mpsc::Sender<Order>,
}

fn open_image(role: &'static str, path: &Source, options: ImageOptions) -> Result<Image> {
    let image = match path.given().map_err(Error::unusable(role, path))? {
        Some(file) => Image::adopt(file, path, options),
        None => Image::open(path, options),
    };
    image.map_err(|error| Error::unusable(role, path)(error.into()))
}

fn fs_options(share: &Share) -> io::Result<fs::Options> {
    Ok(fs::Options {
        access: if share.read_only { Access::ReadOnly } else { Access::ReadWrite },
        cache: match share.cache.unwrap_or_default() {
            Cache::Never => fs::Cache::Never,
            Cache::Auto => fs::Cache::Auto(share.timeout.unwrap_or(fs::DEFAULT_TIMEOUT)),
            Cache::Always => fs::Cache::Always,
            Cache::Shared => fs::Cache::Shared(VersionTable::open(&share.path)?.into()),
        },
        writeback: share.writeback,
        xattr: true,
        window: share.window,
        users: IdMap::new(&share.users).map_err(io::Error::other)?,
        groups: IdMap::new(&share.groups).map_err(io::Error::other)?,
        queues: share.queues,
        ..Default::default()
    })
}

fn random_mac() -> Result<[u8; 6]> {
    let mut mac: [u8; 6] = crate::random::bytes().doing("choose a MAC address")?;
    // Locally administered, and not multicast.
    mac[0] = mac[0] & !1 | 2;
    Ok(mac)
}

impl Devices {
    /// The loss of a daemon is reported to `orders`.
    pub fn new(config: &VmConfig, orders: mpsc::Sender<Order>) -> Self {
        let (attached, logs, vsock, plan, drivers, rules) = Default::default();
        let (places, end_of_pmem, ram_size) =
            (config.places.clone(), config.end_of_pmem, config.memory.size);
        Self { attached, places, logs, vsock, plan, drivers, rules, end_of_pmem, ram_size, orders }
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

    /// This comes after the disks and the pmem, whose names in the guest then never vary.
    pub fn add_root(&mut self, root: &Root, config: &VmConfig) -> Result<()> {
        let (directory, access) = match root {
            Root::Host => (Path::new("/"), Access::Partial(guest::host_view().into())),
            Root::Directory(directory) => (&**directory, Access::ReadOnly),
            Root::Image(path) => return self.add_root_image(&Source::at(path), config),
        };
        // An overlay expects its lower layer not to change, so nothing is gained by looking again.
        let options =
            fs::Options { access, cache: fs::Cache::Always, is_layer: true, ..Default::default() };
        let fs = Fs::new(guest::ROOT_TAG, directory, options);
        self.add_fs(ROOT_ID, fs.map_err(Error::unusable(ROOT, directory))?)?;
        self.plan = Some(Plan::on_shared_root(*root == Root::Host));
        Ok(())
    }

    fn add_fs(&mut self, id: &str, fs: Fs) -> Result<()> {
        self.rules.extend(fs.rules());
        self.add(id, fs).map(drop)
    }

    fn add_root_image(&mut self, path: &Source, config: &VmConfig) -> Result<()> {
        let options = ImageOptions { read_only: true, ..Default::default() };
        let (image, unusable) = (open_image(ROOT, path, options)?, Error::unusable(ROOT, path));
        let file_system = guest::identify(image.file()).map_err(&unusable)?;
        let is_affordable = self.cost_of_pmem_with(image.size()) <= self.ram_size / 8;
        // A program may write straight from its own constants.
        let suits =
            file_system.suits_dax && is_affordable && !config.has_device_that_sees_only_ram();
        if self.places.get(ROOT_ID).map_or(suits, |known| known.memory.is_some()) {
            self.plan = Some(Plan::on_pmem(config.pmem.len(), &file_system));
            let image = MappedImage::new(image, None, Writes::Refused).map_err(unusable)?;
            self.place(ROOT_ID, path, image)?;
        } else {
            self.plan = Some(Plan::on_disk(config.disks.len(), &file_system));
            self.add(ROOT_ID, Block::new(image, Default::default()).map_err(unusable)?)?;
            self.drivers.push(guest::DISK_DRIVER);
        }
        Ok(())
    }

    pub fn add_pmem(&mut self, pmem: &Pmem) -> Result<()> {
        const ROLE: &str = "pmem";
        let (Pmem { path, size, raw, .. }, writes) = (pmem, pmem.writes());
        let options = ImageOptions { read_only: writes != Writes::Kept, direct: false, raw: *raw };
        let image = open_image(ROLE, path, options)?;
        let is_known = self.places.contains_key(&pmem.id);
        let cost = self.cost_of_pmem_with(if is_known { 0 } else { size.unwrap_or(image.size()) });
        if cost > self.ram_size / 2 {
            let cost = cost.div_ceil(MIB);
            invalid!(
                "keeping track of this much pmem takes the guest {cost} MiB; give it at least {} \
                 MiB of memory, or use a disk",
                2 * cost
            );
        }
        let image = MappedImage::new(image, *size, writes).map_err(Error::unusable(ROLE, path))?;
        self.place(&pmem.id, path, image)
    }

    fn pmem_ranges(&self) -> impl Iterator<Item = Range<u64>> {
        self.places.values().filter_map(|it| it.memory.clone()).filter(|it| !it.is_empty())
    }

    /// The RAM that the guest would spend on the pmem so far, and `size` more.
    fn cost_of_pmem_with(&self, size: u64) -> u64 {
        (self.pmem_ranges().map(|it| it.end - it.start).chain([size]))
            .map(|it| it / PMEM_PER_RAM)
            .sum()
    }

    /// With hotplug, this leaves room for as much pmem as the guest could keep track of.
    pub fn end_of_pmem(&self, hotplug: bool) -> u64 {
        let spare = if hotplug { MAX_SPARE_PMEM.min(self.ram_size / 2 * PMEM_PER_RAM) } else { 0 };
        let used = self.pmem_ranges().map(|it| it.end).max();
        self.end_of_pmem
            .unwrap_or_else(|| used.unwrap_or(layout::pmem_start(self.ram_size)) + spare)
    }

    fn place(&mut self, id: &str, path: &Path, image: MappedImage) -> Result<()> {
        let room = layout::pmem_start(self.ram_size)..self.end_of_pmem.unwrap_or(u64::MAX);
        let (size, taken) = (image.size(), self.pmem_ranges().collect::<RangeSet<_>>());
        let known = self.places.get(id).and_then(|it| it.memory.clone());
        let known = known.filter(|it| room.contains(&it.start) && it.start < 1 << 52);
        let Some(Range { start: address, .. }) =
            known.or_else(|| taken.gaps(&room).find(|gap| gap.end - gap.start >= size))
        else {
            invalid!(
                "the guest has no addresses left for this pmem; remove some, or start with it"
            );
        };
        let (image, memory) = (Arc::new(image), address..address + size);
        let range = PmemRange { path: path.into(), address, image: image.clone() };
        self.add(id, pmem::Pmem::new(memory.clone(), move || image.sync()))?.pmem = Some(range);
        self.places.entry(id.into()).and_modify(|place| place.memory = Some(memory));
        self.drivers.extend(guest::PMEM_DRIVERS);
        Ok(())
    }

    pub fn add_balloon(&mut self, config: &Balloon) -> Result<balloon::Balloon> {
        let balloon = balloon::Balloon::new(config.options).doing("create the balloon")?;
        balloon.resize(config.size);
        self.add("__balloon", balloon.clone())?;
        self.drivers.push(guest::BALLOON_DRIVER);
        Ok(balloon)
    }

    pub fn add_disk(&mut self, disk: &Disk) -> Result<()> {
        const ROLE: &str = "a disk";
        let Disk { id, path, queues, .. } = disk;
        if disk.vhost_user {
            self.add(id, self.connect(path, Kind::Block { queues: *queues })?)?;
        } else {
            let options = block::Options { queues: *queues, serial: disk.serial.clone() };
            let block = Block::new(open_image(ROLE, path, disk.image)?, options);
            self.add(id, block.map_err(Error::unusable(ROLE, path))?)?;
        }
        self.drivers.push(guest::DISK_DRIVER);
        Ok(())
    }

    pub fn add_share(&mut self, share: &Share) -> Result<()> {
        let tag = match (&share.target, &mut self.plan) {
            (Target::MountPoint(path), Some(plan)) => {
                plan.mount_share(path, share.read_only, share.window.is_some())
            }
            (Target::MountPoint(_), None) => unreachable!("the configuration was checked"),
            (Target::Tag(tag), _) => tag.clone(),
        };
        if share.vhost_user {
            let daemon = self.connect(&share.path, Kind::Fs { tag, queues: share.queues })?;
            self.add(&share.id, daemon).map(drop)
        } else {
            let fs = fs_options(share).and_then(|options| Fs::new(&tag, &share.path, options));
            self.add_fs(&share.id, fs.map_err(Error::unusable("a shared directory", &share.path))?)
        }
    }

    /// One without a MAC address is given one.
    pub fn add_network(&mut self, network: &mut Network) -> Result<()> {
        let (mac, mtu) = (network.mac.map_or_else(random_mac, Ok)?, network.mtu);
        network.mac = Some(mac);
        let on_taps = |taps: io::Result<Vec<Tap>>, tap: &str| -> Result<Box<dyn GuestDevice>> {
            let taps = taps.map_err(|source| Error::Tap { tap: tap.into(), source })?;
            Ok(match network.vhost {
                true => Box::new(kernel::Net::open(taps).doing("use the kernel's vhost-net")?),
                false => Box::new(Net::new(taps, mtu)),
            })
        };
        let mut passt = None;
        let data_path: Box<dyn GuestDevice> = match &network.connection {
            Connection::Tap(name) => on_taps(Tap::open(name, network.pairs.into(), mtu), name)?,
            Connection::TapQueues(queues) => {
                let copies: io::Result<_> = queues.iter().map(OwnedFd::try_clone).collect();
                on_taps(copies.and_then(Tap::adopt), "a descriptor")?
            }
            Connection::VhostUser(socket) => {
                Box::new(self.connect(socket, Kind::Net { pairs: network.pairs })?)
            }
            Connection::User => {
                let stream = match passt::from_outside()? {
                    Some(port) => port,
                    None => {
                        let started =
                            Passt::start(mac, mtu.unwrap_or_default(), &network.published)?;
                        passt.insert(started).socket().doing("connect to passt")?.into()
                    }
                };
                Box::new(Net::new(vec![Stream::new(stream).doing("connect to passt")?], mtu))
            }
        };
        let withheld = network.withheld_features();
        self.add(&network.id, Nic { data_path, mac, mtu, withheld })?.passt = passt;
        self.drivers.push(guest::NETWORK_DRIVER);
        self.plan.iter_mut().for_each(|plan| plan.add_network(network));
        Ok(())
    }

    pub fn add_vsock(&mut self, config: &Vsock) -> Result<()> {
        if let Some(socket) = &config.daemon {
            return self.add(&config.id, self.connect(socket, Kind::Vsock)?).map(drop);
        } else if config.vhost {
            let device = kernel::Vsock::open(config.cid).doing("use the kernel's vhost-vsock")?;
            return self.add(&config.id, device).map(drop);
        }
        let device =
            vsock::Vsock::new(config.cid, config.options.clone()).map_err(|it| match it {
                vsock::Error::Socket { path, source } => {
                    Error::unusable("a vsock socket", &path)(source)
                }
                vsock::Error::System(source) => {
                    Error::System { task: "create the vsock device", source }
                }
                vsock::Error::Repeated(_) => Error::Config(it.to_string()),
            })?;
        self.vsock = Some(device.connector());
        self.rules.extend(config.options.rules());
        self.add(&config.id, device).map(drop)
    }

    /// Returns the ends of the serial port.
    pub fn add_consoles(&mut self, config: &VmConfig) -> Result<Ends> {
        let mut serial = self.open_ends(&config.serial)?;
        // One file opened twice would have each overwrite the other.
        let same = config.console == config.serial;
        let mut console = if same { serial.clone() } else { self.open_ends(&config.console)? };
        if same {
            let mut consoles =
                config.command_line.split(' ').filter(|it| it.starts_with("console="));
            let to_console = consoles.next_back().is_some_and(|it| it.starts_with("console=hvc"));
            if to_console { &mut serial } else { &mut console }.input = None;
        }
        if config.console != Console::Off {
            self.add("__console", console::Console::new(console.input, console.output))?;
        }
        Ok(serial)
    }

    fn open_ends(&mut self, console: &Console) -> Result<Ends> {
        let share = |stream: &dyn AsFd| {
            let copy =
                stream.as_fd().try_clone_to_owned().doing("share standard input and output")?;
            Ok::<_, Error>(Some(Arc::new(File::from(copy))))
        };
        Ok(match console {
            Console::Off | Console::Null => Ends::default(),
            Console::Stdio => Ends { input: share(&io::stdin())?, output: share(&io::stdout())? },
            Console::File(path) => Ends { input: None, output: Some(self.open_log(path)?) },
        })
    }

    fn open_log(&mut self, path: &Path) -> Result<Arc<File>> {
        let file = File::options().create(true).append(true).open(path);
        let file = Arc::new(file.map_err(Error::unusable("a console's output", path))?);
        self.logs.push(file.clone());
        Ok(file)
    }
}
