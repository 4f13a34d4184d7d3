//! Everything that can be found wrong with a configuration without opening a file.

use ringlet_bus::pci::MAX_DEVICES;
use ringlet_sys::HUGE_PAGE_SIZE;

use super::{Console, Disk, HugePages, Init, Pmem, VmConfig};
use crate::Result;
use crate::arch::MAX_VCPUS as MAX_CPUS;
use crate::arch::layout::MIB;
use crate::error::invalid;

const MIN_MEMORY: u64 = 64 * MIB;
const MAX_MEMORY: u64 = 1 << 40;
const MAX_QUEUES: usize = 64;

pub(super) fn check_queues(device: &str, queues: usize) -> Result<()> {
    if !(1..=MAX_QUEUES).contains(&queues) {
        invalid!("{device} has 1 to {MAX_QUEUES} queues, not {queues}");
    }
    Ok(())
}

impl VmConfig {
    pub(crate) fn check(&self) -> Result<()> {
        if !(1..=MAX_CPUS).contains(&self.cpus) {
            invalid!("a VM has 1 to {MAX_CPUS} vCPUs, not {}", self.cpus);
        }
        self.timing.check(self.cpus)?;
        self.vsock.iter().try_for_each(|vsock| vsock.check(&self.init))?;
        self.check_memory()?;
        self.check_device_count()?;
        self.check_passthrough()?;
        self.disks.iter().try_for_each(Disk::check)?;
        self.pmem.iter().try_for_each(Pmem::check)?;
        self.balloon.iter().try_for_each(|balloon| balloon.check(self))?;
        self.networks.iter().try_for_each(|network| network.check(&self.init))?;
        if self.networks.iter().filter(|network| network.is_user()).count() > 1 {
            invalid!("a VM has at most one user network");
        }
        let mut shares = self.shares.iter().enumerate();
        shares.try_for_each(|(index, share)| share.check(&self.shares[..index], &self.init))
    }

    fn check_memory(&self) -> Result<()> {
        if self.memory.shared == Some(false) && self.uses_daemons() {
            invalid!("a vhost-user daemon needs shared memory; leave out shared=off");
        }
        let size = self.memory.size;
        let shown = match size % MIB {
            0 => format!("{} MiB", size / MIB),
            _ => format!("{size} bytes"),
        };
        if size < MIN_MEMORY {
            invalid!("{shown} of memory is too little; a VM needs at least 64 MiB (64M)");
        }
        if size > MAX_MEMORY {
            invalid!("{shown} of memory is too much; a VM has at most 1 TiB");
        }
        let unit = if self.memory.huge_pages == HugePages::Reserved { HUGE_PAGE_SIZE } else { MIB };
        if !size.is_multiple_of(unit) {
            let (unit, next) = (unit / MIB, size.next_multiple_of(unit) / MIB);
            invalid!("{shown} of memory is no multiple of {unit} MiB; {next} MiB would do");
        }
        Ok(())
    }

    fn check_device_count(&self) -> Result<()> {
        let has_agent = matches!(self.init, Init::Agent(_));
        let others = [
            true,
            has_agent,
            has_agent || self.vsock.is_some(),
            self.console != Console::Off,
            self.balloon.is_some(),
        ];
        let room = MAX_DEVICES - others.into_iter().filter(|&present| present).count();
        let wanted = self.disks.len()
            + self.pmem.len()
            + self.shares.len()
            + self.networks.len()
            + self.passthrough.len();
        if wanted > room {
            invalid!(
                "this VM has room for {room} disks, pmem images, shares, networks and devices of the \
                 host, not {wanted}"
            );
        }
        Ok(())
    }
}
