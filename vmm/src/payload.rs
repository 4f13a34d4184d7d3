//! What a VM boots. A restored one needs that only if it reboots, so the files are opened on demand.

use std::path::PathBuf;

use crate::config::{Init, Source, VmConfig};
use crate::guest::{self, Plan};
use crate::machine::Bus;
use crate::machine::boot::{Kernel, Software};
use crate::{Error, Result};

enum Initramfs {
    None,
    File(Source),
    /// With the drivers of the VM's devices.
    Agent(Box<Plan>, Vec<&'static str>),
}

pub struct Payload {
    kernel: Source,
    initramfs: Initramfs,
    command_line: String,
    bus: Bus,
    opened: Option<Software>,
}

impl Payload {
    pub fn new(
        config: &VmConfig,
        kernel: Source,
        agent: Option<(Plan, Vec<&'static str>)>,
        end_of_pmem: u64,
    ) -> Self {
        let mut command_line = config.command_line.clone();
        let initramfs = match (&config.init, agent) {
            (Init::Own { initramfs: Some(path) }, _) => Initramfs::File(path.clone()),
            (_, Some((plan, drivers))) => {
                command_line = format!("{} {command_line}", guest::PARAMETERS);
                Initramfs::Agent(plan.into(), drivers)
            }
            (_, None) => Initramfs::None,
        };
        let is_extended = config.hotplug || !config.passthrough.is_empty();
        let bus = Bus { end_of_pmem, hotplug: config.hotplug, is_extended };
        Self { kernel, initramfs, command_line, bus, opened: None }
    }

    /// The files that are yet to be opened, should the guest boot.
    pub fn unopened(&self) -> Vec<PathBuf> {
        let more = match &self.initramfs {
            _ if self.opened.is_some() => return Vec::new(),
            Initramfs::None => None,
            Initramfs::File(path) => Some(path.to_path_buf()),
            Initramfs::Agent(..) => ringlet_kernel::module_directory(&self.kernel),
        };
        more.into_iter().chain([self.kernel.to_path_buf()]).collect()
    }

    pub fn software(&mut self) -> Result<&Software> {
        let software = self.opened.take().map_or_else(|| self.open(), Ok)?;
        Ok(self.opened.insert(software))
    }

    fn open(&self) -> Result<Software> {
        let kernel = Kernel::open(&self.kernel)?;
        let initramfs = match &self.initramfs {
            Initramfs::None => None,
            Initramfs::File(path) => {
                Some(path.open().map_err(Error::unusable("the initramfs", path))?.0)
            }
            Initramfs::Agent(plan, drivers) => Some(plan.initramfs(&self.kernel, drivers)?),
        };
        Ok(Software { kernel, initramfs, command_line: self.command_line.clone(), bus: self.bus })
    }
}
