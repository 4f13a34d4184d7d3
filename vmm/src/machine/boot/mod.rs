//! Fills a guest's memory with all that it needs to boot. None of this needs KVM.

mod info;
mod kernel;
mod registers;

use std::fs::File;
use std::io::{self, Seek};

use kernel::Entry;
pub use kernel::Kernel;
use kvm_ioctls::VcpuFd;
use ringlet_virtqueue::Memory;
use vm_memory::{Bytes, GuestAddress, GuestMemoryBackend, GuestMemoryRegion, GuestMemoryResult};

use super::layout::{ACPI, COMMAND_LINE, MIB, MP_TABLE, RESET_FLAG};
use super::platform::{NO_RESET, PANIC_PARAMETERS};
use super::{acpi, memory, mp_table};
use crate::Result;
use crate::config::MemoryConfig;
use crate::error::{Doing, invalid};

/// Linux on x86 reads this much of its command line, with the final NUL.
const COMMAND_LINE_SIZE: usize = 2048;
/// Every kernel can reach an initramfs below this.
const INITRAMFS_LIMIT: u64 = 2048 * MIB;
/// What a kernel allocates before it runs init, at the least.
const WORKING_MEMORY: u64 = 24 * MIB;
const WORKING_MEMORY_PER_CPU: u64 = MIB / 2;

/// What a guest boots.
pub struct Software {
    pub kernel: Kernel,
    pub initramfs: Option<File>,
    pub command_line: String,
    pub bus: acpi::Bus,
}

/// Memory in which a kernel is ready to be entered.
pub struct Loaded {
    pub memory: Memory,
    entry: Entry,
}

impl Software {
    pub fn load(&self, config: &MemoryConfig, cpus: u8) -> Result<Loaded> {
        if let excess @ 1.. = self.full_command_line().len().saturating_sub(COMMAND_LINE_SIZE) {
            invalid!("the kernel command line is too long for Linux; shorten it by {excess} bytes");
        }
        if self.command_line.contains('\0') {
            invalid!("the kernel command line has a NUL byte in it");
        }
        let initramfs_len = self.check_fit(config.size, cpus)?;
        self.fill(memory::allocate(config, &[])?, initramfs_len, cpus)
    }

    /// Prepares the next boot in the same memory, since daemons expect that to outlast a reset.
    pub fn reload(&self, memory: Memory, cpus: u8) -> Result<Loaded> {
        let initramfs_len = self.check_fit(size(&memory), cpus)?;
        let zeroes = vec![0; MIB as usize];
        for start in (0..self.kernel.end).step_by(zeroes.len()) {
            memory.mapping().write_slice(&zeroes, GuestAddress(start)).expect("the kernel fits");
        }
        self.fill(memory, initramfs_len, cpus)
    }

    /// Our parameters come first, so that the user's override them.
    fn full_command_line(&self) -> String {
        format!("{PANIC_PARAMETERS} {}\0", self.command_line)
    }

    fn fill(&self, memory: Memory, initramfs_len: u64, cpus: u8) -> Result<Loaded> {
        let (ram, size) = (memory.mapping(), size(&memory));
        let entry = self.kernel.load(ram)?;
        let start = (size.min(INITRAMFS_LIMIT) - initramfs_len) & !0xfff;
        if let Some(mut file) = self.initramfs.as_ref() {
            file.rewind().doing("read the initramfs")?;
            ram.read_exact_volatile_from(GuestAddress(start), &mut file, initramfs_len as usize)
                .map_err(io::Error::other)
                .doing("read the initramfs")?;
        }
        let write_tables = || -> GuestMemoryResult<()> {
            ram.write_slice(self.full_command_line().as_bytes(), GuestAddress(COMMAND_LINE))?;
            ram.write_slice(&acpi::tables(cpus, self.bus), GuestAddress(ACPI))?;
            ram.write_slice(&mp_table::tables(cpus), GuestAddress(MP_TABLE))?;
            ram.write_obj(NO_RESET, GuestAddress(RESET_FLAG))?;
            registers::write_tables(ram)?;
            info::write(ram, size, &entry, start..start + initramfs_len)
        };
        write_tables().expect("every guest has its first MiB");
        Ok(Loaded { memory, entry })
    }

    /// Returns the length of the initramfs.
    fn check_fit(&self, size: u64, cpus: u8) -> Result<u64> {
        let metadata = self.initramfs.as_ref().map(File::metadata).transpose();
        let initramfs_len = metadata.doing("read the initramfs")?.map_or(0, |it| it.len());
        let kernel = self.kernel.path().display();
        let images = self.kernel.end.saturating_add(initramfs_len + MIB);
        if images > INITRAMFS_LIMIT {
            invalid!(
                "the kernel {kernel} and the initramfs must fit in 2 GiB; put files on a disk"
            );
        }
        // The initramfs is in memory twice while it is unpacked.
        let needed =
            images + initramfs_len + WORKING_MEMORY + WORKING_MEMORY_PER_CPU * u64::from(cpus);
        if needed > size {
            let (has, needs) = (size / MIB, needed.div_ceil(MIB).next_multiple_of(8));
            invalid!(
                "{has} MiB of memory is too little to boot {kernel}; give it at least {needs} MiB"
            );
        }
        Ok(initramfs_len)
    }
}

fn size(memory: &Memory) -> u64 {
    memory.mapping().iter().map(GuestMemoryRegion::len).sum()
}

impl Loaded {
    /// The other processors wait until the boot processor starts them.
    pub(super) fn set_up(&self, vcpu: &VcpuFd, boots: bool) -> io::Result<()> {
        registers::set_model_specific(vcpu)?;
        if boots {
            registers::enter(vcpu, &self.entry)?;
        }
        Ok(())
    }
}
