//! KVM's memslots: their ids, their dirty logs, and the ioctl that creates and deletes them.
#![allow(unsafe_code)]

use std::io;
use std::sync::Arc;

use kvm_bindings::{KVM_MEM_LOG_DIRTY_PAGES, KVM_MEM_READONLY, kvm_userspace_memory_region};
use parking_lot::Mutex;
use ringlet_sys::page_size;
use ringlet_virtqueue::{DirtyLog, Memory};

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
pub struct MemslotId(kvm_userspace_memory_region);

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
        Ok(MemslotId(region))
    }

    /// Has KVM log the vCPUs' writes to a memslot, or stop.
    pub fn set_logging(&self, id: &MemslotId, is_on: bool) -> io::Result<()> {
        let flags = id.0.flags | if is_on { KVM_MEM_LOG_DIRTY_PAGES } else { 0 };
        let region = kvm_userspace_memory_region { flags, ..id.0 };
        // SAFETY: the memslot has this range already.
        unsafe { self.vm.fd.set_user_memory_region(region) }.ioctl("KVM_SET_USER_MEMORY_REGION")
    }

    /// Moves what KVM has logged for a memslot to `log`.
    pub fn collect_dirty(&self, id: &MemslotId, log: &DirtyLog) -> io::Result<()> {
        let bitmap = self.vm.fd.get_dirty_log(id.0.slot, id.0.memory_size as usize);
        log.merge(id.0.guest_phys_addr, page_size(), &bitmap.ioctl("KVM_GET_DIRTY_LOG")?);
        Ok(())
    }

    /// After an error the memslot still exists. Otherwise `id` must not be used again.
    pub fn delete(&self, id: &MemslotId) -> io::Result<()> {
        let region = kvm_userspace_memory_region { slot: id.0.slot, ..Default::default() };
        // SAFETY: a size of 0 deletes the memslot, and gives KVM no memory.
        unsafe { self.vm.fd.set_user_memory_region(region) }.ioctl("KVM_SET_USER_MEMORY_REGION")?;
        self.ids.lock().free.push(id.0.slot);
        Ok(())
    }
}
