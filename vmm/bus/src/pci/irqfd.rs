//! An eventfd that raises a message-signalled interrupt.
//!
//! The eventfd is registered as an irqfd only while its vector is unmasked. While it is masked, a
//! signal stays in the eventfd's counter, which thus serves as the pending bit.

use std::io;
use std::sync::Arc;

use ringlet_sys::event::{self, EventFd};
use ringlet_sys::warn_limited;
use rustix::event::{PollFd, PollFlags, Timespec, poll};

use crate::hypervisor::{Hypervisor, MsiMessage};

pub struct Irqfd {
    pub event: Arc<EventFd>,
    message: Option<MsiMessage>,
}

impl Irqfd {
    pub fn new() -> io::Result<Self> {
        Ok(Self { event: event::new()?, message: None })
    }

    pub fn is_pending(&self) -> bool {
        poll(&mut [PollFd::new(&self.event, PollFlags::IN)], Some(&Timespec::default())) == Ok(1)
    }

    /// Has signals deliver `message` from now on. `None` masks the interrupt.
    pub fn route(&mut self, hypervisor: &dyn Hypervisor, message: Option<MsiMessage>) {
        if self.message != message
            && let Err(error) = self.reregister(hypervisor, message)
        {
            warn_limited!("can't route an interrupt: {error}");
        }
    }

    fn reregister(
        &mut self,
        hypervisor: &dyn Hypervisor,
        message: Option<MsiMessage>,
    ) -> io::Result<()> {
        if self.message.take().is_some() {
            hypervisor.unregister_irqfd(&self.event)?;
        }
        if let Some(message) = message {
            hypervisor.register_irqfd(&self.event, message)?;
            self.message = Some(message);
        }
        Ok(())
    }
}
