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
    /// The PCI device and function that send it. Arm's ITS has a table for each.
    requester_id: u8,
}

pub struct IrqRouting {
    vm: Arc<KvmVm>,
    /// Route `n` has the GSI `FIRST_MSI_GSI + n`.
    msi_routes: Mutex<Vec<MsiRoute>>,
}

fn msi_gsi(index: usize) -> u32 {
    arch::FIRST_MSI_GSI + index as u32
}

fn pin_route(pin: u32) -> kvm_irq_routing_entry {
    let mut entry = kvm_irq_routing_entry { gsi: pin, ..Default::default() };
    entry.type_ = KVM_IRQ_ROUTING_IRQCHIP;
    entry.u.irqchip = kvm_irq_routing_irqchip { irqchip: arch::PIN_IRQCHIP, pin };
    entry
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
        let mut entries: Vec<_> = (0..arch::FIRST_MSI_GSI).map(pin_route).collect();
        for (index, MsiRoute { message, requester_id, .. }) in msi_routes.iter().enumerate() {
            let mut entry = kvm_irq_routing_entry { gsi: msi_gsi(index), ..Default::default() };
            entry.type_ = KVM_IRQ_ROUTING_MSI;
            entry.u.msi = kvm_irq_routing_msi {
                address_lo: message.address as u32,
                address_hi: (message.address >> 32) as u32,
                data: message.data,
                __bindgen_anon_1: kvm_irq_routing_msi__bindgen_ty_1 {
                    devid: (*requester_id).into(),
                },
            };
            entry.flags = KVM_MSI_VALID_DEVID;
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
        self.vm.fd.set_irq_line(arch::irq_line(gsi), true).ioctl("KVM_IRQ_LINE")?;
        self.vm.fd.set_irq_line(arch::irq_line(gsi), false).ioctl("KVM_IRQ_LINE")
    }

    pub fn register_msi(
        &self,
        irqfd: &EventFd,
        message: MsiMessage,
        requester_id: u8,
    ) -> io::Result<()> {
        let mut routes = self.msi_routes.lock();
        let route = MsiRoute { irqfd: irqfd.as_raw_fd(), message, requester_id };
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
