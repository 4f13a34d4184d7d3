//! An ACPI Generic Event Device (GED): an interrupt that makes the guest run an AML method.

use std::io;
use std::sync::Arc;

use ringlet_sys::event::{self, EventFd};

use crate::kvm::IrqRouting;

/// Each kind of event has its own GED and GSI, so there is no status register.
pub struct Ged(Arc<EventFd>);

impl Ged {
    pub fn new(irq_routing: &IrqRouting, gsi: u32) -> io::Result<Self> {
        irq_routing.pin_irqfd(gsi).map(Self)
    }

    pub fn raise_irq(&self) {
        event::signal(&self.0).expect("a write to our own eventfd can't fail");
    }
}
