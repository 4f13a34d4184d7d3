//! Guest physical memory. The [`MemoryManager`] owns every memslot of a machine: RAM, pmem, shared
//! memory regions and the BARs of passed-through devices.

mod address;
mod dax_faults;
mod device_memslot;
mod memslots;
mod pmem;
mod protection;
mod ram;
mod ram_memslots;
mod shared_memory;

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::ops::Range;
use std::os::fd::AsRawFd;
use std::sync::Arc;

pub use address::PmemAllocator;
use dax_faults::DaxFaults;
use memslots::{MemslotId, Memslots};
use parking_lot::{Mutex, RwLock};
use pmem::PmemMemslot;
pub use pmem::{PMEM_CHECK_INTERVAL, PmemRange};
pub use protection::{OnWrite, PageProtection, ProtectedWrite, WriteProtection};
pub use ram::{Overlay, adopt, allocate, allow_huge_pages};
use ram_memslots::RamMemslots;
use ringlet_bus::hypervisor::{MappedBar, SharedMemory};
use ringlet_bus::pci::PciBus;
use ringlet_devices::regions::Region;
use ringlet_virtqueue::{DirtyLog, Memory};
use shared_memory::SharedMemoryMemslots;
use vm_memory::GuestMemoryBackend;

use crate::arch::layout;
use crate::error::{Context, Result, invalid};
use crate::kvm::KvmVm;

pub struct MemoryManager {
    memslots: Arc<Memslots>,
    ram: Mutex<RamMemslots>,
    /// By the PCI slot of the pmem device.
    pmem: RwLock<BTreeMap<u8, PmemMemslot>>,
    dax_faults: DaxFaults,
    protection: Arc<WriteProtection>,
    /// The first guest physical address that the vCPUs can't reach.
    max_gpa: u64,
}

fn check_addressable(end: u64, max_gpa: u64, alternative: &str) -> Result<()> {
    if end > max_gpa {
        let gib = max_gpa >> 30;
        invalid!(
            "this host's guests can address only {gib} GiB; ask for less memory or {alternative}"
        );
    }
    Ok(())
}

impl MemoryManager {
    /// Gives the VM its RAM.
    pub fn new(vm: Arc<KvmVm>, protection: Arc<WriteProtection>, max_gpa: u64) -> Result<Self> {
        check_addressable(vm.memory.mapping().last_addr().0 + 1, max_gpa, "pmem")?;
        let memslots = Arc::new(Memslots::new(vm));
        let ram = RamMemslots::new(memslots.clone()).context("give KVM the memory")?;
        Ok(Self {
            memslots,
            ram: Mutex::new(ram),
            pmem: RwLock::default(),
            dax_faults: DaxFaults::default(),
            protection,
            max_gpa,
        })
    }

    /// Guest memory as devices see it.
    pub fn memory(&self) -> &Memory {
        self.memslots.memory()
    }

    pub fn is_ram(&self, address: u64) -> bool {
        self.memory().usable_ranges().any(|range| range.contains(&address))
    }

    /// Lets vCPUs and devices use virtio-mem's region up to `end`.
    pub fn grow_ram(&self, end: u64) -> io::Result<()> {
        let added = self.memory().usable_end()..end;
        if !added.is_empty() {
            ram::make_accessible(self.memory(), &added)?;
            self.ram.lock().add(added)?;
            self.memory().set_usable_end(end);
        }
        Ok(())
    }

    pub fn protection(&self) -> &WriteProtection {
        &self.protection
    }

    /// Has KVM trap the writes to these RAM pages, and to no others. The vCPUs must be paused.
    pub fn trap_writes(&self, pages: &BTreeSet<u64>) -> io::Result<()> {
        self.ram.lock().trap_writes(pages)
    }

    /// Visits each memslot whose contents a migration must carry.
    fn for_migrated(&self, visit: impl Fn(&MemslotId) -> io::Result<()>) -> io::Result<()> {
        let ram = self.ram.lock();
        let pmem = self.pmem.read();
        ram.writable().chain(pmem.values().filter_map(PmemMemslot::if_private)).try_for_each(visit)
    }

    /// Has KVM log the vCPUs' writes, or stop. No memslot may change while it does.
    pub fn set_logging(&self, is_on: bool) -> io::Result<()> {
        self.for_migrated(|id| self.memslots.set_logging(id, is_on))
    }

    /// Moves what KVM has logged to `log`.
    pub fn collect_dirty(&self, log: &DirtyLog) -> io::Result<()> {
        self.for_migrated(|id| self.memslots.collect_dirty(id, log))
    }

    /// Gives every BAR on the bus an address, and checks that they all fit.
    pub fn assign_bars(&self, pci: &PciBus, pmem_end: u64) -> Result<()> {
        let low = layout::PCI_WINDOW_32;
        let high = layout::pci_window_64(pmem_end);
        let [low_end, high_end] = pci.assign_bars(low.start.into(), high.start);
        if low_end > low.end.into() {
            invalid!("the devices' registers don't fit below 4 GiB; pass fewer devices through");
        }
        if high_end > high.start {
            self.check_device_memory_end(high_end)?;
        }
        Ok(())
    }

    pub fn check_device_memory_end(&self, end: u64) -> Result<()> {
        check_addressable(end, self.max_gpa, "smaller DAX windows and devices")
    }

    /// The vCPUs must be paused, so that each starts its timer for [`check_pmem`](Self::check_pmem).
    pub fn add_pmem(&self, slot: u8, range: &PmemRange) -> Result<()> {
        check_addressable(range.end(), self.max_gpa, "pmem")?;
        let memslot = PmemMemslot::new(&self.memslots, range).context("give KVM the pmem")?;
        self.pmem.write().insert(slot, memslot);
        Ok(())
    }

    pub fn remove_pmem(&self, slot: u8) {
        let removed = self.pmem.write().remove(&slot);
        if let Some(memslot) = removed {
            memslot.remove(&self.memslots);
        }
    }

    /// Leaves the guest's memory with nothing but RAM, as the next boot expects it.
    pub fn remove_all_pmem(&self) {
        for memslot in std::mem::take(&mut *self.pmem.write()).into_values() {
            memslot.remove(&self.memslots);
        }
    }

    pub fn has_pmem(&self) -> bool {
        !self.pmem.read().is_empty()
    }

    /// Fails if the host can no longer provide every page of a pmem image.
    pub fn check_pmem(&self) -> Result<()> {
        self.pmem.read().values().try_for_each(PmemMemslot::check)
    }

    /// Call this before the vCPUs resume, since their stores may leave no trace in a file's times.
    pub fn expect_pmem_writes(&self) {
        self.pmem.read().values().for_each(PmemMemslot::expect_writes);
    }

    /// See [`ringlet_bus::hypervisor::Hypervisor::create_shared_memory`].
    pub fn create_shared_memory(&self, regions: &[Region]) -> io::Result<Arc<dyn SharedMemory>> {
        Ok(Arc::new(SharedMemoryMemslots::new(&self.memslots, &self.dax_faults, regions)?))
    }

    /// See [`ringlet_bus::hypervisor::Hypervisor::map_bar`].
    pub fn map_bar(
        &self,
        device: &dyn AsRawFd,
        offsets: Range<u64>,
    ) -> io::Result<Box<dyn MappedBar>> {
        Ok(Box::new(device_memslot::map_bar(&self.memslots, device, offsets)?))
    }

    /// See [`DaxFaults::handle_efault`].
    pub fn handle_efault(&self, generation: &mut u64) -> bool {
        self.dax_faults.handle_efault(generation)
    }
}
