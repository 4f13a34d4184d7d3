//! Gives mapped images to KVM, and notices when the host can't provide their pages.
#![allow(unsafe_code)]

use std::io;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use kvm_bindings::{KVM_MEM_READONLY, kvm_userspace_memory_region};
use ringlet_devices::pmem::{MappedImage, Writes};
use ringlet_virtqueue::DeviceMemory;

use super::ioctl::Named;
use super::memory::VmWithMemory;
use crate::{Error, Result};

/// KVM takes a missing page for a slow one, and has the guest try again for ever. So a vCPU checks
/// the images whenever it has used this much processor time, which wakes no idle guest.
pub const CHECK_INTERVAL: Duration = Duration::from_millis(500);

/// An image at its place in the guest's addresses.
#[derive(Clone)]
pub struct PmemRange {
    pub path: PathBuf,
    pub address: u64,
    pub image: Arc<MappedImage>,
}

impl PmemRange {
    pub fn end(&self) -> u64 {
        self.address + self.image.size()
    }

    pub(super) fn register(&self, vm: &VmWithMemory) -> io::Result<Registered> {
        let registered = Registered { range: self.clone(), slot: vm.new_slot() };
        registered
            .set_size(vm, self.image.size())
            .inspect_err(|_| vm.free_slot(registered.slot))?;
        vm.memory.place(&(self.image.clone() as _), Some(self.address));
        Ok(registered)
    }
}

/// An image that is a memory slot of a VM.
pub struct Registered {
    range: PmemRange,
    slot: u32,
}

impl Registered {
    fn set_size(&self, vm: &VmWithMemory, memory_size: u64) -> io::Result<()> {
        let PmemRange { address, image, .. } = &self.range;
        let slot = kvm_userspace_memory_region {
            slot: self.slot,
            flags: if image.writes() == Writes::Refused { KVM_MEM_READONLY } else { 0 },
            guest_phys_addr: *address,
            memory_size,
            userspace_addr: image.start() as u64,
        };
        // SAFETY: the VM's memory, which outlives it, holds the image for as long as it is a slot.
        unsafe { vm.fd.set_user_memory_region(slot) }.named("KVM_SET_USER_MEMORY_REGION")
    }

    pub(super) fn unregister(self, vm: &VmWithMemory) {
        if self.set_size(vm, 0).is_ok() {
            vm.free_slot(self.slot);
            vm.memory.place(&(self.range.image as _), None);
        }
    }

    pub(super) fn expect_writes(&self) {
        self.range.image.expect_writes();
    }

    pub(super) fn check(&self) -> Result<()> {
        let PmemRange { path, image, .. } = &self.range;
        image.check().map_err(|source| Error::ImageLost { path: path.clone(), source })
    }
}
