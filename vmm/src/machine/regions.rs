//! Gives a device's shared memory regions to KVM.
#![allow(unsafe_code)]

use std::io;
use std::ops::Range;
use std::sync::Arc;

use kvm_bindings::{KVM_MEM_READONLY, kvm_userspace_memory_region};
use parking_lot::Mutex;
use ringlet_devices::regions::{Mapper, Region, Source, Window};
use ringlet_virtqueue::DeviceMemory;
use rustix::io::Errno;

use super::memory::VmWithMemory;
use super::truncation::{Guard, GuardedWindow};
use crate::pci::Regions;

enum Backing {
    ReadOnly(Window),
    Writable(Arc<GuardedWindow>),
}

struct Slot {
    region: Region,
    number: u32,
    backing: Backing,
    address: Mutex<Option<u64>>,
}

/// Each region is a memory slot of the VM for as long as the guest has it placed.
pub struct KvmRegions {
    vm: Arc<VmWithMemory>,
    slots: Vec<Slot>,
}

impl KvmRegions {
    pub fn new(vm: Arc<VmWithMemory>, guard: &Guard, regions: &[Region]) -> io::Result<Self> {
        let slots = regions.iter().map(|&region| {
            let backing = match region.writable {
                true => Backing::Writable(guard.new_window(region.size)?),
                false => Backing::ReadOnly(Window::new(region.size)?),
            };
            Ok(Slot { region, number: vm.new_slot(), backing, address: Mutex::default() })
        });
        Ok(Self { slots: slots.collect::<io::Result<_>>()?, vm })
    }

    fn slot(&self, region: u8) -> io::Result<&Slot> {
        Ok(self.slots.iter().find(|slot| slot.region.id == region).ok_or(Errno::INVAL)?)
    }

    fn register(&self, slot: &Slot, address: Option<u64>) -> io::Result<()> {
        let (flags, start) = match &slot.backing {
            Backing::ReadOnly(window) => (KVM_MEM_READONLY, window.start()),
            Backing::Writable(window) => (0, window.start()),
        };
        let request = kvm_userspace_memory_region {
            slot: slot.number,
            flags,
            guest_phys_addr: address.unwrap_or(0),
            memory_size: address.map_or(0, |_| slot.region.size),
            userspace_addr: start as u64,
        };
        // SAFETY: the window is this large, and `drop` removes the slot before the window goes.
        unsafe { self.vm.fd.set_user_memory_region(request) }?;
        if let Backing::Writable(window) = &slot.backing {
            self.vm.memory.place(&(window.clone() as _), address);
        }
        Ok(())
    }
}

impl Mapper for KvmRegions {
    fn map(&self, region: u8, range: Range<u64>, source: Option<Source>) -> io::Result<()> {
        match &self.slot(region)?.backing {
            Backing::ReadOnly(window) => window.map(range, source),
            Backing::Writable(window) => window.map(range, source),
        }
    }

    fn address(&self, region: u8) -> Option<u64> {
        *self.slot(region).ok()?.address.lock()
    }
}

impl Regions for KvmRegions {
    fn place(&self, region: u8, wanted: Option<u64>) -> io::Result<()> {
        let slot = self.slot(region)?;
        let mut address = slot.address.lock();
        if address.is_some() && *address != wanted {
            self.register(slot, None)?;
            *address = None;
        }
        if *address != wanted {
            self.register(slot, wanted)?;
            *address = wanted;
        }
        Ok(())
    }
}

impl Drop for KvmRegions {
    fn drop(&mut self) {
        for slot in self.slots.iter().map(|slot| slot.region.id).collect::<Vec<_>>() {
            if self.place(slot, None).is_err() {
                // KVM may still use the addresses.
                std::mem::forget(std::mem::take(&mut self.slots));
            }
        }
        self.slots.iter().for_each(|slot| self.vm.free_slot(slot.number));
    }
}
