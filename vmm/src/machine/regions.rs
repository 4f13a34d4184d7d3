//! Gives a device's shared memory regions to KVM.
#![allow(unsafe_code)]

use std::io;
use std::ops::Range;
use std::sync::Arc;

use kvm_bindings::KVM_MEM_READONLY;
use ringlet_devices::regions::{Mapper, Region, Source, Window};
use ringlet_virtqueue::DeviceMemory;
use rustix::io::Errno;

use super::memory::VmWithMemory;
use super::movable::Movable;
use super::truncation::{Guard, GuardedWindow};
use crate::pci::Regions;

enum Backing {
    ReadOnly(Window),
    Writable(Arc<GuardedWindow>),
}

pub struct KvmRegions {
    vm: Arc<VmWithMemory>,
    /// With their ids.
    regions: Vec<(u8, Movable<Backing>)>,
}

impl KvmRegions {
    pub fn new(vm: Arc<VmWithMemory>, guard: &Guard, regions: &[Region]) -> io::Result<Self> {
        let regions = regions.iter().map(|region| {
            let backing = match region.writable {
                true => Backing::Writable(guard.new_window(region.size)?),
                false => Backing::ReadOnly(Window::new(region.size)?),
            };
            let (flags, start) = match &backing {
                Backing::ReadOnly(window) => (KVM_MEM_READONLY, window.start()),
                Backing::Writable(window) => (0, window.start()),
            };
            // SAFETY: the window is this large, and is there for the guest.
            Ok((region.id, unsafe { Movable::new(&vm, start, region.size, flags, backing) }))
        });
        Ok(Self { regions: regions.collect::<io::Result<_>>()?, vm })
    }

    fn get(&self, region: u8) -> io::Result<&Movable<Backing>> {
        Ok(&self.regions.iter().find(|it| it.0 == region).ok_or(Errno::INVAL)?.1)
    }
}

impl Mapper for KvmRegions {
    fn map(&self, region: u8, range: Range<u64>, source: Option<Source>) -> io::Result<()> {
        match self.get(region)?.backing() {
            Backing::ReadOnly(window) => window.map(range, source),
            Backing::Writable(window) => window.map(range, source),
        }
    }

    fn address(&self, region: u8) -> Option<u64> {
        self.get(region).ok()?.address()
    }
}

impl Regions for KvmRegions {
    fn place(&self, region: u8, wanted: Option<u64>) -> io::Result<()> {
        let region = self.get(region)?;
        region.move_to(wanted, |address| {
            if let Backing::Writable(window) = region.backing() {
                self.vm.memory.place(&(window.clone() as _), address);
            }
        })
    }
}

impl Drop for KvmRegions {
    /// The guest's memory has to forget the windows too.
    fn drop(&mut self) {
        self.regions.iter().for_each(|(id, _)| drop(self.place(*id, None)));
    }
}
