//! An eventfd that raises a message-signalled interrupt.
//!
//! It is connected to the hypervisor while its vector is unmasked. Otherwise a signal stays in the
//! eventfd, which thus serves as the pending bit.

use std::io;
use std::sync::Arc;

use ringlet_sys::event::EventFd;
use ringlet_sys::{event, warn_limited};
use rustix::event::{PollFd, PollFlags, Timespec, poll};

use super::Wiring;

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct MsiMessage {
    pub address: u64,
    pub data: u32,
}

pub struct Interrupt {
    pub event: Arc<EventFd>,
    connected: Option<MsiMessage>,
}

impl Interrupt {
    pub fn new() -> io::Result<Self> {
        Ok(Self { event: event::new()?, connected: None })
    }

    pub fn is_pending(&self) -> bool {
        poll(&mut [PollFd::new(&self.event, PollFlags::IN)], Some(&Timespec::default())) == Ok(1)
    }

    pub fn connect(&mut self, wiring: &dyn Wiring, wanted: Option<MsiMessage>) {
        if self.connected != wanted
            && let Err(error) = self.reconnect(wiring, wanted)
        {
            warn_limited!("can't route an interrupt: {error}");
        }
    }

    fn reconnect(&mut self, wiring: &dyn Wiring, wanted: Option<MsiMessage>) -> io::Result<()> {
        if self.connected.take().is_some() {
            wiring.disconnect_interrupt(&self.event)?;
        }
        if let Some(message) = wanted {
            wiring.connect_interrupt(&self.event, message)?;
            self.connected = wanted;
        }
        Ok(())
    }
}
