//! Turns a configuration into devices and a loaded kernel.

use std::fs::File;
use std::io;
use std::os::fd::AsFd;
use std::path::Path;
use std::sync::Arc;

use ringlet_devices::block::{Block, Image, ImageError};
use ringlet_devices::fs::{self, Access, Cache, Fs};
use ringlet_devices::vsock::{Connector, Vsock};
use ringlet_devices::{Device, console, rng::Rng};
use ringlet_virtqueue::Layout;

use crate::config::{Init, MemoryConfig, Target, VmConfig};
use crate::error::Doing;
use crate::guest::{self, Plan};
use crate::machine::boot::{self, Kernel, Loaded, Software};
use crate::machine::{Ends, Hardware};
use crate::{Console, Error, Result, Ring, Root, Vm};

/// The guest's address when only the agent uses vsock.
const DEFAULT_CID: u32 = 3;

/// A VM that is checked and loaded, and holds its files, but has not touched KVM.
pub struct PreparedVm {
    pub(crate) hardware: Hardware,
    pub(crate) software: Software,
    pub(crate) memory: MemoryConfig,
    pub(crate) loaded: Loaded,
    /// The way to the agent, if the guest has it.
    pub(crate) agent: Option<Connector>,
    /// Files to empty once the start is certain.
    pub(crate) logs: Vec<Arc<File>>,
}

impl PreparedVm {
    pub(crate) fn new(config: VmConfig) -> Result<Self> {
        config.check()?;
        let kernel = config.kernel.as_deref().map(Kernel::open).transpose()?;
        let mut devices = Devices::default();
        let mut plan = match &config.init {
            Init::Agent(root) => Some(devices.add_root(root)?),
            Init::Own { .. } => None,
        };
        devices.add_storage(&config, plan.as_mut())?;
        let rng = Rng::open(&config.entropy_source);
        devices.add(rng.map_err(Error::unusable("the entropy source", &config.entropy_source))?);
        let connector = devices.add_vsock(&config)?;

        // The default kernel comes late, since it may take a download.
        let kernel = match kernel {
            Some(kernel) => kernel,
            None => {
                Kernel::open(&crate::kernel::built().map_or_else(crate::kernel::distribution, Ok)?)?
            }
        };
        let (initramfs, command_line) = match (&config.init, plan) {
            (Init::Own { initramfs: Some(path) }, _) => {
                let (file, _) =
                    boot::open_file(path).map_err(Error::unusable("the initramfs", path))?;
                (Some(file), config.command_line.clone())
            }
            (_, Some(plan)) => {
                let command_line = format!("{} {}", guest::PARAMETERS, config.command_line);
                (Some(plan.initramfs(kernel.path())?), command_line)
            }
            (_, None) => (None, config.command_line.clone()),
        };
        let software = Software { kernel, initramfs, command_line };
        let cpus = config.cpus as u8;
        let loaded = software.load(&config.memory, cpus)?;

        let serial = devices.add_consoles(&config)?;
        let ring = match config.ring {
            Ring::Packed => Layout::Packed,
            Ring::Split => Layout::Split,
        };
        Ok(Self {
            hardware: Hardware { cpus, ring, devices: devices.virtio, serial },
            software,
            memory: config.memory,
            loaded,
            agent: connector.filter(|_| matches!(config.init, Init::Agent(_))),
            logs: devices.logs,
        })
    }

    /// Starts the VM. One that takes commands is ready for them on return.
    pub fn start(self) -> Result<Vm> {
        Vm::start(self)
    }
}

/// The list of a VM's devices, in the order of their slots.
#[derive(Default)]
struct Devices {
    virtio: Vec<Arc<dyn Device>>,
    logs: Vec<Arc<File>>,
}

fn open_image(role: &'static str, path: &Path, read_only: bool) -> Result<Image> {
    Image::open(path, read_only).map_err(|error| {
        Error::unusable(role, path)(match error {
            ImageError::Io(error) => error,
            ImageError::InUse => io::Error::new(io::ErrorKind::ResourceBusy, error),
            ImageError::NotAnImage => io::Error::new(io::ErrorKind::InvalidInput, error),
        })
    })
}

impl Devices {
    fn add(&mut self, device: impl Device + 'static) {
        self.virtio.push(Arc::new(device));
    }

    fn add_root(&mut self, root: &Root) -> Result<Plan> {
        const ROLE: &str = "the root";
        let (directory, access) = match root {
            Root::Host => (Path::new("/"), Access::Partial(guest::host_view().into())),
            Root::Directory(directory) => (&**directory, Access::ReadOnly),
            Root::Image(path) => {
                let image = open_image(ROLE, path, true)?;
                let plan =
                    Plan::on_first_disk(image.file()).map_err(Error::unusable(ROLE, path))?;
                self.add(Block::new(image));
                return Ok(plan);
            }
        };
        // An overlay expects its lower layer not to change, so nothing is gained by looking again.
        let fs = Fs::new(guest::ROOT_TAG, directory, fs::Options { access, cache: Cache::Always });
        self.add(fs.map_err(Error::unusable(ROLE, directory))?);
        Ok(Plan::on_shared_root(*root == Root::Host))
    }

    fn add_storage(&mut self, config: &VmConfig, mut plan: Option<&mut Plan>) -> Result<()> {
        for disk in &config.disks {
            self.add(Block::new(open_image("a disk", &disk.path, disk.read_only)?));
            plan.iter_mut().for_each(|plan| plan.need(guest::DISK_DRIVER));
        }
        for share in &config.shares {
            let tag = match (&share.target, &mut plan) {
                (Target::MountPoint(path), Some(plan)) => plan.mount_share(path, share.read_only),
                (Target::MountPoint(_), None) => unreachable!("the configuration was checked"),
                (Target::Tag(tag), _) => tag.clone(),
            };
            let access = if share.read_only { Access::ReadOnly } else { Access::ReadWrite };
            let fs = Fs::new(&tag, &share.directory, fs::Options { access, cache: Cache::Auto });
            self.add(fs.map_err(Error::unusable("a shared directory", &share.directory))?);
        }
        Ok(())
    }

    fn add_vsock(&mut self, config: &VmConfig) -> Result<Option<Connector>> {
        let vsock = match (&config.vsock, &config.init) {
            (Some((cid, socket)), _) => Vsock::new(*cid, Some(socket))
                .map_err(Error::unusable("the vsock socket", socket))?,
            (None, Init::Agent(_)) => {
                Vsock::new(DEFAULT_CID, None).doing("create the vsock device")?
            }
            (None, Init::Own { .. }) => return Ok(None),
        };
        let connector = vsock.connector();
        self.add(vsock);
        Ok(Some(connector))
    }

    /// Returns the ends of the serial port.
    fn add_consoles(&mut self, config: &VmConfig) -> Result<Ends> {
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
