//! The GSI routing table, and the irqfds that raise its GSIs.

use std::io;
use std::os::fd::{AsRawFd, RawFd};
use std::sync::Arc;

use kvm_bindings::*;
use parking_lot::Mutex;
use ringlet_bus::hypervisor::MsiMessage;
use ringlet_sys::event::{self, EventFd};

use super::KvmVm;
use crate::arch;
use crate::error::IoctlContext;

/// An eventfd keeps its GSI while it is masked, so masking and unmasking change no route.
#[derive(Clone, PartialEq)]
struct MsiRoute {
    irqfd: RawFd,
    message: MsiMessage,
}

pub struct IrqRouting {
    vm: Arc<KvmVm>,
    /// Route `n` has the GSI `FIRST_MSI_GSI + n`.
    msi_routes: Mutex<Vec<MsiRoute>>,
}

fn msi_gsi(index: usize) -> u32 {
    arch::FIRST_MSI_GSI + index as u32
}

fn position(routes: &[MsiRoute], irqfd: &EventFd) -> Option<usize> {
    routes.iter().position(|route| route.irqfd == irqfd.as_raw_fd())
}

impl IrqRouting {
    pub fn new(vm: Arc<KvmVm>) -> io::Result<Self> {
        let routing = Self { vm, msi_routes: Mutex::default() };
        routing.set_table(&[])?;
        Ok(routing)
    }

    fn set_table(&self, msi_routes: &[MsiRoute]) -> io::Result<()> {
        let mut entries: Vec<_> = arch::irqchip_routes().collect();
        for (index, MsiRoute { message, .. }) in msi_routes.iter().enumerate() {
            let mut entry = kvm_irq_routing_entry { gsi: msi_gsi(index), ..Default::default() };
            entry.type_ = KVM_IRQ_ROUTING_MSI;
            entry.u.msi = kvm_irq_routing_msi {
                address_lo: message.address as u32,
                address_hi: (message.address >> 32) as u32,
                data: message.data,
                ..Default::default()
            };
            entries.push(entry);
        }
        let table = KvmIrqRouting::from_entries(&entries).map_err(io::Error::other)?;
        self.vm.fd.set_gsi_routing(&table).ioctl("KVM_SET_GSI_ROUTING")
    }

    /// A new irqfd for a pin of the interrupt controller.
    pub fn pin_irqfd(&self, gsi: u32) -> io::Result<Arc<EventFd>> {
        let irqfd = event::new()?;
        self.vm.fd.register_irqfd(&irqfd, gsi).ioctl("KVM_IRQFD")?;
        Ok(irqfd)
    }

    /// Raises and lowers a pin. Unlike with an irqfd, the interrupt is pending on return.
    pub fn pulse_pin(&self, gsi: u32) -> io::Result<()> {
        self.vm.fd.set_irq_line(gsi, true).ioctl("KVM_IRQ_LINE")?;
        self.vm.fd.set_irq_line(gsi, false).ioctl("KVM_IRQ_LINE")
    }

    pub fn register_msi(&self, irqfd: &EventFd, message: MsiMessage) -> io::Result<()> {
        let mut routes = self.msi_routes.lock();
        let route = MsiRoute { irqfd: irqfd.as_raw_fd(), message };
        let index = position(&routes, irqfd).unwrap_or(routes.len());
        if routes.get(index) != Some(&route) {
            // A table that KVM refuses must not be kept, or every later one would be refused too.
            let mut changed = routes.clone();
            match changed.get_mut(index) {
                Some(old) => *old = route,
                None => changed.push(route),
            }
            self.set_table(&changed)?;
            *routes = changed;
        }
        self.vm.fd.register_irqfd(irqfd, msi_gsi(index)).ioctl("KVM_IRQFD")
    }

    pub fn unregister_msi(&self, irqfd: &EventFd) -> io::Result<()> {
        let index = position(&self.msi_routes.lock(), irqfd).ok_or(io::ErrorKind::NotConnected)?;
        self.vm.fd.unregister_irqfd(irqfd, msi_gsi(index)).ioctl("KVM_IRQFD")
    }
}
