//! KVM's memslots: their ids, and the one ioctl that creates and deletes them.
#![allow(unsafe_code)]

use std::io;
use std::sync::Arc;

use kvm_bindings::{KVM_MEM_READONLY, kvm_userspace_memory_region};
use parking_lot::Mutex;
use ringlet_virtqueue::Memory;

use crate::error::IoctlContext;
use crate::kvm::KvmVm;

/// Host memory that a memslot maps into the guest.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct HostRange {
    pub address: usize,
    pub size: u64,
    /// Guest writes become MMIO exits.
    pub read_only: bool,
}

/// The id of a memslot that exists. Dropping it leaves the memslot to go with the VM, which is much
/// faster than deleting it.
pub struct MemslotId(u32);

#[derive(Default)]
struct Ids {
    next: u32,
    free: Vec<u32>,
}

pub struct Memslots {
    vm: Arc<KvmVm>,
    ids: Mutex<Ids>,
}

impl Memslots {
    pub fn new(vm: Arc<KvmVm>) -> Self {
        Self { vm, ids: Mutex::default() }
    }

    pub fn memory(&self) -> &Memory {
        &self.vm.memory
    }

    /// Maps `host` into the guest at `gpa`.
    ///
    /// # Safety
    /// The range must be the guest's to use, and stay mapped until the memslot is deleted or no
    /// vCPU can run any more.
    pub unsafe fn create(&self, gpa: u64, host: HostRange) -> io::Result<MemslotId> {
        let mut ids = self.ids.lock();
        let id = ids.free.last().copied().unwrap_or(ids.next);
        let region = kvm_userspace_memory_region {
            slot: id,
            flags: if host.read_only { KVM_MEM_READONLY } else { 0 },
            guest_phys_addr: gpa,
            memory_size: host.size,
            userspace_addr: host.address as u64,
        };
        // SAFETY: the caller vouches for the range.
        unsafe { self.vm.fd.set_user_memory_region(region) }.ioctl("KVM_SET_USER_MEMORY_REGION")?;
        if ids.free.pop().is_none() {
            ids.next += 1;
        }
        Ok(MemslotId(id))
    }

    /// After an error the memslot still exists. Otherwise `id` must not be used again.
    pub fn delete(&self, id: &MemslotId) -> io::Result<()> {
        let region = kvm_userspace_memory_region { slot: id.0, ..Default::default() };
        // SAFETY: a size of 0 deletes the memslot, and gives KVM no memory.
        unsafe { self.vm.fd.set_user_memory_region(region) }.ioctl("KVM_SET_USER_MEMORY_REGION")?;
        self.ids.lock().free.push(id.0);
        Ok(())
    }
}
