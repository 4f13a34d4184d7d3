//! Memory of a device, which is a slot of the VM for as long as the guest has it placed.
#![allow(unsafe_code)]

use std::io;
use std::mem::ManuallyDrop;
use std::sync::Arc;

use kvm_bindings::kvm_userspace_memory_region;
use parking_lot::Mutex;

use super::ioctl::Named;
use super::memory::VmWithMemory;
use crate::pci::Placeable;

pub struct Movable<T> {
    vm: Arc<VmWithMemory>,
    /// With no guest address.
    request: kvm_userspace_memory_region,
    address: Mutex<Option<u64>>,
    backing: ManuallyDrop<T>,
}

impl<T> Movable<T> {
    /// # Safety
    /// `backing` must keep the `size` bytes at `start` mapped, for the guest to do with as `flags` say.
    pub unsafe fn new(
        vm: &Arc<VmWithMemory>,
        start: usize,
        size: u64,
        flags: u32,
        backing: T,
    ) -> Self {
        let request = kvm_userspace_memory_region {
            slot: vm.new_slot(),
            flags,
            guest_phys_addr: 0,
            memory_size: size,
            userspace_addr: start as u64,
        };
        Self {
            vm: vm.clone(),
            request,
            address: Mutex::default(),
            backing: ManuallyDrop::new(backing),
        }
    }

    pub fn backing(&self) -> &T {
        &self.backing
    }

    pub fn address(&self) -> Option<u64> {
        *self.address.lock()
    }

    /// Calls `on_change` after each step that succeeds.
    pub fn move_to(&self, wanted: Option<u64>, on_change: impl Fn(Option<u64>)) -> io::Result<()> {
        let mut address = self.address.lock();
        for step in [None, wanted] {
            if *address != wanted && *address != step {
                let memory_size = step.map_or(0, |_| self.request.memory_size);
                let guest_phys_addr = step.unwrap_or(0);
                let request =
                    kvm_userspace_memory_region { guest_phys_addr, memory_size, ..self.request };
                // SAFETY: the backing has these bytes, and `drop` removes the slot before it goes.
                unsafe { self.vm.fd.set_user_memory_region(request) }
                    .named("KVM_SET_USER_MEMORY_REGION")?;
                *address = step;
                on_change(step);
            }
        }
        Ok(())
    }
}

impl<T: Send> Placeable for Movable<T> {
    fn place(&self, address: Option<u64>) -> io::Result<()> {
        self.move_to(address, drop)
    }
}

impl<T> Drop for Movable<T> {
    fn drop(&mut self) {
        // After a failure, KVM may still use the addresses.
        if self.move_to(None, drop).is_ok() {
            self.vm.free_slot(self.request.slot);
            // SAFETY: nothing uses it after this.
            unsafe { ManuallyDrop::drop(&mut self.backing) };
        }
    }
}
