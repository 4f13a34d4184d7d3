//! Fills guest RAM with the kernel or firmware, the initramfs and the description of the machine.
//! None of this needs KVM.

use std::fs::File;
use std::io::{self, Seek};

use ringlet_sys::{HUGE_PAGE_SIZE, MIN_PAGE_SIZE};
use vm_memory::{Bytes, GuestAddress, GuestMemoryMmap};

use super::layout::{MIB, RAM_START};
use super::{Board, Entry, Kernel, SystemInfo};
use crate::error::{Context, Result, invalid};

/// The longest command line that Linux reads, with the final NUL.
const COMMAND_LINE_SIZE: usize = 2048;
/// Every kernel can reach an initramfs below this offset in RAM.
const INITRAMFS_LIMIT: u64 = 2048 * MIB;
/// The least that a kernel allocates before it runs init.
const WORKING_MEMORY: u64 = 24 * MIB;
const WORKING_MEMORY_PER_CPU: u64 = MIB / 2;

/// The contents of an initramfs.
pub enum InitramfsImage {
    File(File),
    /// The bytes of both parts, one after the other.
    Parts(&'static [u8], Vec<u8>),
}

impl InitramfsImage {
    fn len(&self) -> io::Result<u64> {
        match self {
            Self::File(file) => Ok(file.metadata()?.len()),
            Self::Parts(first, second) => Ok((first.len() + second.len()) as u64),
        }
    }

    fn load(&self, ram: &GuestMemoryMmap, start: u64, len: u64) -> io::Result<()> {
        let loaded = match self {
            Self::File(file) => {
                let mut file = file;
                file.rewind()?;
                ram.read_exact_volatile_from(GuestAddress(start), &mut file, len as usize)
            }
            Self::Parts(first, second) => ram
                .write_slice(first, GuestAddress(start))
                .and_then(|()| ram.write_slice(second, GuestAddress(start + first.len() as u64))),
        };
        loaded.map_err(io::Error::other)
    }
}

/// What a guest boots.
pub struct BootImages {
    pub kernel: Kernel,
    pub initramfs: Option<InitramfsImage>,
    pub command_line: String,
    pub board: Board,
    pub smbios: Option<SystemInfo>,
    /// Without what virtio-mem adds.
    pub ram_size: u64,
}

/// An initramfs that fits in the rest of the kernel's last huge page costs the host no memory there.
fn initramfs_start(kernel_end: u64, len: u64, ram_size: u64) -> u64 {
    let after_kernel = kernel_end.next_multiple_of(MIN_PAGE_SIZE);
    if after_kernel + len <= kernel_end.next_multiple_of(HUGE_PAGE_SIZE) {
        after_kernel
    } else {
        RAM_START + (ram_size.min(INITRAMFS_LIMIT) - len) / MIN_PAGE_SIZE * MIN_PAGE_SIZE
    }
}

impl BootImages {
    /// Checks that a guest of this size can boot the images.
    pub fn check(&self, cpus: u8) -> Result<()> {
        if let excess @ 1.. = self.full_command_line().len().saturating_sub(COMMAND_LINE_SIZE) {
            invalid!("the kernel command line is too long for Linux; shorten it by {excess} bytes");
        }
        if self.command_line.contains('\0') {
            invalid!("the kernel command line has a NUL byte in it");
        }
        self.check_fit(self.initramfs_len()?, self.ram_size, cpus)
    }

    /// Loads the images into zeroed RAM, and returns the kernel's entry.
    pub fn load(&self, ram: &GuestMemoryMmap, cpus: u8) -> Result<Entry> {
        let ram_size = self.ram_size;
        // The file may have grown since it was checked, as before a reboot.
        let initramfs_len = self.initramfs_len()?;
        self.check_fit(initramfs_len, ram_size, cpus)?;
        let entry = self.kernel.load(ram, &self.command_line)?;
        let initramfs_start = initramfs_start(self.kernel.end, initramfs_len, ram_size);
        if let Some(initramfs) = &self.initramfs {
            initramfs.load(ram, initramfs_start, initramfs_len).context("read the initramfs")?;
        }
        self.describe_machine(ram, cpus, &entry, initramfs_start..initramfs_start + initramfs_len)?;
        Ok(entry)
    }

    /// Like [`load`](Self::load), for RAM that a guest has used. A reboot keeps the same RAM,
    /// because vhost-user backends have it mapped.
    pub fn reload(&self, ram: &GuestMemoryMmap, cpus: u8) -> Result<Entry> {
        self.check(cpus)?;
        let zeroes = vec![0; MIB as usize];
        for start in (RAM_START..self.kernel.end).step_by(zeroes.len()) {
            ram.write_slice(&zeroes, GuestAddress(start)).expect("the kernel fits");
        }
        self.load(ram, cpus)
    }

    fn initramfs_len(&self) -> Result<u64> {
        self.initramfs.as_ref().map_or(Ok(0), InitramfsImage::len).context("read the initramfs")
    }

    fn check_fit(&self, initramfs_len: u64, ram_size: u64, cpus: u8) -> Result<()> {
        let kernel = self.kernel.path().display();
        let images = (self.kernel.end - RAM_START).saturating_add(initramfs_len + MIB);
        if images > INITRAMFS_LIMIT {
            invalid!(
                "the kernel {kernel} and the initramfs must fit in 2 GiB; put files on a disk"
            );
        }
        // The initramfs is in memory twice while it is unpacked.
        let needed =
            images + initramfs_len + WORKING_MEMORY + WORKING_MEMORY_PER_CPU * u64::from(cpus);
        if needed > ram_size {
            invalid!(
                "{} MiB of memory is too little to boot {kernel}; give it at least {} MiB",
                ram_size / MIB,
                needed.div_ceil(MIB).next_multiple_of(8)
            );
        }
        Ok(())
    }
}
