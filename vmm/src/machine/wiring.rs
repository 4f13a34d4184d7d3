//! Connects eventfds to KVM, so that kicks and interrupts bypass the VMM.

use std::io;
use std::ops::Range;
use std::os::fd::AsRawFd;
use std::sync::Arc;

use kvm_bindings::*;
use kvm_ioctls::{IoEventAddress, NoDatamatch};
use parking_lot::Mutex;
use ringlet_devices::regions::Region;
use ringlet_sys::event;
use ringlet_sys::event::EventFd;

use super::ioctl::Named;
use super::memory::VmWithMemory;
use super::regions::KvmRegions;
use super::truncation::Guard;
use crate::pci::{MsiMessage, Placeable, Regions, Wiring};

pub struct KvmWiring {
    vm: Arc<VmWithMemory>,
    routes: Mutex<Routes>,
    guard: Arc<Guard>,
}

/// The interrupt lines after the I/O APIC's, each with the eventfd that uses it and its message.
type Routes = Vec<(i32, MsiMessage)>;

fn line(index: usize) -> u32 {
    KVM_IOAPIC_NUM_PINS + index as u32
}

impl KvmWiring {
    pub fn new(vm: Arc<VmWithMemory>, guard: Arc<Guard>) -> io::Result<Self> {
        let wiring = Self { vm, routes: Mutex::default(), guard };
        // KVM's default table also leads to the PICs, which this platform doesn't have.
        wiring.install(&Routes::new())?;
        Ok(wiring)
    }

    /// An eventfd that raises a pin of the I/O APIC.
    pub fn pin(&self, pin: u32) -> io::Result<Arc<EventFd>> {
        let event = event::new()?;
        self.vm.fd.register_irqfd(&event, pin).named("KVM_IRQFD")?;
        Ok(event)
    }

    fn install(&self, routes: &Routes) -> io::Result<()> {
        let pins = (0..KVM_IOAPIC_NUM_PINS).map(|pin| {
            let mut entry = kvm_irq_routing_entry { gsi: pin, ..Default::default() };
            entry.type_ = KVM_IRQ_ROUTING_IRQCHIP;
            entry.u.irqchip = kvm_irq_routing_irqchip { irqchip: KVM_IRQCHIP_IOAPIC, pin };
            entry
        });
        let messages = routes.iter().enumerate().map(|(index, (_, message))| {
            let mut entry = kvm_irq_routing_entry { gsi: line(index), ..Default::default() };
            entry.type_ = KVM_IRQ_ROUTING_MSI;
            entry.u.msi = kvm_irq_routing_msi {
                address_lo: message.address as u32,
                address_hi: (message.address >> 32) as u32,
                data: message.data,
                ..Default::default()
            };
            entry
        });
        let entries: Vec<_> = pins.chain(messages).collect();
        let table = KvmIrqRouting::from_entries(&entries).map_err(io::Error::other)?;
        self.vm.fd.set_gsi_routing(&table).named("KVM_SET_GSI_ROUTING")
    }
}

impl Wiring for KvmWiring {
    fn add_regions(&self, regions: &[Region]) -> io::Result<Arc<dyn Regions>> {
        Ok(Arc::new(KvmRegions::new(self.vm.clone(), &self.guard, regions)?))
    }

    fn map_bar(&self, file: &dyn AsRawFd, offsets: Range<u64>) -> io::Result<Box<dyn Placeable>> {
        super::passthrough::map_bar(&self.vm, file, offsets)
    }

    fn connect_interrupt(&self, event: &EventFd, message: MsiMessage) -> io::Result<()> {
        let mut routes = self.routes.lock();
        let route = (event.as_raw_fd(), message);
        let index = routes.iter().position(|known| known.0 == route.0).unwrap_or(routes.len());
        if routes.get(index) != Some(&route) {
            match routes.get_mut(index) {
                Some(known) => *known = route,
                None => routes.push(route),
            }
            self.install(&routes)?;
        }
        self.vm.fd.register_irqfd(event, line(index)).named("KVM_IRQFD")
    }

    fn disconnect_interrupt(&self, event: &EventFd) -> io::Result<()> {
        let index = self.routes.lock().iter().position(|known| known.0 == event.as_raw_fd());
        let index = index.ok_or(io::ErrorKind::NotConnected)?;
        self.vm.fd.unregister_irqfd(event, line(index)).named("KVM_IRQFD")
    }

    fn connect_kick(&self, event: &EventFd, address: u64) -> io::Result<()> {
        self.vm
            .fd
            .register_ioevent(event, &IoEventAddress::Mmio(address), NoDatamatch)
            .named("KVM_IOEVENTFD")
    }

    fn disconnect_kick(&self, event: &EventFd, address: u64) -> io::Result<()> {
        self.vm
            .fd
            .unregister_ioevent(event, &IoEventAddress::Mmio(address), NoDatamatch)
            .named("KVM_IOEVENTFD")
    }
}
