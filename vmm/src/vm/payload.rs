//! What a VM boots. A restored VM needs that only for a reboot, so the files are opened on demand.

use std::path::PathBuf;

use ringlet_kernel::Modules;
use ringlet_virtqueue::Memory;

use super::machine::{InitialState, Start};
use crate::arch::{
    self, Board, BootImages, DeviceLayout, InitramfsImage, Kernel, PciLayout, SystemInfo,
};
use crate::config::{MemoryConfig, Platform, Source, Transport, VmConfig};
use crate::error::{Error, Result};
use crate::guest::AgentSetup;
use crate::memory;

/// Added memory goes online at once, and as far as is safe in a zone from which it can be taken again.
const MEM_PARAMETERS: &str = "memhp_default_state=online memory_hotplug.online_policy=auto-movable";

enum Initramfs {
    None,
    File(Source),
    /// Built around the agent, with the kernel modules of the VM's devices.
    Agent(Box<AgentSetup>, Vec<&'static str>),
}

pub struct Payload {
    kernel: Source,
    /// The kernel's modules, if it has any and the guest has an agent to load them.
    pub modules: Option<Modules>,
    initramfs: Initramfs,
    command_line: String,
    board: Board,
    smbios: Option<SystemInfo>,
    ram_size: u64,
    opened: Option<BootImages>,
}

impl Payload {
    pub fn new(
        config: &VmConfig,
        kernel: Source,
        agent: Option<(AgentSetup, Vec<&'static str>)>,
        pmem_end: u64,
    ) -> Result<Self> {
        let modules = agent.as_ref().and_then(|_| Modules::of(&kernel));
        let mut command_line = config.payload.command_line.clone();
        if config.memory.hotplug_region().is_some() && !config.payload.is_firmware {
            command_line = format!("{MEM_PARAMETERS} {command_line}");
        }
        let initramfs = match (&config.payload.initramfs, agent) {
            (_, Some((setup, drivers))) => {
                command_line = format!("{} {command_line}", arch::AGENT_KERNEL_PARAMETERS);
                Initramfs::Agent(setup.into(), drivers)
            }
            (Some(path), None) => Initramfs::File(path.clone()),
            (None, None) => Initramfs::None,
        };
        let has_ecam = config.hotplug || !config.passthrough.is_empty();
        let devices = match config.transport() {
            Transport::Pci => {
                DeviceLayout::Pci(PciLayout { pmem_end, hotplug: config.hotplug, has_ecam })
            }
            Transport::Mmio => DeviceLayout::Mmio { last_slot: config.device_count() as u8 },
        };
        let board = Board {
            devices,
            topology: config.cpus.topology(),
            has_cpu_hotplug: config.cpus.has_hotplug,
            has_watchdog: config.watchdog,
            has_firmware: config.payload.is_firmware,
        };
        let platform = config.platform.clone().or(board.has_firmware.then(Platform::default));
        let smbios = platform.map(|platform| platform.system_info()).transpose()?;
        let ram_size = config.memory.size;
        Ok(Self { kernel, modules, initramfs, command_line, board, smbios, ram_size, opened: None })
    }

    /// The files that a boot would still have to open.
    pub fn unopened(&self) -> Vec<PathBuf> {
        let more = match &self.initramfs {
            _ if self.opened.is_some() => return Vec::new(),
            Initramfs::None | Initramfs::Agent(..) => None,
            Initramfs::File(path) => Some(path.to_path_buf()),
        };
        more.into_iter().chain([self.kernel.to_path_buf()]).collect()
    }

    /// Allocates guest RAM, and loads the images into it.
    pub fn load(&mut self, config: &MemoryConfig, cpus: u8) -> Result<InitialState> {
        let images = self.images()?;
        images.check(cpus)?;
        let memory = memory::allocate(config, &[])?;
        let entry = images.load(memory.mapping(), cpus)?;
        Ok(InitialState { memory, start: Start::Boot(entry) })
    }

    /// Loads the images again, for a reboot.
    pub fn reload(&mut self, memory: Memory, cpus: u8) -> Result<InitialState> {
        let entry = self.images()?.reload(memory.mapping(), cpus)?;
        Ok(InitialState { memory, start: Start::Boot(entry) })
    }

    fn images(&mut self) -> Result<&BootImages> {
        let images = match self.opened.take() {
            Some(images) => images,
            None => self.open()?,
        };
        Ok(self.opened.insert(images))
    }

    fn open(&mut self) -> Result<BootImages> {
        let kernel = Kernel::new(&self.kernel, self.kernel.open())?;
        let initramfs = match &mut self.initramfs {
            Initramfs::None => None,
            Initramfs::File(path) => {
                let (file, _) = path.open().map_err(Error::unusable("the initramfs", &*path))?;
                Some(InitramfsImage::File(file))
            }
            Initramfs::Agent(setup, drivers) => {
                let (agent, rest) = setup.initramfs(self.modules.as_ref(), drivers)?;
                Some(InitramfsImage::Parts(agent, rest))
            }
        };
        Ok(BootImages {
            kernel,
            initramfs,
            command_line: self.command_line.clone(),
            board: self.board,
            smbios: self.smbios.clone(),
            ram_size: self.ram_size,
        })
    }
}
