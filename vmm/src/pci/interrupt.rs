//! An eventfd that raises a message-signalled interrupt.
//!
//! It is connected to the hypervisor while its vector is unmasked. Otherwise a signal stays in the
//! eventfd, which thus serves as the pending bit.
#![allow(unsafe_code)]

use std::io;
use std::marker::PhantomData;
use std::mem::ManuallyDrop;
use std::ops::Deref;
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd};
use std::sync::Arc;

use ringlet_devices::{event, warn_limited};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use vmm_sys_util::eventfd::EventFd;

use super::Wiring;

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct MsiMessage {
    pub address: u64,
    pub data: u32,
}

pub struct Interrupt {
    pub event: Arc<OwnedFd>,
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

/// A borrowed eventfd, as the type that the crates for KVM and VFIO take.
pub struct BorrowedEventFd<'a>(ManuallyDrop<EventFd>, PhantomData<&'a OwnedFd>);

impl Deref for BorrowedEventFd<'_> {
    type Target = EventFd;

    fn deref(&self) -> &EventFd {
        &self.0
    }
}

pub fn as_event_fd(event: &OwnedFd) -> BorrowedEventFd<'_> {
    // SAFETY: the wrapper can't outlive `event`, and lets nobody move or drop the `EventFd`.
    let borrowed = unsafe { EventFd::from_raw_fd(event.as_raw_fd()) };
    BorrowedEventFd(ManuallyDrop::new(borrowed), PhantomData)
}
