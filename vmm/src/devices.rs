//! Opens the devices that a configuration asks for.

use std::fs::File;
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::path::Path;
use std::sync::{Arc, mpsc};

use ringlet_devices::balloon;
use ringlet_devices::block::{self, Block, Image, ImageOptions};
use ringlet_devices::fs::{self, Access, Fs, IdMap, VersionTable};
use ringlet_devices::net::{Net, Nic, Stream, Tap};
use ringlet_devices::pmem::{self, MappedImage, Writes};
use ringlet_devices::vsock::{self, Connector};
use ringlet_devices::{GuestDevice, console};
use ringlet_vhost_user::frontend::{Kind, Remote};
use ringlet_virtqueue::DeviceMemory;

use crate::config::{Connection, Target, VmConfig};
use crate::error::{Doing, invalid};
use crate::guest::{self, Plan};
use crate::machine::layout::{self, MIB};
use crate::machine::{Ends, PmemRange};
use crate::passt::{self, Passt};
use crate::supervisor::Event;
use crate::{Balloon, Cache, Console, Disk, Error, Network, Pmem, Result, Root, Share, Vsock};

const ROOT: &str = "the root";
/// Linux spends a byte of RAM on keeping track of this many bytes of pmem.
const PMEM_PER_RAM: u64 = 64;

/// The list of a VM's devices, in the order of their slots.
pub struct Devices {
    pub virtio: Vec<Arc<dyn GuestDevice>>,
    /// Those that have counters, by id.
    pub counted: Vec<(String, Arc<dyn GuestDevice>)>,
    /// Files to empty once the start is certain.
    pub logs: Vec<Arc<File>>,
    pub passt: Option<Passt>,
    /// What the agent must know of the devices, if the guest has it.
    pub plan: Option<Plan>,
    /// The drivers that the devices need.
    pub drivers: Vec<&'static str>,
    pub pmem: Vec<PmemRange>,
    disks: usize,
    ram_size: u64,
    events: mpsc::Sender<Event>,
}

pub fn disk_id(index: usize) -> String {
    format!("_disk{index}")
}

pub fn network_id(index: usize) -> String {
    format!("_net{index}")
}

fn open_image(role: &'static str, path: &Path, options: ImageOptions) -> Result<Image> {
    Image::open(path, options).map_err(|error| Error::unusable(role, path)(error.into()))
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
    /// The loss of a daemon is reported to `events`.
    pub fn new(ram_size: u64, events: mpsc::Sender<Event>) -> Self {
        let (virtio, counted, logs, passt, plan, drivers, pmem, disks) = Default::default();
        Self { virtio, counted, logs, passt, plan, drivers, pmem, disks, ram_size, events }
    }

    pub fn add(&mut self, device: impl GuestDevice + 'static) {
        self.virtio.push(Arc::new(device));
    }

    fn add_counted(&mut self, id: String, device: impl GuestDevice + 'static) {
        let device = Arc::new(device);
        self.virtio.push(device.clone());
        self.counted.push((id, device));
    }

    fn connect(&self, socket: &Path, kind: Kind) -> Result<Remote> {
        let (events, path) = (self.events.clone(), socket.to_owned());
        let on_loss = move |source| {
            let _ = events.send(Event::Failed(Error::DaemonLost { socket: path, source }));
        };
        Remote::connect(socket, kind, on_loss)
            .map_err(Error::unusable("a vhost-user socket", socket))
    }

    /// This comes after the disks and the pmem, whose names in the guest then never vary.
    pub fn add_root(&mut self, root: &Root, has_daemons: bool) -> Result<()> {
        let (directory, access) = match root {
            Root::Host => (Path::new("/"), Access::Partial(guest::host_view().into())),
            Root::Directory(directory) => (&**directory, Access::ReadOnly),
            Root::Image(path) => return self.add_root_image(path, has_daemons),
        };
        // An overlay expects its lower layer not to change, so nothing is gained by looking again.
        let options =
            fs::Options { access, cache: fs::Cache::Always, is_layer: true, ..Default::default() };
        let fs = Fs::new(guest::ROOT_TAG, directory, options);
        self.add(fs.map_err(Error::unusable(ROOT, directory))?);
        self.plan = Some(Plan::on_shared_root(*root == Root::Host));
        Ok(())
    }

    fn add_root_image(&mut self, path: &Path, has_daemons: bool) -> Result<()> {
        let options = ImageOptions { read_only: true, ..Default::default() };
        let (image, unusable) = (open_image(ROOT, path, options)?, Error::unusable(ROOT, path));
        let file_system = guest::identify(image.file()).map_err(&unusable)?;
        let is_affordable = self.cost_of_pmem_with(image.size()) <= self.ram_size / 8;
        // A daemon couldn't see what a program writes from its own constants.
        if file_system.suits_dax && is_affordable && !has_daemons {
            self.plan = Some(Plan::on_pmem(self.pmem.len(), &file_system));
            self.place(path, MappedImage::new(image, None, Writes::Refused).map_err(unusable)?);
        } else {
            self.plan = Some(Plan::on_disk(self.disks, &file_system));
            self.add(Block::new(image, Default::default()).map_err(unusable)?);
            self.drivers.push(guest::DISK_DRIVER);
        }
        Ok(())
    }

    pub fn add_pmem(&mut self, pmem: &Pmem) -> Result<()> {
        const ROLE: &str = "pmem";
        let (Pmem { path, size, raw, .. }, writes) = (pmem, pmem.writes());
        let options = ImageOptions { read_only: writes != Writes::Kept, direct: false, raw: *raw };
        let image = open_image(ROLE, path, options)?;
        let cost = self.cost_of_pmem_with(size.unwrap_or(image.size()));
        if cost > self.ram_size / 2 {
            let cost = cost.div_ceil(MIB);
            invalid!(
                "keeping track of this much pmem takes the guest {cost} MiB; give it at least {} \
                 MiB of memory, or use a disk",
                2 * cost
            );
        }
        let image = MappedImage::new(image, *size, writes).map_err(Error::unusable(ROLE, path))?;
        self.place(path, image);
        Ok(())
    }

    /// The RAM that the guest would spend on the pmem so far, and `size` more.
    fn cost_of_pmem_with(&self, size: u64) -> u64 {
        (self.pmem.iter().map(|it| it.image.size()).chain([size])).map(|it| it / PMEM_PER_RAM).sum()
    }

    /// Where the next pmem would begin.
    pub fn end_of_pmem(&self) -> u64 {
        self.pmem.last().map_or(layout::pmem_start(self.ram_size), PmemRange::end)
    }

    fn place(&mut self, path: &Path, image: MappedImage) {
        let (address, image) = (self.end_of_pmem(), Arc::new(image));
        let range = PmemRange { path: path.into(), address, image: image.clone() };
        self.add(pmem::Pmem::new(address..range.end(), move || image.sync()));
        self.pmem.push(range);
        self.drivers.extend(guest::PMEM_DRIVERS);
    }

    pub fn add_balloon(&mut self, config: &Balloon) -> Result<balloon::Balloon> {
        let balloon = balloon::Balloon::new(config.options).doing("create the balloon")?;
        balloon.resize(config.size);
        self.add(balloon.clone());
        self.drivers.push(guest::BALLOON_DRIVER);
        Ok(balloon)
    }

    pub fn add_disk(&mut self, disk: &Disk) -> Result<()> {
        const ROLE: &str = "a disk";
        let Disk { path, queues, .. } = disk;
        if disk.vhost_user {
            self.add(self.connect(path, Kind::Block { queues: *queues })?);
        } else {
            let options = block::Options { queues: *queues, serial: disk.serial.clone() };
            let block = Block::new(open_image(ROLE, path, disk.image)?, options);
            self.add_counted(disk_id(self.disks), block.map_err(Error::unusable(ROLE, path))?);
        }
        self.disks += 1;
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
            self.add(self.connect(&share.path, Kind::Fs { tag, queues: share.queues })?);
        } else {
            let fs = fs_options(share).and_then(|options| Fs::new(&tag, &share.path, options));
            self.add(fs.map_err(Error::unusable("a shared directory", &share.path))?);
        }
        Ok(())
    }

    /// `index` counts the VM's networks. One without an address is given one.
    pub fn add_network(&mut self, index: usize, network: &mut Network) -> Result<()> {
        let (mac, mtu) = (network.mac.map_or_else(random_mac, Ok)?, network.mtu);
        network.mac = Some(mac);
        let on_taps = |taps: io::Result<Vec<Tap>>, tap: &str| match taps {
            Ok(taps) => Ok(Box::new(Net::new(taps, mtu))),
            Err(source) => Err(Error::Tap { tap: tap.into(), source }),
        };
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
                        let passt = Passt::start(mac, mtu.unwrap_or_default(), &network.published)?;
                        self.passt.insert(passt).socket().doing("connect to passt")?.into()
                    }
                };
                Box::new(Net::new(vec![Stream::new(stream).doing("connect to passt")?], mtu))
            }
        };
        let withheld = network.withheld_features();
        self.add_counted(network_id(index), Nic { data_path, mac, mtu, withheld });
        self.drivers.push(guest::NETWORK_DRIVER);
        if let Some(plan) = self.plan.as_mut().filter(|_| network.is_user()) {
            plan.configure(passt::interface(format!("eth{index}")), passt::NAME_SERVER);
        }
        Ok(())
    }

    /// Returns the way to the device, if it is in this process.
    pub fn add_vsock(&mut self, config: &Vsock) -> Result<Option<Connector>> {
        if let Some(socket) = &config.daemon {
            self.add(self.connect(socket, Kind::Vsock)?);
            return Ok(None);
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
        let connector = device.connector();
        self.add(device);
        Ok(Some(connector))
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
            self.add(console::Console::new(console.input, console.output));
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
