//! Gives the transports their memslots, irqfds and ioeventfds on KVM.

use std::io;
use std::ops::Range;
use std::os::fd::AsRawFd;
use std::sync::Arc;

use kvm_ioctls::{IoEventAddress, NoDatamatch};
use ringlet_bus::hypervisor::{Hypervisor, MappedBar, MsiMessage, SharedMemory};
use ringlet_bus::pci::device_and_function;
use ringlet_devices::regions::Region;
use ringlet_sys::event::EventFd;

use crate::error::IoctlContext;
use crate::kvm::{IrqRouting, KvmVm};
use crate::memory::MemoryManager;

#[derive(Clone)]
pub struct KvmHypervisor {
    pub vm: Arc<KvmVm>,
    pub memory: Arc<MemoryManager>,
    pub irq_routing: Arc<IrqRouting>,
    /// The PCI device and function whose interrupts this routes.
    pub requester_id: u8,
}

impl KvmHypervisor {
    pub fn for_slot(&self, slot: u8) -> Arc<Self> {
        let (device, function) = device_and_function(slot);
        Arc::new(Self { requester_id: device << 3 | function, ..self.clone() })
    }
}

impl Hypervisor for KvmHypervisor {
    fn create_shared_memory(&self, regions: &[Region]) -> io::Result<Arc<dyn SharedMemory>> {
        self.memory.create_shared_memory(regions)
    }

    fn map_bar(&self, device: &dyn AsRawFd, offsets: Range<u64>) -> io::Result<Box<dyn MappedBar>> {
        self.memory.map_bar(device, offsets)
    }

    fn register_irqfd(&self, event: &EventFd, message: MsiMessage) -> io::Result<()> {
        self.irq_routing.register_msi(event, message, self.requester_id)
    }

    fn unregister_irqfd(&self, event: &EventFd) -> io::Result<()> {
        self.irq_routing.unregister_msi(event)
    }

    fn register_ioeventfd(&self, event: &EventFd, address: u64) -> io::Result<()> {
        let address = IoEventAddress::Mmio(address);
        self.vm.fd.register_ioevent(event, &address, NoDatamatch).ioctl("KVM_IOEVENTFD")
    }

    fn register_ioeventfd_for_value(
        &self,
        event: &EventFd,
        address: u64,
        value: u32,
    ) -> io::Result<()> {
        self.vm
            .fd
            .register_ioevent(event, &IoEventAddress::Mmio(address), value)
            .ioctl("KVM_IOEVENTFD")
    }

    fn unregister_ioeventfd(&self, event: &EventFd, address: u64) -> io::Result<()> {
        let address = IoEventAddress::Mmio(address);
        self.vm.fd.unregister_ioevent(event, &address, NoDatamatch).ioctl("KVM_IOEVENTFD")
    }
}
